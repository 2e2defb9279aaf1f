"""Faster memory layouts inside a model, and what keeps the script from noticing them."""

from typing import Any

import torch
from torch import Tensor

from ..core import torch_private
from ..core.refusals import FastPath, refuse
from ..core.thread_state import thread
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
    if may_stamp() and not copy.is_inference():
        mode.copied_views += [stamp(copy), stamp(args[0])]
    return copy


def may_stamp() -> bool:
    """Only in an ordinary pass. A capture or an audit would take the stamp's ops for the model's own."""
    if torch.compiler.is_compiling() or torch_private.in_function_transform():
        return False
    return thread.in_own_call


def stamp(tensor: Tensor) -> tuple[Tensor, int]:
    """Shows later writes to the tensor or its views, without keeping its memory: `.data` leaves the version shared."""
    with torch_private.subclasses_unobserved(), torch.inference_mode(False):
        witness = tensor.detach()
        witness.data = witness.new_empty(0)
    return witness, torch_private.version_of(witness)


def unflatten(mode: CastContext, op: Op, args: tuple, kwargs: dict) -> Any:
    """Under a mode, torch 2.11 cannot trace the method."""
    return (torch.unflatten if torch.compiler.is_compiling() else op)(*args, **kwargs)


def check_writes(mode: CastContext) -> None:
    """After each pass. A write would reach only one of two tensors that were views of each other in the original."""
    policy, is_lost = mode.policy, _is_written(mode.copied_views)
    if is_lost and policy.channels_last:
        policy.channels_last = False
        refuse(FastPath.CHANNELS_LAST, policy.name, "it writes through a view that this layout turns into a copy")
    elif is_lost and mode.gaps_rows:
        policy.may_gap_rows = False
        cause = "it has begun to write through a view that this layout turns into a copy, and this pass lost that write"
        refuse(FastPath.ALIGNED_ROWS, policy.name, cause)
    elif _is_written(mode.dense_results) and policy.may_gap_rows:
        policy.may_gap_rows = False
        cause = "it writes in place to the result of a wide layer, which a view of that might miss"
        refuse(FastPath.ALIGNED_ROWS, policy.name, cause, "Compute a new tensor instead.", quiet=True)
    else:
        return
    policy.note_change()


def _is_written(stamps: list[tuple[Tensor, int]]) -> bool:
    return any(torch_private.version_of(witness) != version for witness, version in stamps)


def row_major(tensor: Tensor) -> Tensor:
    """For what leaves the model, where `.view` is not guarded."""
    return tensor.contiguous() if tensor.dim() > 2 and tensor.stride(-1) > 1 and 0 not in tensor.stride() else tensor
