"""Writes the reminders that let `undo` restore a file to the byte. Most files need none."""

import ast
from collections.abc import Iterator

from .. import edits, header
from ..analysis import Analysis
from ..analysis.source import Source
from ..constructs import FUNCTIONS
from ..spellings import earlier_spelling, reminder_line, usual_spelling
from . import copies

_OTHER_NAMES = {"clip_grad_norm_": ["torch.nn.utils.clip_grad.clip_grad_norm_"]}


def reminder_edits(before: Analysis, after: Analysis, path: str) -> Iterator[edits.Edit]:
    old, new = before.project.sources[path], after.project.sources[path]
    if old is new:
        return
    found = {kind: _unusual_spellings(before, after, path, kind) for kind in (*FUNCTIONS, "zero_grad")}
    found[copies.KIND] = _origins_of_keywords(before, after, path)
    wanted = [reminder_line(kind, spellings) for kind, spellings in found.items() if spellings]
    present = [number for number, _ in new.reminders.values()]
    if wanted == [new.lines[n - 1].rstrip("\r\n") for n in present] and old.imports_runtime == new.imports_runtime:
        return
    yield from (edits.remove_lines(new, number, number) for number in present)
    if wanted:
        yield header.above_our_import(after, new, wanted)


def _unusual_spellings(before: Analysis, after: Analysis, path: str, kind: str) -> list[str]:
    old, new = before.project.sources[path], after.project.sources[path]
    if f"{new.runtime_alias}.{kind}" not in new.text:
        return []
    pairs = zip(_calls(before, old, kind), _calls(after, new, kind), strict=False)
    found = [_spelling(before, old, was, kind) for was, now in pairs if _is_ours(after, new, now, kind)]
    return found if set(found) - {usual_spelling(after.project, new, kind), ""} else []


def _is_ours(analysis: Analysis, source: Source, call: ast.Call, kind: str) -> bool:
    return analysis.project.is_call_to(source, call, f"autohalf.{kind}")


def _calls(analysis: Analysis, source: Source, kind: str) -> list[ast.Call]:
    """Converted or not."""
    if kind not in FUNCTIONS:
        return [call for call in source.all(ast.Call) if getattr(call.func, "attr", None) == kind]
    names = FUNCTIONS[kind], f"autohalf.{kind}", *_OTHER_NAMES.get(kind, ())
    return [call for call in source.all(ast.Call) if analysis.project.is_call_to(source, call, *names)]


def _spelling(analysis: Analysis, source: Source, call: ast.Call, kind: str) -> str:
    if _is_ours(analysis, source, call, kind):
        return earlier_spelling(analysis.project, source, call, kind) or ""
    start, end = source.span(call.func)
    return source.text[start:end] if kind in FUNCTIONS else source.text[end - len(kind) : source.span(call)[1]]


def _origins_of_keywords(before: Analysis, after: Analysis, path: str) -> list[str]:
    """Empty if `undo` would come to the right answer without them."""
    old, new = before.project.sources[path], after.project.sources[path]
    own = set(copies.without_waiting(old)) - set(copies.ours(before, old))
    earlier = dict(zip(copies.copies(new), copies.copies(old), strict=False))
    is_own = {call: earlier[call] in own for call in copies.without_waiting(new)}
    if new.imports_runtime:
        misleads = any(copies.seems_ours(after, new, call) for call in is_own if is_own[call])
    else:
        misleads = not all(is_own.values())
    return [copies.OWN if flag else copies.ADDED for flag in is_own.values()] if misleads else []
