"""Sums the gradients of replayed backward passes, which hand over all of them at once and so have nothing to overlap.

DistributedDataParallel would take each through autograd, and copy it into a bucket and out again. Here one launch
copies them into one bucket, and clipping and Adam read them where they have been summed.
"""

import itertools
import operator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..core import activity, torch_private
from ..core.autograd_graph import Ancestry, ancestry
from ..core.state import runtime
from ..params import grad_store
from ..params.short_way import ShortWay
from ..params.usage_profile import BUCKET_ELEMENTS
from .replicas import Replicas

_ALIGNMENT = 8  # in numbers. The kernels read 16 bytes at a time
_KIND, _IN_PLACE = operator.attrgetter("dtype", "device"), operator.attrgetter("grad")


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


class _Copy(NamedTuple):
    """Gradients of one dtype, which one launch copies."""

    places: list[int]
    views: list[Tensor]


class Layout:
    """Where the gradients of some weights are summed."""

    def __init__(self, gradients: grad_store.Gradients) -> None:
        self.states, self._made_for = gradients.states, _signature(gradients)
        numbers = map(runtime.part(Replicas).weights.get, self.states)
        forms = [(grad.element_size(), grad.is_cpu, grad.stride()) for grad in gradients.tensors]
        self.fingerprint = hash((*numbers, *forms)) >> 2 or 1  # equal on ranks that would make the same collectives
        self._buckets: list[Tensor] = []
        self._copies: list[_Copy] = []
        self._alone: list[int] | None = None  # those that fill a bucket by themselves, and are summed where they lie

    def holds_for(self, gradients: grad_store.Gradients) -> bool:
        return self.states == gradients.states and self._made_for == _signature(gradients)

    def sum(self, grads: list[Tensor]) -> None:
        alone = self._make_buckets(grads) if self._alone is None else self._alone
        for places, views in self._copies:
            torch_private.copy_(views, list(map(grads.__getitem__, places)))
            for state, view in zip(map(self.states.__getitem__, places), views, strict=True):
                state.grad = view
        for bucket in (*self._buckets, *map(grads.__getitem__, alone)):
            activity.count(activity.Event.BUCKET)
            dist.all_reduce(bucket)
        activity.count(activity.Event.SUM_IN_PLACE)

    def _make_buckets(self, grads: list[Tensor]) -> list[int]:
        compresses = runtime.recipe is not None and runtime.recipe.compress_gradients
        members: dict[tuple[torch.dtype, torch.device], list[int]] = {}
        self._alone = []
        for place, grad in enumerate(grads):
            # Adam's kernel reads bf16 only from contiguous gradients.
            dtype = torch.bfloat16 if compresses and grad.is_contiguous() else torch.float32
            is_alone = grad.dtype == dtype and grad.is_contiguous() and grad.numel() >= BUCKET_ELEMENTS
            (self._alone if is_alone else members.setdefault((dtype, grad.device), [])).append(place)
        for (dtype, device), places in members.items():
            sizes = [-(-grads[place].numel() // _ALIGNMENT) * _ALIGNMENT for place in places]
            self._buckets.append(bucket := torch.zeros(sum(sizes), dtype=dtype, device=device))
            by_dtype: dict[torch.dtype, _Copy] = {}
            for place, start in zip(places, itertools.accumulate(sizes, initial=0), strict=False):
                copy = by_dtype.setdefault(grads[place].dtype, _Copy([], []))
                copy.places.append(place)
                copy.views.append(bucket.as_strided(grads[place].shape, grads[place].stride(), start))
            self._copies += by_dtype.values()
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
        if not gradients.states or not all(is_in_place) or set(map(id, gradients.factors)) != {id(None)}:
            return None
        if (found := next((layout for layout in self._kept if layout.holds_for(gradients)), None)) is None:
            found, states = Layout(gradients), set(gradients.states)
            self._kept = [*(layout for layout in self._kept if states.isdisjoint(layout.states)), found]
        return found
