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

from . import shares_triton
from .support import launching_on, multiprocessors, register_cap

RESIDENT_WARPS_IN_BLOCK = 8

Statistics = Sequence[Tensor | None]  # each row's mean, which RMSNorm has not, and its reciprocal deviation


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
def _load_mask(
    mask_ptr: tl.tensor, row: tl.tensor, rows: int, WIDTH: tl.constexpr, PIECES: tl.constexpr, PIECE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A thread takes 8 bytes, as it takes 8 of the other tensors' elements. With 16 it would have to exchange them."""
    pieces = ()
    for index in tl.static_range(PIECES):
        column = index * PIECE + tl.arange(0, PIECE)[None, :]
        at = tl.max_contiguous(row * WIDTH + column, [1, min(8, PIECE)])
        pieces += (tl.load(mask_ptr + at, mask=(row < rows) & (column < WIDTH), other=0),)
    return pieces


@triton.jit
def _forward_kernel(
    x_ptr: tl.tensor,  # [rows, WIDTH]
    weight_ptr: tl.tensor,  # [WIDTH] or None
    bias_ptr: tl.tensor,  # [WIDTH] or None
    out_ptr: tl.tensor,  # [rows, WIDTH]
    mean_ptr: tl.tensor,  # [rows], or None for RMSNorm
    scale_ptr: tl.tensor,  # [rows]: the reciprocal deviation
    rows: int,
    x_stride: int,
    eps: float,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    PIECES: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    x = _load_pieces(x_ptr + row * x_stride, row < rows, WIDTH, PIECES, PIECE)
    mean = tl.zeros((ROWS, 1), tl.float32)
    if mean_ptr is not None:
        total = tl.zeros((ROWS, PIECE), tl.float32)
        for index in tl.static_range(PIECES):
            total += x[index].to(tl.float32)
        mean = tl.sum(total, axis=1)[:, None] / WIDTH
        tl.store(mean_ptr + row, mean, mask=row < rows)
    squares = tl.zeros((ROWS, PIECE), tl.float32)
    for index in tl.static_range(PIECES):
        column = index * PIECE + tl.arange(0, PIECE)[None, :]
        centred = tl.where(column < WIDTH, x[index].to(tl.float32) - mean, 0.0)
        squares += centred * centred
    scale = 1.0 / tl.sqrt(tl.sum(squares, axis=1)[:, None] / WIDTH + eps)
    tl.store(scale_ptr + row, scale, mask=row < rows)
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
    mean_ptr: tl.tensor,  # [rows], or None for RMSNorm
    scale_ptr: tl.tensor,  # [rows]
    residual_ptr: tl.tensor,  # [rows, WIDTH] or None
    mask_ptr: tl.tensor,  # [rows, WIDTH] or None
    x_grad_ptr: tl.tensor,  # [rows, WIDTH]
    branch_grad_ptr: tl.tensor,  # [rows, WIDTH] or None
    shares_ptr: tl.tensor,  # [programs, SUMS, WIDTH]: of the gradients of weight, bias, and the branch's bias
    rows: int,
    upstream_stride: int,
    x_stride: int,
    mask_scale: float,
    WIDTH: tl.constexpr,
    POST_NORM: tl.constexpr,
    SUMS: tl.constexpr,
    ROWS: tl.constexpr,
    PIECES: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    # A program stays resident and walks over rows, so the parameter gradients need no atomics and are deterministic.
    program = tl.program_id(0).to(tl.int64)
    if weight_ptr is not None:
        weight = _load_pieces(weight_ptr, True, WIDTH, PIECES, PIECE)
    weight_grad, bias_grad, branch_bias_grad = (), (), ()
    for _ in tl.static_range(PIECES):
        weight_grad += (tl.zeros((ROWS, PIECE), tl.float32),)
        bias_grad += (tl.zeros((ROWS, PIECE), tl.float32),)
        branch_bias_grad += (tl.zeros((ROWS, PIECE), tl.float32),)
    first, leap = program * ROWS, tl.num_programs(0) * ROWS
    row = first + tl.arange(0, ROWS)[:, None]
    next_upstream = _load_pieces(upstream_ptr + row * upstream_stride, row < rows, WIDTH, PIECES, PIECE)
    next_x = _load_pieces(x_ptr + row * x_stride, row < rows, WIDTH, PIECES, PIECE)
    next_scale = tl.load(scale_ptr + row, mask=row < rows, other=0.0)
    if mean_ptr is not None:
        next_mean = tl.load(mean_ptr + row, mask=row < rows, other=0.0)
    if residual_ptr is not None:
        next_residual = _load_pieces(residual_ptr + row * WIDTH, row < rows, WIDTH, PIECES, PIECE)
    if mask_ptr is not None:
        next_mask = _load_mask(mask_ptr, row, rows, WIDTH, PIECES, PIECE)
    while first < rows:  # not `range`: Triton 3.6's interpreter fails on a bound known only at run time
        upstream, x, scale, ahead = next_upstream, next_x, next_scale, row + leap
        # The next rows are on their way while these are reduced.
        next_upstream = _load_pieces(upstream_ptr + ahead * upstream_stride, ahead < rows, WIDTH, PIECES, PIECE)
        next_x = _load_pieces(x_ptr + ahead * x_stride, ahead < rows, WIDTH, PIECES, PIECE)
        next_scale = tl.load(scale_ptr + ahead, mask=ahead < rows, other=0.0)
        if mean_ptr is not None:
            mean = next_mean
            next_mean = tl.load(mean_ptr + ahead, mask=ahead < rows, other=0.0)
        if residual_ptr is not None:
            residual = next_residual
            next_residual = _load_pieces(residual_ptr + ahead * WIDTH, ahead < rows, WIDTH, PIECES, PIECE)
        if mask_ptr is not None:
            mask = next_mask
            next_mask = _load_mask(mask_ptr, ahead, rows, WIDTH, PIECES, PIECE)

        normals, slopes, weight_sums, bias_sums = (), (), (), ()
        for index in tl.static_range(PIECES):
            normal, slope = x[index].to(tl.float32), upstream[index].to(tl.float32)
            if residual_ptr is not None and POST_NORM:
                slope += residual[index].to(tl.float32)
            if mean_ptr is not None:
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
        if mean_ptr is not None:
            mean_slope = tl.sum(total, axis=1)[:, None] / WIDTH
        branch_bias_sums = ()
        for index in tl.static_range(PIECES):
            column = index * PIECE + tl.arange(0, PIECE)[None, :]
            at, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
            grad = slopes[index] - normals[index] * mean_along
            if mean_ptr is not None:
                grad -= mean_slope
            grad *= scale
            if residual_ptr is not None and not POST_NORM:
                grad += residual[index].to(tl.float32)
            tl.store(x_grad_ptr + at, grad, mask=inside)
            if mask_ptr is not None:
                grad *= mask[index].to(tl.float32) * mask_scale
            if branch_grad_ptr is not None:
                tl.store(branch_grad_ptr + at, grad, mask=inside)
            branch_bias_sums += (branch_bias_grad[index] + grad,)
        if SUMS > 2:
            branch_bias_grad = branch_bias_sums
        first += leap
        row = ahead
    for index in tl.static_range(PIECES):
        place = index * PIECE + tl.arange(0, PIECE)
        share_ptr = shares_ptr + SUMS * program * WIDTH + place
        tl.store(share_ptr, tl.sum(weight_grad[index], axis=0), mask=place < WIDTH)
        tl.store(share_ptr + WIDTH, tl.sum(bias_grad[index], axis=0), mask=place < WIDTH)
        if SUMS > 2:
            tl.store(share_ptr + 2 * WIDTH, tl.sum(branch_bias_grad[index], axis=0), mask=place < WIDTH)


class Surroundings(NamedTuple):
    """What a block does beside its norm. `fused_backward.norm_backward` explains them."""

    residual: Tensor | None = None
    is_post_norm: bool = False
    mask: Tensor | None = None
    mask_scale: float = 1.0
    branch_grad: Tensor | None = None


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


def forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centre: bool,
    dtype: torch.dtype,
    shape: Sequence[int] | None = None,
) -> tuple[Tensor, Statistics]:
    rows, width = x.shape
    # Allocated in its final shape: autograd forbids in-place ops on a view made inside a Function.
    out = x.new_empty(shape or x.shape, dtype=dtype)
    scale = x.new_empty(rows, dtype=torch.float32)
    statistics = torch.empty_like(scale) if centre else None, scale
    tile = _tile(width)
    with launching_on(x.device):
        _forward_kernel[(-(-rows // tile.rows),)](
            x, weight, bias, out, *statistics, rows, x.stride(0), eps,
            width, tile.rows, tile.pieces, tile.piece, num_warps=tile.warps,
        )  # fmt: skip
    return out, statistics


def backward(
    upstream: Tensor, x: Tensor, weight: Tensor | None, statistics: Statistics, centre: bool, shape: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor]:
    rows, width = x.shape
    tile = _tile(width)
    resident = tile.resident * multiprocessors(x.device)
    x_grad = x.new_empty(shape)
    shares = x.new_empty((min(-(-rows // tile.rows), resident), 2, width), dtype=torch.float32)
    # Left alone, the compiler takes so many registers that fewer programs fit. fp32 rows really need them.
    cap = register_cap(tile.warps, tile.resident) if x.element_size() == upstream.element_size() == 2 else {}
    _launch_backward(
        upstream, x, weight, statistics if centre else (None, statistics[1]), Surroundings(), x_grad, shares, tile, cap
    )
    totals = shares_triton.add(shares, torch.float32 if weight is None else weight.dtype, resident)
    return x_grad, totals[0], totals[1]


@functools.cache
def _tile_in_block(width: int) -> Tile:
    """With more to hold for each element, fewer programs fit. They also leave fewer shares."""
    tile = _tile(width)
    return tile._replace(resident=max(1, RESIDENT_WARPS_IN_BLOCK // tile.warps))


def count_of_shares(width: int, device: torch.device) -> int:
    return _tile_in_block(width).resident * multiprocessors(device)


def backward_in_block(
    upstream: Tensor,
    x: Tensor,
    weight: Tensor,
    statistics: Statistics,
    around: Surroundings,
    x_grad: Tensor,
    shares: Tensor,
) -> None:
    """All are contiguous."""
    width = x.shape[-1]
    upstream, x = upstream.view(-1, width), x.view(-1, width)
    _launch_backward(upstream, x, weight, statistics, around, x_grad, shares, _tile_in_block(width), {})


def _launch_backward(
    upstream: Tensor,
    x: Tensor,
    weight: Tensor | None,
    statistics: Statistics,
    around: Surroundings,
    x_grad: Tensor,
    shares: Tensor,
    tile: Tile,
    options: dict[str, int],
) -> None:
    (rows, width), (programs, sums, _) = x.shape, shares.shape
    with launching_on(x.device):
        _backward_kernel[(programs,)](
            upstream, x, weight, *statistics, around.residual, around.mask, x_grad, around.branch_grad, shares,
            rows, upstream.stride(0), x.stride(0), around.mask_scale,
            width, around.is_post_norm, sums, tile.rows, tile.pieces, tile.piece, num_warps=tile.warps, **options,
        )  # fmt: skip
