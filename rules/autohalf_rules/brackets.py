"""Whether an expression needs brackets in the place of another."""

import ast
import contextlib
import copy
import io
import tokenize
from typing import Any

from .analysis.source import Source

ATOMS = (ast.Name, ast.Attribute, ast.Call, ast.Subscript)
_SLOT = "__autohalf_slot__"


def binds_too_loosely(source: Source, place: ast.expr, value: ast.expr) -> bool:
    if isinstance(value, ATOMS) or _is_alone_in_brackets(source, place):
        return False
    user = source.parent[place]
    if isinstance(value, ast.NamedExpr | ast.Yield | ast.YieldFrom):
        return True
    if not isinstance(user, ast.expr):
        return isinstance(user, ast.comprehension) and isinstance(value, ast.IfExp | ast.Lambda)
    written = ast.unparse(_with_child(user, place, ast.Name(_SLOT))).replace(_SLOT, ast.unparse(value))
    try:
        parsed: Any = ast.parse(f"[{written}]", mode="eval").body
        return ast.dump(parsed.elts[0]) != ast.dump(_with_child(user, place, value))
    except SyntaxError:
        return True


def _with_child(user: ast.expr, old: ast.expr, new: ast.expr) -> ast.expr:
    changed = copy.copy(user)
    for field, value in ast.iter_fields(user):
        if isinstance(value, list):
            setattr(changed, field, [new if item is old else item for item in value])
        elif value is old:
            setattr(changed, field, new)
    return changed


def _is_alone_in_brackets(source: Source, node: ast.expr) -> bool:
    start, end = source.span(node)
    before, after = source.text[max(start - 200, 0) : start].rstrip(), source.text[end : end + 200].lstrip()
    return before.endswith("(") and after.startswith(")")


def able_to_span_lines(source: Source, place: ast.expr, text: str) -> str:
    """`text`, in brackets if its line breaks would end the statement there."""
    if "\n" in text or "\r" in text:
        try:
            ast.parse(text, mode="eval")
        except SyntaxError:
            return text if _is_inside_brackets(source, place) else f"({text})"
    return text


def _is_inside_brackets(source: Source, node: ast.expr) -> bool:
    start = source.span(node)[0]
    opening = source.text[min(source.span(source.statement_of(node))[0], start) : start]
    depth = 0
    with contextlib.suppress(tokenize.TokenError, SyntaxError):  # the text stops in the middle of its statement
        for token in tokenize.generate_tokens(io.StringIO(opening, newline=None).readline):
            depth += (token.string in ("(", "[", "{")) - (token.string in (")", "]", "}"))
    return depth > 0
