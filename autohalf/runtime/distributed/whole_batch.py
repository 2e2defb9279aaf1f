"""The two common ops whose result depends on the whole batch, computed over all ranks' shares of it."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ..core import activity, ranks, settings

_LOSS_OPTIONS = ("weight", "size_average", "ignore_index", "reduce", "reduction", "label_smoothing")
_plain_batch_norm = F.batch_norm


def _is_captured() -> bool:
    """An exchange in the middle of a pass cannot be."""
    return bool(settings.recipe and (settings.recipe.graphs or settings.recipe.compile != "off"))


def share_statistics() -> None:
    F.batch_norm = _batch_norm
    if settings.recipe and _is_captured():
        activity.note("no graphs or compiling: batch statistics are exchanged in the middle of each pass")
        settings.recipe = dataclasses.replace(settings.recipe, graphs=False, whole_step=False, compile="off")


@functools.cache
def count_all_targets() -> None:
    if _is_captured():
        activity.note("with graphs or compiling, a loss that ignores some targets is averaged on each rank by itself")
        return
    own = [
        vars(module)
        for name, module in list(sys.modules.items())
        if module and not name.startswith(("torch", "autohalf"))
    ]
    for name in ("cross_entropy", "nll_loss"):
        plain = getattr(F, name)
        for names in (names for names in [vars(F), *own] if names.get(name) is plain):
            names[name] = _over_all_targets(plain)


def _over_all_targets(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """With ignored targets or class weights, the mean of the ranks' means is not the batch's."""

    @functools.wraps(loss)
    def mean(input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        options = dict(zip(_LOSS_OPTIONS, args, strict=False)) | kwargs
        is_mean = (
            options.get("reduction", "mean") == "mean" and options.get("size_average") is options.get("reduce") is None
        )
        if not is_mean or not input.requires_grad or target.is_floating_point():
            return loss(input, target, *args, **kwargs)
        counted, weights = target != options.get("ignore_index", -100), options.get("weight")
        count = counted.sum().float() if weights is None else (weights[target * counted] * counted).sum()
        dist.all_reduce(total := count * bool(ranks.weight))
        return loss(input, target, **options | {"reduction": "sum"}) / (total * (ranks.weight or 1) / ranks.size)

    return mean


class _Summed(torch.autograd.Function):
    repeatable = True

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        dist.all_reduce(total := tensor.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return _Summed.apply(gradient)


@functools.wraps(_plain_batch_norm)
def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """With the statistics of the whole batch. nn.SyncBatchNorm would need other modules, and a GPU."""
    if not training:
        return _plain_batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    x, others, shape = input.float(), [0, *range(2, input.dim())], [1, -1, *[1] * (input.dim() - 2)]
    count = x.numel() // x.shape[1] * bool(ranks.weight)
    variance, mean = (figure.double() for figure in torch.var_mean(x, others, correction=0))
    sums = _Summed.apply(torch.stack([torch.ones_like(mean), mean, variance + mean * mean]) * count)
    mean, variance = sums[1] / sums[0], (sums[2] / sums[0] - (sums[1] / sums[0]) ** 2).clamp(min=0)
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_((variance * sums[0] / (sums[0] - 1)).to(running_var.dtype), momentum)
    scale = (variance + eps).rsqrt().float() * (1 if weight is None else weight)
    result = (x - mean.float().view(shape)) * scale.view(shape)
    return (result if bias is None else result + bias.view(shape)).to(input.dtype)
