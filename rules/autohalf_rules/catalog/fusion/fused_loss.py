"""Computes cross-entropy straight from 16-bit logits.

    with autohalf.autocast(logits=True):
        logits = model(x)

The result then stays in 16 bits, and F.cross_entropy or nn.CrossEntropyLoss reads it in one kernel. Other reads see
fp32. It needs a result that the script neither changes nor keeps. A loss inside the model needs no edit. Small outputs,
class weights and soft targets get torch's own loss.
"""

import ast
from collections.abc import Iterator

from ...analysis import Analysis
from ...analysis.model_calls import Grade
from ...analysis.patterns.logits import is_cross_entropy, losses_of
from ...analysis.readers import assigned_variable, readers
from ...analysis.source import Source
from ...findings import Finding, Options, Rule


def _fusable(analysis: Analysis) -> Iterator[tuple[Source, ast.Call, list[ast.Call]]]:
    """Model calls that are alone on their line, each with its losses."""
    project = analysis.project
    for calls in analysis.training_calls.values():
        models = [(source, call) for source, call in calls if not is_cross_entropy(project, source, call)]
        lines = [source.line_leader(call) for source, call in models]
        for (source, call), line in zip(models, lines, strict=True):
            is_module = analysis.models.grade(source, call, through_functions=False) >= Grade.CALLABLE
            losses = losses_of(project, source, call) if is_module and lines.count(line) == 1 else None
            if losses is not None and (losses or _is_never_read(analysis, source, call)):
                # A loss that shares its line with another model's call cannot share the block.
                yield source, call, [loss for loss in losses if source.line_leader(loss) not in lines]


def _is_never_read(analysis: Analysis, source: Source, call: ast.Call) -> bool:
    """As the logits of a model that leaves its loss on itself. They need no upcast."""
    variable = assigned_variable(source, call)
    return variable is not None and not readers(analysis.project, source, variable)


def lines_with_logits(analysis: Analysis, options: Options) -> set[ast.stmt]:
    chosen = _fusable(analysis) if RULE.name in options.rules and options.precision else ()
    return {
        source.line_leader(node)
        for source, call, losses in chosen
        if not any(source.is_ignored(RULE.name, node) for node in (call, *losses))
        for node in (call, *losses)
    }


def find(analysis: Analysis, options: Options) -> Iterator[Finding]:
    if analysis.existing_precision or "cast-training" not in options.rules:
        return
    for source, call, _ in _fusable(analysis):
        why = ", since nothing reads it" if _is_never_read(analysis, source, call) else " for a fused cross-entropy"
        yield Finding(source, call, f"a wide result stays in 16 bits{why}")


RULE = Rule("fused-loss", __doc__, find, is_needed=lambda options: bool(options.precision))
