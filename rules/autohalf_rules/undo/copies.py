"""Tells the `non_blocking=True` that a rule added from the script's own, which looks the same."""

import ast
import re
from typing import NamedTuple

from ..analysis import Analysis
from ..analysis.source import Source
from ..catalog.transfers import non_blocking
from ..spellings import reminded

KIND, ADDED, OWN = "non_blocking=True", "added", "there before"


class History(NamedTuple):
    """The lines that `--write` has put into a file and taken out of it, over all its runs."""

    added: str
    removed: str

    def gain(self, pattern: str) -> int:
        return len(re.findall(pattern, self.added)) - len(re.findall(pattern, self.removed))


def copies(source: Source) -> list[ast.Call]:
    """The calls of `.to` and `.cuda`, whose number and order no conversion changes."""
    return [call for call in source.all(ast.Call) if getattr(call.func, "attr", None) in ("to", "cuda")]


def without_waiting(source: Source) -> list[ast.Call]:
    """Those that end as the rule leaves them."""
    if KIND not in source.text:
        return []
    ending = (call for call in copies(source) if call.keywords and len(call.args) < 2)
    return [call for call in ending if source.text[slice(*source.span(call.keywords[-1]))] == KIND]  # type: ignore[arg-type]


def seems_ours(analysis: Analysis, source: Source, call: ast.Call) -> bool:
    return not source.is_ignored(non_blocking.RULE.name, call) and non_blocking.would_edit(analysis, source, call)


def ours(analysis: Analysis, source: Source, history: History | None = None) -> list[ast.Call]:
    """When unsure, a keyword counts as the user's."""
    calls, listed = without_waiting(source), reminded(source, KIND)
    if len(listed) == len(calls):
        return [call for call, origin in zip(calls, listed, strict=True) if origin == ADDED]
    is_edited = listed == [ADDED] or (not listed and source.imports_runtime)
    likely = [call for call in calls if is_edited and seems_ours(analysis, source, call)]
    if listed == [OWN] or history is None or history.gain(r"import autohalf|# For autohalf undo") <= 0:
        return likely
    certain = [call for call in calls if history.gain(_pattern(source, call)) > 0]
    rest = [call for call in likely if call not in certain]  # the user may have renamed what they copy
    return certain + rest if len(certain) + len(rest) <= history.gain(KIND) else certain


def _pattern(source: Source, call: ast.Call) -> str:
    """With or without `async_copy` around the tensor."""
    owner = call.func.value  # type: ignore[attr-defined]
    start, end = source.span(non_blocking.without_wrappers(source, owner))
    rest = source.text[source.span(owner)[1] : source.span(call)[1]]
    return rf"\b{re.escape(source.text[start:end])}\)?{re.escape(rest)}"
