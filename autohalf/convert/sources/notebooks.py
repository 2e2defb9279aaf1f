"""A notebook as one Python text, and the way back, which changes no byte outside the edited cells' sources."""

import ast
import bisect
import itertools
import json
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...common.errors import UnusableInput

# Both are names, and so statements, which no edit reaches across.
CELL_END, MAGIC = "__autohalf_cell__", "__autohalf_magic_{}__"
_MAGIC_NAME = re.compile(MAGIC.format(r"(\d+)") + r"(?:; ([\w, .]+=[ \t]*)?)?")
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_MAGIC_LINE = re.compile(
    r"([ \t]*)((?:[\w, .]+=\s*)?[%!].*|\?.*|[\w.]+\?\??\s*|(?:pip|conda|cd|ls) .*|from __future__ .*)"
)
_TIMED = re.compile(r"([\w, .]+=[ \t]*)?%time +(?=\S)")
# Alone in a cell, these need no percent sign. Some, such as `cd /data/images`, would also pass for Python.
_AUTOMAGIC = re.compile(
    r"(?:pwd|ls|ll|cd|env|set_env|run|cat|cp|mv|rm|mkdir|pip|conda|whos?|history|clear|matplotlib|load_ext|autoreload)"
    r"(?: +(?![-+*/%&|^@:]*=|[,(\[])[^()\r\n]*)?"
)
_WITH_PYTHON_BODY = ("%%time", "%%capture", "%%prun")
_SPACE = re.compile(r"[ \t\r\n]*")


class Cell(NamedTuple):
    number: int  # among all cells, from 1
    source: str
    span: tuple[int, int]  # of its source in the file


class Notebook:
    def __init__(self, text: str, name: str) -> None:
        self.raw = text
        self.magics: list[str] = []
        self.timed: dict[int, str] = {}  # by the number of a `%time`: the assignment before it, such as `x = `
        self.awaiting: dict[int, str] = {}  # by the number of a hidden cell that uses `await`: its Python
        self.unread: dict[int, str] = {}  # by the number of a cell that is left alone: why
        try:
            self.cells = list(_code_cells(text))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise UnusableInput(f"{name} is not a Python notebook in format 4: {error}") from error
        if any("__autohalf_" in cell.source for cell in self.cells):
            raise UnusableInput(f"{name} uses a name that starts with __autohalf_, which is reserved")
        parts = [f"{self._as_python(cell)}\n{CELL_END}\n" for cell in self.cells]
        self.python = "".join(parts)
        self._starts = [0, *itertools.accumulate(len(_LINE.findall(part)) for part in parts)]

    def _hidden(self, text: str) -> str:
        self.magics.append(text)
        return MAGIC.format(len(self.magics) - 1)

    def _as_python(self, cell: Cell) -> str:
        """Only a line that Python rejects is a magic: `% 2` may continue a formula."""
        lines = _dedented(cell.source)
        first = next((index for index, line in enumerate(lines) if line.strip()), 0)
        is_foreign = cell.source.lstrip().startswith("%%") and lines[first].split()[0] not in _WITH_PYTHON_BODY
        if _AUTOMAGIC.fullmatch(bare := cell.source.strip()) and lines[first].startswith(bare):
            lines[first] = lines[first].replace(bare, self._hidden(bare), 1)
        while not is_foreign and (index := _first_error("".join(lines), ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)) is not None:
            magic = _MAGIC_LINE.fullmatch(lines[index].rstrip("\r\n")) if 0 <= index < len(lines) else None
            if not magic or "__autohalf_" in lines[index]:
                self.unread[cell.number] = "this cell is not valid Python"
                is_foreign = True
            elif (timed := _TIMED.match(magic[2])) and _first_error(
                f"{timed[1] or ''}{magic[2][timed.end() :]}"
            ) is None:
                self.timed[len(self.magics)] = target = timed[1] or ""
                rest = lines[index][magic.start(2) + timed.end() :]
                lines[index] = f"{magic[1]}{self._hidden(timed[0])}; {target}{rest}"
            else:
                last = next(n for n in itertools.count(index) if n + 1 == len(lines) or not lines[n].endswith("\\\n"))
                whole = "".join(lines[index : last + 1])[magic.start(2) :]
                hidden = whole.rstrip("\r\n")
                lines[index : last + 1] = [magic[1] + self._hidden(hidden) + whole[len(hidden) :]]
        python = "".join(lines)
        if not is_foreign and _first_error(python) is not None:
            self.unread[cell.number] = "this cell uses await outside a function"
            self.awaiting[len(self.magics)], is_foreign = python, True
        return self._hidden("".join(_dedented(cell.source))) if is_foreign else python

    def place(self, line: int) -> tuple[int, int]:
        """The cell's number and the line in it, for a line of `python`."""
        index = max(0, min(bisect.bisect_left(self._starts, line), len(self.cells)) - 1)
        return self.cells[index].number, line - self._starts[index]

    def sources(self, python: str) -> list[str]:
        """The cells of an edited `python`."""
        parts = re.split(f"\n{CELL_END}(?:\n|$)", python)[: len(self.cells)]
        restored = (_MAGIC_NAME.sub(self._restored, part) for part in parts)
        return [_indented_as(cell.source, source) for cell, source in zip(self.cells, restored, strict=False)]

    def _restored(self, match: re.Match) -> str:
        number, target = int(match[1]), match[2] or ""
        if own_target := self.timed.get(number):
            return target and target + self.magics[number].removeprefix(own_target)
        return self.magics[number] + target

    def with_python(self, python: str) -> str:
        text = self.raw
        for cell, source in reversed(list(zip(self.cells, self.sources(python), strict=True))):
            if source != cell.source:
                start, end = cell.span
                text = text[:start] + _in_the_style_of(text[start:end], source, self.raw.isascii()) + text[end:]
        return text


