"""The Triton side of `fused_backward.bias_backward`. All arithmetic is fp32, whatever is loaded and stored."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import gelu
from .support import launching_on, multiprocessors, register_cap

ROWS, COLUMNS, WARPS = 32, 64, 4
RESIDENT, RESIDENT_WITH_GELU = 4, 8  # programs on one multiprocessor
MOST_SHARES = 256
_STRETCH, _TAIL, _LOG_PEAK, _LOG_BELL, _LINEAR, _CUBIC = map(
    tl.constexpr, (gelu.STRETCH, gelu.TAIL, gelu.LOG_PEAK, gelu.LOG_BELL, gelu.LINEAR, gelu.CUBIC)
)


@triton.jit
def _gelu_slope(x: tl.tensor, TANH: tl.constexpr) -> tl.tensor:
    """The derivative of `gelu.gelu`. Triton's interpreter needs the tensor to the left of a named constant."""
    if TANH:
        gate = tl.sigmoid(x * (x * x * _CUBIC + _LINEAR))
        slope = gate + x * gate * (1.0 - gate) * (3 * x * x * _CUBIC + _LINEAR)
    else:
        density, t = tl.exp2(x * x * _LOG_BELL + _LOG_PEAK), 1.0 / (1.0 + tl.abs(x) * _STRETCH)
        tail = t * _TAIL[0]
        for power in tl.static_range(1, 5):
            tail = (tail + _TAIL[power]) * t
        tail *= density
        slope = tl.where(x < 0, tail, 1.0 - tail) + x * density
    return slope


@triton.jit(do_not_specialize=["rows"])
def _kernel(
    part_ptrs: tl.tuple,  # each [rows, WIDTH]
    mask_ptr: tl.tensor,  # [rows, WIDTH] or None
    gelu_input_ptr: tl.tensor,  # [rows, WIDTH] or None
    grad_ptr: tl.tensor,  # [rows, parts * WIDTH]
    shares_ptr: tl.tensor,  # [shares, parts * WIDTH]
    rows: int,
    mask_scale: float,
    WIDTH: tl.constexpr,
    TANH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    part, part_ptr = tl.program_id(1), part_ptrs[0]
    for index in tl.static_range(1, len(part_ptrs)):
        part_ptr = tl.where(part == index, part_ptrs[index], part_ptr)
    # Otherwise a thread would take 16 of the mask's bytes and 8 of the others' elements, and have to exchange them.
    column = tl.max_contiguous(tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), 8)
    place, total = part * WIDTH + column, tl.zeros((ROWS, COLUMNS), tl.float32)
    first = tl.program_id(2).to(tl.int64) * ROWS
    while first < rows:  # not `range`: Triton 3.6's interpreter fails on a bound known only at run time
        row = first + tl.arange(0, ROWS)[:, None]
        at, inside = row * WIDTH + column[None, :], (row < rows) & (column[None, :] < WIDTH)
        grad = tl.load(part_ptr + at, mask=inside, other=0.0).to(tl.float32)
        if mask_ptr is not None:
            grad *= tl.load(mask_ptr + at, mask=inside, other=0).to(tl.float32) * mask_scale
        if gelu_input_ptr is not None:
            grad *= _gelu_slope(tl.load(gelu_input_ptr + at, mask=inside, other=0.0).to(tl.float32), TANH)
        tl.store(grad_ptr + row * (len(part_ptrs) * WIDTH) + place[None, :], grad, mask=inside)
        total += grad
        first += tl.num_programs(2) * ROWS
    share_ptr = shares_ptr + tl.program_id(2) * (len(part_ptrs) * WIDTH)
    tl.store(share_ptr + place, tl.sum(total, axis=0), mask=column < WIDTH)


def count_of_shares(width: int, has_gelu: bool, device: torch.device) -> int:
    programs = (RESIDENT_WITH_GELU if has_gelu else RESIDENT) * multiprocessors(device)
    return min(MOST_SHARES, max(1, programs * COLUMNS // width))


def launch(
    parts: Sequence[Tensor],
    mask: Tensor | None,
    mask_scale: float,
    gelu_input: Tensor | None,
    tanh: bool,
    grad: Tensor,
    shares: Tensor,
) -> None:
    """All are contiguous."""
    width = parts[0].shape[-1]
    # Left alone, the compiler takes so many registers for GELU that the programs do not all fit at once.
    is_capped = gelu_input is not None and mask is None and grad.element_size() == 2
    cap = register_cap(WARPS, RESIDENT_WITH_GELU) if is_capped else {}
    with launching_on(grad.device):
        _kernel[(-(-width // COLUMNS), len(parts), shares.shape[0])](
            tuple(parts), mask, gelu_input, grad, shares, parts[0].numel() // width, mask_scale,
            width, tanh, ROWS, COLUMNS, num_warps=WARPS, **cap,
        )  # fmt: skip
