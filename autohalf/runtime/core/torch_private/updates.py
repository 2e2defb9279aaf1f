"""Optimizers' steps, and ops on many tensors at once."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..patches import Patcher
from . import lookups


def wrap_step(patcher: Patcher, kind: Any, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Wrap an optimizer class's `step` inside its hooks and other libraries' wrappers, which all go on running once."""
    if not lookups.takes_fused_steps:
        return
    torchs = torch.optim.Optimizer.profile_hook_step(len).__code__
    hooked = inspect.unwrap(kind.step, stop=lambda step: getattr(step, "__code__", None) is torchs)
    if getattr(hooked, "__code__", None) is torchs:
        cell = hooked.__closure__[torchs.co_freevars.index("func")]
        patcher.replace(cell, "cell_contents", wrap(cell.cell_contents))
    else:
        patcher.replace(kind, "step", wrap(kind.step))


def multiply_(tensors: list[Tensor], factor: Any) -> None:
    if tensors:
        torch._foreach_mul_(tensors, factor)


def add_(targets: list[Tensor], terms: list[Tensor]) -> None:
    if targets:
        torch._foreach_add_(targets, terms)


def copies(tensors: list[Tensor]) -> list[Tensor]:
    return list(torch._foreach_mul(tensors, 1)) if tensors else []


def copy_(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def cast_all(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Copies in one launch, as long as the tensors are alike in dtype and device."""
    targets = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    copy_(targets, tensors)
    return targets


def unscale_(tensors: list[Tensor], factor: float) -> Tensor:
    """Multiply real, dense tensors of one device in place. The result is non-zero if any element is not finite."""
    found = torch.zeros((), device=tensors[0].device, dtype=torch.float32)
    torch._amp_foreach_non_finite_check_and_unscale_(tensors, found, torch.full_like(found, factor))
    return found


def wrap_unscaling(patcher: Patcher, unscale: Callable[..., Any]) -> None:
    """`unscale(plain, optimizer, factor, found_inf)` serves each GradScaler, and returns `found_inf` by device."""
    plain = torch.amp.GradScaler._unscale_grads_

    def unscale_grads(scaler: Any, optimizer: Any, factor: Tensor, found_inf: Tensor, allow_fp16: bool) -> Any:
        as_usual = functools.partial(plain, scaler, optimizer, factor, found_inf, allow_fp16)
        return unscale(as_usual, optimizer, factor, found_inf)

    patcher.replace(torch.amp.GradScaler, "_unscale_grads_", unscale_grads)


def loss_scale_of(scaler: Any) -> Tensor:
    return scaler._get_scale_async()


def fused_adam_(batch: Any) -> None:
    """PyTorch's fused kernel on an `AdamBatch`, leaving the optimizer's own step counters where they are."""
    settings = batch.settings
    step = torch.full((), settings.step, dtype=torch.float32, device=batch.params[0].device)
    (torch._fused_adamw_ if settings.decoupled else torch._fused_adam_)(
        batch.params, batch.grads, batch.exp_avgs, batch.exp_avg_sqs, [], [step] * len(batch.params),
        lr=settings.lr, beta1=settings.beta1, beta2=settings.beta2, weight_decay=settings.weight_decay,
        eps=settings.eps, amsgrad=False, maximize=settings.maximize,
    )  # fmt: skip
    torch.autograd.graph.increment_version(batch.params)
