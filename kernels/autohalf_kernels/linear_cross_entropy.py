"""An output layer and its cross-entropy together, in chunks of rows, so that the logits never exist whole.

A chunk's logits become their own gradient, which goes into the inputs' gradients at once. The backward pass only
scales those.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .aligned_linear import aligned_parts, empty_aligned, linear_into
from .cross_entropy import cross_entropy_reference
from .support import triton_runs_on

CHUNK_BYTES = 256 << 20
# The logits' gradient lies within [-1, 1], and is formed before the loss scale is known. This fills fp16's range.
FP16_SCALE = 2.0**15


def linear_cross_entropy_reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    return cross_entropy_reference(F.linear(x, weight, bias), target, ignore_index, label_smoothing, reduction)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    chunk_bytes: int = CHUNK_BYTES,
) -> Tensor:
    """Like `linear_cross_entropy_reference`, with at most `chunk_bytes` of logits at a time. Call it without autocast.

    In the kernel, a target that is no class gives NaN, where torch stops the GPU.
    """
    suits = (
        x.dim() == weight.dim() == 2
        and x.numel() > 0
        and weight.numel() > 0
        and x.dtype in (torch.bfloat16, torch.float16, torch.float32)
        and (weight.shape[1], weight.dtype) == (x.shape[1], x.dtype)
        and (bias is None or (bias.shape, bias.dtype) == (weight.shape[:1], x.dtype))
        and (target.shape, target.dtype, target.device) == (x.shape[:1], torch.int64, x.device)
        and 0 <= label_smoothing <= 1
        and reduction in ("mean", "sum")
    )
    if not suits:
        return linear_cross_entropy_reference(x, weight, bias, target, ignore_index, label_smoothing, reduction)
    options = ignore_index, float(label_smoothing), reduction
    chunk_rows = rows_per_chunk(len(x), len(weight) * x.element_size(), chunk_bytes)
    return _LinearCrossEntropy.apply(x, weight, bias, target.contiguous(), options, chunk_rows, torch.is_grad_enabled())


def rows_per_chunk(rows: int, row_bytes: int, chunk_bytes: int) -> int:
    """The fewest chunks that fit, about equal, and in whole tiles of the tensor cores."""
    most = max(1, chunk_bytes // row_bytes)
    if rows <= most:
        return rows
    tile = next(size for size in (128, 8, 1) if size <= most)
    chunks = -(-rows // (most // tile * tile))
    return -(-rows // (chunks * tile)) * tile


class _LinearCrossEntropy(torch.autograd.Function):
    repeatable = True  # its backward may run any number of times

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        options: tuple[int, float, str],
        chunk_rows: int,
        grad_enabled: bool,
    ) -> Tensor:
        ignore_index, smoothing, reduction = options
        needed = [grad_enabled and needs for needs in ctx.needs_input_grad[:3]]
        is_fp16 = x.dtype == torch.float16
        losses = x.new_empty(len(x), dtype=torch.float32)
        count = (target != ignore_index).sum(dtype=torch.float32) if reduction == "mean" else losses.new_ones(())
        scale = scale_to_come = None
        if any(needed):
            scale = count.clamp(min=1).reciprocal()  # with every row ignored, torch's gradients are zero
            if is_fp16:
                scale, scale_to_come = torch.full_like(scale, FP16_SCALE), scale / FP16_SCALE
        # fp16 cannot hold gradients at a scale that is not yet the final one, and no 16-bit type a sum over chunks.
        x_dtype = torch.float32 if is_fp16 else x.dtype
        weight_dtype = torch.float32 if chunk_rows < len(x) else x_dtype
        x_grad = x.new_empty(x.shape, dtype=x_dtype) if needed[0] else None
        weight_grad = weight.new_empty(weight.shape, dtype=weight_dtype) if needed[1] else None
        bias_grad = losses.new_zeros(len(weight)) if needed[2] else None

        room = empty_aligned(x, (chunk_rows, len(weight)))
        parts = [part for part in reversed(aligned_parts(len(weight))) if part.stop > part.start]
        for start in range(0, len(x), chunk_rows):
            rows = slice(start, start + chunk_rows)
            chunk = room[: len(x) - start]
            linear_into(chunk, x[rows], weight, bias)
            _losses_and_gradient(chunk, target[rows], ignore_index, smoothing, losses[rows], scale)
            for index, part in enumerate(parts):
                if x_grad is not None:
                    _product_into(x_grad[rows], chunk[:, part], weight[part], add=index > 0)
                if weight_grad is not None:
                    _product_into(weight_grad[part], chunk[:, part].t(), x[rows], add=start > 0)
            if bias_grad is not None:
                bias_grad += chunk.sum(0, dtype=torch.float32)
        ctx.save_for_backward(x, weight, bias, target, scale_to_come, x_grad, weight_grad, bias_grad)
        ctx.options = options
        return losses.sum() / count

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, target, scale_to_come, *grads = ctx.saved_tensors
        if torch.is_grad_enabled():  # create_graph: the gradient itself has to be differentiable
            # With tied weights `x` depends on `weight`. Views keep that path from being counted here as well.
            inputs: list[Any] = [None if tensor is None else tensor.view_as(tensor) for tensor in (x, weight, bias)]
            loss = linear_cross_entropy_reference(inputs[0], inputs[1], inputs[2], target, *ctx.options)
            wanted = [tensor for tensor, grad in zip(inputs, grads, strict=True) if grad is not None]
            found = iter(torch.autograd.grad(loss, wanted, upstream, create_graph=True))
            return *(None if grad is None else next(found) for grad in grads), None, None, None, None
        scale = upstream if scale_to_come is None else upstream * scale_to_come
        return *(None if grad is None else _scaled(grad, scale, x.dtype) for grad in grads), None, None, None, None


def _losses_and_gradient(
    logits: Tensor, target: Tensor, ignore_index: int, smoothing: float, losses: Tensor, scale: Tensor | None
) -> None:
    """Fills `losses`. Given a `scale`, it overwrites the logits with their gradient times that."""
    if triton_runs_on(logits.device):
        from .cross_entropy_triton import row_losses

        row_losses(logits, target, ignore_index, smoothing, losses, scale=scale)
        return
    losses.copy_(cross_entropy_reference(logits, target, ignore_index, smoothing, "none"))
    if scale is not None:
        ignored = (target == ignore_index)[:, None]
        grad = logits.softmax(1, dtype=torch.float32).sub_(smoothing / logits.shape[1])
        columns = target[:, None].masked_fill(ignored, 0)
        grad.scatter_(1, columns, grad.gather(1, columns) - (1 - smoothing))
        logits.copy_(grad.mul_(scale).masked_fill_(ignored, 0))


def _product_into(out: Tensor, left: Tensor, right: Tensor, add: bool) -> None:
    """`out` has the factors' dtype, or is fp32."""
    wider: dict[str, Any] = {}
    if out.dtype != left.dtype:
        if _has_fp32_products(left):
            wider["out_dtype"] = out.dtype
        else:
            left, right = left.float(), right.float()
    if add:
        torch.addmm(out, left, right, out=out, **wider)
    else:
        torch.mm(left, right, out=out, **wider)


def _has_fp32_products(factor: Tensor) -> bool:
    if not factor.is_cuda or torch.version.hip:
        return False
    return factor.dtype == torch.float16 or torch.cuda.get_device_capability(factor.device) >= (8, 0)


def _scaled(grad: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    if triton_runs_on(grad.device):
        from .cross_entropy_triton import scaled

        return scaled(grad, scale, dtype)
    return (grad.float() * scale).to(dtype)  # a 16-bit product would round the scale first
