"""Attention between packed rows: in the variable-length kernel where the batch's mask allows, and otherwise padded."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..casting.sdpa_backend import with_gradient_in_its_layout
from ..core import torch_private
from .layouts import BATCH, POSITION, Form, Layout
from .rows import Rows, pack, unpack

# A bias of -10,000, rounded to bf16, leaves a weight of exactly zero beside a key whose own bias is moderate.
MASKED, MODERATE = -9000.0, -1000.0
WIDEST_HEAD = 128  # for which every card's kernel has a backward pass with dropout
# What a batch's mask amounts to among its live tokens. With the first, a query would draw on masked keys.
UNSOUND, OTHER, CAUSAL, FULL = range(4)


def is_by_heads(layout: Layout) -> bool:
    batch = (BATCH,) if layout.grid[0] > 1 else ()
    return len(layout.dims) == 4 and layout.dims[::2] == (batch, (POSITION,)) and layout.cut == (0, 0)


def has_kernel(query: Tensor, value: Tensor) -> bool:
    width = query.shape[-1]
    suits = query.element_size() == 2 and width % 8 == 0 and width <= WIDEST_HEAD and value.shape[-1] == width
    return suits and query.device.type == "cuda" and torch.cuda.get_device_capability(query.device) >= (8, 0)


def _with_all_dims(mask: Tensor) -> Tensor:
    return mask.reshape(*[1] * (4 - mask.dim()), *mask.shape)


def _is_hidden(mask: Tensor) -> Tensor:
    return ~mask if mask.dtype == torch.bool else mask <= MASKED


def visible_keys(mask: Tensor, batch: int, length: int) -> Tensor:
    return (~_is_hidden(_with_all_dims(mask)).all((1, 2))).expand(batch, length)


def kind_of_mask(mask: Tensor, queries: Tensor, keys: Tensor, is_self_attention: bool) -> Tensor:
    """`queries` and `keys` mark the live tokens."""
    mask = _with_all_dims(mask)
    is_open = mask if mask.dtype == torch.bool else mask == 0
    has_key = (mask if mask.dtype == torch.bool else mask > MODERATE).any(3)
    is_skipped = ~(queries[:, None, :, None] & keys[:, None, None, :])
    kind = torch.where((is_open | is_skipped).all(), FULL, OTHER)
    if is_self_attention and mask.shape[2] > 1:
        is_past = torch.ones(keys.shape[1], keys.shape[1], dtype=torch.bool, device=keys.device).tril()
        is_causal = (torch.where(is_past, is_open, _is_hidden(mask)) | is_skipped).all()
        kind = torch.where(is_causal, CAUSAL, kind)
    return kind * (has_key | ~queries[:, None]).all()


def attend(
    operands: tuple[Tensor, Tensor, Tensor],
    forms: tuple[Form, ...],
    rows: tuple[Rows, Rows | None],
    mask: Tensor | None,
    kind: int,
    options: dict[str, Any],
) -> Tensor:
    """`forms` are of the operands and the result. Keys without rows come padded."""
    (query, key, value), (queries, keys) = operands, rows
    if keys is None or kind == OTHER:
        if keys is not None:
            key, value = unpack(key, forms[1], keys), unpack(value, forms[2], keys)
        padded = F.scaled_dot_product_attention(unpack(query, forms[0], queries), key, value, mask, **options)
        return pack(with_gradient_in_its_layout(padded), forms[3], queries)
    result = torch_private.varlen_attention(
        (query.flatten(1, 3), key.flatten(1, 3), value.flatten(1, 3)),  # indexing would cost a pass going back
        (queries.starts, keys.starts),
        (queries.live.shape[1], keys.live.shape[1]),
        options["dropout_p"],
        kind == CAUSAL,
        options["scale"],
    )
    return result[:, None, :, None]
