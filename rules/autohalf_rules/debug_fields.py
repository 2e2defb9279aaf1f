"""Keeps what `f"{call(x)=}"` prints when the call is edited, by writing it out as `f"call(x)={call(x)!r}"`."""

import ast
import functools
import re
from collections.abc import Callable, Iterator
from typing import TypeVar

from .analysis.source import Source

Edit = TypeVar("Edit")

_OPENING = re.compile(r"\{[\s(]*\Z")
_EQUALS = re.compile(r"([\s)]*)(=\s*)(?=[!:}])")
_LABELLED = re.compile(r"(=\s*)\{")
_AFTER_A_CALL = re.compile(r"!r(?=\})|(?=[!:])")
_QUOTE = re.compile(r"""[a-zA-Z]*("{3}|'{3}|"|')""")


def spelled_out(source: Source, edited: list[tuple[int, int]]) -> Iterator[tuple[int, int, str]]:
    """The replacements, as start, end and text, for each such field that holds one of the `edited` spans."""
    for field in source.all(ast.FormattedValue) if edited else ():
        start, end = source.span(field.value)
        equals = _EQUALS.match(source.text, end)
        opening = equals and _OPENING.search(source.text, max(source.text.rfind("{", 0, start), 0), start)
        if equals and opening and any(start <= first and last <= end for first, last in edited):
            label = source.text[opening.start() + 1 : equals.end()]
            yield opening.start(), opening.start(), _as_literal(source, source.parent[field], label)  # type: ignore[arg-type]
            yield equals.start(2), equals.end(), "!r" if source.text[equals.end()] == "}" else ""


def folded(
    source: Source, edited: list[tuple[int, int]], make: Callable[[int, int, Callable[[str], str]], Edit]
) -> Iterator[Edit]:
    """The way back, for the f-strings that hold one of the `edited` spans."""
    for string in source.all(ast.JoinedStr) if edited else ():
        start, end = source.span(string)
        is_outermost = not isinstance(source.parent[string], ast.FormattedValue)
        is_labelled = is_outermost and _LABELLED.search(source.text, start, end)
        if is_labelled and any(start < first and last <= end for first, last in edited):
            yield make(start, end, functools.partial(_fold, source, string))


def _fold(source: Source, string: ast.JoinedStr, text: str) -> str:
    for opening in reversed(list(_LABELLED.finditer(text))):
        before, rest = text[: opening.end() - 1], text[opening.end() :]
        for ending in _AFTER_A_CALL.finditer(rest):
            field = rest[: ending.start()] + opening[1]
            if before.endswith(label := _as_literal(source, string, field)):
                text = f"{before.removesuffix(label)}{{{field}{rest[ending.end() :]}"
                break
    return text


def _as_literal(source: Source, whole: ast.JoinedStr, label: str) -> str:
    string = _QUOTE.match(source.text, source.span(whole)[0])
    label = label.replace("{", "{{").replace("}", "}}")
    if string is None or "r" in string[0].lower():
        return label
    label = label.replace("\\", "\\\\").replace(source.newline, "\\n")
    return label.replace(string[1], "\\" + string[1])
