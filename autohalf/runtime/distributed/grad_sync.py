"""Keeps the ranks' models equal: the same weights at the start, and the same gradients after each backward pass."""

import contextlib
import itertools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..core import torch_private
from ..core.autograd_graph import ancestry
from ..core.batch_statistics import is_batch_norm
from ..core.owned import ByObject
from ..core.state import ModelState, WeightState, runtime
from ..params import grad_store
from ..scaling import overflow
from . import whole_batch

SEARCHED_PASSES = 8  # in which a loss's graph is searched for weights that belong to no model


class _Exchanged:
    def __init__(self) -> None:
        self.weights: dict[WeightState, None] = {}  # in the same order on every rank
        self.wrappers: ByObject[bool] = ByObject()  # the script's own, which have been given a hook
        self.passes = 0


def broadcast_parameters(model: ModelState, module: nn.Module) -> None:
    """Before a model's first pass."""
    if model.process_group is None:
        model.process_group = dist.group.WORLD
        _adopt([*module.parameters(), *module.buffers()])
        if runtime.ranks.size > 1 and any(map(is_batch_norm, module.modules())):
            whole_batch.share_statistics(model)


@torch.no_grad()
def _adopt(tensors: list[Tensor]) -> None:
    known = runtime.part(_Exchanged).weights
    for tensor in tensors:
        if (
            runtime.weights.get(tensor) not in known
            and not nn.parameter.is_lazy(tensor)
            and tensor.layout == torch.strided
        ):
            dist.broadcast(copy := tensor.detach().clone(memory_format=torch.contiguous_format), 0)
            tensor.data.copy_(copy)
            if isinstance(tensor, nn.Parameter):
                known[runtime.weight(tensor)] = None


def _weights() -> list[Tensor]:
    return [weight for state in runtime.part(_Exchanged).weights if (weight := state.weight()) is not None]


def _trained() -> list[Tensor]:
    return [weight for weight in _weights() if weight.requires_grad]


def weighed(loss: Tensor) -> Tensor:
    """This rank's term of the whole batch's loss, also where a batch does not divide evenly."""
    exchanged = runtime.part(_Exchanged)
    exchanged.passes += 1
    if exchanged.passes <= SEARCHED_PASSES:
        _adopt([leaf for leaf in ancestry([loss]).leaves if isinstance(leaf, nn.Parameter)])
    # What earlier passes left is equal on all ranks, and is about to be summed again.
    with overflow.keeping_marks(weights := _trained()), torch.no_grad():
        torch_private.multiply_(grad_store.in_fp32(weights).tensors, 1 / runtime.ranks.size)
    return loss * (runtime.ranks.share / runtime.ranks.size)


@torch.no_grad()
def all_reduce_grads(loss: Tensor, term: Tensor) -> None:
    """Sums the ranks' gradients where they lie. The loss takes the whole batch's value."""
    weights = _trained()
    own = torch.zeros(len(weights), dtype=torch.int32)
    own[grad_store.Gradients(weights).places] = 1
    dist.all_reduce(used := own.clone())  # on the host, so that nothing waits for the GPU
    for weight in itertools.compress(weights, (used.bool() & ~own.bool()).tolist()):
        grad_store.assign(weight, torch.zeros_like(weight))
    kinds: dict[tuple, list[Tensor]] = {}
    for gradient in grad_store.in_fp32(weights, own_memory=False).tensors:
        if gradient.is_sparse:
            raise RuntimeError("autohalf: sparse gradients cannot be exchanged among ranks; drop sparse=True")
        kinds.setdefault((gradient.dtype, gradient.device), []).append(gradient)
    with overflow.keeping_marks(weights):  # a gradient that is marked for a skip stays marked
        for gradients in kinds.values():
            _sum_in_place(gradients)
    if loss.numel() == 1:
        dist.all_reduce(whole := term.detach())
        loss.data = whole


def _sum_in_place(gradients: list[Tensor]) -> None:
    sent = [gradient.contiguous() for gradient in gradients]  # the ranks have to agree on the order in memory
    if runtime.recipe and runtime.recipe.compress_gradients and sent[0].dtype == torch.float32:
        sent = torch_private.cast_all(sent, torch.bfloat16)
    torch_private.sum_over_ranks_(sent)
    copied = [place for place, gradient in enumerate(gradients) if sent[place] is not gradient]
    torch_private.copy_([gradients[place] for place in copied], [sent[place] for place in copied])


@torch.no_grad()
def check_weights_agree() -> None:
    own = sum(float(weight.detach().flatten()[:256].double().nan_to_num().abs().sum()) for weight in _weights())
    dist.all_reduce(bounds := torch.tensor([own, -own], dtype=torch.float64), dist.ReduceOp.MAX)
    if bounds.sum() > 1e-6 * bounds[0]:
        raise RuntimeError(
            "autohalf: the ranks' weights have drifted apart. Does a schedule or a decision depend on a figure that "
            "each rank computes from its own samples?"
        )


def compress(model: nn.parallel.DistributedDataParallel) -> None:
    """For a script's own wrapper. bf16 has the range for scaled gradients too."""
    if model not in (wrappers := runtime.part(_Exchanged).wrappers):
        wrappers.set(model, True)
        with contextlib.suppress(RuntimeError):  # the script has a hook of its own
            model.register_comm_hook(model.process_group, _exchange_in_bf16)


def _exchange_in_bf16(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """DistributedDataParallel accepts torch's own `bf16_compress_hook` only with NCCL."""
    sent = (bucket.buffer() / group.size()).bfloat16()
    future = dist.all_reduce(sent, group=group, async_op=True).get_future()
    return future.then(lambda done: bucket.buffer().copy_(done.value()[0]))
