"""Finds the gradients' norm in one launch.

    autohalf.clip_grad_norm_(model.parameters(), 1.0)    # was torch.nn.utils.clip_grad_norm_

At O3 the gradients are not even rewritten: Adam scales them as it reads them. Other norms than the Euclidean one, and
sparse or strided gradients, get torch's own clipping. A function that only adds up the gradients' norms gets
`@autohalf.grad_norm`, and the same kernel.
"""

import ast
from collections.abc import Iterator

from ... import edits
from ...analysis import Analysis
from ...analysis.patterns.gradient_norms import is_gradient_norm
from ...analysis.source import last_name
from ...findings import Finding, Options, Rule

CLIP = "torch.nn.utils.clip_grad_norm_"


def find(analysis: Analysis, options: Options) -> Iterator[Finding]:
    project, driver, message = analysis.project, analysis.existing_precision, "the norm takes one launch"
    for source, call in project.calls_to("autohalf.clip_grad_norm_"):
        yield Finding(source, call, message, undo=edits.respell_call(project, source, call, CLIP))
    for source, call in project.calls_to(CLIP, "torch.nn.utils.clip_grad.clip_grad_norm_"):
        bases = [last_name(base) for node in source.ancestors(call) for base in getattr(node, "bases", [])]
        if "Optimizer" in bases or (driver and driver.is_engine):
            reason = "it is part of an optimizer's own arithmetic" if "Optimizer" in bases else driver and driver.reason
            yield Finding(source, call, f"left alone: {reason}", declined=True)
            continue
        edit = edits.replace(*source.span(call.func), f"{source.runtime_alias}.clip_grad_norm_")
        yield Finding(source, call, message, edit)
    for source in (source for source in project.sources.values() if ".grad" in source.text and not driver):
        for function in filter(is_gradient_norm, source.all(ast.FunctionDef)):
            if project.calls_by_name.get(function.name):
                yield Finding(source, function, message, *edits.decoration(source, function, "grad_norm"))


RULE = Rule("fused-clipping", __doc__, find)
