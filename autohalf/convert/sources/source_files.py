"""Reads one Python file exactly, or says why it cannot be converted."""

import ast
import codecs
import io
import itertools
import re
import tokenize
import warnings
from dataclasses import dataclass
from pathlib import Path

from autohalf_rules.analysis import trees

from ...common.errors import UnusableInput
from .notebooks import Notebook

MAX_BYTES, MAX_NOTEBOOK_BYTES = 2_000_000, 200_000_000
MAX_DEPTH = 1000  # levels of the syntax tree: a chain of `elif`s or of `+` counts one each

_PYTHON_2 = re.compile(
    r"""^\s*(print\s+[^\s(=]|exec\s+["'\w]|except\s+[\w.]+\s*,\s*\w+\s*:|raise\s+\w+\s*,)|\bur["']|<>|`.+`|\b\d+L\b"""
)


@dataclass(frozen=True)
class SourceFile:
    path: Path
    name: str  # relative to the current folder, as the diff and the notes show it
    data: bytes
    encoding: str
    text: str  # with its own line ends
    tree: ast.Module | None  # a project hands it on to its analysis
    notebook: Notebook | None = None  # then `text` is its code

    def encoded(self, text: str) -> bytes:
        """The file with this in place of `text`."""
        return (self.notebook.with_python(text) if self.notebook else text).encode(self.encoding)


def read_source(path: Path, name: str) -> SourceFile:
    try:
        if not path.is_file():
            raise UnusableInput(f"{name} is not a file" if path.exists() else f"{name} does not exist")
        _check_size(name, path.stat().st_size, MAX_NOTEBOOK_BYTES if path.suffix == ".ipynb" else MAX_BYTES)
        data = path.read_bytes()
    except OSError as error:
        raise UnusableInput(f"{name} cannot be read: {error.strerror}") from error
    if path.suffix == ".ipynb":
        return _read_notebook(path, name, data)
    encoding, text = _decode(data, name)
    return SourceFile(path, name, data, encoding, text, _parse(text, name))


def _check_size(name: str, size: int, limit: int) -> None:
    if size > limit:
        raise UnusableInput(f"{name} is too large: {size / 1e6:.1f} MB, and the limit is {limit // 10**6} MB")


def _read_notebook(path: Path, name: str, data: bytes) -> SourceFile:
    encoding = "utf-8-sig" if data.startswith(codecs.BOM_UTF8) else "utf-8"
    try:
        notebook = Notebook(data.decode(encoding), name)
    except UnicodeDecodeError as error:
        raise UnusableInput(f"{name} is not a notebook: it is not UTF-8") from error
    _check_size(f"the code of {name}", len(notebook.python), MAX_BYTES)
    return SourceFile(path, name, data, encoding, notebook.python, _parse(notebook.python, name), notebook)


def _decode(data: bytes, name: str) -> tuple[str, str]:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        raise UnusableInput(f"{name} is saved as UTF-16 or UTF-32, which Python cannot run; save it as UTF-8")
    if b"\0" in data:
        raise UnusableInput(f"{name} is not Python source: it is binary, or saved as UTF-16")
    try:
        encoding, _ = tokenize.detect_encoding(io.BytesIO(data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")).readline)
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UnusableInput(
            f"{name}:{line}: not valid {error.encoding}; save it as UTF-8 or declare its encoding"
        ) from error
    except (SyntaxError, LookupError) as error:
        raise UnusableInput(f"{name}: {error}; save it as UTF-8 or declare its encoding") from error
    if text.encode(encoding) != data:
        raise UnusableInput(f"{name} would not keep its bytes when written back as {encoding}; save it as UTF-8")
    return encoding, text


def _parse(text: str, name: str) -> ast.Module:
    too_deep = UnusableInput(f"{name} is nested too deeply: the limit is {MAX_DEPTH} levels, or Python's own")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text, name)
            if _is_too_deep(tree, text):
                raise too_deep
            compile(text, name, "exec", dont_inherit=True)
    except (RecursionError, MemoryError) as error:
        raise too_deep from error
    except SyntaxError as error:
        if "too many" in error.msg and ("nested" in error.msg or "levels" in error.msg):
            raise too_deep from error
        if "Missing parentheses" in error.msg or _PYTHON_2.search(error.text or ""):
            raise UnusableInput(
                f"{name}:{error.lineno}: this looks like Python 2; port it to Python 3 first"
            ) from error
        raise UnusableInput(f"{name}:{error.lineno}: syntax error: {error.msg}") from error
    return tree


def _is_too_deep(tree: ast.AST, text: str) -> bool:
    """A node with n characters has fewer than 2n levels, so short ones need not be entered."""
    starts = [0, *itertools.accumulate(map(len, text.encode().splitlines(keepends=True)))]

    def may_reach(node: ast.AST, levels: int) -> bool:
        first, last = getattr(node, "lineno", None), getattr(node, "end_lineno", None)
        has_span = first and last and last < len(starts) and not getattr(node, "decorator_list", None)
        return not has_span or 2 * (starts[last] - starts[first - 1]) >= levels  # type: ignore[index, operator]

    level = [tree]
    for remaining in range(MAX_DEPTH, 0, -1):
        if not (level := [child for node in level if may_reach(node, remaining) for child in trees.children(node)]):
            return False
    return True
