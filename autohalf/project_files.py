"""Collects a script and the local files that it imports."""

import ast
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from autohalf_rules import Note
from autohalf_rules.analysis import trees

from .errors import UnusableInput
from .source_files import SourceFile, read_source

_OWN_PACKAGES = ("autohalf", "autohalf_rules", "autohalf_kernels")


@dataclass
class ProjectFiles:
    root: Path  # nothing outside it is read or edited
    entry: str
    files: dict[str, SourceFile] = field(default_factory=dict)
    links: dict[tuple[str, str], str] = field(default_factory=dict)
    packages: set[str] = field(default_factory=set)  # imported from elsewhere
    notes: list[Note] = field(default_factory=list)

    @property
    def command(self) -> list[str]:
        """What follows `python`."""
        return [self.entry]


def load_project(script: str) -> ProjectFiles:
    here = Path.cwd()
    path = Path(os.path.realpath(script))
    first = read_source(path, _name(path) if path.is_file() else script)
    project = ProjectFiles(here if path.is_relative_to(here) else path.parent, first.name, {first.name: first})
    above = [folder for folder in path.parents if folder.is_relative_to(project.root)]
    listed = [Path(os.path.realpath(entry)) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    search_path = list(dict.fromkeys([path.parent, *listed, *above, project.root / "src"]))
    pending, skipped = [first], set()
    while pending:
        importer = pending.pop()
        for module, line in _imported_modules(importer.tree):
            found = _locate(module, importer.path, search_path)
            if found is None:
                if not module.startswith(".") and "." not in module:
                    project.packages.add(module)
                continue
            name = _name(found)
            if name not in project.files and name not in skipped:
                try:
                    if not found.is_relative_to(project.root):
                        raise UnusableInput(f"{name} is outside the current folder")
                    pending.append(project.files.setdefault(name, read_source(found, name)))
                except UnusableInput as problem:
                    skipped.add(name)
                    project.notes.append(Note("imports", importer.name, line, False, f"left alone: {problem}"))
            project.links[importer.name, module] = name
    return project


def _name(path: Path) -> str:
    return Path(os.path.relpath(path)).as_posix()


def _imported_modules(tree: ast.Module) -> Iterator[tuple[str, int]]:
    """Each module that an import may load, with the packages above it."""
    for node in trees.walk(tree):
        if isinstance(node, ast.Import):
            written = [("", alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            written = [("." * node.level, f"{node.module or ''}.{alias.name}".lstrip(".")) for alias in node.names]
        else:
            continue
        for dots, dotted in written:
            parts = dotted.removesuffix("*").rstrip(".").split(".")
            if dots or parts[0] not in _OWN_PACKAGES:
                yield from ((dots + ".".join(parts[:n]), node.lineno) for n in range(not dots, len(parts) + 1))


def _locate(module: str, importer: Path, search_path: list[Path]) -> Path | None:
    dotted = module.lstrip(".")
    level = len(module) - len(dotted)
    # The importer's own folder comes last: scripts often put such a folder on sys.path.
    for folder in list(importer.parents)[level - 1 : level] if level else [*search_path, importer.parent]:
        base = folder.joinpath(*dotted.split("."))
        for candidate in (base / "__init__.py", *([base.with_name(f"{base.name}.py")] if dotted else [])):
            if os.path.isfile(candidate):
                real = Path(os.path.realpath(candidate))
                return None if {"site-packages", "dist-packages"} & set(real.parts) else real
    return None
