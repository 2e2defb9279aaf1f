"""The live rows of a batch, and the moves between a padded tensor and its packed form. Compiled code traces these."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core import torch_private
from .layouts import BATCH, POSITION, Dims, Form, features, holds_tokens


class Rows(NamedTuple):
    """A packed tensor has room for more rows than are live. The spare ones copy the first, so they stay finite."""

    live: Tensor  # [batch, positions]
    slots: Tensor  # for each token, its row
    tokens: Tensor  # for each row, its token
    is_used: Tensor  # for each row
    starts: Tensor  # of the sequences among the rows, followed by as many that share out the spare rows


def plan_rows(live: Tensor, capacity: int) -> Rows:
    batch, length = live.shape
    totals = live.flatten().cumsum(0, dtype=torch.int32)
    torch_private.assert_on_device(totals[-1] <= capacity, "autohalf: a mask changed after its tokens were counted")
    tokens = torch.searchsorted(totals, torch.arange(capacity, dtype=torch.int32, device=live.device), right=True)
    is_used = tokens < batch * length
    tokens = torch.where(is_used, tokens, tokens[0]).clamp_max(batch * length - 1)
    spare = totals[-1] + torch.arange(length, (batch + 1) * length, length, dtype=torch.int32, device=live.device)
    starts = torch.cat([totals.new_zeros(1), totals[length - 1 :: length], spare.clamp_max(capacity)])
    return Rows(live, (totals - 1).clamp_min(0), tokens, is_used, starts)


class _Moved(torch.autograd.Function):
    """`x[index]`. No row that counts is taken twice, so the gradient is a gather too, and needs no atomic sums."""

    repeatable = True  # its backward may run any number of times

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, index_back: Tensor, counts: Tensor) -> Tensor:
        ctx.save_for_backward(index_back, counts)
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        index_back, counts = ctx.saved_tensors
        return _only(counts, gradient.index_select(0, index_back)), None, None, None


def _only(counts: Tensor, x: Tensor) -> Tensor:
    return x.masked_fill(~counts.view(-1, *[1] * (x.dim() - 1)), 0)


def _factors(dims: Dims) -> list[Any]:
    factors = [factor for dim in dims for factor in dim]
    return factors if BATCH in factors else [BATCH, *factors]


def _sizes(factors: Any, batch: int, length: int) -> list[int]:
    return [batch if factor == BATCH else length if factor == POSITION else factor for factor in factors]


def _dim_size(dim: tuple, batch: int, length: int) -> int:
    return math.prod(_sizes(dim, batch, length))


def to_grid(x: Tensor, form: Form, batch: int, length: int) -> Tensor:
    """As [batch, positions, *features]. `x` may leave the tokens' dimensions to broadcasting."""
    dims, front, back = form
    kept, factors = length - front - back, _factors(dims)
    x = x.reshape(*[1] * (len(dims) - x.dim()), *x.shape)
    x = x.expand([_dim_size(dim, batch, kept) if holds_tokens(dim) else -1 for dim in dims])
    x = x.reshape(_sizes(factors, batch, kept)).movedim((factors.index(BATCH), factors.index(POSITION)), (0, 1))
    x = x.reshape(batch, kept, *features(dims))
    return F.pad(x, [0, 0] * len(dims) + [front, back]) if front or back else x


def from_grid(x: Tensor, form: Form) -> Tensor:
    dims, front, back = form
    x, factors = x[:, front : x.shape[1] - back], _factors(dims)
    batch, length = x.shape[:2]
    x = x.reshape(batch, length, *[factor for factor in factors if isinstance(factor, int)])
    x = x.movedim((0, 1), (factors.index(BATCH), factors.index(POSITION)))
    return x.reshape([_dim_size(dim, batch, length) for dim in dims])


def _packed(grid: Tensor, rows: Rows) -> Tensor:
    return _Moved.apply(grid.flatten(0, 1), rows.tokens, rows.slots, rows.live.flatten())


def _on_grid(x: Tensor, rows: Rows) -> Tensor:
    spread = _only(rows.live.flatten(), _Moved.apply(x, rows.slots, rows.tokens, rows.is_used))
    return spread.unflatten(0, rows.live.shape)


def pack(x: Tensor, form: Form, rows: Rows) -> Tensor:
    return _packed(to_grid(x, form, *rows.live.shape), rows)


def unpack(x: Tensor, form: Form, rows: Rows) -> Tensor:
    """With zeros for the tokens that are not live."""
    return from_grid(_on_grid(x, rows), form)


def repack(x: Tensor, rows: Rows, fewer: Rows) -> Tensor:
    """Even if none of the fewer is live, their spare rows copy one that was computed."""
    counts = fewer.live.flatten()[rows.tokens] & rows.is_used
    return _Moved.apply(x, rows.slots[fewer.tokens], fewer.slots[rows.tokens], counts)


def pack_targets(target: Tensor, form: Form, rows: Rows, ignored: int) -> Tensor:
    packed = pack(target, form, rows)
    return torch.where(rows.is_used[:, None], packed, ignored).flatten()
