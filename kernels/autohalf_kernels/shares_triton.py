"""The last step of a sum over rows. Each program of an earlier kernel has left its share, so no sum needs atomics."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .support import launching_on

AT_ONCE = 8192  # numbers that one program adds


@triton.jit(do_not_specialize=["count"])
def _add_kernel(
    shares_ptr: tl.tensor,  # [count, WIDTH]
    total_ptr: tl.tensor,  # [WIDTH]
    count: int,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    MOST: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    share, column = tl.arange(0, MOST)[:, None], tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    inside = (share < count) & (column[None, :] < WIDTH)
    shares = tl.load(shares_ptr + share * STRIDE + column[None, :], mask=inside, other=0.0)
    tl.store(total_ptr + column, tl.sum(shares, axis=0), mask=column < WIDTH)


@triton.jit
def _add_several_kernel(
    shares_ptrs: tl.tuple,
    total_ptrs: tl.tuple,
    FORMS: tl.constexpr,  # the other five arguments of `_add_kernel`, for one after the other
) -> None:
    for at in tl.static_range(len(shares_ptrs)):
        if (tl.program_id(1) == at) & (tl.program_id(0) * FORMS[5 * at + 4] < FORMS[5 * at + 1]):
            _add_kernel(
                shares_ptrs[at], total_ptrs[at],
                FORMS[5 * at], FORMS[5 * at + 1], FORMS[5 * at + 2], FORMS[5 * at + 3], FORMS[5 * at + 4],
            )  # fmt: skip


def _block(most: int) -> tuple[int, int]:
    rows = 1 << (most - 1).bit_length()
    return rows, max(8, AT_ONCE // rows)


def add(shares: Tensor, dtype: torch.dtype, most: int) -> Tensor:
    """Over the first dimension of a contiguous tensor. One compiled kernel serves any count up to `most`."""
    total, (rows, columns) = shares.new_empty(shares.shape[1:], dtype=dtype), _block(most)
    width = total.numel()
    with launching_on(shares.device):
        _add_kernel[(-(-width // columns),)](shares, total, len(shares), width, width, rows, columns, num_warps=8)
    return total


def add_several(shares: Sequence[Tensor], totals: Sequence[Tensor]) -> None:
    """Of matrices whose rows are dense, in one launch."""
    forms = [(*each.shape, each.stride(0), *_block(each.shape[0])) for each in shares]
    blocks = max(-(-width // columns) for _, width, *_, columns in forms)
    with launching_on(shares[0].device):
        _add_several_kernel[(blocks, len(shares))](tuple(shares), tuple(totals), sum(forms, ()), num_warps=8)
