"""Frees gradients where the script filled them with zeros."""

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..core.patches import Patch, Patcher
from ..core.state import runtime
from ..core.thread_state import thread
from ..params import grad_store


def zero_grad(owner: nn.Module | Optimizer) -> None:
    """`owner.zero_grad(set_to_none=False)`, without writing the zeros that backward would only add to."""
    if (
        runtime.recipe is None
        or thread.watcher
        or type(owner).zero_grad not in (nn.Module.zero_grad, Optimizer.zero_grad)
    ):
        owner.zero_grad(False)
        return
    runtime.patches.install(Patch.LAZY_ZEROS, _watch_steps)
    params = list(owner.parameters()) if isinstance(owner, nn.Module) else grad_store.parameters_of(owner)
    gradients = grad_store.Gradients(params)  # type: ignore[arg-type]
    for param, gradient in zip(gradients.params, gradients.tensors, strict=True):
        if gradient.is_sparse:
            gradient.detach_().zero_()
        else:
            grad_store.assign(param, None)
            thread.zeroed_lazily.append(param)


def restore_zeros(*_: object) -> None:
    """After a backward pass, and before a step. With a zero gradient, momentum and weight decay still move a weight."""
    params, thread.zeroed_lazily = thread.zeroed_lazily, []
    reached = set(grad_store.Gradients(params).places) if params else ()
    for place, param in enumerate(params):
        if place not in reached:
            grad_store.assign(param, torch.zeros_like(param))


def _watch_steps(patcher: Patcher) -> None:
    patcher.hook(register_optimizer_step_pre_hook(restore_zeros))
    patcher.on_removal(restore_zeros)
