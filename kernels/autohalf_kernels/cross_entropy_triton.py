"""The Triton side of `cross_entropy` and `linear_cross_entropy`.

A row is read as whole 16-byte vectors, one to a thread, and the few elements before and after them on their own. Each
thread keeps its own running maximum, so that warps meet only once a row.
"""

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
    stages: int = 1


FORWARD = Launch(4096, 8)
BACKWARD = Launch(4096, 4)
# By the most bytes in a row. Large programs keep few rows in flight, so that the second reading hits the cache.
ONE_PASS = {80_000: Launch(8192, 16), 160_000: Launch(8192, 16), float("inf"): Launch(32768, 32)}
SCALING_BLOCK = 4096

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-3.4028234663852886e38)  # not -inf: all that a thread reads may be masked with that


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * LOG2_E)  # `tl.exp` spends three more instructions on subnormal results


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
    STAGES: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (CLASSES // VECTOR * VECTOR + BLOCK - 1) // BLOCK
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
            for block in range(blocks):
                tl.store(body_ptr + block * BLOCK + tile, 0.0, mask=block * BLOCK + tile < body)
    else:
        is_class = (target >= 0) & (target < CLASSES)
        column = tl.where(is_class, target, 0).to(tl.int32)
        chosen = tl.load(row_ptr + column).to(tl.float32)
        edge_x = tl.load(row_ptr + edge, mask=edge < CLASSES, other=float("-inf")).to(tl.float32)
        maxima = tl.full((BLOCK // VECTOR,), LOWEST, tl.float32)
        totals, sums = tl.zeros_like(maxima), tl.zeros_like(maxima)
        for block in tl.range(blocks, num_stages=STAGES):
            at = block * BLOCK + tile
            x = tl.load(body_ptr + at, mask=at < body, other=float("-inf")).to(tl.float32)
            new_maxima = tl.maximum(maxima, tl.max(x, 1))
            totals = totals * _exp(maxima - new_maxima) + tl.sum(_exp(x - new_maxima[:, None]), 1)
            maxima = new_maxima
            if SMOOTHED:
                sums += tl.sum(tl.where(at < body, x, 0.0), 1)
        largest = tl.maximum(tl.max(maxima), tl.max(edge_x))
        total = tl.sum(totals * _exp(maxima - largest)) + tl.sum(_exp(edge_x - largest))
        total = tl.where(is_class, total, float("nan"))
        if SMOOTHED:
            chosen += smoothing * ((tl.sum(sums) + tl.sum(tl.where(edge < CLASSES, edge_x, 0.0))) / CLASSES - chosen)
        tl.store(loss_ptr + row, largest - chosen + tl.log(total))
        if log_total_ptr is not None:
            tl.store(log_total_ptr + row, largest + tl.log(total))
        if scale_ptr is not None:
            scale = tl.load(scale_ptr)
            factor, for_others = scale / total, scale * smoothing / CLASSES
            for_target = scale * (1 - smoothing) + for_others
            edge_grad = _exp(edge_x - largest) * factor - tl.where(edge == column, for_target, for_others)
            tl.store(row_ptr + edge, edge_grad, mask=edge < CLASSES)
            for block in tl.range(blocks, num_stages=STAGES):
                start = (blocks - 1 - block) * BLOCK  # what was read last is the likeliest to be in the cache
                inside = tile < body - start
                x = tl.load(body_ptr + start + tile, mask=inside, eviction_policy="evict_first").to(tl.float32)
                grad = _exp(x - largest) * factor - tl.where(tile == column - head - start, for_target, for_others)
                tl.store(body_ptr + start + tile, grad, mask=inside, eviction_policy="evict_first")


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
    CLASSES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (CLASSES + BLOCK - 1) // BLOCK
    row, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    column = block * BLOCK + tl.arange(0, BLOCK)
    target = tl.load(target_ptr + row)
    if block < CLASSES // BLOCK:
        x = tl.load(logits_ptr + row * stride + column).to(tl.float32)
    else:
        x = tl.load(logits_ptr + row * stride + column, mask=column < CLASSES, other=0.0).to(tl.float32)
    wanted = tl.where(column == target, 1 - smoothing, 0.0) + smoothing / CLASSES
    grad = (tl.exp(x - tl.load(log_total_ptr + row)) - wanted) * tl.load(upstream_ptr + row * upstream_stride)
    grad = tl.where(target == ignore_index, 0.0, grad)
    if block < CLASSES // BLOCK:
        tl.store(grad_ptr + row * grad_stride + column, grad)
    else:
        tl.store(grad_ptr + row * grad_stride + column, grad, mask=column < CLASSES)


@triton.jit
def _scaling_kernel(x_ptr: tl.tensor, scale_ptr: tl.tensor, out_ptr: tl.tensor, size: int, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, tl.load(x_ptr + at, mask=at < size).to(tl.float32) * tl.load(scale_ptr), mask=at < size)


def _fitted(launch: Launch, logits: Tensor) -> Launch:
    """The same bytes to a thread, in a program that is no larger than a row."""
    whole = launch.block * 2 // logits.element_size()
    block = min(whole, max(16, triton.next_power_of_2(logits.shape[1])))
    return Launch(block, max(1, launch.warps * block // whole), launch.stages)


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
    one_pass = next(launch for most, launch in ONE_PASS.items() if classes * logits.element_size() <= most)
    block, warps, stages = _fitted(FORWARD if scale is None else one_pass, logits)
    with launching_on(logits.device):
        _row_kernel[(rows,)](
            logits, target, losses, log_totals, scale, logits.stride(0), ignore_index, smoothing,
            smoothing > 0, classes, 16 // logits.element_size(), block, stages, num_warps=warps,
        )  # fmt: skip


def forward(logits: Tensor, target: Tensor, ignore_index: int, smoothing: float) -> tuple[Tensor, Tensor]:
    losses, log_totals = (logits.new_empty(len(logits), dtype=torch.float32) for _ in range(2))
    row_losses(logits, target, ignore_index, smoothing, losses, log_totals)
    return losses, log_totals


def backward(
    upstream: Tensor, logits: Tensor, target: Tensor, log_totals: Tensor, ignore_index: int, smoothing: float
) -> Tensor:
    rows, classes = logits.shape
    grad, (block, warps, _) = empty_aligned(logits, logits.shape), _fitted(BACKWARD, logits)
    with launching_on(logits.device):
        _backward_kernel[(rows * triton.cdiv(classes, block),)](
            upstream, logits, target, log_totals, grad, upstream.stride(0), logits.stride(0), grad.stride(0),
            ignore_index, smoothing, classes, block, num_warps=warps,
        )  # fmt: skip
    return grad


def scaled(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous `x` times a scalar, multiplied in fp32 and rounded once."""
    out = torch.empty_like(x, dtype=dtype)
    with launching_on(x.device):
        _scaling_kernel[(triton.cdiv(x.numel(), SCALING_BLOCK),)](x, scale, out, x.numel(), SCALING_BLOCK, num_warps=8)
    return out
