"""The Triton side of `norm`. All arithmetic is fp32, whatever is loaded and stored."""

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .support import launching_on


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
    TILE_ROWS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    column = tl.arange(0, TILE_WIDTH)[None, :]
    inside = (row < rows) & (column < WIDTH)
    x = tl.load(x_ptr + row * x_stride + column, mask=inside, other=0.0).to(tl.float32)
    if CENTRE:
        mean = tl.sum(x, axis=1)[:, None] / WIDTH
        tl.store(statistics_ptr + 2 * row, mean, mask=row < rows)
        x = tl.where(inside, x - mean, 0.0)
    scale = 1.0 / tl.sqrt(tl.sum(x * x, axis=1)[:, None] / WIDTH + eps)
    tl.store(statistics_ptr + 2 * row + 1, scale, mask=row < rows)
    out = x * scale
    if weight_ptr is not None:
        out *= tl.load(weight_ptr + column, mask=column < WIDTH).to(tl.float32)
    if bias_ptr is not None:
        out += tl.load(bias_ptr + column, mask=column < WIDTH).to(tl.float32)
    tl.store(out_ptr + row * WIDTH + column, out, mask=inside)


@triton.jit
def _load_tile(
    upstream_ptr: tl.tensor,
    x_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: int,
    upstream_stride: int,
    x_stride: int,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    inside = (row < rows) & (column < WIDTH)
    upstream = tl.load(upstream_ptr + row * upstream_stride + column, mask=inside, other=0.0)
    x = tl.load(x_ptr + row * x_stride + column, mask=inside, other=0.0)
    mean = tl.load(statistics_ptr + 2 * row, mask=row < rows, other=0.0)
    return upstream, x, mean, tl.load(statistics_ptr + 2 * row + 1, mask=row < rows, other=0.0)


@triton.jit(do_not_specialize=["rows"])
def _backward_kernel(
    upstream_ptr: tl.tensor,  # [rows, WIDTH]
    x_ptr: tl.tensor,  # [rows, WIDTH]
    weight_ptr: tl.tensor,  # [WIDTH] or None
    statistics_ptr: tl.tensor,  # [rows, 2]
    x_grad_ptr: tl.tensor,  # [rows, WIDTH]
    partial_ptr: tl.tensor,  # [programs, 2, WIDTH]: each program's share of the weight and bias gradients
    rows: int,
    upstream_stride: int,
    x_stride: int,
    WIDTH: tl.constexpr,
    CENTRE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    # A program stays resident and walks over rows, so the parameter gradients need no atomics and are deterministic.
    program = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, TILE_WIDTH)[None, :]
    if weight_ptr is not None:
        weight = tl.load(weight_ptr + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    weight_grad = tl.zeros((TILE_ROWS, TILE_WIDTH), tl.float32)
    bias_grad = tl.zeros((TILE_ROWS, TILE_WIDTH), tl.float32)
    first, leap = program * TILE_ROWS, tl.num_programs(0) * TILE_ROWS
    row = first + tl.arange(0, TILE_ROWS)[:, None]
    ahead = _load_tile(upstream_ptr, x_ptr, statistics_ptr, row, column, rows, upstream_stride, x_stride, WIDTH)
    while first < rows:  # not `range`: Triton 3.6's interpreter fails on a bound known only at run time
        upstream, x, mean, scale = ahead
        # The next tile is on its way while this one is reduced.
        ahead = _load_tile(
            upstream_ptr, x_ptr, statistics_ptr, row + leap, column, rows, upstream_stride, x_stride, WIDTH
        )
        upstream, x = upstream.to(tl.float32), x.to(tl.float32)
        if CENTRE:
            x -= mean
        normal = x * scale
        weight_grad += upstream * normal
        bias_grad += upstream
        if weight_ptr is not None:
            upstream *= weight
        x_grad = upstream - normal * (tl.sum(upstream * normal, axis=1)[:, None] / WIDTH)
        if CENTRE:
            x_grad -= tl.sum(upstream, axis=1)[:, None] / WIDTH
        tl.store(x_grad_ptr + row * WIDTH + column, x_grad * scale, mask=(row < rows) & (column < WIDTH))
        first += leap
        row += leap
    share_ptr = partial_ptr + program * 2 * WIDTH + column
    tl.store(share_ptr, tl.sum(weight_grad, axis=0)[None, :], mask=column < WIDTH)
    tl.store(share_ptr + WIDTH, tl.sum(bias_grad, axis=0)[None, :], mask=column < WIDTH)


@functools.cache
def _tile(width: int) -> tuple[int, int, int]:
    """Rows and columns of a tile, and the warps that work on it: 16 elements a thread is fastest on an H100."""
    tile_width = triton.next_power_of_2(width)
    tile_rows = min(32, max(1, 1024 // tile_width))
    return tile_rows, tile_width, min(16, max(2, tile_rows * tile_width // 512))


@functools.cache
def _resident_programs(device: torch.device, warps: int) -> int:
    if device.type != "cuda":
        return 3
    return torch.cuda.get_device_properties(device).multi_processor_count * max(1, 16 // warps)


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
    tile_rows, tile_width, warps = _tile(width)
    with launching_on(x.device):
        _forward_kernel[(-(-rows // tile_rows),)](
            x, weight, bias, out, statistics, rows, x.stride(0), eps,
            width, centre, tile_rows, tile_width, num_warps=warps,
        )  # fmt: skip
    return out, statistics


def backward(
    upstream: Tensor, x: Tensor, weight: Tensor | None, statistics: Tensor, centre: bool, shape: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor]:
    rows, width = x.shape
    tile_rows, tile_width, warps = _tile(width)
    programs = min(-(-rows // tile_rows), _resident_programs(x.device, warps))
    x_grad = x.new_empty(shape)
    partial = x.new_empty((programs, 2, width), dtype=torch.float32)
    with launching_on(x.device):
        _backward_kernel[(programs,)](
            upstream, x, weight, statistics, x_grad, partial, rows, upstream.stride(0), x.stride(0),
            width, centre, tile_rows, tile_width, num_warps=warps,
        )  # fmt: skip
    weight_grad, bias_grad = partial.sum(0) if weight is None else partial.sum(0).to(weight.dtype)
    return x_grad, weight_grad, bias_grad
