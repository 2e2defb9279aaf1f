"""Keeps the ranks' models equal: the same weights at the start, and the same gradients after each backward pass."""

import contextlib
import itertools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..core import ranks, settings, torch_private
from ..core.autograd_graph import ancestry
from ..core.batch_statistics import is_batch_norm
from ..scaling import overflow
from . import whole_batch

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
        if ranks.size > 1 and any(map(is_batch_norm, model.modules())):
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
    """This rank's term of the whole batch's loss, also where a batch does not divide evenly."""
    global _passes
    if (_passes := _passes + 1) <= SEARCHED_PASSES:
        _adopt([leaf for leaf in ancestry([loss]).leaves if isinstance(leaf, nn.Parameter)])
    # What earlier passes left is equal on all ranks, and is about to be summed again.
    overflow.before_backward()
    with torch.no_grad():
        torch_private.multiply_([grad for weight in _trained() if (grad := weight.grad) is not None], 1 / ranks.size)
    overflow.after_backward()
    return loss * (ranks.weight / ranks.size)


def _trained() -> list[Tensor]:
    return [weight for weight in _weights.values() if weight.requires_grad]


@torch.no_grad()
def add_up(loss: Tensor, term: Tensor) -> None:
    """Sums the ranks' gradients where they lie. The loss takes the whole batch's value."""
    weights = _trained()
    used = torch.tensor([weight.grad is not None for weight in weights], dtype=torch.int32)
    dist.all_reduce(used)  # on the host, so that nothing waits for the GPU
    kinds: dict[tuple, list[Tensor]] = {}
    for weight in itertools.compress(weights, used.tolist()):
        if (gradient := weight.grad) is None:
            gradient = weight.grad = torch.zeros_like(weight)
        if gradient.is_sparse:
            raise RuntimeError("autohalf: sparse gradients cannot be exchanged among ranks; drop sparse=True")
        kinds.setdefault((gradient.dtype, gradient.device), []).append(gradient)
    for gradients in kinds.values():
        _sum_in_place(gradients)
    overflow.after_backward()  # a gradient that is marked for a skip stays marked
    if loss.numel() == 1:
        dist.all_reduce(whole := term.detach())
        loss.data = whole


def _sum_in_place(gradients: list[Tensor]) -> None:
    sent = [gradient.contiguous() for gradient in gradients]  # the ranks have to agree on the order in memory
    if settings.recipe and settings.recipe.compress_gradients and sent[0].dtype == torch.float32:
        sent = torch_private.cast_all(sent, torch.bfloat16)
    torch_private.sum_over_ranks_(sent)
    copied = [place for place, gradient in enumerate(gradients) if sent[place] is not gradient]
    torch_private.copy_([gradients[place] for place in copied], [sent[place] for place in copied])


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
