"""BatchNorm with the statistics of the whole batch, in the calls that all ranks make together.

The script's layers stay what they are, so that subclasses keep their own `forward`, and models pickle as before. On a
GPU, their op is that of torch's SyncBatchNorm. It has no kernels for a CPU, and there the same sums are plain ops.
"""

import contextlib
import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from ..casting.context import suspended
from ..core import activity, meetings, torch_private
from ..core.batch_statistics import is_batch_norm
from ..core.meetings import Business
from ..core.origins import script_location
from ..core.owned import ByObject
from ..core.patches import Patch
from ..core.state import ModelState, runtime
from ..core.thread_state import thread
from . import replicas

_plain = F.batch_norm
_OBSTACLE = "batch statistics are exchanged among the ranks in the middle of each pass"


class _Layers(ByObject[list[weakref.ref[nn.Module]]]):
    """Each outermost module's BatchNorm layers."""


class _Record:
    has_shared = False
    went_alone = False  # since the last epoch began or ended


def has_shared() -> bool:
    return runtime.part(_Record).has_shared


def _trains_any(module: nn.Module) -> bool:
    known = runtime.part(_Layers)
    if (layers := known.get(module)) is None:
        layers = known.set(module, list(map(weakref.ref, filter(is_batch_norm, module.modules()))))
    return any(getattr(layer(), "training", False) for layer in layers)


def install() -> None:
    runtime.patches.install(Patch.BATCH_NORM, lambda patcher: patcher.replace(F, "batch_norm", _batch_norm))


def keep_eager(model: ModelState, module: nn.Module) -> None:
    if torch.is_grad_enabled() and _trains_any(module):
        model.obstacle_under_ranks = _OBSTACLE


def around_call(module: nn.Module) -> contextlib.AbstractContextManager:
    """The ranks meet once for all of the layers of an outermost module."""
    shares = Patch.BATCH_NORM in runtime.patches.installed and _trains_any(module)
    return thread.having(shares_statistics=_is_together()) if shares else contextlib.nullcontext()


def _is_together() -> bool:
    if torch_private.in_backward():  # a checkpoint is computed again
        return runtime.ranks.exchanged_weights is not None
    if not thread.in_own_call:
        return False
    if meetings.meet(Business.FORWARD if torch.is_grad_enabled() else Business.ASIDE) is not None:
        return True
    runtime.part(_Record).went_alone = True
    activity.note(f"BatchNorm took the statistics of one rank, which was alone at {script_location()}")
    return False


def restore_agreement() -> None:
    """Between epochs. A rank that has run a layer alone has running statistics of its own."""
    record = runtime.part(_Record)
    if meetings.meet_for_certain(Business.EPOCH, [record.went_alone])[0].most:
        shared = [model.module() for model in runtime.models.values() if model.process_group is not None]
        replicas.take_rank_0s(buffer for module in shared if module is not None for buffer in module.buffers())
    record.went_alone = False


@functools.wraps(_plain)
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
    if not training or not _shares() or _is_same_on_all_ranks(input):
        return _plain(input, running_mean, running_var, weight, bias, training, momentum, eps)
    runtime.part(_Record).has_shared = True
    with suspended(), torch_private.unobserved():
        if input.device.type == "cuda" and not runtime.ranks.has_idle_ones:
            return torch_private.sync_batch_norm(input, weight, bias, running_mean, running_var, eps, momentum)
        return _in_plain_ops(input, weight, bias, running_mean, running_var, eps, momentum)


@torch_private.outside_the_compiler
def _shares() -> bool:
    if not thread.in_own_call:
        return False
    if thread.running_model is not None and torch.is_grad_enabled():  # it may call the op without any such layer
        thread.running_model.obstacle_under_ranks = _OBSTACLE
    return _is_together() if thread.shares_statistics is None else thread.shares_statistics


def _is_same_on_all_ranks(input: Tensor) -> bool:
    """As in `update_bn`, whose batches are not divided. Counted for each rank, they would give another variance."""
    if torch.is_grad_enabled() or not runtime.ranks.is_between_epochs:
        return False
    with suspended(), torch_private.unobserved():
        own = input.sum(dtype=torch.float32)
        dist.all_reduce(bounds := torch.stack([own, -own]), dist.ReduceOp.MAX)
        return bool(bounds.sum() == 0)


class _Summed(torch.autograd.Function):
    repeatable = True

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        dist.all_reduce(total := tensor.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return _Summed.apply(gradient)


def _in_plain_ops(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    eps: float,
    momentum: float,
) -> Tensor:
    """It also leaves out the sample that a rank without any of its own is given."""
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    others, shape = [0, *range(2, input.dim())], [1, -1, *[1] * (input.dim() - 2)]
    count = x.numel() // x.shape[1] * bool(runtime.ranks.share)
    variance, mean = (figure.double() for figure in torch.var_mean(x, others, correction=0))
    sums = _Summed.apply(torch.stack([torch.ones_like(mean), mean, variance + mean * mean]) * count)
    mean, variance = sums[1] / sums[0], (sums[2] / sums[0] - (sums[1] / sums[0]) ** 2).clamp(min=0)
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_((variance * sums[0] / (sums[0] - 1)).to(running_var.dtype), momentum)
    scale = (variance + eps).rsqrt().to(x.dtype) * (1 if weight is None else weight)
    result = (x - mean.to(x.dtype).view(shape)) * scale.view(shape)
    return (result if bias is None else result + bias.view(shape)).to(input.dtype)
