"""Changes all of the files or none."""

import contextlib
import os
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...common import state_folder
from ...common.errors import CommandError
from ..sources.project_files import ProjectFiles
from .diffs import Change, unified_diff

APPLIED, DIFF_NAME = "applied", "changes.diff"
_ENDING_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT") if hasattr(signal, name)
]


def check_links(project: ProjectFiles) -> None:
    if project.leaving_link:
        raise CommandError(
            f"{project.leaving_link} leads out of the current folder through a symbolic link, and --write does not "
            f"follow that; to change {project.entry}, name it by that path"
        )


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """A request to stop takes effect when the block has ended. A signal mask would cover only this thread."""
    received: list[int] = []
    numbers = _ENDING_SIGNALS if threading.current_thread() is threading.main_thread() else []
    earlier = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
        for number in dict.fromkeys(received):
            signal.raise_signal(number)


def write_changes(changes: Sequence[Change]) -> Path:
    """Returns the saved diff, which `git apply -R` undoes.

    Everything that needs space, the means to go back included, is on disk before the first file is replaced.
    """
    temporary: list[Path] = []
    begun: list[_Replacement] = []
    entry = None
    with signals_deferred():
        try:
            _check_writable(changes)
            replacements = [_Replacement(change, temporary) for change in changes]
            entry = state_folder.new_entry(APPLIED)
            _write_durably(entry / DIFF_NAME, unified_diff(changes))
            for replacement in replacements:
                begun.append(replacement)
                replacement.make()
            return entry / DIFF_NAME
        except BaseException as error:
            _take_back(begun, temporary)
            if entry:
                shutil.rmtree(entry, ignore_errors=True)
            if isinstance(error, OSError):
                raise CommandError(f"writing failed ({error.strerror or error}); no file was changed") from error
            raise
        finally:
            for path in temporary:
                path.unlink(missing_ok=True)


def _check_writable(changes: Sequence[Change]) -> None:
    by_inode: dict[tuple[int, int], Change] = {}
    for change in changes:
        if change.path.read_bytes() != change.before:
            raise CommandError(f"{change.name} has changed since it was read; no file was written")
        if not os.access(change.path, os.W_OK):
            raise CommandError(f"{change.name} is read-only; no file was written")
        status = change.path.stat()
        twin = by_inode.setdefault((status.st_dev, status.st_ino), change)
        if status.st_nlink > 1 and twin.after != change.after:
            raise CommandError(
                f"{twin.name} and {change.name} are hard links to one file, but need different edits; "
                "no file was written"
            )


class _Replacement:
    """A rename is atomic, but it makes another file. Where anyone could tell, the text is written in place."""

    def __init__(self, change: Change, temporary: list[Path]) -> None:
        self.change = change
        self.new, self.old = (_staged(change.path, data, temporary) for data in (change.after, change.before))
        self.in_place = not all(_can_stand_for(staged, change.path) for staged in (self.new, self.old))

    def make(self) -> None:
        self._put(self.new, self.change.after)

    def take_back(self) -> None:
        if self.change.path.read_bytes() != self.change.before:
            self._put(self.old, self.change.before)

    def _put(self, staged: Path, data: bytes) -> None:
        if self.in_place:
            _write_durably(self.change.path, data)
        else:
            os.replace(staged, self.change.path)


def _take_back(begun: list[_Replacement], temporary: list[Path]) -> None:
    for replacement in begun:
        try:
            replacement.take_back()
        except OSError as error:
            temporary.clear()
            raise CommandError(
                f"writing failed and {replacement.change.path} could not be restored; "
                f"its old text is in {replacement.old}"
            ) from error


def _staged(path: Path, data: bytes, temporary: list[Path]) -> Path:
    handle, name = tempfile.mkstemp(prefix=".autohalf-", suffix=".tmp", dir=path.parent)
    os.close(handle)
    temporary.append(staged := Path(name))
    _write_durably(staged, data)
    if hasattr(os, "chown"):
        with contextlib.suppress(OSError):
            os.chown(staged, path.stat().st_uid, path.stat().st_gid)
    shutil.copystat(path, staged)  # with extended attributes, and so with access control lists
    os.utime(staged)  # Python's cache of bytecode goes by the time
    return staged


def _can_stand_for(staged: Path, path: Path) -> bool:
    """Only on Linux does Python show a file's extended attributes."""
    return sys.platform == "linux" and _identity(staged) == _identity(path)


def _identity(path: Path) -> tuple:
    status, attributes = path.stat(), {}
    with contextlib.suppress(OSError):  # the file system has none
        attributes = {name: os.getxattr(path, name) for name in os.listxattr(path)}
    return status.st_nlink, status.st_uid, status.st_gid, status.st_mode, attributes


def _write_durably(path: Path, data: bytes) -> None:
    """The file is cut only at the end, so that its old text can be put back on a full disk."""
    with path.open("r+b" if path.exists() else "wb") as file:
        file.write(data)
        file.truncate()
        file.flush()
        os.fsync(file.fileno())  # a full disk may show only here
