"""Runs hand-written attention in PyTorch's fused kernel.

    scores = autohalf.attention_query(q) @ k.transpose(-2, -1) / math.sqrt(d)    # was q @ ...

The lines that follow stay as they are. Their scaling, masks, softmax and dropout are noted instead of computed, and
run as one kernel at the product with the values. That needs scores and weights that are used for nothing else. A row
that is masked whole keeps its result.
"""

import ast
from collections.abc import Iterator

from ... import edits
from ...analysis import Analysis
from ...analysis.patterns.attention_chains import Chain, attention_chains
from ...analysis.patterns.fixed_masks import is_fixed
from ...analysis.source import Source
from ...findings import Finding, Options, Rule


def find(analysis: Analysis, options: Options) -> Iterator[Finding]:
    project, followed = analysis.project, set()
    for source in project.sources.values():
        for chain in attention_chains(project, source):
            followed.add(chain.first_operand)
            yield _finding(analysis, source, chain)
    for source, call in project.calls_to("autohalf.attention_query"):
        if call not in followed and call.args:
            message = "not fused: this product no longer leads through a softmax to the values"
            yield Finding(source, call, message, undo=edits.unwrap_expression(source, call), declined=True)


def _finding(analysis: Analysis, source: Source, chain: Chain) -> Finding:
    project, operand = analysis.project, chain.first_operand
    ours = (
        operand
        if isinstance(operand, ast.Call) and project.is_call_to(source, operand, "autohalf.attention_query")
        else None
    )
    undo = edits.unwrap_expression(source, ours) if ours else None
    if reason := min(chain.obstacles)[1] if chain.obstacles else analysis.late_second_derivatives:
        return Finding(source, chain.product, f"this attention is not fused: {reason}", undo=undo, declined=True)
    holds = {
        "fixed_mask": len(chain.masks) == 1 and is_fixed(project, source, chain.masks[0]),
        "maybe_second_order": bool(analysis.second_derivatives),
    }
    keywords = [name for name, is_true in holds.items() if is_true]
    edit: edits.Edit | None = edits.wrap_expression(
        source, operand, "attention_query", "".join(f", {name}=True" for name in keywords)
    )
    if ours:
        edit = undo if [given.arg for given in ours.keywords] != keywords else None  # the next pass wraps it again
    return Finding(source, chain.product, "this attention runs as one kernel", edit, undo)


RULE = Rule("fused-attention", __doc__, find)
