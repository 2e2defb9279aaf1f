"""The project's own commands that would start its training without the conversion."""

import os
import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from autohalf_rules import Note

from ...common.errors import UnusableInput
from .project_files import ProjectFiles, directly_imported, is_installed, locate_module

_DECLARING_FILES = ("pyproject.toml", "setup.cfg", "setup.py")
LARGEST_FILE = 1_000_000
# `train = "package.cli:main"` in TOML, and `train = package.cli:main` in setup.cfg or a string of setup.py.
_ENTRY_POINT = re.compile(r"""([\w.-]+)["']? *= *["']?(\w+(?:\.\w+)*) *: *[\w.]+ *(?:["']|$)""", re.MULTILINE)


def console_script_notes(project: ProjectFiles, training_files: set[str]) -> list[Note]:
    notes = []
    for path, line, command, module in _declared(project.root):
        if (file := locate_module(project, module)) and (
            problem := _problem(project, training_files, command, module, file)
        ):
            notes.append(
                Note("entry-points", path, line, False, f"the command `{command}` runs unconverted: {problem}")
            )
    return notes


def _declared(root: Path) -> Iterator[tuple[str, int, str, str]]:
    for path in filter(Path.is_file, map(root.joinpath, _DECLARING_FILES)):
        with path.open(errors="replace") as file:
            text = file.read(LARGEST_FILE)
        for match in _ENTRY_POINT.finditer(text) if "scripts" in text else ():
            yield os.path.relpath(path), text.count("\n", 0, match.start()) + 1, match[1], match[2]


def _problem(project: ProjectFiles, training_files: set[str], command: str, module: str, file: Path) -> str | None:
    try:
        reached = directly_imported(project, file)
    except UnusableInput:
        return None
    imports: dict[str, list[str]] = {}
    for (importer, _), imported in project.links.items():
        imports.setdefault(importer, []).append(imported)
    pending = list(reached)
    while pending:
        fresh = set(imports.get(pending.pop(), ())) - reached
        reached |= fresh
        pending += fresh
    if project.entry in reached:
        is_copy = _has_installed_copy(command, module)
        return "it starts an installed copy; install the project again, or with `pip install -e`" if is_copy else None
    if not reached.isdisjoint(training_files):
        return f"it never runs {project.entry}, which gets the configure line; convert {os.path.relpath(file)} for it"
    return None


def _has_installed_copy(command: str, module: str) -> bool:
    """In the environment that autohalf runs in."""
    stem = module.replace(".", "/")
    return any(
        (path := Path(str(point.dist.locate_file(name)))).is_file() and is_installed(path.resolve())
        for point in metadata.entry_points(group="console_scripts", name=command)
        if point.dist and point.module == module
        for name in (f"{stem}.py", f"{stem}/__init__.py")
    )
