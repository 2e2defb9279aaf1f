"""Parts of a transformer block's backward pass, each in one pass over memory.

They also sum what they write over its rows, which is the gradient of the bias of the linear layer before them. Such
sums leave as fp32 shares, and `add_shares` finishes several of them in one launch. They need a device on which Triton
runs. Beside each function stands one with the same arguments that only allocates its results, for a compiler to trace.
"""

from typing import Any

import torch
from torch import Tensor


def _dense(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def bias_results(parts: list[Tensor], mask: Any, mask_scale: Any, gelu_input: Any, tanh: Any) -> tuple[Tensor, Tensor]:
    from . import bias_backward_triton

    first, width = parts[0], len(parts) * parts[0].shape[-1]
    count = bias_backward_triton.count_of_shares(width, gelu_input is not None, first.device)
    return first.new_empty((*first.shape[:-1], width)), first.new_empty((count, width), dtype=torch.float32)


def bias_backward(
    parts: list[Tensor], mask: Tensor | None, mask_scale: float, gelu_input: Tensor | None, tanh: bool
) -> tuple[Tensor, Tensor]:
    """The gradient of a linear layer's result, and the shares of its bias's.

    Several `parts` of one shape and dtype are concatenated, as those of query, key and value are. A single one may
    first go back through dropout, whose `mask` is given, and then through GELU.
    """
    from . import bias_backward_triton

    grad, shares = bias_results(parts, mask, mask_scale, gelu_input, tanh)
    mask, gelu_input = _dense(mask, gelu_input)
    bias_backward_triton.launch(_dense(*parts), mask, mask_scale, gelu_input, tanh, grad, shares)
    return grad, shares


def norm_results(
    upstream: Tensor,
    x: Tensor,
    weight: Any,
    mean: Any,
    scale: Any,
    residual: Any,
    is_post_norm: Any,
    dtype: torch.dtype,
    mask: Any,
    mask_scale: Any,
    branch_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor]:
    from . import norm_triton

    width = x.shape[-1]
    branch = x.new_empty(x.shape if branch_dtype else 0, dtype=branch_dtype)
    shares = x.new_empty((norm_triton.count_of_shares(width, x.device), 3, width), dtype=torch.float32)
    return x.new_empty(x.shape, dtype=dtype), branch, shares


def norm_backward(
    upstream: Tensor,
    x: Tensor,
    weight: Tensor,
    mean: Tensor | None,
    scale: Tensor,
    residual: Tensor | None,
    is_post_norm: bool,
    dtype: torch.dtype,
    mask: Tensor | None,
    mask_scale: float,
    branch_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Goes back through LayerNorm, or RMSNorm without a `mean`, then through a residual sum and its branch's dropout.

    `residual` is the gradient that a skip connection brings: to the norm's result if `is_post_norm`, and otherwise to
    its input. The results are the gradient of `x` in `dtype`, that of the branch if there is a `branch_dtype`, and
    three sets of shares: of the norm's weight, of its bias, and of the last of the two gradients.
    """
    from . import norm_triton

    given = upstream, x, weight, mean, scale, residual
    x_grad, branch_grad, shares = norm_results(*given, is_post_norm, dtype, mask, mask_scale, branch_dtype)
    upstream, x, weight, mean, scale, residual, mask = _dense(*given, mask)
    around = norm_triton.Surroundings(residual, is_post_norm, mask, mask_scale, branch_grad if branch_dtype else None)
    norm_triton.backward_in_block(upstream, x, weight, (mean, scale), around, x_grad, shares)
    return x_grad, branch_grad, shares


def empty_totals(shares: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return [each.new_empty(each.shape[1], dtype=dtype) for each in shares]


def add_shares(shares: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Each matrix's sum over its rows."""
    from . import shares_triton

    totals = empty_totals(shares, dtype)
    shares_triton.add_several([each if each.stride(1) == 1 else each.contiguous() for each in shares], totals)
    return totals
