"""Large packages that import a module only when one of its names is asked for, as transformers does.

Their `__init__.py` lists those imports under `if TYPE_CHECKING:`, where they never run.
"""

import ast
import functools
import itertools
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from autohalf_rules.analysis.source import Source, last_name

from .source_files import MAX_BYTES

SMALL_PACKAGE = 2_000_000  # bytes of source up to which all of a package's imports are simply followed

_DEFINED = re.compile(r"^(?:class |def |async def )?(\w+)(?: *[(:=\[])", re.MULTILINE)
_LISTED = re.compile(r"__all__ = \[([^\]]*)\]\s*\Z")
# What the rules look for in a model's code before they allow graphs, compiling, O3 or fused attention.
_SIGN_OF_A_HAZARD = re.compile(
    r"create_graph|retain_gra|register_hook|next_functions|get_gradient_edge|autograd\b|\.backward\("
    r"|cpp_extension|dlpack|cuda\.graph|make_graphed|share_memory"
)


class Import(NamedTuple):
    importer: str
    module: str  # as written, with its leading dots
    name: str  # what is taken from it
    bound: str
    line: int


class LazyPackages:
    """Holds such imports back until a file that has been read asks for a name that they bring."""

    def __init__(self, locate: Callable[[str, Path], Path | None]) -> None:
        self._locate = locate
        self._folders: list[Path] = []
        self._sources: dict[Path, Source] = {}
        self._asked: set[str] = set()
        self._exports: dict[Path, dict[str, list[Path]]] = {}
        self.waiting: dict[Import, dict[str, list[Path]]] = {}  # with the names that each brings, and their files

    def hold_back(self, path: Path, source: Source) -> set[ast.AST]:
        """Takes note of a file that has been read, and returns those of its imports that need not be followed yet."""
        self._sources[path] = source
        held = _for_type_checkers(source) if path.name == "__init__.py" else []
        if held and not self._is_inside(path):
            if _is_small(path.parent):
                held = []
            else:
                self._folders.append(path.parent)
        for statement in held:
            self.waiting |= {found: self._brought_by(found, path) for found in _imports(source, statement)}
        self._asked |= {alias.name for alias in source.all(ast.alias) if source.parent[alias] not in held}
        self._asked |= {attribute.attr for attribute in source.all(ast.Attribute)}
        has_star = any(alias.name == "*" and source.parent[alias] not in held for alias in source.all(ast.alias))
        self._asked |= source.names.keys() if has_star or held else set()
        return set(held)

    def due(self) -> list[Import]:
        users = [source for path, source in self._sources.items() if not self._is_inside(path)] if self.waiting else []
        self._asked.update(*(source.derived(_strings) for source in users))
        if not (due := [found for found, names in self.waiting.items() if not self._asked.isdisjoint(names)]):
            # A model that is picked as the script runs cannot be known, so those that could matter are all read.
            self._asked |= {name for name, files in self.choices().items() if any(map(self._shows_a_hazard, files))}
            due = [found for found, names in self.waiting.items() if not self._asked.isdisjoint(names)]
        for found in due:
            del self.waiting[found]
            self._asked.add(found.name)
        return due

    def choices(self) -> dict[str, list[Path]]:
        """The unread names that the script may pick by a computed one: from a table, as `AutoModel` does, or any."""
        users = [source for path, source in self._sources.items() if not self._is_inside(path)] if self.waiting else []
        unread = {name: files for names in self.waiting.values() for name, files in names.items()}
        if any(self._looks_names_up(source) for source in users):
            return unread
        used = {alias.name for source in users for alias in source.all(ast.alias)}
        used |= {attribute.attr for source in users for attribute in source.all(ast.Attribute)}
        makers = (
            s for path, s in self._sources.items() if self._is_inside(path) and not used.isdisjoint(_defined_in(s))
        )
        return {name: unread[name] for source in makers for name in source.derived(_strings) & unread.keys()}

    def _looks_names_up(self, source: Source) -> bool:
        packages = {folder.name for folder in self._folders}
        packages |= {alias.asname for alias in source.all(ast.alias) if alias.asname and alias.name in packages}
        for name in (name for package in packages for name in source.names.get(package, ())):
            match source.parent[name]:
                case ast.Call(ast.Name("getattr"), [_, ast.Constant(), *_]):
                    pass
                case ast.Attribute(_, attribute) if attribute != "__dict__":
                    pass
                case _:
                    return True
        return False

    def _is_inside(self, path: Path) -> bool:
        return any(map(path.is_relative_to, self._folders))

    @functools.cached_property
    def _shows_a_hazard(self) -> Callable[[Path], bool]:
        return functools.cache(lambda path: bool(_SIGN_OF_A_HAZARD.search(_text_of(path))))

    @functools.cached_property
    def _names_defined_in(self) -> Callable[[Path], frozenset[str]]:
        return functools.cache(lambda path: frozenset(_DEFINED.findall(_text_of(path))))

    def _brought_by(self, found: Import, importer: Path) -> dict[str, list[Path]]:
        target = self._locate(found.module, importer)
        if target is None:
            return {found.bound: []}
        if found.name != "*" and found.name in self._names_defined_in(target):
            return {found.bound: [target]}
        if found.name != "*":
            return {found.bound: self._exported_by(target).get(found.name, [target])}
        return {found.module.rpartition(".")[2]: [], **self._exported_by(target)}

    def _exported_by(self, path: Path) -> dict[str, list[Path]]:
        """Parsing thousands of modules would take minutes, so the names are taken from the text where that is safe."""
        if path not in self._exports:
            exports = self._exports.setdefault(path, {})
            text = _text_of(path)
            if listed := _LISTED.match(text, max(text.find("\n__all__") + 1, 0)):
                exports |= {name: [path] for name in re.findall(r"\w+", listed[1])}
            else:
                exports |= {name: [path] for name in _DEFINED.findall(text)}
            if (not listed or path.name == "__init__.py") and (source := _parsed(path, text)):
                for statement in _for_type_checkers(source) or source.all(ast.ImportFrom):
                    for found in _imports(source, statement):
                        exports |= self._brought_by(found, path)
        return self._exports[path]


def _for_type_checkers(source: Source) -> list[ast.ImportFrom]:
    def is_in_such_a_block(statement: ast.AST) -> bool:
        path = [statement, *source.ancestors(statement)]
        return any(
            isinstance(outer, ast.If) and last_name(outer.test) == "TYPE_CHECKING" and inner in outer.body
            for inner, outer in itertools.pairwise(path)
        )

    return list(filter(is_in_such_a_block, source.all(ast.ImportFrom))) if "TYPE_CHECKING" in source.text else []


def _imports(source: Source, statement: ast.ImportFrom) -> Iterator[Import]:
    module = "." * statement.level + (statement.module or "")
    return (Import(source.path, module, a.name, a.asname or a.name, statement.lineno) for a in statement.names)


def _is_small(folder: Path) -> bool:
    sizes = itertools.accumulate(path.lstat().st_size for path in folder.rglob("*.py"))
    return all(size <= SMALL_PACKAGE for size in sizes)


def _strings(source: Source) -> set[str]:
    """With the last part of a dotted name."""
    return {text.value.rpartition(".")[2] for text in source.all(ast.Constant) if isinstance(text.value, str)}


def _defined_in(source: Source) -> set[str]:
    return {statement.name for statement in source.tree.body if isinstance(statement, ast.ClassDef | ast.FunctionDef)}


def _text_of(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(MAX_BYTES)
    except OSError:
        return ""


def _parsed(path: Path, text: str) -> Source | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return Source(path.name, text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
