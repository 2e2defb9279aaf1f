"""Keeps the ranks' models equal: the same weights at the start, and the same gradients after each backward pass."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from . import overflow, ranks, settings, whole_batch
from .autograd_graph import ancestry

BUCKET_ELEMENTS = 1 << 24
SEARCHED_PASSES = 8  # in which a loss's graph is searched for weights that belong to no model

_weights: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_passes = 0


def enrol(model: nn.Module) -> None:
    """Before a model's first pass."""
    if model not in _models:
        _models.add(model)
        overflow.process_group = dist.group.WORLD
        _adopt([*model.parameters(), *model.buffers()])
        if ranks.size > 1 and any("BatchNorm" in type(part).__name__ for part in model.modules()):
            whole_batch.share_statistics()


@torch.no_grad()
def _adopt(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        if id(tensor) not in _weights and not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided:
            dist.broadcast(copy := tensor.detach().clone(memory_format=torch.contiguous_format), 0)
            tensor.data.copy_(copy)
            if isinstance(tensor, nn.Parameter):
                _weights[id(tensor)] = tensor


def weighed(loss: Tensor) -> Tensor:
    """So that the mean over ranks is the mean over samples, also where a batch does not divide evenly."""
    global _passes
    if (_passes := _passes + 1) <= SEARCHED_PASSES:
        _adopt([leaf for leaf in ancestry([loss]).leaves if isinstance(leaf, nn.Parameter)])
    return loss if ranks.weight == 1 else loss * ranks.weight


@torch.no_grad()
def average(loss: Tensor) -> None:
    """What earlier passes left is equal on all ranks, and stays. The loss takes the whole batch's value."""
    weights = [weight for weight in _weights.values() if weight.requires_grad]
    used = torch.tensor([weight.grad is not None for weight in weights], dtype=torch.int32)
    dist.all_reduce(used)  # on the host, so that nothing waits for the GPU
    gradients = []
    for weight in (weight for weight, count in zip(weights, used.tolist(), strict=True) if count):
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        if weight.grad.is_sparse:
            raise RuntimeError("autohalf: sparse gradients cannot be exchanged among ranks; drop sparse=True")
        gradients.append(weight.grad)
    is_compressed = bool(settings.recipe and settings.recipe.compress_gradients)
    for bucket in _buckets(gradients):
        flat = torch.cat([gradient.reshape(-1) for gradient in bucket]).div_(ranks.size)
        dist.all_reduce(sent := flat.bfloat16() if is_compressed and flat.dtype == torch.float32 else flat)
        for gradient, part in zip(bucket, sent.split([gradient.numel() for gradient in bucket]), strict=True):
            overflow.overwrite(gradient, part.view(gradient.shape))
    if loss.numel() == 1:
        dist.all_reduce(whole := loss.detach() * (ranks.weight / ranks.size))
        loss.data = whole


def _buckets(gradients: list[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    held = 0
    for gradient in gradients:
        if bucket and (
            held > BUCKET_ELEMENTS or (gradient.dtype, gradient.device) != (bucket[0].dtype, bucket[0].device)
        ):
            yield bucket
            bucket, held = [], 0
        bucket.append(gradient)
        held += gradient.numel()
    yield from [bucket] if bucket else []


@torch.no_grad()
def check_weights_agree() -> None:
    own = sum(float(weight.detach().flatten()[:256].double().nan_to_num().abs().sum()) for weight in _weights.values())
    dist.all_reduce(bounds := torch.tensor([own, -own], dtype=torch.float64), dist.ReduceOp.MAX)
    if bounds.sum() > 1e-6 * bounds[0]:
        raise RuntimeError(
            "autohalf: the ranks' weights have drifted apart. Does a schedule or a decision depend on a figure that "
            "each rank computes from its own samples?"
        )


def compress(model: nn.parallel.DistributedDataParallel) -> None:
    """For a script's own wrapper. bf16 has the range for scaled gradients too."""
    if model not in _models:
        _models.add(model)
        with contextlib.suppress(RuntimeError):  # the script has a hook of its own
            model.register_comm_hook(model.process_group, _exchange_in_bf16)


def _exchange_in_bf16(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    sent = (bucket.buffer() / group.size()).bfloat16()
    future = dist.all_reduce(sent, group=group, async_op=True).get_future()
    return future.then(lambda done: bucket.buffer().copy_(done.value()[0]))
