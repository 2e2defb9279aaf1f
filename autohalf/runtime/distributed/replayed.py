"""Sums the gradients of replayed backward passes, which hand over all of them at once and so have nothing to overlap.

DistributedDataParallel would take each through autograd, and copy it into a bucket and out again. Here one launch
copies them into one bucket, and clipping and Adam read them where they have been summed.
"""

import functools
import itertools
import operator
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autohalf_kernels import MultiTensorCopy, copy_reference

from ..core import activity, torch_private
from ..core.autograd_graph import Ancestry, ancestry
from ..core.state import runtime
from ..params import grad_store, static_grads
from ..params.short_way import ShortWay
from ..params.usage_profile import BUCKET_ELEMENTS
from .replicas import Replicas

_ALIGNMENT = 8  # in numbers. The kernels read 16 bytes at a time
_KIND, _IN_PLACE = operator.attrgetter("dtype", "device"), operator.attrgetter("grad")
_NONE = itertools.repeat(None)


def ancestry_and_way(loss: Tensor) -> tuple[Ancestry, ShortWay | None]:
    """If all of the loss's gradients go through replays, the ancestry leaves the weights out."""
    if runtime.recipe is None or not runtime.recipe.graphs:
        return ancestry([loss]), None
    hubs: dict[Any, Any] = {}  # each has an edge to every weight of a replay

    def is_hub(node: Any) -> bool:
        if captured := getattr(node, "captured", None):
            hubs[node.next_functions[0][0]] = captured.edges
        return node in hubs

    near, edges = ancestry([loss], stop_at=is_hub), list(hubs.values())
    if not edges:
        return near, None
    is_all_replayed = len(near.leaves) == len(edges)  # each has an anchor
    has_hooks = any(torch_private.has_gradient_hooks(*each.weights) for each in edges)
    if is_all_replayed and not has_hooks and all(f.__module__.startswith("autohalf") for f in near.functions):
        return near._replace(leaves=[]), ShortWay(list(near.nodes), edges)
    return ancestry([loss]), None


class _Bucket:
    """Gradients that one launch copies and one collective sums. Behind them is room for the loss."""

    def __init__(self, places: list[int], grads: list[Tensor], dtype: torch.dtype) -> None:
        self.places, grads = places, list(map(grads.__getitem__, places))
        sizes = [-(-grad.numel() // _ALIGNMENT) * _ALIGNMENT for grad in grads]
        self.memory = torch.zeros(sum(sizes) + _ALIGNMENT, dtype=dtype, device=grads[0].device)
        self.without_loss, self.loss = self.memory[:-_ALIGNMENT], self.memory[-1]
        self.views = [
            self.memory.as_strided(grad.shape, torch.empty_like(grad).stride(), start)  # its own, without any gaps
            for grad, start in zip(grads, itertools.accumulate(sizes, initial=0), strict=False)
        ]
        static_grads.declare(self.views)
        is_torchs = runtime.recipe is not None and runtime.recipe.kernels == "torch"
        self.fill = functools.partial(copy_reference, self.views) if is_torchs else MultiTensorCopy(self.views, grads)


class Layout:
    """Where the gradients of some weights are summed."""

    def __init__(self, gradients: grad_store.Gradients) -> None:
        self.states, self._made_for = gradients.states, _signature(gradients)
        self._latest = list(map(weakref.ref, gradients.tensors))
        numbers = map(runtime.part(Replicas).weights.get, self.states)
        forms = [(grad.element_size(), grad.is_cpu, grad.stride()) for grad in gradients.tensors]
        self.fingerprint = hash((*numbers, *forms)) >> 2 or 1  # equal on ranks that would make the same collectives
        self._buckets: dict[tuple[torch.dtype, torch.device], _Bucket] = {}
        self._alone: list[int] | None = None  # those that fill a bucket by themselves, and are summed where they lie

    def holds_for(self, gradients: grad_store.Gradients) -> bool:
        if self.states != gradients.states:
            return False
        if all(map(operator.is_, map(weakref.ref.__call__, self._latest), gradients.tensors)):
            return True  # a graph's own buffers, which keep their form
        if self._made_for != _signature(gradients):
            return False
        self._latest = list(map(weakref.ref, gradients.tensors))
        return True

    def sum(self, grads: list[Tensor], loss: Tensor | None) -> bool:
        """True if `loss`, one fp32 number, has been summed too, in place. That spares it a collective of its own."""
        alone = self._make_buckets(grads) if self._alone is None else self._alone
        carrier = None if loss is None else self._buckets.get((loss.dtype, loss.device))
        for bucket in self._buckets.values():
            bucket.fill(list(map(grads.__getitem__, bucket.places)))
            if bucket is carrier and loss is not None:
                bucket.loss.copy_(loss.view(()))
                dist.all_reduce(bucket.memory)
                loss.copy_(bucket.loss)
            else:
                dist.all_reduce(bucket.without_loss)
            activity.count(activity.Event.BUCKET)
            for state, view in zip(map(self.states.__getitem__, bucket.places), bucket.views, strict=True):
                state.grad = view
        for place in alone:
            dist.all_reduce(grads[place])
            activity.count(activity.Event.BUCKET)
        activity.count(activity.Event.SUM_IN_PLACE)
        return carrier is not None

    def _make_buckets(self, grads: list[Tensor]) -> list[int]:
        compresses = runtime.recipe is not None and runtime.recipe.compress_gradients
        members: dict[tuple[torch.dtype, torch.device], list[int]] = {}
        self._alone = []
        for place, grad in enumerate(grads):
            # Adam's kernel reads bf16 only from contiguous gradients.
            dtype = torch.bfloat16 if compresses and grad.is_contiguous() else torch.float32
            is_alone = grad.dtype == dtype and grad.is_contiguous() and grad.numel() >= BUCKET_ELEMENTS
            (self._alone if is_alone else members.setdefault((dtype, grad.device), [])).append(place)
        self._buckets = {kind: _Bucket(places, grads, kind[0]) for kind, places in members.items()}
        return self._alone


def _signature(gradients: grad_store.Gradients) -> list[list]:
    return [list(map(read, gradients.tensors)) for read in (_KIND, Tensor.numel, Tensor.stride)]


class Layouts:
    """No two have a weight in common, so together they take at most the memory of the gradients."""

    def __init__(self) -> None:
        self._kept: list[Layout] = []

    def of(self, gradients: grad_store.Gradients) -> Layout | None:
        """None, unless each gradient lies where a replay has just left it."""
        is_in_place = map(operator.is_, map(_IN_PLACE, gradients.states), gradients.tensors)
        if not gradients.states or not all(is_in_place) or any(map(operator.is_not, gradients.factors, _NONE)):
            return None
        if (found := next((layout for layout in self._kept if layout.holds_for(gradients)), None)) is None:
            found, states = Layout(gradients), set(gradients.states)
            self._kept = [*(layout for layout in self._kept if states.isdisjoint(layout.states)), found]
        return found
