"""`f"{model(x)=}"` prints its own code, so an edit there would change the script's output."""

import ast
import re

from ..analysis import trees
from ..analysis.source import Source

PRINTED = "an f-string prints this code as it is written"


def is_printed(source: Source, start: int, end: int) -> bool:
    """Whether this span of the text is inside such a field."""
    for string in source.all(ast.JoinedStr):
        for label, field in zip(string.values, string.values[1:], strict=False):
            if isinstance(field, ast.FormattedValue) and _spells(label, field.value):
                first, last = source.span(field.value)
                if first <= start and end <= last:
                    return True
    return False


def _spells(label: ast.expr, value: ast.expr) -> bool:
    """The parser turns the field's code and its `=` into text before the field, and leaves no other trace."""
    text = label.value if isinstance(label, ast.Constant) else None
    if not isinstance(text, str) or not text.rstrip().endswith("="):
        return False
    return {node.id for node in trees.walk(value) if isinstance(node, ast.Name)} <= set(re.findall(r"\w+", text))
