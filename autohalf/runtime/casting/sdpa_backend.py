"""Decides when scaled_dot_product_attention may use cuDNN's kernel."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.patches import SharedSwitch
from ..core.state import runtime
from .cast_rules import unlisted
from .context import CastContext, Op

PLANNED_ATTENTION_SHAPES = 4
LARGE_QUERIES = 1 << 23


class _CudnnOff(SharedSwitch):
    def __init__(self) -> None:
        super().__init__(self._switched_off)

    @staticmethod
    @contextlib.contextmanager
    def _switched_off() -> Iterator[None]:
        before = torch.backends.cuda.cudnn_sdp_enabled()
        try:
            torch.backends.cuda.enable_cudnn_sdp(False)
            yield
        finally:
            torch.backends.cuda.enable_cudnn_sdp(before)


def without_cudnn() -> contextlib.AbstractContextManager:
    return runtime.part(_CudnnOff).held()


def in_a_suitable_kernel(mode: CastContext, op: Op, args: tuple, kwargs: dict) -> Any:
    if torch.compiler.is_compiling() or _suits_cudnn(mode, args):
        result = unlisted(mode, op, args, kwargs)
        return with_gradient_in_its_layout(result) if op is F.scaled_dot_product_attention else result
    with without_cudnn():
        return unlisted(mode, op, args, kwargs)


def with_gradient_in_its_layout(result: Tensor) -> Tensor:
    """Torch reuses cuDNN's backward plan whatever the gradient's strides, and is silently wrong if they have changed.

    The backward of a flattening makes them the same every time.
    """
    if not (result.is_cuda and result.requires_grad) or result.is_nested or result.dim() != 4:
        return result
    if result.is_contiguous():
        return result.view(-1).view(result.shape)
    heads_last = result.transpose(1, 2)
    return heads_last.reshape(-1).view(heads_last.shape).transpose(1, 2)


def _suits_cudnn(mode: CastContext, args: tuple) -> bool:
    """Its kernel is the fastest, but calling it costs the host more than that saves on a small batch."""
    is_large = isinstance(args[0], Tensor) and not args[0].is_nested and args[0].numel() >= LARGE_QUERIES
    return (is_large or mode.policy.recipe.graphs) and _is_early_shape(mode, args)


def _is_early_shape(mode: CastContext, args: tuple) -> bool:
    """In 16 bits torch may pick cuDNN's attention, which builds a plan for each new shape.

    Batches of varying length would pay for that at most steps. The answer for a shape never changes, so
    checkpointing recomputes with the kernel that it first used.
    """
    early = mode.policy.attention_shapes
    shape = tuple(tensor.shape for tensor in args[:2] if isinstance(tensor, Tensor) and not tensor.is_nested)
    if len(early) < PLANNED_ATTENTION_SHAPES:
        early.add(shape)
    return shape in early
