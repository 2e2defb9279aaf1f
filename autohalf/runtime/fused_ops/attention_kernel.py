"""Runs noted attention in PyTorch's fused kernel, with the result that the written-out form has on every row."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..casting import sdpa_backend
from ..casting.op_tables import ATTENTION_PARTS
from ..core import activity, torch_private
from ..core.thread_state import thread
from . import causal_masks

ABSORBING = 2.0**24  # added to a score in fp32, this leaves nothing of it
_FUSED_OPS = ATTENTION_PARTS - {"linear"}

Mask = tuple[Tensor, float | None]  # where to fill in the number; or, with None, what to add


class Attention:
    """What the script has done to its scores so far."""

    def __init__(self, query: Tensor, key: Tensor, shape: tuple[int, ...], fixed_mask: bool, site: Any) -> None:
        self.query, self.key, self.shape, self.fixed_mask, self.site = query, key, shape, fixed_mask, site
        self.scale, self.dropout, self.normalised = 1.0, 0.0, False
        self.masks: tuple[Mask, ...] = ()

    def copy(self) -> "Attention":
        other = Attention(self.query, self.key, self.shape, self.fixed_mask, self.site)
        other.scale, other.dropout, other.normalised, other.masks = (
            self.scale, self.dropout, self.normalised, self.masks,
        )  # fmt: skip
        return other


def can_fuse(tensors: Sequence[Any]) -> bool:
    mode = thread.mode
    if mode is not None and mode.policy.lists.black_ops & _FUSED_OPS:
        return False
    if not torch.compiler.is_compiling() and (torch_private.in_function_transform() or torch.jit.is_tracing()):
        return False
    with torch_private.unobserved():
        for tensor in tensors:
            if type(tensor) is not Tensor or tensor.is_nested or tensor.layout != torch.strided:
                return False
            if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
                return False
    return True


def attend(noted: Attention, value: Tensor) -> Tensor | None:
    if value.shape[:-1] != noted.key.shape[:-1]:
        return None
    mode, query = thread.mode, noted.query
    is_low = mode is not None and mode.casting()
    dtype = mode.low if is_low else torch.float32 if mode is not None else value.dtype
    options: dict[str, Any] = {"dropout_p": noted.dropout, "scale": noted.scale}
    is_square = noted.fixed_mask and len(noted.masks) == 1 and noted.shape[-2] == noted.shape[-1]
    if is_square and causal_masks.is_causal(noted.masks[0][0], noted.masks[0][1] is not None, noted.shape[-1]):
        options["is_causal"] = True
    elif noted.masks:
        options["attn_mask"], uses_scores = _bias(noted, dtype)
        query = _as(dtype, query) * uses_scores
    args: Any = tuple([_with_heads(_as(dtype, tensor)) for tensor in (query, noted.key, value)])
    if is_low:
        result = sdpa_backend.in_a_suitable_kernel(mode, F.scaled_dot_product_attention, args, options)
    else:
        result = F.scaled_dot_product_attention(*args, **options)
    if not torch.compiler.is_compiling():
        activity.count(activity.Event.FUSED_ATTENTION)
        if "is_causal" in options:
            activity.count(activity.Event.CAUSAL_ATTENTION)
    result = result.reshape(*noted.shape[:-1], -1) if len(noted.shape) < 4 else result
    if mode is None:  # and so `.view` is not guarded against the kernel's strides
        return result.clone(memory_format=torch.contiguous_format)
    if torch.compiler.is_compiling() or not result.requires_grad:
        return result
    if mode.profile is None and mode.policy.only_reads_attention:
        return result
    # The kernel keeps its result for the backward pass, and a product does not.
    result = result.clone()
    if mode.profile is not None:
        mode.attention_results.append(result)
    return result


def learn_whether_results_are_written(mode: Any) -> None:
    """After a profiled pass. One write means copies from then on."""
    if not mode.attention_results:
        return
    is_written = any(map(torch_private.version_of, mode.attention_results))
    mode.policy.only_reads_attention = not is_written and mode.policy.only_reads_attention is not False


def _as(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    """Even a `.to` that has nothing to do costs the host as much as a view."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _with_heads(tensor: Tensor) -> Tensor:
    while tensor.dim() < 4:
        tensor = tensor.unsqueeze(-3)
    return tensor


def _bias(noted: Attention, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """All masks as one bias, and the rows in which the scores still count.

    A row that is masked whole has equal weights in the original. The kernel gets those from a query of zeros, and a
    bias whose largest entry is zero: beside -1e9, the sum that it keeps for its backward pass would be rounded away.
    """
    first, mode = noted.masks[0][0], thread.mode
    shared = mode is not None and not torch.compiler.is_compiling() and len(noted.masks) == 1
    key = None
    if shared and not first.requires_grad:  # every layer adds the same mask
        key = id(first), torch_private.version_of(first), noted.masks[0][1], len(noted.shape), noted.shape[-1], dtype
        if key in mode.biases:
            return mode.biases[key][1]
    bias, filled = first.new_zeros([1] * len(noted.shape), dtype=torch.float32), None
    for mask, value in noted.masks:
        bias = bias + mask if value is None else torch.where(mask, value, bias)
        filled = filled if value is None else mask if filled is None else filled | mask
    largest = bias.detach().amax(-1, keepdim=True)
    uses_scores = largest > -ABSORBING
    if filled is not None:
        uses_scores = uses_scores & ~filled.all(-1, keepdim=True)
    bias = (bias - largest).clamp_min(-3e4).to(dtype)
    found = _with_heads(bias.expand(*bias.shape[:-1], noted.shape[-1])), uses_scores
    if key is not None:
        mode.biases.clear()
        mode.biases[key] = first, found  # holding the mask keeps its id from being reused
    return found
