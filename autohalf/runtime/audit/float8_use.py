"""Sees whether a model gets the float8 that the recipe asks for, and tells the user either way."""

from typing import Any

import torch

from ..core import activity, torch_private
from ..core.autograd_graph import ancestry
from ..core.refusals import FastPath, note, refuse
from ..core.state import ModelState
from ..core.tensors import tensors_in
from ..core.thread_state import thread
from ..fused_ops import float8
from ..params.usage_profile import UsageProfile
from ..regions.call import Call

PATIENCE = 12  # training calls, by which a model has been compiled unless something stands in the way


class _Use:
    is_prepared = is_settled = False


def look_at(call: Call, result: Any, calls: int) -> None:
    """After a call, which that many training calls of its region have preceded."""
    if not torch.is_grad_enabled() or not thread.in_own_call:
        return
    for model in call.models:
        use, layers = model.part(_Use), model.part(float8.Layers)
        if use.is_settled:
            continue
        if not use.is_prepared:
            _prepare(model, use, layers)
        elif layers.were_traced and _ran_compiled(result):
            use.is_settled = True
            activity.count(activity.Event.FLOAT8)
            sizes = ", ".join(f"{inputs} to {outputs}" for outputs, inputs in layers.chosen)
            note(
                f"{model.name} trains with float8, which is coarser than bf16, in its linear layers from {sizes}, "
                "for as long as they run compiled. Passes without gradients stay in bf16, and give other results."
            )
        elif calls == PATIENCE:
            cause = (
                "no pass so far ran compiled, in training mode, and on a number of tokens that is a multiple of "
                f"{float8.MULTIPLE} and at least {float8.FEWEST_ROWS}"
            )
            remedy = "Checkpointed layers also need --compile blocks." if model.recipe.compile == "whole" else ""
            refuse(FastPath.FLOAT8, model.name, cause, remedy)
            use.is_settled = layers.were_traced  # then its compiled code has been given up


def _prepare(model: ModelState, use: _Use, layers: float8.Layers) -> None:
    if any(map(torch_private.is_compiled, model.module().modules())):  # type: ignore[union-attr]
        use.is_settled = True  # the script's own compiled code has given its note
        return
    obstacle = _obstacle(model)
    if not obstacle and model.part(UsageProfile).is_complete:
        layers.choose()
        use.is_prepared = True
        if not layers.chosen:
            remedy = f"It takes layers with {float8.NARROWEST} inputs or more and over {float8.FEW_OUTPUTS} outputs."
            obstacle = "none of its repeated linear layers is large enough to gain, the output layer aside", remedy
    if obstacle:
        use.is_settled = True
        refuse(FastPath.FLOAT8, model.name, *obstacle)


def _obstacle(model: ModelState) -> tuple[str, str] | None:
    """The cause and the remedy."""
    if cause := float8.obstacle_of(model.device):
        return cause, ""
    if model.policy is None or model.policy.low != torch.bfloat16:
        return f"it runs in {'fp16' if model.policy else 'its own precision'}", "Convert with --level O2 --dtype bf16."
    if not any(weight.requires_grad for weight in model.module().parameters()):  # type: ignore[union-attr]
        return "none of its weights is trained, so it is treated as under no_grad", ""
    if model.recipe.compile == "off":
        return "it is not compiled, and uncompiled float8 is slower than bf16", "Convert with --compile blocks."
    if cause := float8.load_torchao():
        return cause, "`pip install torchao` brings it."
    return None


def _ran_compiled(result: Any) -> bool:
    with torch_private.subclasses_unobserved():
        return any(map(torch_private.is_compiled_function, ancestry(tensors_in(result)).functions))
