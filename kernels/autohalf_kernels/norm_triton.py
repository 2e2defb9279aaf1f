"""The Triton side of `norm`. All arithmetic is fp32, whatever is loaded and stored.

Triton's blocks are powers of two wide. A row is held as a tuple of equal pieces, so that a width such as 2560 does not
take the registers of 4096.
"""
# Triton takes no annotations on the tuples that these kernels grow.
# mypy: disable-error-code="assignment"

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .support import launching_on

REGISTERS = 1 << 16  # of a multiprocessor
SHARES_AT_ONCE = 8192


@triton.jit
def _load_pieces(
    row_ptr: tl.tensor, is_row: tl.tensor, WIDTH: tl.constexpr, PIECES: tl.constexpr, PIECE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    pieces = ()
    for index in tl.static_range(PIECES):
        column = index * PIECE + tl.arange(0, PIECE)[None, :]
        pieces += (tl.load(row_ptr + column, mask=is_row & (column < WIDTH), other=0.0),)
    return pieces


@triton.jit
def _forward_kernel(
    x_ptr: tl.tensor,  # [rows, WIDTH]
    weight_ptr: tl.tensor,  # [WIDTH] or None
    bias_ptr: tl.tensor,  # [WIDTH] or None
    out_ptr: tl.tensor,  # [rows, WIDTH]
    statistics_ptr: tl.tensor,  # [rows, 2]: mean and reciprocal deviation
    rows: int,
    x_stride: int,
    eps: float,
    WIDTH: tl.constexpr,
    CENTRE: tl.constexpr,
    ROWS: tl.constexpr,
    PIECES: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    x = _load_pieces(x_ptr + row * x_stride, row < rows, WIDTH, PIECES, PIECE)
    mean = tl.zeros((ROWS, 1), tl.float32)
    if CENTRE:
        total = tl.zeros((ROWS, PIECE), tl.float32)
        for index in tl.static_range(PIECES):
            total += x[index].to(tl.float32)
        mean = tl.sum(total, axis=1)[:, None] / WIDTH
        tl.store(statistics_ptr + 2 * row, mean, mask=row < rows)
    squares = tl.zeros((ROWS, PIECE), tl.float32)
    for index in tl.static_range(PIECES):
        column = index * PIECE + tl.arange(0, PIECE)[None, :]
        centred = tl.where(column < WIDTH, x[index].to(tl.float32) - mean, 0.0)
        squares += centred * centred
    scale = 1.0 / tl.sqrt(tl.sum(squares, axis=1)[:, None] / WIDTH + eps)
    tl.store(statistics_ptr + 2 * row + 1, scale, mask=row < rows)
    for index in tl.static_range(PIECES):
        column = index * PIECE + tl.arange(0, PIECE)[None, :]
        out = (x[index].to(tl.float32) - mean) * scale
        if weight_ptr is not None:
            out *= tl.load(weight_ptr + column, mask=column < WIDTH).to(tl.float32)
        if bias_ptr is not None:
            out += tl.load(bias_ptr + column, mask=column < WIDTH).to(tl.float32)
        tl.store(out_ptr + row * WIDTH + column, out, mask=(row < rows) & (column < WIDTH))


@triton.jit(do_not_specialize=["rows"])
def _backward_kernel(
    upstream_ptr: tl.tensor,  # [rows, WIDTH]
    x_ptr: tl.tensor,  # [rows, WIDTH]
    weight_ptr: tl.tensor,  # [WIDTH] or None
    statistics_ptr: tl.tensor,  # [rows, 2]
    x_grad_ptr: tl.tensor,  # [rows, WIDTH]
    shares_ptr: tl.tensor,  # [programs, 2, WIDTH]: each program's share of the weight and bias gradients
    rows: int,
    upstream_stride: int,
    x_stride: int,
    WIDTH: tl.constexpr,
    CENTRE: tl.constexpr,
    ROWS: tl.constexpr,
    PIECES: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    # A program stays resident and walks over rows, so the parameter gradients need no atomics and are deterministic.
    program = tl.program_id(0).to(tl.int64)
    if weight_ptr is not None:
        weight = _load_pieces(weight_ptr, True, WIDTH, PIECES, PIECE)
    weight_grad, bias_grad = (), ()
    for _ in tl.static_range(PIECES):
        weight_grad += (tl.zeros((ROWS, PIECE), tl.float32),)
        bias_grad += (tl.zeros((ROWS, PIECE), tl.float32),)
    first, leap = program * ROWS, tl.num_programs(0) * ROWS
    row = first + tl.arange(0, ROWS)[:, None]
    next_upstream = _load_pieces(upstream_ptr + row * upstream_stride, row < rows, WIDTH, PIECES, PIECE)
    next_x = _load_pieces(x_ptr + row * x_stride, row < rows, WIDTH, PIECES, PIECE)
    next_mean = tl.load(statistics_ptr + 2 * row, mask=row < rows, other=0.0)
    next_scale = tl.load(statistics_ptr + 2 * row + 1, mask=row < rows, other=0.0)
    while first < rows:  # not `range`: Triton 3.6's interpreter fails on a bound known only at run time
        upstream, x, mean, scale, ahead = next_upstream, next_x, next_mean, next_scale, row + leap
        # The next rows are on their way while these are reduced.
        next_upstream = _load_pieces(upstream_ptr + ahead * upstream_stride, ahead < rows, WIDTH, PIECES, PIECE)
        next_x = _load_pieces(x_ptr + ahead * x_stride, ahead < rows, WIDTH, PIECES, PIECE)
        next_mean = tl.load(statistics_ptr + 2 * ahead, mask=ahead < rows, other=0.0)
        next_scale = tl.load(statistics_ptr + 2 * ahead + 1, mask=ahead < rows, other=0.0)

        normals, slopes, weight_sums, bias_sums = (), (), (), ()
        for index in tl.static_range(PIECES):
            normal, slope = x[index].to(tl.float32), upstream[index].to(tl.float32)
            if CENTRE:
                normal -= mean
            normal *= scale
            weight_sums += (weight_grad[index] + slope * normal,)
            bias_sums += (bias_grad[index] + slope,)
            if weight_ptr is not None:
                slope *= weight[index].to(tl.float32)
            if index == 0:
                along, total = slope * normal, slope
            else:
                along, total = along + slope * normal, total + slope
            normals += (normal,)
            slopes += (slope,)
        weight_grad, bias_grad = weight_sums, bias_sums
        mean_along = tl.sum(along, axis=1)[:, None] / WIDTH
        if CENTRE:
            mean_slope = tl.sum(total, axis=1)[:, None] / WIDTH
        for index in tl.static_range(PIECES):
            column = index * PIECE + tl.arange(0, PIECE)[None, :]
            x_grad = slopes[index] - normals[index] * mean_along
            if CENTRE:
                x_grad -= mean_slope
            tl.store(x_grad_ptr + row * WIDTH + column, x_grad * scale, mask=(row < rows) & (column < WIDTH))
        first += leap
        row = ahead
    for index in tl.static_range(PIECES):
        place = index * PIECE + tl.arange(0, PIECE)
        tl.store(shares_ptr + 2 * program * WIDTH + place, tl.sum(weight_grad[index], axis=0), mask=place < WIDTH)
        tl.store(shares_ptr + (2 * program + 1) * WIDTH + place, tl.sum(bias_grad[index], axis=0), mask=place < WIDTH)


@triton.jit(do_not_specialize=["count"])
def _add_shares_kernel(
    shares_ptr: tl.tensor,  # [count, WIDTH]
    total_ptr: tl.tensor,  # [WIDTH]
    count: int,
    WIDTH: tl.constexpr,
    MOST: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    share, column = tl.arange(0, MOST)[:, None], tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    inside = (share < count) & (column[None, :] < WIDTH)
    shares = tl.load(shares_ptr + share * WIDTH + column[None, :], mask=inside, other=0.0)
    tl.store(total_ptr + column, tl.sum(shares, axis=0), mask=column < WIDTH)


class Tile(NamedTuple):
    """What one program holds at a time."""

    rows: int
    pieces: int
    piece: int
    warps: int
    resident: int  # programs of the backward pass on one multiprocessor


@functools.cache
def _tile(width: int) -> Tile:
    """On an H100, 12 to 20 elements a thread are fastest."""
    whole = triton.next_power_of_2(width)
    piece = min(whole, max(128, whole // 8))
    pieces = -(-width // piece)
    while pieces % 2 == 0:
        pieces, piece = pieces // 2, 2 * piece
    rows = 2 if pieces == 1 and 1024 <= whole <= 2048 else min(32, max(1, 1024 // whole))
    warps = min(16, max(2, triton.next_power_of_2(-(-rows * pieces * piece // (32 * 20)))))
    # With more than 16 elements a thread, the registers do not last for 16 warps.
    resident_warps = 16 if rows * pieces * piece <= 16 * 32 * warps else 12
    return Tile(rows, pieces, piece, warps, max(1, resident_warps // warps))


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centre: bool,
    dtype: torch.dtype,
    shape: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor]:
    rows, width = x.shape
    # Allocated in its final shape: autograd forbids in-place ops on a view made inside a Function.
    out = x.new_empty(shape or x.shape, dtype=dtype)
    statistics = x.new_empty((rows, 2), dtype=torch.float32)
    tile = _tile(width)
    with launching_on(x.device):
        _forward_kernel[(-(-rows // tile.rows),)](
            x, weight, bias, out, statistics, rows, x.stride(0), eps,
            width, centre, tile.rows, tile.pieces, tile.piece, num_warps=tile.warps,
        )  # fmt: skip
    return out, statistics


def backward(
    upstream: Tensor, x: Tensor, weight: Tensor | None, statistics: Tensor, centre: bool, shape: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor]:
    rows, width = x.shape
    tile = _tile(width)
    resident = tile.resident * _multiprocessors(x.device)
    programs, most = min(-(-rows // tile.rows), resident), 1 << (resident - 1).bit_length()
    x_grad = x.new_empty(shape)
    shares = x.new_empty((programs, 2, width), dtype=torch.float32)
    totals = x.new_empty((2, width), dtype=torch.float32 if weight is None else weight.dtype)
    columns = max(8, SHARES_AT_ONCE // most)
    # Left alone, the compiler takes so many registers that fewer programs fit. fp32 rows really need them.
    is_capped = x.element_size() == upstream.element_size() == 2 and not torch.version.hip
    cap = {"maxnreg": min(255, REGISTERS // (32 * tile.warps * tile.resident)) & -8} if is_capped else {}
    with launching_on(x.device):
        _backward_kernel[(programs,)](
            upstream, x, weight, statistics, x_grad, shares, rows, upstream.stride(0), x.stride(0),
            width, centre, tile.rows, tile.pieces, tile.piece, num_warps=tile.warps, **cap,
        )  # fmt: skip
        _add_shares_kernel[(-(-2 * width // columns),)](shares, totals, programs, 2 * width, most, columns, num_warps=8)
    return x_grad, totals[0], totals[1]
