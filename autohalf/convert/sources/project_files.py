"""Collects a script and the local files that it imports."""

import ast
import collections
import dataclasses
import glob
import itertools
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from autohalf_rules import Note
from autohalf_rules.analysis.project import DYNAMIC
from autohalf_rules.analysis.source import Source

from ...common.errors import UnusableInput
from .dynamic_imports import computed_modules, configured_modules
from .lazy_packages import LazyPackages
from .source_files import MAX_BYTES, SourceFile, read_source

MAX_FILES, MAX_PROJECT_BYTES = 5_000, 16_000_000

# A copy of a framework in the project is still the framework, and is not edited.
_LIBRARIES = (
    "autohalf", "autohalf_rules", "autohalf_kernels", "torch", "torchvision", "apex", "accelerate", "deepspeed",
    "lightning", "pytorch_lightning",
)  # fmt: skip


@dataclass
class ProjectFiles:
    root: Path  # nothing outside it is read or edited
    entry: str
    command: list[str]  # what follows `python`
    files: dict[str, SourceFile] = field(default_factory=dict)
    parsed: dict[str, Source] = field(default_factory=dict)  # until an analysis takes them over
    links: dict[tuple[str, str], str] = field(default_factory=dict)
    packages: set[str] = field(default_factory=set)  # imported from elsewhere
    followed: set[tuple[str, int]] = field(default_factory=set)  # the imports by a computed name that led to files
    notes: list[Note] = field(default_factory=list)
    first_on_path: Path = field(default_factory=Path.cwd)  # what Python puts before the installed packages
    leaving_link: str | None = None  # the script's name as given, if a symbolic link takes it out of the current folder


def load_project(script: str, *, is_module: bool = False, also: Sequence[str] = ()) -> ProjectFiles:
    """`also` are files, folders or patterns that the script loads in a way that cannot be seen."""
    here = Path.cwd()
    listed = [Path(os.path.realpath(entry)) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    path = _main_of(script, [here, *listed, here / "src"]) if is_module else Path(os.path.realpath(script))
    first = read_source(path, _name(path) if path.is_file() else script)
    if is_installed(path):
        raise UnusableInput(f"{first.name} belongs to an installed package, which autohalf does not edit")
    root = here if path.is_relative_to(here) else path.parent
    project = ProjectFiles(root, first.name, ["-m", script] if is_module else [first.name], {first.name: first})
    project.first_on_path = here if is_module else path.parent
    if root != here and (Path(os.path.abspath(script)).is_relative_to(here) or os.path.islink(script)):
        project.leaving_link = script
    above = [folder for folder in path.parents if folder.is_relative_to(root)]
    loader = _Loader(
        project,
        list(
            dict.fromkeys([*[path.parent] * (not is_module), *listed, *above[:: -1 if is_module else 1], root / "src"])
        ),
    )
    loader.add(path, first.name)
    for named in (file for pattern in also for file in _named_files(pattern, root)):
        loader.add(named, name := _name(named))
        project.links[first.name, f"{DYNAMIC}{name}"] = name
    for package in itertools.accumulate(script.split(".")[:-1], lambda a, b: f"{a}.{b}") if is_module else ():
        loader.follow(first, package, 1)
    loader.follow_imports()
    if project.packages & {"hydra", "lightning.pytorch.cli", "pytorch_lightning.cli"}:
        for module in sorted(configured_modules(root)):
            loader.follow(first, module, 1, is_dynamic=True)
        loader.follow_imports()
    project.notes += loader.notes_on_choices()
    return project


def locate_module(project: ProjectFiles, module: str) -> Path | None:
    return _locate(module, project.root / "_", [project.root, project.root / "src"])


def directly_imported(project: ProjectFiles, path: Path) -> set[str]:
    """The names of a file, which need not be among the project's, and of the local files that it imports."""
    script = read_source(path, _name(path))
    modules = _imported_modules(Source(script.name, script.text, script.tree))
    found = (_locate(module, path, [project.root, project.root / "src"]) for module, _ in modules)
    return {_name(file) for file in (path, *found) if file}


class _Loader:
    """Files are counted when they are found and read later, so that a project past the limits is refused early."""

    def __init__(self, project: ProjectFiles, search_path: list[Path]) -> None:
        self._project, self._search_path = project, search_path
        self._found: set[str] = set()
        self._bytes = 0
        self._unread: collections.deque[tuple[Path, str, str | None, int]] = collections.deque()
        self._located: dict[tuple[str, Path], tuple[Path, str] | None] = {}
        self._lazy = LazyPackages(lambda module, importer: (self._locate(module, importer) or [None])[0])

    def add(self, path: Path, name: str, importer: str | None = None, line: int = 1) -> None:
        """A file without an `importer` was named by the user, so it has to be readable."""
        if name in self._found:
            return
        self._found.add(name)
        self._unread.append((path, name, importer, line))
        if path.is_relative_to(self._project.root) and (size := path.stat().st_size) <= MAX_BYTES:
            self._bytes += size
        if self._bytes > MAX_PROJECT_BYTES or len(self._found) > MAX_FILES:
            folders = collections.Counter(found.rpartition("/")[0].partition("/")[0] or "." for found in self._found)
            raise UnusableInput(
                f"{self._project.entry} reaches too much code: the limits are {MAX_FILES:,} files and "
                f"{MAX_PROJECT_BYTES // 10**6} MB, and most files are in {folders.most_common(1)[0][0]}/. "
                "A library that is installed, or that lies outside the current folder, is not read"
            )

    def follow_imports(self) -> None:
        while self._unread:
            while self._unread:
                if file := self._read(*self._unread.popleft()):
                    self._follow_imports_of(file)
            while not self._unread and (due := self._lazy.due()):
                for found in due:
                    for module in _modules_loaded(found.module, found.name):
                        self.follow(self._project.files[found.importer], module, found.line)

    def notes_on_choices(self) -> list[Note]:
        choices = self._lazy.choices()
        first = next(
            (found for found, names in self._lazy.waiting.items() if not choices.keys().isdisjoint(names)), None
        )
        if first is None:
            return []
        message = (
            f"left alone: the script may pick {min(choices)} or {len(choices) - 1:,} other names of this package as it "
            "runs. Their files show no work on gradients or raw memory, and are not analysed; --include names yours"
        )
        return [Note("imports", first.importer, first.line, False, message)]

    def _read(self, path: Path, name: str, importer: str | None, line: int) -> SourceFile | None:
        project = self._project
        try:
            if not path.is_relative_to(project.root):
                raise UnusableInput(f"{name} is outside the current folder")
            file = project.files.get(name) or read_source(path, name)
        except UnusableInput as problem:
            if importer is None:
                raise
            project.notes.append(Note("imports", importer, line, False, f"left alone: {problem}"))
            return None
        project.parsed[name] = Source(name, file.text, file.tree)
        project.files[name] = dataclasses.replace(file, tree=None)
        return file

    def _follow_imports_of(self, importer: SourceFile) -> None:
        source = self._project.parsed[importer.name]
        for module, line in _imported_modules(source, self._lazy.hold_back(importer.path, source)):
            self.follow(importer, module, line)
        for pattern, line in computed_modules(source) if "import_" in importer.text else ():
            for module in self._matching(pattern, importer.path):
                if self.follow(importer, module, line, is_dynamic=True):
                    self._project.followed.add((importer.name, line))

    def _locate(self, module: str, importer: Path) -> tuple[Path, str] | None:
        if (key := (module, importer.parent)) not in self._located:
            found = None if module.partition(".")[0] in _LIBRARIES else _locate(module, importer, self._search_path)
            self._located[key] = (found, _name(found)) if found else None
        return self._located[key]

    def _matching(self, pattern: str, importer: Path) -> list[str]:
        dotted = pattern.lstrip(".")
        for folder in [importer.parent] if dotted != pattern else self._search_path:
            if found := sorted(folder.glob(f"{dotted.replace('.', '/')}.py")):
                names = (".".join(path.relative_to(folder).with_suffix("").parts) for path in found)
                return ["." * (dotted != pattern) + name for name in names]
        return []

    def follow(self, importer: SourceFile, module: str, line: int, *, is_dynamic: bool = False) -> bool:
        project = self._project
        if (found := self._locate(module, importer.path)) is None:
            if not module.startswith((".", "autohalf")) and ("." not in module or module.endswith(".cli")):
                project.packages.add(module)
            return False
        path, name = found
        self.add(path, name, importer.name, line)
        project.links[importer.name, f"{DYNAMIC}{name}" if is_dynamic else module] = name
        return True


def _main_of(module: str, search_path: list[Path]) -> Path:
    is_name = all(part.isidentifier() for part in module.split("."))
    found = is_name and (
        _locate(f"{module}.__main__", Path.cwd() / "_", search_path) or _locate(module, Path.cwd() / "_", search_path)
    )
    if not found or found.name == "__init__.py" or not found.is_relative_to(Path.cwd()):
        raise UnusableInput(f"no module {module} that `python -m` could run is in the current folder or in src/")
    return found


def _named_files(pattern: str, root: Path) -> list[Path]:
    matches = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))
    paths = [Path(os.path.realpath(match)) for match in matches]
    files = [file.resolve() for path in paths for file in (sorted(path.rglob("*.py")) if path.is_dir() else [path])]
    if not files:
        raise UnusableInput(f"--include {pattern} names no Python file")
    if outside := next((file for file in files if not file.is_relative_to(root) or is_installed(file)), None):
        raise UnusableInput(f"{_name(outside)} is outside the project, or belongs to an installed package")
    return files


