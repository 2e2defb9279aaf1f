"""How a call was written before it became one of ours.

Most calls have one usual spelling. For any other, the converted file holds a reminder:

    # For autohalf undo: clip_grad_norm_ was torch.nn.utils.clip_grad_norm_

Where a file's calls of one kind differ, the reminder lists them all, in order and divided by bars.
"""

import ast
import re
from collections import Counter

from .analysis.project import Project
from .analysis.source import REMINDER, Source
from .constructs import FUNCTIONS

USUAL_ZEROING = "zero_grad(set_to_none=False)"
_ESCAPES = {"\\": "\\x5c", "|": "\\x7c", "\n": "\\x0a", "\r": "\\x0d", "\f": "\\x0c"}


def reminder_line(kind: str, spellings: list[str]) -> str:
    listed = spellings if len(set(spellings)) > 1 else spellings[:1]
    return f"{REMINDER}{kind} was {' | '.join(text.translate(str.maketrans(_ESCAPES)) for text in listed)}"


def reminded(source: Source, kind: str) -> list[str]:
    listed = source.reminders[kind][1].split(" | ") if kind in source.reminders else []
    return [re.sub(r"\\x([0-9a-f]{2})", lambda match: chr(int(match[1], 16)), text) for text in listed]


def usual_spelling(project: Project, source: Source, kind: str) -> str | None:
    """Of a function, the shortest name that the file's imports give it."""
    if kind not in FUNCTIONS:
        return USUAL_ZEROING
    wanted, imports = FUNCTIONS[kind], project.imports_of(source).items()
    names = (name + wanted[len(full) :] for name, full in imports if f"{wanted}.".startswith(f"{full}."))
    return min(names, key=len, default=None)


def earlier_spelling(project: Project, source: Source, call: ast.AST, kind: str) -> str | None:
    """For a call of `autohalf.KIND`. None if nothing in the file names torch's function."""
    if listed := reminded(source, kind):
        ours = (
            [c for c in source.all(ast.Call) if project.is_call_to(source, c, f"autohalf.{kind}")] if listed[1:] else []
        )
        is_aligned = len(ours) == len(listed) and call in ours
        spelling = listed[ours.index(call)] if is_aligned else Counter(listed).most_common(1)[0][0]  # type: ignore[arg-type]
        if _still_fits(project, source, kind, spelling):
            return spelling
    return usual_spelling(project, source, kind)


def _still_fits(project: Project, source: Source, kind: str, spelling: str) -> bool:
    """A linter may have removed the import that it needs, and anyone may have edited the comment."""
    try:
        node = ast.parse(f"({spelling})", mode="eval").body
    except (SyntaxError, ValueError):
        return False
    if kind not in FUNCTIONS:
        return spelling.startswith("zero_grad") and ast.unparse(node) in (USUAL_ZEROING, "zero_grad(False)")
    while isinstance(node, ast.Attribute):
        node = node.value
    if not isinstance(node, ast.Name):
        return False
    imported = {alias.asname or alias.name.partition(".")[0] for alias in source.all(ast.alias)}
    return bool(imported & {node.id, "*"}) or any(isinstance(n.ctx, ast.Store) for n in source.names.get(node.id, []))
