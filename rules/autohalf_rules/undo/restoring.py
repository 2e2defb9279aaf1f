"""Takes every construct of ours out of a project, and says what has to stay."""

import ast
from collections.abc import Iterator, Mapping

from .. import debug_fields, edits, header, lifting
from ..analysis import Analysis
from ..analysis.source import Source
from ..constructs import FUNCTIONS, HAND_WRITTEN
from ..engine import Rewrite, with_texts
from ..findings import Finding, Note
from ..spellings import earlier_spelling
from . import copies
from .uses import Use, uses_in

RULE = "undo"
# Without the settings and the loss scaling, a cast that stays would train in fp16 with nothing to save small gradients.
_NEEDED_BY_CASTS = ("configure", "backward", "backward_all", "grad", "sharded", "on_rank_0", "after_rank_0")
_APEX = (
    "cannot be reversed: apex no longer has amp, so the stand-in stays. It leaves the script in fp32; "
    "write `apex` for `autohalf.apex` to use your own installation"
)


def restore(analysis: Analysis, histories: Mapping[str, copies.History]) -> Rewrite:
    """The notes are on the lines of the given text."""
    given = analysis.project.sources
    uses = [use for source in given.values() for use in uses_in(source)]
    cast = next((use for use in uses if use.name in ("attach", "autocast") and use.removal(analysis) is None), None)
    notes, changed = [], {}
    for source in given.values():
        findings = [*_calls(analysis, source, cast), *_copies(analysis, source, histories.get(source.path))]
        findings += _foreign_imports(source)
        notes += [Note(RULE, source.path, f.node.lineno, not f.declined, f.message) for f in findings]
        if planned := [f.undo for f in findings if f.undo]:
            planned += debug_fields.folded(source, [(edit.start, edit.end) for edit in planned], edits.Edit)
        planned += [] if cast else [edits.remove_lines(source, line, line) for line, _ in source.reminders.values()]
        if planned:
            changed[source.path] = edits.apply(source, planned, keep_debug_fields=False)
    analysis = with_texts(analysis, changed)
    for plan in (lifting.lowerings, _import_removals):
        sources = [analysis.project.sources[path] for path in given if given[path].imports_runtime]
        planned_in = {source: list(plan(source)) for source in sources}
        analysis = with_texts(analysis, {s.path: edits.apply(s, found) for s, found in planned_in.items() if found})
    texts = {path: source.text for path, source in analysis.project.sources.items() if source.text != given[path].text}
    return Rewrite(texts, sorted(dict.fromkeys(notes), key=lambda note: (note.path, note.line)))


def _calls(analysis: Analysis, source: Source, cast: Use | None) -> Iterator[Finding]:
    """`cast` is one that the user wrote, and that therefore stays."""
    uses, lowered = uses_in(source), lifting.lifted_functions(source)
    needed = [use for use in uses if cast and use.name in _NEEDED_BY_CASTS]
    going = {use.statement for use in uses if use.is_whole_statement and use not in needed}
    for use in uses:
        function = getattr(use.holder, "name", "")
        if cast and use in needed:
            reason = f"{use} stays, since {cast} needs it ({cast.source.path}:{cast.node.lineno})"
            yield Finding(source, use.node, reason, declined=True)
        elif use.holder in lowered:
            yield Finding(source, use.node, f"the lines of {function} are back in place")
        elif edit := use.removal(analysis, going):
            stays = f"; {function} has been edited, and stays a function" if use.is_lifted else ""
            yield Finding(source, use.node, f"{use} is taken out{stays}", undo=edit)
        else:
            form = "" if use.name in HAND_WRITTEN else " in this form"
            yield Finding(source, use.node, f"{use} stays: convert does not write it{form}", declined=True)
    for use in uses:
        if use.name in FUNCTIONS and not earlier_spelling(analysis.project, source, use.node, use.name):
            edit = header.below_imports(analysis, source, ["import torch"])
            yield Finding(source, use.node, f"torch is imported for {FUNCTIONS[use.name]}", undo=edit)
            return


def _copies(analysis: Analysis, source: Source, history: copies.History | None) -> Iterator[Finding]:
    added = set(copies.ours(analysis, source, history))
    for call in copies.without_waiting(source):
        if call in added:
            yield Finding(source, call, f"{copies.KIND} is taken out", undo=edits.remove_last_keyword(source, call))
        elif source.imports_runtime:
            yield Finding(source, call, f"{copies.KIND} stays: it seems to be the script's own", declined=True)


def _foreign_imports(source: Source) -> Iterator[Finding]:
    imports: list[ast.stmt] = [*source.all(ast.Import), *source.all(ast.ImportFrom)]
    for statement in imports if "autohalf" in source.text else ():
        if "autohalf.apex" in (text := ast.unparse(statement)):
            yield Finding(source, statement, f"the migration from apex {_APEX}", declined=True)
        elif text.startswith(("from autohalf ", "from autohalf.", "import autohalf.")):
            yield Finding(source, statement, "this import and its uses stay: convert does not write it", declined=True)


def _import_removals(source: Source) -> Iterator[edits.Edit]:
    for statement in source.all(ast.Import) if source.runtime_alias not in source.names else ():
        others = [alias for alias in statement.names if alias.name != "autohalf"]
        if not others:
            yield edits.remove_statement(source, statement, keep_comment=False)
        elif len(others) < len(statement.names):
            yield edits.replace(*source.span(statement), ast.unparse(ast.Import(others)))
