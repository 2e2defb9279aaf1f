"""Runs the models that feed a loss in 16 bits.

    with autohalf.autocast():
        logits = model(x)

The loss is traced back from each backward call, through helpers, attributes and files. Inside the block, models run at
the chosen level and return fp32, so the loss and the metrics need no change. A script that already uses torch.amp
keeps its own precision, unless --level is given: then the level takes over inside the models, and the script's autocast
and GradScaler stay in the text.
"""

import ast
from collections.abc import Iterator

from ..analysis import Analysis
from ..analysis.patterns.hazards import Hazard
from ..analysis.patterns.loss_forms import difference_quotient, finite_differences, weights_swapped_for_backward
from ..blocks import block_finding, is_left_to_framework, own_precision
from ..findings import Finding, Options, Rule
from .fusion.fused_loss import lines_with_logits
from .loss_scaling import is_unscaled


def calls_that_need_fp32(analysis: Analysis) -> dict[ast.Call, Hazard]:
    found: dict[ast.Call, Hazard] = {}
    for site in finite_differences(analysis):
        hazard = Hazard(site.source, site.call, "its gradient is subtracted from a nearby one")
        calls, scope = analysis.training_calls[site], site.source.scope_of(site.call)
        own = [call for source, call in calls if source.scope_of(call) is scope]
        found |= dict.fromkeys(own or [call for _, call in calls], hazard)
    for site, calls in analysis.training_calls.items():
        if swap := weights_swapped_for_backward(analysis, site):
            hazard = Hazard(site.source, swap, "its weights are replaced before the backward pass")
            found |= {call: hazard for _, call in calls}
    if quotient := difference_quotient(analysis):
        hazard = Hazard(*quotient, "a result is subtracted from a nearby one")
        found |= {call: hazard for calls in analysis.training_calls.values() for _, call in calls}
    return found


def find(analysis: Analysis, options: Options) -> Iterator[Finding]:
    message = f"the forward pass runs at {options.precision}" if options.precision else "marks the forward pass"
    # fp16 without loss scaling trains worse without a sign, so the two edits come together or not at all.
    refusals = {
        call: f"fp16 needs loss scaling, which is off for {site.source.path}:{site.call.lineno}; bf16 does not"
        for site, calls in analysis.training_calls.items()
        if options.may_be_fp16 and is_unscaled(analysis, site, options)
        for _, call in calls
    }
    refusals |= {call: str(hazard) for call, hazard in calls_that_need_fp32(analysis).items()}
    if options.takeover and (amp := analysis.own_amp):
        message += ", in place of the script's own autocast"
        yield Finding(amp.source, amp.node, f"taken over: {amp.what}; --keep-precision would leave it in charge")
    with_logits = lines_with_logits(analysis, options)
    for site, calls in analysis.training_calls.items():
        # Lightning and Fabric run their models in a block already, and inside their own autocast.
        if is_left_to_framework(analysis, site) or any(driver.kind == "Lightning" for driver in analysis.drivers):
            continue
        for source, call in calls:
            logits = source.line_leader(call) in with_logits
            refusal = own_precision(analysis, options, source, call) or refusals.get(call)
            yield block_finding(analysis, source, call, message, refusal, logits=logits)
        if not calls:
            yield Finding(
                site.source, site.call, "stays in fp32: no call of a module leads to this loss", declined=True
            )


def _is_needed(options: Options) -> bool:
    """The blocks also show the runtime where the models are."""
    finds_models = options.graphs or options.micro_batches > 1 or options.ddp or options.compress_gradients
    is_traced = options.compile != "off" or options.unpad or options.chunk_loss
    return bool(options.precision) or is_traced or finds_models


RULE = Rule("cast-training", __doc__, find, is_needed=_is_needed)
