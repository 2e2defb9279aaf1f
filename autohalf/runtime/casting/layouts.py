"""Faster memory layouts inside a model, and what keeps the script from noticing them."""

from typing import Any

import torch
from torch import Tensor

from ..core import torch_private
from ..core.refusals import FastPath, refuse
from .context import CastContext, Op

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def in_channels_last(op: Op, x: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Only the weight's 16-bit copy changes its layout, so checkpoints and optimizer state keep theirs."""
    if x.dim() == weight.dim() and x.dim() in _CHANNELS_LAST:
        layout = _CHANNELS_LAST[x.dim()]
        x, weight = x.contiguous(memory_format=layout), weight.contiguous(memory_format=layout)
    return op(x, weight, *args, **kwargs)


def as_reshape(name: str, args: tuple, kwargs: dict) -> Tensor:
    source, *sizes = (*args, *kwargs.values())
    return source.reshape_as(*sizes) if name == "view_as" else source.reshape(*sizes)


def view(mode: CastContext, op: Op, args: tuple, kwargs: dict) -> Any:
    """The original's strides allowed this view. Where ours do not, it becomes a copy."""
    if isinstance(dtype := (*args, *kwargs.values())[-1], torch.dtype):  # the script means the bits of an fp32 number
        return op(args[0] if dtype.itemsize == 2 else mode.upcast(args[0]), dtype)
    if torch.compiler.is_compiling():
        return as_reshape(op.__name__, args, kwargs)
    try:
        return op(*args, **kwargs)
    except RuntimeError as error:
        if "view size is not compatible" not in str(error):
            raise
    copy = as_reshape(op.__name__, args, kwargs)
    if mode.profile is not None:
        mode.copied_views.append((copy, torch_private.version_of(copy)))
    return copy


def unflatten(mode: CastContext, op: Op, args: tuple, kwargs: dict) -> Any:
    """Under a mode, torch 2.11 cannot trace the method."""
    return (torch.unflatten if torch.compiler.is_compiling() else op)(*args, **kwargs)


def check_copied_views(mode: CastContext) -> None:
    written = any(torch_private.version_of(copy) != version for copy, version in mode.copied_views)
    if written and mode.policy.channels_last:
        mode.policy.channels_last = False
        refuse(FastPath.CHANNELS_LAST, mode.policy.name, "it writes through a view that this layout turns into a copy")


def row_major(tensor: Tensor) -> Tensor:
    """For what leaves the model, where `.view` is not guarded."""
    return tensor.contiguous() if tensor.dim() > 2 and tensor.stride(-1) > 1 and 0 not in tensor.stride() else tensor
