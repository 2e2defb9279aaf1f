"""Runs the plain rules once, and checks that a second run would change nothing."""

from collections import defaultdict

from .. import edits, header
from ..analysis import Analysis
from ..analysis.source import Source
from ..catalog.transfers import non_blocking
from ..engine import Rewrite, with_texts
from ..findings import Finding, Note, Options
from ..verify import RewriteError
from . import attention, casting, compiling, frameworks, loaders, norms, optimizers, switches
from .context import Context
from .printed_code import PRINTED, is_printed

_FINDERS = {
    "cast-training": casting.find_training,
    "cast-inference": casting.find_inference,
    "loss-scaling": casting.find_scaling,
    "fused-attention": attention.find,
    "fused-norm": norms.find,
    "fused-optimizer": optimizers.find,
    "loader-workers": loaders.find,
    "non-blocking": lambda context: non_blocking.find(context.analysis, context.options),
    "tf32": switches.find_tf32,
    "convolutions": switches.find_cudnn_benchmark,
    "compile": compiling.find,
    "apex": switches.find_apex,
    "framework-options": frameworks.find,
}


def rewrite_plainly(analysis: Analysis, options: Options) -> Rewrite:
    texts, notes = _one_pass(analysis, options)
    if texts and (again := _one_pass(with_texts(analysis, texts), options)[0]):
        raise RewriteError(f"converting {', '.join(again)} does not settle")
    return Rewrite(texts, notes)


def _one_pass(analysis: Analysis, options: Options) -> tuple[dict[str, str], list[Note]]:
    context, notes = Context(analysis, options), []
    planned: dict[Source, list[edits.Edit | edits.Enclose]] = defaultdict(list)
    for name, find in _FINDERS.items():
        for finding in _keeping_printed_text(list(find(context))) if name in options.rules else ():
            source, message = finding.source, finding.message
            applied = not finding.declined and context.is_on(name, source, finding.node)
            planned[source] += [finding.edit] if applied and finding.edit else []
            message = message if applied or finding.declined else "left alone: a comment switches the rule off"
            notes.append(Note(name, source.path, finding.node.lineno, applied, message))
    for source, parts in context.headers.items():
        if planned[source] or any("=" in part or "(" in part for part in parts if not part.startswith("def ")):
            planned[source].insert(0, header.below_imports(analysis, source, _as_lines(source, list(parts))))
    texts = {source.path: edits.apply(source, found) for source, found in planned.items() if found}
    return texts, sorted(dict.fromkeys(notes), key=lambda note: (note.path, note.line))


def _keeping_printed_text(findings: list[Finding]) -> list[Finding]:
    """The edits for one place depend on each other, so all go if one of them would change what an f-string prints."""
    refused = {
        finding.node
        for finding in findings
        if isinstance(edit := finding.edit, edits.Edit) and is_printed(finding.source, edit.start, edit.end)
    }
    return [
        Finding(f.source, f.node, f"left alone: {PRINTED}", declined=True) if f.node in refused else f for f in findings
    ]


def _as_lines(source: Source, parts: list[str]) -> list[str]:
    step = source.indent_step(source.tree.body[0])
    lines: list[str] = []
    for part in sorted(parts, key=lambda part: (not part.startswith("import "), part.startswith("def "))):
        is_first_statement = not part.startswith("import ") and all(line.startswith("import ") for line in lines)
        lines += ["", ""] if part.startswith("def ") else [""] * is_first_statement
        lines += part.replace("\t", step).split("\n")
    return lines + [""] * any(part.startswith("def ") for part in parts)
