"""Frees gradients where the script filled them with zeros."""

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..core.patches import Patch, Patcher
from ..core.state import runtime
from ..params import grad_store


def zero_grad(owner: nn.Module | Optimizer) -> None:
    """`owner.zero_grad(set_to_none=False)`, without writing the zeros that backward would only add to."""
    if runtime.recipe is None or type(owner).zero_grad not in (nn.Module.zero_grad, Optimizer.zero_grad):
        owner.zero_grad(False)
        return
    runtime.patches.install(Patch.LAZY_ZEROS, _watch_steps)
    params = list(owner.parameters()) if isinstance(owner, nn.Module) else grad_store.parameters_of(owner)
    gradients = grad_store.Gradients(params)  # type: ignore[arg-type]
    for param, state, gradient in zip(gradients.params, gradients.states, gradients.tensors, strict=True):
        if gradient.is_sparse:
            gradient.detach_().zero_()
        else:
            grad_store.assign(param, None)
            state.zeroed_lazily = True


def _restore_zeros(optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
    """With a zero gradient, momentum and weight decay still move a parameter that this step did not use."""
    params = grad_store.parameters_of(optimizer)
    reached = set(grad_store.Gradients(params).states)
    for param, state in zip(params, runtime.weight_states(params), strict=True):
        if state.zeroed_lazily and state not in reached:
            grad_store.assign(param, torch.zeros_like(param))
        state.zeroed_lazily = False


def _watch_steps(patcher: Patcher) -> None:
    patcher.hook(register_optimizer_step_pre_hook(_restore_zeros))
