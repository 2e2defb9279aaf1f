"""Writes the reminders that let `undo` restore a file to the byte. Most files need none."""

import ast
from collections.abc import Iterator

from .. import edits, header
from ..analysis import Analysis
from ..analysis.source import Source
from ..constructs import FUNCTIONS
from ..spellings import earlier_spelling, reminder_line, usual_spelling
from . import copies

_KIND_OF = {name: kind for kind, torchs in FUNCTIONS.items() for name in (torchs, f"autohalf.{kind}")}
_KIND_OF["torch.nn.utils.clip_grad.clip_grad_norm_"] = "clip_grad_norm_"
_KINDS = (*FUNCTIONS, "zero_grad")


class Earlier:
    """How a file's calls are written before a conversion, each kind in the order of the text."""

    def __init__(self, analysis: Analysis, source: Source) -> None:
        self.imports_runtime = source.imports_runtime
        self.spellings = {
            kind: [_spelling(analysis, source, call, kind) for call in calls]
            for kind, calls in _calls_by_kind(analysis, source).items()
        }
        own = set(copies.without_waiting(source)) - set(copies.ours(analysis, source))
        self.has_own_keyword = [call in own for call in copies.copies(source)]


def reminder_edits(earlier: Earlier, analysis: Analysis, source: Source) -> Iterator[edits.Edit]:
    calls = _calls_by_kind(analysis, source)
    found = {kind: _unusual_spellings(earlier, analysis, source, kind, calls[kind]) for kind in _KINDS}
    found[copies.KIND] = _origins_of_keywords(earlier, analysis, source)
    wanted = [reminder_line(kind, spellings) for kind, spellings in found.items() if spellings]
    present = [number for number, _ in source.reminders.values()]
    is_in_place = earlier.imports_runtime == source.imports_runtime
    if is_in_place and wanted == [source.lines[number - 1].rstrip("\r\n") for number in present]:
        return
    yield from (edits.remove_lines(source, number, number) for number in present)
    if wanted:
        yield header.above_our_import(analysis, source, wanted)


def _unusual_spellings(
    earlier: Earlier, analysis: Analysis, source: Source, kind: str, calls: list[ast.Call]
) -> list[str]:
    pairs = zip(earlier.spellings[kind], calls, strict=False)
    found = [spelling for spelling, call in pairs if _is_ours(analysis, source, call, kind)]
    return found if found and set(found) - {usual_spelling(analysis.project, source, kind), ""} else []


def _is_ours(analysis: Analysis, source: Source, call: ast.Call, kind: str) -> bool:
    return analysis.project.is_call_to(source, call, f"autohalf.{kind}")


def _calls_by_kind(analysis: Analysis, source: Source) -> dict[str, list[ast.Call]]:
    """Converted or not."""
    found: dict[str, list[ast.Call]] = {kind: [] for kind in _KINDS}
    for call in source.all(ast.Call):
        if getattr(call.func, "attr", None) == "zero_grad":
            found["zero_grad"].append(call)
        elif names := analysis.project.full_names(source, call.func):
            for kind in {_KIND_OF[name] for name in names if name in _KIND_OF}:
                found[kind].append(call)
    return found


def _spelling(analysis: Analysis, source: Source, call: ast.Call, kind: str) -> str:
    if _is_ours(analysis, source, call, kind):
        return earlier_spelling(analysis.project, source, call, kind) or ""
    start, end = source.span(call.func)
    return source.text[start:end] if kind in FUNCTIONS else source.text[end - len(kind) : source.span(call)[1]]


def _origins_of_keywords(earlier: Earlier, analysis: Analysis, source: Source) -> list[str]:
    """Empty if `undo` would come to the right answer without them."""
    had_it = dict(zip(copies.copies(source), earlier.has_own_keyword, strict=False))
    is_own = {call: had_it[call] for call in copies.without_waiting(source)}
    if source.imports_runtime:
        misleads = any(copies.seems_ours(analysis, source, call) for call in is_own if is_own[call])
    else:
        misleads = not all(is_own.values())
    return [copies.OWN if flag else copies.ADDED for flag in is_own.values()] if misleads else []