def is_installed(path: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & set(path.parts))


def _name(path: Path) -> str:
    return Path(os.path.relpath(path)).as_posix()


def _imported_modules(source: Source, skipped: Collection[ast.AST] = ()) -> Iterator[tuple[str, int]]:
    for alias in source.all(ast.alias):
        if isinstance(statement := source.parent[alias], ast.Import):
            yield from ((module, statement.lineno) for module in _modules_loaded("", alias.name))
        elif isinstance(statement, ast.ImportFrom) and statement not in skipped:
            package = "." * statement.level + (statement.module or "")
            yield from ((module, statement.lineno) for module in _modules_loaded(package, alias.name))


def _modules_loaded(package: str, name: str) -> list[str]:
    """Each module that importing `name` from the package may load, with the packages above it."""
    dots = package[: len(package) - len(package.lstrip("."))]
    parts = f"{package}.{name}".removesuffix("*").strip(".").split(".")
    return [dots + ".".join(parts[:n]) for n in range(not dots, len(parts) + 1)]


def _locate(module: str, importer: Path, search_path: list[Path]) -> Path | None:
    dotted = module.lstrip(".")
    level = len(module) - len(dotted)
    # The importer's own folder comes last: scripts often put such a folder on sys.path.
    for folder in list(importer.parents)[level - 1 : level] if level else [*search_path, importer.parent]:
        base = os.path.join(folder, *dotted.split("."))  # pathlib would take longer than the look-up
        for candidate in (os.path.join(base, "__init__.py"), *([f"{base}.py"] if dotted else [])):
            if os.path.isfile(candidate):
                real = Path(os.path.realpath(candidate))
                return None if is_installed(real) else real
    return None