def _indent_of(source: str) -> str:
    first = next((line for line in _LINE.findall(source) if line.strip()), "")
    indent = first[: len(first) - len(first.lstrip(" \t"))]
    return indent if indent and _first_error(source, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT) is not None else ""


def _dedented(source: str) -> list[str]:
    """IPython takes the first line's indent off all lines."""
    indent = _indent_of(source)
    return [line.removeprefix(indent) if line.strip() else line for line in _LINE.findall(source)]


def _indented_as(original: str, source: str) -> str:
    if not (indent := _indent_of(original)):
        return source
    if source == "".join(lines := _dedented(original)):
        return original
    kept = dict(zip(lines, _LINE.findall(original), strict=True))
    return "".join(kept.get(line) or (indent + line if line.strip() else line) for line in _LINE.findall(source))


def _first_error(code: str, flags: int = 0) -> int | None:
    """The index of its line. The code is read as it would be after other cells."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compile(f"pass\n{code}\n{CELL_END}\n", "cell", "exec", flags, dont_inherit=True)
    except SyntaxError as error:
        return (error.lineno or 0) - 2
    except (ValueError, RecursionError, MemoryError):
        return -1
    return -1 if code.rstrip().endswith("\\") and "#" not in code.rstrip().splitlines()[-1] else None


def _code_cells(text: str) -> Iterator[Cell]:
    whole = json.loads(text)
    language = (whole.get("metadata") or {}).get("kernelspec", {}).get("language", "python")
    if whole["nbformat"] != 4 or "python" not in language.lower() or not isinstance(whole["cells"], list):
        raise ValueError(f"it has format {whole['nbformat']}, and the language {language}")
    cells_at = dict(_members(text, 0))["cells"][0]
    for (number, (start, _)), cell in zip(_members(text, cells_at), whole["cells"], strict=True):
        if cell["cell_type"] == "code":
            yield Cell(number + 1, "".join(cell["source"]), dict(_members(text, start))["source"])


def _members(text: str, at: int) -> Iterator[tuple[Any, tuple[int, int]]]:
    """The keys of the object or the indices of the array at this place of valid JSON, with their values' spans."""

    def skip(position: int) -> int:
        return _SPACE.match(text, position).end()  # type: ignore[union-attr]

    decode, at = json.JSONDecoder().raw_decode, skip(at)
    is_object, key = text[at] == "{", None
    for index in itertools.count():
        if text[at] in "]}" or text[at := skip(at + 1)] in "]}":
            return
        if is_object:
            key, at = decode(text, at)
            at = skip(skip(at) + 1)
        end = decode(text, at)[1]
        yield key if is_object else index, (at, end)
        at = skip(end)


def _in_the_style_of(old: str, source: str, only_ascii: bool) -> str:
    def literal(text: str) -> str:
        return json.dumps(text, ensure_ascii=only_ascii or bool(re.search("[\ud800-\udfff]", text)))

    if not old.startswith("["):
        return literal(source)
    inside = old[1:-1]
    opening, closing = inside[: len(inside) - len(inside.lstrip())], inside[len(inside.rstrip()) :]
    # A line that stays keeps its own escapes.
    spelled = {json.loads(old[start:end]): old[start:end] for _, (start, end) in _members(old, 0)}
    items = [spelled.get(line) or literal(line) for line in _LINE.findall(source)]
    return f"[{opening}{f',{opening or chr(32)}'.join(items)}{closing}]"
