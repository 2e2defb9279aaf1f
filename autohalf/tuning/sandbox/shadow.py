"""A throwaway copy of the project and its surroundings, for machines that allow no overlay.

Small files are copied. Large files and folders, which are mostly data, are linked: they can be read, and a write
to them meets the guard.
"""

import contextlib
import os
import shutil
from pathlib import Path

LARGEST_COPY = 64 << 20
MOST_ENTRIES = 500  # of a folder
PROJECT_BUDGET, NEIGHBOUR_BUDGET = (512 << 20, 5000), (64 << 20, 1000)  # bytes and files
_NEVER_COPIED = {".git", ".autohalf", "__pycache__", "site-packages", "node_modules"}


def inside(shadow: Path, path: Path) -> Path:
    return shadow / path.relative_to(path.anchor)


def build(shadow: Path, project: Path, current: Path, needed: list[Path]) -> None:
    """`needed` are the sources, which are always copied: a link would send imports and `__file__` back."""
    copier = _Copier(shadow)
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


class _Copier:
    def __init__(self, shadow: Path) -> None:
        self.shadow = shadow

    def fill(self, top: Path, spare_bytes: int, spare_files: int, skip: Path | None = None) -> None:
        """Breadth first, so that the budget goes to the files nearest the top."""
        inside(self.shadow, top).mkdir(parents=True, exist_ok=True)
        folders, descends = [top], spare_files > 0
        for folder in folders:
            for entry in _entries(folder):
                path, copy = Path(entry.path), inside(self.shadow, Path(entry.path))
                if path == skip:
                    continue
                with contextlib.suppress(OSError):
                    if os.path.lexists(copy):
                        folders += [path] if descends and copy.is_dir() and not copy.is_symlink() else []
                    elif entry.is_symlink():
                        copy.symlink_to(os.readlink(path))
                    elif spare_files > 0 and entry.is_dir() and _is_worth_entering(path):
                        copy.mkdir()
                        folders.append(path)
                        spare_files -= 1
                    elif spare_files > 0 and entry.is_file() and entry.stat().st_size <= min(LARGEST_COPY, spare_bytes):
                        shutil.copy2(path, copy)
                        spare_bytes, spare_files = spare_bytes - entry.stat().st_size, spare_files - 1
                    else:
                        copy.symlink_to(path)


def _entries(folder: Path) -> list[os.DirEntry]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: entry.name)
    except OSError:
        return []


def _is_worth_entering(folder: Path) -> bool:
    if folder.name in _NEVER_COPIED or folder.name.startswith("autohalf-") or (folder / "pyvenv.cfg").exists():
        return False
    with os.scandir(folder) as entries:
        return all(count < MOST_ENTRIES for count, _ in enumerate(entries))
