"""Frees gradients where the script filled them with zeros."""

import functools

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from ..core import settings

_freed = WeakIdKeyDictionary()


def zero_grad(owner: nn.Module | Optimizer) -> None:
    """`owner.zero_grad(set_to_none=False)`, without writing the zeros that backward would only add to."""
    if settings.recipe is None or type(owner).zero_grad not in (nn.Module.zero_grad, Optimizer.zero_grad):
        owner.zero_grad(False)
        return
    _watch_steps()
    params = owner.parameters() if isinstance(owner, nn.Module) else _params(owner)
    for param in params:
        if param.grad is not None and param.grad.is_sparse:
            param.grad.detach_().zero_()
        elif param.grad is not None:
            param.grad = None
            _freed[param] = True


def _params(optimizer: Optimizer) -> list[torch.Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _restore_zeros(optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
    """With a zero gradient, momentum and weight decay still move a parameter that this step did not use."""
    for param in _params(optimizer):
        if _freed.pop(param, False) and param.grad is None:
            param.grad = torch.zeros_like(param)


@functools.cache
def _watch_steps() -> None:
    register_optimizer_step_pre_hook(_restore_zeros)
