"""torch's DistributedDataParallel, around all of a script's weights and not around any of its models.

The script's models thus keep their attributes and checkpoint keys, can be called any number of times, and exchange
nothing when they evaluate. The wrapper is shown each loss just before its backward pass.
"""

import contextlib
import functools
import os
from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn.parallel import DistributedDataParallel

from ..core import activity, torch_private
from ..core.owned import ByObject
from ..core.state import runtime


class _Weights(nn.Module):
    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()
        torch_private.parameter_table(self).update({str(number): weight for number, weight in enumerate(weights)})

    def __call__(self, loss: Tensor) -> Tensor:
        return loss


class _Reaching(torch.autograd.Function):
    """Leads a backward pass to weights, and adds nothing to their gradients."""

    repeatable = True

    @staticmethod
    def forward(ctx: Any, loss: Tensor, anchor: Tensor, *weights: Tensor) -> Tensor:
        ctx.anchor, ctx.weights = anchor, weights
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # A script's hook would not expect None, and the wrapper waits for the GPU if a weight has no gradient.
        zeros = (
            torch.zeros_like(weight) if torch_private.has_gradient_hooks(weight) else None for weight in ctx.weights
        )
        return gradient, torch.zeros_like(ctx.anchor), *zeros


class Buckets:
    """Sums the gradients of weights that lie on one kind of device."""

    def __init__(self, weights: list[Tensor]) -> None:
        self.weights, self._ids = weights, set(map(id, weights))
        # The wrapper starts when a pass reaches one of its weights, so there is one that every pass reaches.
        self._anchor = torch.zeros(1, dtype=weights[0].dtype, device=weights[0].device, requires_grad=True)
        self._nodes = {torch.autograd.graph.get_gradient_edge(weight).node for weight in weights}
        _spend_the_warning()
        # Gradients are no views of the buckets: a script may keep one past the next backward pass.
        self.wrapper = DistributedDataParallel(
            _Weights([*weights, self._anchor]), init_sync=False, find_unused_parameters=True
        )
        compresses = runtime.recipe is not None and runtime.recipe.compress_gradients
        self.wrapper.register_comm_hook(self.wrapper.process_group, _sum_in_bf16 if compresses else _sum)

    def count_hooked(self, nodes: Collection[Any]) -> int:
        """A weight that has been moved to another device and back has a new node, which the wrapper does not see."""
        return len(self._nodes.intersection(nodes))

    def without_own(self, weights: list[Tensor]) -> list[Tensor]:
        return [] if self._ids.issuperset(map(id, weights)) else [w for w in weights if id(w) not in self._ids]

    def expect(self, loss: Tensor, with_gradients: list[Tensor]) -> Tensor:
        """The result's backward pass sums the gradients that it makes, and those that `with_gradients` have."""
        tied = _Reaching.apply(loss, self._anchor, *(weight for weight in with_gradients if id(weight) in self._ids))
        self.wrapper.forward(tied)  # its own result could not be differentiated twice, as for a trial of a loss scale
        return tied


@functools.cache
def _spend_the_warning() -> None:
    """Once in a process, torch advises against `find_unused_parameters`, from C++. A user cannot act on that."""
    weight = torch.zeros(1, device="cpu", requires_grad=True)
    wrapper = DistributedDataParallel(_Weights([weight]), init_sync=False, find_unused_parameters=True)
    with open(os.devnull, "w") as nowhere, os.fdopen(os.dup(2), "w") as errors:
        os.dup2(nowhere.fileno(), 2)
        try:
            wrapper.forward(weight.sum())
        finally:
            os.dup2(errors.fileno(), 2)


def _sum(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Not the mean: each rank's loss is its part of the whole, so that inputs and hooks get true-sized gradients."""
    activity.count(activity.Event.BUCKET)
    summed = bucket.buffer()

    def when_done(done: torch.futures.Future) -> Tensor:
        done.value()  # raises the error of a collective that has failed
        return summed

    return dist.all_reduce(summed, group=group, async_op=True).get_future().then(when_done)


def _sum_in_bf16(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    if bucket.buffer().dtype != torch.float32:
        return _sum(group, bucket)
    activity.count(activity.Event.BUCKET)
    bucket.buffer().mul_(group.size())
    return bf16_compress_hook(group, bucket)


class _Compressed(ByObject[bool]):
    """The script's own wrappers that have been offered a hook."""


def compress(model: DistributedDataParallel) -> None:
    """For a script's own wrapper. bf16 has the range for scaled gradients too."""
    if model not in (wrappers := runtime.part(_Compressed)):
        wrappers.set(model, True)
        with contextlib.suppress(RuntimeError):  # the script has a hook of its own
            model.register_comm_hook(model.process_group, _average_in_bf16)


def _average_in_bf16(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Under its own name, DistributedDataParallel accepts torch's hook only with NCCL."""
    return bf16_compress_hook(group, bucket)
