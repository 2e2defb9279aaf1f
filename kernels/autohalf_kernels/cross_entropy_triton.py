"""The Triton side of `cross_entropy`. Only a row's last block is masked, since a mask rules out wide accesses."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .aligned_linear import empty_aligned
from .support import launching_on

LARGEST_BLOCK = 4096


@triton.jit
def _absorb(x: tl.tensor, largest: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    new_largest = tl.maximum(largest, tl.max(x))
    return new_largest, total * tl.exp(largest - new_largest) + tl.exp(x - new_largest)


@triton.jit
def _forward_kernel(
    logits_ptr: tl.tensor,  # [rows, CLASSES]
    target_ptr: tl.tensor,  # [rows]
    loss_ptr: tl.tensor,  # [rows]
    log_total_ptr: tl.tensor,  # [rows]
    stride: int,
    ignore_index: int,
    smoothing: float,
    SMOOTHED: tl.constexpr,
    CLASSES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    row_ptr, lanes = logits_ptr + row * stride, tl.arange(0, BLOCK)
    target = tl.load(target_ptr + row)
    if target == ignore_index:
        tl.store(loss_ptr + row, 0.0)
        tl.store(log_total_ptr + row, 0.0)
    else:
        largest = tl.full((), -3e38, tl.float32)  # not -inf: a whole block may be masked with that
        total, plain_sum = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
        for block in range(CLASSES // BLOCK):
            x = tl.load(row_ptr + block * BLOCK + lanes).to(tl.float32)
            largest, total = _absorb(x, largest, total)
            if SMOOTHED:
                plain_sum += x
        if CLASSES % BLOCK:
            inside = lanes < CLASSES % BLOCK
            last = tl.load(row_ptr + CLASSES // BLOCK * BLOCK + lanes, mask=inside, other=0.0).to(tl.float32)
            largest, total = _absorb(tl.where(inside, last, float("-inf")), largest, total)
            plain_sum += last
        log_total = largest + tl.log(tl.sum(total))
        is_class = (target >= 0) & (target < CLASSES)
        chosen = tl.load(row_ptr + tl.where(is_class, target, 0)).to(tl.float32)
        if SMOOTHED:
            chosen += smoothing * (tl.sum(plain_sum) / CLASSES - chosen)
        log_total = tl.where(is_class, log_total, float("nan"))
        tl.store(loss_ptr + row, log_total - chosen)
        tl.store(log_total_ptr + row, log_total)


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


def _block(classes: int) -> int:
    return min(LARGEST_BLOCK, triton.next_power_of_2(classes))


def forward(logits: Tensor, target: Tensor, ignore_index: int, smoothing: float) -> tuple[Tensor, Tensor]:
    rows, classes = logits.shape
    losses, log_totals = logits.new_empty(rows, dtype=torch.float32), logits.new_empty(rows, dtype=torch.float32)
    with launching_on(logits.device):
        _forward_kernel[(rows,)](
            logits, target, losses, log_totals, logits.stride(0), ignore_index, smoothing,
            smoothing > 0, classes, _block(classes),
        )  # fmt: skip
    return losses, log_totals


def backward(
    upstream: Tensor, logits: Tensor, target: Tensor, log_totals: Tensor, ignore_index: int, smoothing: float
) -> Tensor:
    rows, classes = logits.shape
    grad, block = empty_aligned(logits, logits.shape), _block(classes)
    with launching_on(logits.device):
        _backward_kernel[(rows * triton.cdiv(classes, block),)](
            upstream, logits, target, log_totals, grad, upstream.stride(0), logits.stride(0), grad.stride(0),
            ignore_index, smoothing, classes, block,
        )  # fmt: skip
    return grad
