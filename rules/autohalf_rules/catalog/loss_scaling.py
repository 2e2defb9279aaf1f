"""Scales the loss in fp16, so that small gradients survive.

    autohalf.backward(loss)          # was loss.backward()
    autohalf.grad(score, inputs)     # was torch.autograd.grad(...)

Gradients have their true size again when the call returns, so clipping, accumulation, closures and several optimizers
need no change. The scale is dynamic unless --loss-scale fixes it. In bf16 these are the plain calls, and so they
are for a loss that the script's own GradScaler has scaled.
"""

import ast
from collections.abc import Iterator

from .. import edits
from ..analysis import Analysis
from ..analysis.backward_sites import TORCH_NAMES, BackwardSite
from ..analysis.patterns.apex_uses import has_old_wrapper
from ..blocks import is_left_to_framework
from ..findings import Finding, Options, Rule


def is_unscaled(analysis: Analysis, site: BackwardSite, options: Options) -> bool:
    if site.kind == "foreign":
        return not ("apex" in options.rules and has_old_wrapper(analysis.project))
    if site.kind == "scaler":
        return False
    return RULE.name not in options.rules or site.source.is_ignored(RULE.name, site.call)


def find(analysis: Analysis, options: Options) -> Iterator[Finding]:
    message = "the loss is scaled when the model runs in fp16"
    for site in analysis.backward_sites:
        source, call = site.source, site.call
        undo = _undo(analysis, site) if site.converted else None
        if (sign := analysis.existing_precision) and not sign.is_driver:
            yield Finding(source, call, f"not scaled: {sign.reason}", undo=undo, declined=True)
        elif is_left_to_framework(analysis, site):
            yield Finding(source, call, f"{message}, with no edit")
        elif site.kind == "scaler":
            yield Finding(source, call, "the script's own GradScaler scales this loss")
        elif site.kind == "foreign" and not is_unscaled(analysis, site, options):
            yield Finding(source, call, "FP16_Optimizer scales this loss")
        elif site.kind == "foreign":
            yield Finding(source, call, f"not scaled: {ast.unparse(call.func)} is not a tensor's", declined=True)
        else:
            yield Finding(source, call, message, edit=None if site.converted else _edit(site), undo=undo)


def _edit(site: BackwardSite) -> edits.Edit:
    function = edits.runtime_name(site.source, site.kind)
    if site.kind == "backward":
        return edits.rewrite_call(site.source, site.call, lambda call: edits.method_to_function(call, function))
    return edits.rewrite_call(site.source, site.call, lambda call: call.with_changes(func=function))


def _undo(analysis: Analysis, site: BackwardSite) -> edits.Edit | None:
    if site.kind == "backward":
        return edits.rewrite_call(site.source, site.call, lambda call: edits.function_to_method(call, "backward"))
    return edits.respell_call(analysis.project, site.source, site.call, TORCH_NAMES[site.kind])


RULE = Rule("loss-scaling", __doc__, find, is_needed=lambda options: bool(options.precision) or options.ddp)
