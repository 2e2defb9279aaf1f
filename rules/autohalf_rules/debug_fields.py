"""Keeps what `f"{call(x)=}"` prints when the call is edited, by writing it out as `f"call(x)={call(x)!r}"`."""

import ast
import re
from collections.abc import Iterator

from .analysis.source import Source

_OPENING = re.compile(r"\{[\s(]*\Z")
_EQUALS = re.compile(r"([\s)]*)(=\s*)(?=[!:}])")
_QUOTE = re.compile(r"""[a-zA-Z]*("{3}|'{3}|"|')""")


def spelled_out(source: Source, edited: list[tuple[int, int]]) -> Iterator[tuple[int, int, str]]:
    """The replacements, as start, end and text, for each such field that holds one of the `edited` spans."""
    for field in source.all(ast.FormattedValue) if edited else ():
        start, end = source.span(field.value)
        equals = _EQUALS.match(source.text, end)
        opening = equals and _OPENING.search(source.text, max(source.text.rfind("{", 0, start), 0), start)
        if equals and opening and any(start <= first and last <= end for first, last in edited):
            label = source.text[opening.start() + 1 : equals.end()]
            yield opening.start(), opening.start(), _as_literal(source, field, label)
            yield equals.start(2), equals.end(), "!r" if source.text[equals.end()] == "}" else ""


def _as_literal(source: Source, field: ast.FormattedValue, label: str) -> str:
    string = _QUOTE.match(source.text, source.span(source.parent[field])[0])  # type: ignore[arg-type]
    label = label.replace("{", "{{").replace("}", "}}")
    if string is None or "r" in string[0].lower():
        return label
    label = label.replace("\\", "\\\\").replace(source.newline, "\\n")
    return label.replace(string[1], "\\" + string[1])
