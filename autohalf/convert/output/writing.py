"""Changes all of the files or none."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ...common import state_folder
from ...common.errors import CommandError
from .diffs import Change, unified_diff


def write_changes(changes: Sequence[Change]) -> Path:
    """Returns the saved diff, which `git apply -R` undoes.

    Everything that needs space, the means to go back included, is on disk before the first file is replaced.
    """
    temporary: list[Path] = []
    replaced: list[tuple[Path, Path]] = []
    entry = None
    try:
        for change in changes:
            if change.path.read_bytes() != change.before:
                raise CommandError(f"{change.name} has changed since it was read; no file was written")
            if not os.access(change.path, os.W_OK):
                raise CommandError(f"{change.name} is read-only; no file was written")
        staged = [(c.path, _stage(c.path, c.after, temporary), _stage(c.path, c.before, temporary)) for c in changes]
        entry = state_folder.new_entry("applied")
        _write_durably(entry / "changes.diff", unified_diff(changes))
        for path, new, old in staged:
            replaced.append((path, old))
            os.replace(new, path)
        return entry / "changes.diff"
    except BaseException as error:
        for path, old in replaced:
            try:
                if not _same_bytes(old, path):
                    os.replace(old, path)
            except OSError as second:
                temporary.clear()
                raise CommandError(
                    f"writing failed and {path} could not be restored; its old text is in {old}"
                ) from second
        if entry:
            shutil.rmtree(entry, ignore_errors=True)
        if isinstance(error, OSError):
            raise CommandError(f"writing failed ({error.strerror or error}); no file was changed") from error
        raise
    finally:
        for path in temporary:
            path.unlink(missing_ok=True)


def _same_bytes(first: Path, second: Path) -> bool:
    return first.read_bytes() == second.read_bytes()


def _stage(path: Path, data: bytes, temporary: list[Path]) -> Path:
    handle, name = tempfile.mkstemp(prefix=".autohalf-", suffix=".tmp", dir=path.parent)
    os.close(handle)
    temporary.append(staged := Path(name))
    _write_durably(staged, data)
    if hasattr(os, "chown"):
        with contextlib.suppress(PermissionError):
            os.chown(staged, path.stat().st_uid, path.stat().st_gid)
    shutil.copymode(path, staged)
    return staged


def _write_durably(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())  # a full disk may show only here
