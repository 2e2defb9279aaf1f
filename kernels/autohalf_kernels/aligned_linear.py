"""A linear layer of an odd width, such as 50,257, at the speed of an even one.

Tensor cores want rows that start on a 16-byte boundary. So the result's rows get a gap after them, and the few columns
past the last multiple of 64 get a small product of their own. The weight is neither padded nor copied.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

ALIGNMENT = 64
WORKABLE_ALIGNMENT = 8


def empty_aligned(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Dense but for the gap after each row. It is no view, so autograd allows writing to it."""
    width = shape[-1] if shape[-1] % WORKABLE_ALIGNMENT == 0 else -(-shape[-1] // ALIGNMENT) * ALIGNMENT
    with_gaps = (*shape[:-1], width)
    strides = torch.empty(with_gaps, device="meta").stride()
    if like.is_cpu:  # oneDNN's AMX products read one element past an odd row, and pass on a NaN that they find there
        return like.new_zeros(with_gaps).as_strided_(shape, strides)
    return like.new_empty_strided(shape, strides)


def aligned_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` on tensors of one dtype. The result is not contiguous."""
    return _AlignedLinear.apply(x, weight, bias)


def aligned_parts(width: int) -> tuple[slice, slice]:
    even = width // ALIGNMENT * ALIGNMENT
    return slice(0, even), slice(even, width)


def linear_into(out: Tensor, rows: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    for part in aligned_parts(len(weight)):
        if bias is None:
            torch.mm(rows, weight[part].t(), out=out[:, part])
        else:
            torch.addmm(bias[part], rows, weight[part].t(), out=out[:, part])


class _AlignedLinear(torch.autograd.Function):
    repeatable = True  # its backward may run any number of times

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        out = empty_aligned(x, (*x.shape[:-1], len(weight)))
        linear_into(out.view(-1, len(weight)), x.reshape(-1, x.shape[-1]), weight, bias)
        ctx.save_for_backward(x, weight)
        ctx.set_materialize_grads(False)  # weight decay would move weights that got zeros in place of None
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if upstream is None:
            return None, None, None
        x, weight = ctx.saved_tensors
        rows, grad = x.reshape(-1, x.shape[-1]), upstream.reshape(-1, len(weight))
        bias_grad = grad.sum(0) if ctx.needs_input_grad[2] else None
        if torch.is_grad_enabled():  # create_graph: the gradient itself has to be differentiable
            return (grad @ weight).view(x.shape), grad.t() @ rows, bias_grad
        if grad.stride(1) != 1 or grad.stride(0) % WORKABLE_ALIGNMENT or not grad.stride(0):
            grad = empty_aligned(grad, grad.shape).copy_(grad)
        most, rest = aligned_parts(len(weight))
        x_grad = weight_grad = None
        if ctx.needs_input_grad[0]:
            x_grad = torch.mm(grad[:, rest], weight[rest]).addmm_(grad[:, most], weight[most]).view(x.shape)
        if ctx.needs_input_grad[1]:
            weight_grad = weight.new_empty(weight.shape)
            for part in (most, rest):
                torch.mm(grad[:, part].t(), rows, out=weight_grad[part])
        return x_grad, weight_grad, bias_grad
