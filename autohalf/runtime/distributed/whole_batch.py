"""The two common ops whose result depends on the whole batch, computed over all ranks' shares of it."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ..core import activity
from ..core.origins import Origin, origin_of_namespace
from ..core.patches import Patch, Patcher
from ..core.state import ModelState, runtime

_LOSS_OPTIONS = ("weight", "size_average", "ignore_index", "reduce", "reduction", "label_smoothing")
_plain_batch_norm = F.batch_norm


def share_statistics(model: ModelState) -> None:
    runtime.patches.install(Patch.BATCH_NORM, lambda patcher: patcher.replace(F, "batch_norm", _batch_norm))
    model.exchanges_in_forward = True


def count_all_targets() -> None:
    if runtime.recipe and (runtime.recipe.graphs or runtime.recipe.compile != "off"):  # neither can hold an exchange
        activity.note("with graphs or compiling, a loss that ignores some targets is averaged on each rank by itself")
    else:
        runtime.patches.install(Patch.LOSS_MEANS, _replace_losses)


def _replace_losses(patcher: Patcher) -> None:
    """Also where the script has imported them by name."""
    modules = [module for module in list(sys.modules.values()) if isinstance(module, types.ModuleType)]
    own = [module for module in modules if origin_of_namespace(vars(module)) in (Origin.USER, Origin.LIBRARY)]
    for name in ("cross_entropy", "nll_loss"):
        plain = getattr(F, name)
        for module in (module for module in [F, *own] if vars(module).get(name) is plain):
            patcher.replace(module, name, _over_all_targets(plain))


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
        dist.all_reduce(total := count * bool(runtime.ranks.share))
        return loss(input, target, **options | {"reduction": "sum"}) / (
            total * (runtime.ranks.share or 1) / runtime.ranks.size
        )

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
    count = x.numel() // x.shape[1] * bool(runtime.ranks.share)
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
