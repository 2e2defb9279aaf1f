"""Cross-entropy that reads 16-bit logits as they are, and keeps one number a row for its backward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .support import triton_runs_on


def cross_entropy_reference(
    logits: Tensor, target: Tensor, ignore_index: int = -100, label_smoothing: float = 0.0, reduction: str = "mean"
) -> Tensor:
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(
        wide, target, ignore_index=ignore_index, label_smoothing=label_smoothing, reduction=reduction
    )


def cross_entropy(
    logits: Tensor, target: Tensor, ignore_index: int = -100, label_smoothing: float = 0.0, reduction: str = "mean"
) -> Tensor:
    """Like `cross_entropy_reference`. A target that is no class gives NaN, where torch stops the GPU."""
    suits = (
        logits.dim() == 2
        and logits.numel() > 0
        and logits.dtype != torch.float64
        and (target.shape, target.dtype, target.device) == (logits.shape[:1], torch.int64, logits.device)
        and 0 <= label_smoothing <= 1
        and reduction in ("mean", "sum", "none")
    )
    if not suits or not triton_runs_on(logits.device):
        return cross_entropy_reference(logits, target, ignore_index, label_smoothing, reduction)
    rows = logits if logits.stride(1) == 1 else logits.contiguous()
    losses = _RowLosses.apply(rows, target.contiguous(), ignore_index, float(label_smoothing))
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / (target != ignore_index).sum()


class _RowLosses(torch.autograd.Function):
    repeatable = True  # its backward may run any number of times

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, ignore_index: int, smoothing: float) -> Tensor:
        from .cross_entropy_triton import forward

        losses, log_totals = forward(logits, target, ignore_index, smoothing)
        ctx.save_for_backward(logits, target, log_totals)
        ctx.options = ignore_index, smoothing
        return losses

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        from .cross_entropy_triton import backward

        logits, target, log_totals = ctx.saved_tensors
        ignore_index, smoothing = ctx.options
        if torch.is_grad_enabled():  # create_graph: the gradient itself has to be differentiable
            losses = cross_entropy_reference(logits, target, ignore_index, smoothing, "none")
            return torch.autograd.grad(losses, logits, upstream, create_graph=True)[0], None, None, None
        return backward(upstream, logits, target, log_totals, ignore_index, smoothing), None, None, None
