"""The Triton side of `cross_entropy` and `linear_cross_entropy`.

A row is read as whole 16-byte vectors, one to a thread, and the few elements before and after them on their own. Each
thread keeps its own running maximum, so that warps meet only once a row, and asks for its next vectors before it works
on those that it has.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .aligned_linear import empty_aligned
from .support import launching_on


class Launch(NamedTuple):
    block: int  # 16-bit elements that a program loads at once
    warps: int


FORWARD = Launch(2048, 4)
BACKWARD = Launch(2048, 4)
# By the most bytes in a row. Large programs keep few rows in flight, so that the second reading hits the cache.
ONE_PASS = ((80_000, Launch(4096, 8)), (160_000, Launch(4096, 16)), (math.inf, Launch(16384, 32)))
SCALING_BLOCK = 4096

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-3.4028234663852886e38)  # not -inf: all that a thread reads may be masked with that


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * LOG2_E)  # `tl.exp` spends three more instructions on subnormal results


@triton.jit
def _absorb(
    x: tl.tensor, inside: tl.tensor, maxima: tl.tensor, totals: tl.tensor, sums: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    x = x.to(tl.float32)
    new_maxima = tl.maximum(maxima, tl.max(x, 1))
    totals = totals * _exp(maxima - new_maxima) + tl.sum(_exp(x - new_maxima[:, None]), 1)
    return new_maxima, totals, sums + tl.sum(tl.where(inside, x, 0.0), 1)


@triton.jit
def _gradient(x: tl.tensor, largest: tl.tensor, factor: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return _exp(x.to(tl.float32) - largest) * factor - wanted


@triton.jit
def _row_kernel(
    logits_ptr: tl.tensor,  # [rows, CLASSES]
    target_ptr: tl.tensor,  # [rows]
    loss_ptr: tl.tensor,  # [rows]
    log_total_ptr: tl.tensor,  # [rows], or None
    scale_ptr: tl.tensor,  # [], or None. If given, the logits are overwritten with their gradient times this
    stride: int,
    ignore_index: int,
    smoothing: float,
    SMOOTHED: tl.constexpr,
    CLASSES: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    last: tl.constexpr = (CLASSES - 1) // BLOCK * BLOCK  # where the last block starts
    row = tl.program_id(0).to(tl.int64)
    body_start = (row * stride + VECTOR - 1) // VECTOR * VECTOR
    row_ptr, body_ptr = logits_ptr + row * stride, logits_ptr + body_start
    head = (body_start - row * stride).to(tl.int32)
    body = tl.maximum(CLASSES - head, 0) // VECTOR * VECTOR
    tile = tl.arange(0, BLOCK // VECTOR)[:, None] * VECTOR + tl.arange(0, VECTOR)[None, :]
    edge = tl.arange(0, 2 * VECTOR)
    edge = tl.where(edge < head, edge, body + edge)
    target = tl.load(target_ptr + row)
    if target == ignore_index:
        tl.store(loss_ptr + row, 0.0)
        if log_total_ptr is not None:
            tl.store(log_total_ptr + row, 0.0)
        if scale_ptr is not None:
            tl.store(row_ptr + edge, 0.0, mask=edge < CLASSES)
            for start in range(0, CLASSES, BLOCK):
                tl.store(body_ptr + start + tile, 0.0, mask=tile < body - start)
    else:
        x = tl.load(body_ptr + tile, mask=tile < body, other=float("-inf"))
        edge_x = tl.load(row_ptr + edge, mask=edge < CLASSES, other=float("-inf")).to(tl.float32)
        is_class = (target >= 0) & (target < CLASSES)
        chosen_ptr = row_ptr + tl.where(is_class, target, 0)
        chosen = tl.load(chosen_ptr).to(tl.float32)
        if scale_ptr is not None:
            scale = tl.load(scale_ptr)
        maxima = tl.full((BLOCK // VECTOR,), LOWEST, tl.float32)
        totals, sums = tl.zeros_like(maxima), tl.zeros_like(maxima)
        for start in range(0, last, BLOCK):
            ahead = tl.load(body_ptr + start + BLOCK + tile, mask=tile < body - start - BLOCK, other=float("-inf"))
            maxima, totals, sums = _absorb(x, tile < body - start, maxima, totals, sums)
            x = ahead
        maxima, totals, sums = _absorb(x, tile < body - last, maxima, totals, sums)
        largest = tl.maximum(tl.max(maxima), tl.max(edge_x))
        total = tl.sum(totals * _exp(maxima - largest)) + tl.sum(_exp(edge_x - largest))
        total = tl.where(is_class, total, float("nan"))
        loss = largest - chosen + tl.log(total)
        if SMOOTHED:
            mean = (tl.sum(sums) + tl.sum(tl.where(edge < CLASSES, edge_x, 0.0))) / CLASSES
            loss += smoothing * (chosen - mean)
        tl.store(loss_ptr + row, loss)
        if log_total_ptr is not None:
            tl.store(log_total_ptr + row, largest + tl.log(total))
        if scale_ptr is not None:
            factor, wanted = scale / total, scale * smoothing / CLASSES
            tl.store(row_ptr + edge, _gradient(edge_x, largest, factor, wanted), mask=edge < CLASSES)
            for done in range(0, last, BLOCK):  # from the end: what was read last is the likeliest to be in the cache
                at = last - done + tile
                ahead = tl.load(body_ptr + at - BLOCK, mask=at - BLOCK < body, eviction_policy="evict_first")
                grad = _gradient(x, largest, factor, wanted)
                tl.store(body_ptr + at, grad, mask=at < body, eviction_policy="evict_first")
                x = ahead
            grad = _gradient(x, largest, factor, wanted)
            tl.store(body_ptr + tile, grad, mask=tile < body, eviction_policy="evict_first")
            tl.debug_barrier()  # another thread has written the target's element as if it were any other
            tl.store(chosen_ptr, _gradient(chosen, largest, factor, wanted + scale * (1 - smoothing)))


@triton.jit
def _backward_of(
    logits_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    column: tl.tensor,
    END: tl.constexpr,
    target: tl.tensor,
    ignored: tl.tensor,
    log_total: tl.tensor,
    upstream: tl.tensor,
    smoothing: float,
    CLASSES: tl.constexpr,
) -> None:
    x = tl.load(logits_ptr + column, mask=column < END)
    wanted = tl.where(column == target.to(tl.int32), 1 - smoothing + smoothing / CLASSES, smoothing / CLASSES)
    grad = _gradient(x, log_total, 1.0, wanted) * upstream
    tl.store(grad_ptr + column, tl.where(ignored, 0.0, grad), mask=column < END)


@triton.jit
def _backward_kernel(
    upstream_ptr: tl.tensor,  # [rows]
    logits_ptr: tl.tensor,  # [rows, CLASSES]
    target_ptr: tl.tensor,  # [rows]
    log_total_ptr: tl.tensor,  # [rows]
    grad_ptr: tl.tensor,  # [rows, CLASSES]
    upstream_stride: int,
    stride: int,
    grad_stride: int,
    ignore_index: int,
    smoothing: float,
    ALIGNED: tl.constexpr,
    CLASSES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    if ALIGNED:  # Triton notices only multiples of 16 by itself
        stride, grad_stride = stride // 8 * 8, grad_stride // 8 * 8
    blocks: tl.constexpr = (CLASSES + BLOCK - 1) // BLOCK
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # the forward pass has left the last rows in the cache
    row, block = (program // blocks).to(tl.int64), program % blocks
    source, destination = logits_ptr + row * stride, grad_ptr + row * grad_stride
    target, log_total = tl.load(target_ptr + row), tl.load(log_total_ptr + row)
    upstream, ignored = tl.load(upstream_ptr + row * upstream_stride), target == ignore_index
    body: tl.constexpr = CLASSES // 8 * 8  # a mask that ends within a vector rules out wide accesses
    column = block * BLOCK + tl.arange(0, BLOCK)
    _backward_of(source, destination, column, body, target, ignored, log_total, upstream, smoothing, CLASSES)
    if block == blocks - 1:
        edge = body + tl.arange(0, 8)
        _backward_of(source, destination, edge, CLASSES, target, ignored, log_total, upstream, smoothing, CLASSES)


@triton.jit
def _scaling_kernel(x_ptr: tl.tensor, scale_ptr: tl.tensor, out_ptr: tl.tensor, size: int, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, tl.load(x_ptr + at, mask=at < size).to(tl.float32) * tl.load(scale_ptr), mask=at < size)


def _fitted(launch: Launch, logits: Tensor) -> Launch:
    """The same bytes to a thread, in a program that is no larger than a row."""
    whole = launch.block * 2 // logits.element_size()
    block = min(whole, max(16, triton.next_power_of_2(logits.shape[1])))
    return Launch(block, max(1, launch.warps * block // whole))


def row_losses(
    logits: Tensor,
    target: Tensor,
    ignore_index: int,
    smoothing: float,
    losses: Tensor,
    log_totals: Tensor | None = None,
    scale: Tensor | None = None,
) -> None:
    """Fills `losses` and `log_totals`. Given a `scale`, it overwrites the logits with their gradient times that."""
    rows, classes = logits.shape
    launch = FORWARD
    if scale is not None:
        launch = next(launch for most, launch in ONE_PASS if classes * logits.element_size() <= most)
    block, warps = _fitted(launch, logits)
    with launching_on(logits.device):
        _row_kernel[(rows,)](
            logits, target, losses, log_totals, scale, logits.stride(0), ignore_index, smoothing,
            smoothing > 0, classes, 16 // logits.element_size(), block, num_warps=warps,
        )  # fmt: skip


def forward(logits: Tensor, target: Tensor, ignore_index: int, smoothing: float) -> tuple[Tensor, Tensor]:
    losses, log_totals = (logits.new_empty(len(logits), dtype=torch.float32) for _ in range(2))
    row_losses(logits, target, ignore_index, smoothing, losses, log_totals)
    return losses, log_totals


def backward(
    upstream: Tensor, logits: Tensor, target: Tensor, log_totals: Tensor, ignore_index: int, smoothing: float
) -> Tensor:
    rows, classes = logits.shape
    grad, (block, warps) = empty_aligned(logits, logits.shape), _fitted(BACKWARD, logits)
    with launching_on(logits.device):
        _backward_kernel[(rows * triton.cdiv(classes, block),)](
            upstream, logits, target, log_totals, grad, upstream.stride(0), logits.stride(0), grad.stride(0),
            ignore_index, smoothing, logits.stride(0) % 8 == 0, classes, block, num_warps=warps,
        )  # fmt: skip
    return grad


def scaled(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous `x` times a scalar, multiplied in fp32 and rounded once."""
    out = torch.empty_like(x, dtype=dtype)
    with launching_on(x.device):
        _scaling_kernel[(triton.cdiv(x.numel(), SCALING_BLOCK),)](x, scale, out, x.numel(), SCALING_BLOCK, num_warps=8)
    return out
