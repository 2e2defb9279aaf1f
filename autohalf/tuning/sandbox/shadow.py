"""A throwaway copy of the project and its surroundings, for machines that allow no overlay.

Small files are copied. Large files and folders, which are mostly data, are linked, and `View` copies one when Python is
about to change it.
"""

import collections
import contextlib
import errno
import os
import shutil
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

LARGEST_COPY = 64 << 20
MOST_ENTRIES = 500  # of a folder
PROJECT_BUDGET, NEIGHBOUR_BUDGET = (512 << 20, 5000), (64 << 20, 1000)  # bytes and files
MOST_LINK_HOPS = 40
NEVER_COPIED = {".git", ".autohalf", "__pycache__", "site-packages", "node_modules"}
_STAND_IN = "/."  # before a link's target, this changes nothing and tells our links from the user's

# "look" reads and "entry" changes a name in its folder. The others follow a link: "replace" needs no old content.
Access = Literal["read", "look", "entry", "change", "replace"]


def inside(shadow: Path, path: Path) -> Path:
    return shadow / path.relative_to(path.anchor)


def link(path: str | Path, real: str | Path) -> None:
    os.symlink(f"{_STAND_IN}{real}", path)


def build(shadow: Path, project: Path, current: Path, needed: list[Path], kept: set[Path]) -> None:
    """`needed` are the sources, which are always copied: a link would send imports and `__file__` back."""
    copier = _Copier(shadow, kept)
    for path in needed:
        inside(shadow, path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(path, inside(shadow, path))
    inside(shadow, current).mkdir(parents=True, exist_ok=True)
    copier.fill(project, *PROJECT_BUDGET)
    if current != project:
        copier.fill(current, *NEIGHBOUR_BUDGET, skip=project)
    copier.fill(project.parent, *NEIGHBOUR_BUDGET, skip=project)  # scripts write to ../outputs and read ../data
    for ancestor in {*project.parent.parents, *current.parents}:
        copier.fill(ancestor, 0, 0)


class View(threading.local):
    """The copy as a whole file system. Its state is on disk, so a trial's forked processes share it."""

    def __init__(self, root: str, writable: Iterable[str]) -> None:
        self.root, self.is_busy = root, False
        self._writable = tuple(os.path.join(folder, "") for folder in writable)

    def outside(self, path: str) -> str:
        """The absolute path that this one has for the user."""
        path = os.path.join(os.getcwd(), path)
        return path[len(self.root) :] or "/" if f"{path}/".startswith(f"{self.root}/") else path

    def path(self, given: str, access: Access) -> str:
        self.is_busy = True
        try:
            found = self._walk(collections.deque(self.outside(given).split("/")), access)
        finally:
            self.is_busy = False
        return given if found == os.path.abspath(given) else found

    def _walk(self, pending: collections.deque[str], access: Access) -> str:
        done, hops = "", 0
        while pending:
            if (name := pending.popleft()) in ("", ".", ".."):
                done = done.rpartition("/")[0] if name == ".." else done
                continue
            above, done = done, f"{done}/{name}"
            if f"{done}/".startswith(self._writable):
                return "/".join([done, *pending])
            target, is_last = self._target(above, done), not any(pending)
            if target and target.startswith(f"{_STAND_IN}/"):
                if access in ("read", "look"):
                    return "/".join([target.removeprefix(_STAND_IN), *pending])
                if not (is_last and access == "entry"):
                    self._copy(done, target.removeprefix(_STAND_IN), is_last and access == "replace")
            elif target and not (is_last and access in ("look", "entry")):
                if (hops := hops + 1) > MOST_LINK_HOPS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), done)
                done = "" if os.path.isabs(target) else above
                pending.extendleft(reversed((self.outside(target) if os.path.isabs(target) else target).split("/")))
        return self.root + done

    def _target(self, above: str, path: str) -> str | None:
        try:
            return os.readlink(self.root + path)
        except FileNotFoundError:
            # A folder that can be entered but not listed has no links yet.
            if os.path.lexists(path) and not os.access(above or "/", os.R_OK) and os.path.isdir(self.root + above):
                link(self.root + path, path)
                return _STAND_IN + path
        except OSError:
            pass
        return None

    def _copy(self, path: str, real: str, is_replaced: bool) -> None:
        """Of a folder, only the top level."""
        copy = self.root + path
        made = f"{copy}.autohalf-{os.getpid()}"
        if os.path.isdir(real):
            os.mkdir(made)
            for entry in _entries(Path(real)):
                _link_or_copy_link(Path(made, entry.name), entry)
            with contextlib.suppress(OSError):  # another process may have been quicker
                os.unlink(copy)
                os.rename(made, copy)
        elif os.path.isfile(real):
            shutil.copyfile(os.devnull if is_replaced else real, made)
            shutil.copymode(real, made)
            os.rename(made, copy)


def _link_or_copy_link(copy: Path, entry: os.DirEntry) -> None:
    if entry.is_symlink():
        copy.symlink_to(os.readlink(entry.path))
    else:
        link(copy, entry.path)


class _Copier:
    def __init__(self, shadow: Path, kept: set[Path]) -> None:
        self.shadow, self.kept = shadow, kept

    def fill(self, top: Path, spare_bytes: int, spare_files: int, skip: Path | None = None) -> None:
        """Breadth first, so that the budget goes to the files nearest the top."""
        inside(self.shadow, top).mkdir(parents=True, exist_ok=True)
        folders, descends = [top], spare_files > 0
        for folder in folders:
            for entry in _entries(folder):
                path, copy = Path(entry.path), inside(self.shadow, Path(entry.path))
                if path == skip:
                    continue
                with _skipping_what_cannot_be_read():
                    if os.path.lexists(copy):
                        folders += [path] if descends and copy.is_dir() and not copy.is_symlink() else []
                    elif entry.is_symlink() or path in self.kept:
                        _link_or_copy_link(copy, entry)
                    elif spare_files > 0 and entry.is_dir() and _is_worth_entering(path):
                        copy.mkdir()
                        folders.append(path)
                        spare_files -= 1
                    elif spare_files > 0 and entry.is_file() and entry.stat().st_size <= min(LARGEST_COPY, spare_bytes):
                        shutil.copy2(path, copy)
                        spare_bytes, spare_files = spare_bytes - entry.stat().st_size, spare_files - 1
                    else:
                        link(copy, path)


@contextlib.contextmanager
def _skipping_what_cannot_be_read() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):  # the script would fail on half a file, and get the blame
            raise


def _entries(folder: Path) -> list[os.DirEntry]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: entry.name)
    except OSError:
        return []


def _is_worth_entering(folder: Path) -> bool:
    if folder.name in NEVER_COPIED or folder.name.startswith("autohalf-") or (folder / "pyvenv.cfg").exists():
        return False
    with os.scandir(folder) as entries:
        return all(count < MOST_ENTRIES for count, _ in enumerate(entries))
