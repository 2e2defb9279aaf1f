"""LayerNorm and RMSNorm over the last dimension."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .support import triton_runs_on

MAX_WIDTH = 16384  # a row has to fit in one program's registers
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def normalize_reference(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, *, centre: bool = True
) -> Tensor:
    """LayerNorm, or RMSNorm if not `centre`, in PyTorch's own ops and at least fp32."""
    wide = torch.promote_types(x.dtype, torch.float32)
    x, weight, bias = x.to(wide), None if weight is None else weight.to(wide), None if bias is None else bias.to(wide)
    if centre:
        return F.layer_norm(x, x.shape[-1:], weight, bias, eps)
    out = F.rms_norm(x, x.shape[-1:], weight, eps)
    return out if bias is None else out + bias


def normalize(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    *,
    centre: bool = True,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Like `normalize_reference`, in one pass. Input, parameters and output may each have their own dtype."""
    out_dtype = out_dtype or x.dtype
    affine = [tensor for tensor in (weight, bias) if tensor is not None]
    if (
        x.numel() > 0
        and x.shape[-1] <= MAX_WIDTH
        and all(tensor.dtype in DTYPES for tensor in (x, *affine))
        and all(tensor.shape == x.shape[-1:] and tensor.device == x.device for tensor in affine)
        and triton_runs_on(x.device)
    ):
        return _Normalize.apply(x, weight, bias, eps, centre, out_dtype)
    return normalize_reference(x, weight, bias, eps, centre=centre).to(out_dtype)


def _rows(tensor: Tensor) -> Tensor:
    rows = tensor.reshape(-1, tensor.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def _dense(vector: Tensor | None) -> Tensor | None:
    return None if vector is None else vector.contiguous()


class _Normalize(torch.autograd.Function):
    repeatable = True  # its backward may run any number of times

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centre: bool, dtype: torch.dtype
    ) -> Tensor:
        from .norm_triton import forward

        out, statistics = forward(_rows(x), _dense(weight), _dense(bias), eps, centre, dtype, x.shape)
        ctx.save_for_backward(x, weight, bias, *statistics)
        ctx.set_materialize_grads(False)  # weight decay would move weights that got zeros in place of None
        ctx.eps, ctx.centre = eps, centre
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        from .norm_triton import backward

        if upstream is None:
            return (None,) * 6
        x, weight, bias, *statistics = ctx.saved_tensors
        needed = ctx.needs_input_grad[:3]
        if torch.is_grad_enabled():  # create_graph: the gradient itself has to be differentiable
            out = normalize_reference(x, weight, bias, ctx.eps, centre=ctx.centre).to(upstream.dtype)
            inputs = [tensor for tensor, wanted in zip((x, weight, bias), needed, strict=True) if wanted]
            found = iter(torch.autograd.grad(out, inputs, upstream, create_graph=True))
            return *(next(found) if wanted else None for wanted in needed), None, None, None
        grads = backward(_rows(upstream), _rows(x), _dense(weight), statistics, ctx.centre, x.shape)
        return *(grad if wanted else None for grad, wanted in zip(grads, needed, strict=True)), None, None, None
