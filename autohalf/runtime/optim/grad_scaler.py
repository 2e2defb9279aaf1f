"""A script's own GradScaler stays in charge of its losses, whoever made it: the script, timm or a framework.

Its scale, its skipped steps and its checkpoint state are therefore the ones that the script expects. Under a takeover
it only gets cheaper, since gradients that were left in place are checked in one launch and unscaled as Adam reads them.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from ..core import activity, torch_private
from ..core.autograd_graph import SCALED
from ..core.patches import Patcher
from ..core.state import runtime
from ..core.tensors import tensors_in
from ..params import grad_store
from ..scaling.scaled_hooks import OwnScaler
from . import gradient_norm

# Nothing overflows in bf16, so the scale would double for ever, and the original could not resume from it.
LARGEST_IN_BF16 = 2.0**24


def install(patcher: Patcher) -> None:
    plain_scale, plain_update = GradScaler.scale, GradScaler.update

    @functools.wraps(plain_scale)
    def scale(scaler: GradScaler, outputs: Any) -> Any:
        scaled = plain_scale(scaler, outputs)
        if scaler.is_enabled() and not torch.compiler.is_compiling():
            runtime.part(OwnScaler).has_scaled_a_loss = True
            for node in filter(None, (tensor.grad_fn for tensor in tensors_in(scaled))):
                node.metadata[SCALED] = True  # type: ignore[index]
        return scaled

    @functools.wraps(plain_update)
    def update(scaler: GradScaler, new_scale: Any = None) -> None:
        plain_update(scaler, new_scale)
        if scaler.is_enabled() and new_scale is None and _is_taken_over() and _runs_in_bf16():
            torch_private.loss_scale_of(scaler).clamp_(max=LARGEST_IN_BF16)

    patcher.replace(GradScaler, "scale", scale)
    patcher.replace(GradScaler, "update", update)
    torch_private.wrap_unscaling(patcher, _unscale)


def _is_taken_over() -> bool:
    return not torch.compiler.is_compiling() and runtime.recipe is not None and runtime.recipe.takeover


def _runs_in_bf16() -> bool:
    policies = [*(model.policy for model in runtime.models.values()), *runtime.traced_policies.values()]
    return {policy.low for policy in policies if policy} == {torch.bfloat16}


def _unscale(plain: Callable[[], Any], optimizer: Optimizer, factor: Tensor, found_inf: Tensor) -> Any:
    if not _is_taken_over():
        return plain()
    with torch.no_grad(), torch_private.unobserved():
        gradients = grad_store.Gradients(grad_store.parameters_of(optimizer))
        is_in_place = grad_store.any_in_place(gradients.states) and gradients.tensors[0].device == factor.device
        if is_in_place and (norm := gradient_norm.in_one_launch(gradients)) is not None:
            gradients.scale_(factor)
            activity.count(activity.Event.DEFERRED_UNSCALING)
            return {factor.device: found_inf.copy_(norm.isfinite().logical_not_())}
    return plain()
