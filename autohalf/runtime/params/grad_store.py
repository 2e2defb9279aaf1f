"""The bf16 gradients of stored weights. They are kept beside `.grad`, and widened into it when the script looks.

One pass of Python over a model's weights costs the host as much as a layer costs the GPU. So a replayed backward pass
leaves all its gradients as one `Bundle`, which clipping, Adam and `zero_grad` take whole. Anything else spreads it.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autohalf_kernels import SumOfSquares

from ..core import torch_private

_TORCHS_GRAD: Any = Tensor.grad
torchs_grad: Callable[[Tensor], Tensor | None] = _TORCHS_GRAD.__get__


@dataclass(eq=False, slots=True)
class Halves:
    """One stored weight."""

    high: Tensor  # keeps its address while the weight is restored, for the CUDA graphs that read it
    emptied: Tensor  # what the Parameter holds meanwhile
    low: Tensor | None = None  # None while the weight is restored
    grad: Tensor | None = None  # while there is one, torch's own `.grad` is None
    grad_factor: Tensor | None = None  # from clipping, not yet applied to `grad`
    may_have_wide_grad: bool = True
    stored_at_step: int = 0
    restores: int = 0


halves: dict[int, Halves] = {}  # by the id of the Parameter


def records_of(weights: Sequence[Tensor]) -> list[Halves | None]:
    """None for each weight that is not stored at the moment."""
    return [None if record is None or record.low is None else record for record in map(halves.get, map(id, weights))]


class Bundle:
    """Stored weights with the places where a backward graph leaves their gradients."""

    live: "Bundle | None" = None  # the one whose gradients count at the moment
    dropped: "weakref.ref[Bundle] | None" = None  # if nothing has happened since, its weights have no gradients

    def __init__(self, weights: list[Tensor], grads: list[Tensor], models: dict[int, list[Tensor]]) -> None:
        self.weights, self.grads, self.records = weights, grads, [halves[id(weight)] for weight in weights]
        self.parameters_of = models  # by the id of each model in the graph
        self.factor: Tensor | None = None
        self.sum_of_squares = SumOfSquares()

    def is_free(self) -> bool:
        """Whether all its weights are stored, and have no gradient to add to."""
        if Bundle.dropped is not None and Bundle.dropped() is self:
            return True
        spread()
        with torch_private.unobserved():
            return all(
                record.low is not None and record.grad is None and torchs_grad(weight) is None
                for weight, record in zip(self.weights, self.records, strict=True)
            )

    def go_live(self) -> None:
        spread()
        Bundle.live, self.factor = self, None


def spread() -> None:
    """Call before reading or changing any single record."""
    bundle, Bundle.live, Bundle.dropped = Bundle.live, None, None
    if bundle is not None:
        for record, grad in zip(bundle.records, bundle.grads, strict=True):
            record.grad, record.grad_factor = grad, bundle.factor


def release(bundles: dict[Any, Bundle]) -> None:
    """For when their graphs go. A live bundle would keep a discarded model's weights."""
    if Bundle.live in bundles.values():
        spread()


class Split:
    """Divides one caller's parameters into the live bundle and the others, and remembers that for the next step."""

    def __init__(self) -> None:
        self._bundle: Callable[[], Bundle | None] = lambda: None
        self._ids: list[int] = []
        self._covers = False
        self.inside: list[int] = []
        self.others: list[int] = []

    def of(self, params: list[Tensor]) -> Bundle | None:
        """None, with every gradient in its own record, unless `params` hold each of the bundle's weights once."""
        bundle = Bundle.live
        if bundle is not None and (self._bundle() is not bundle or self._ids != list(map(id, params))):
            self._bundle, self._ids = weakref.ref(bundle), list(map(id, params))
            places, members = {key: place for place, key in enumerate(self._ids)}, set(map(id, bundle.weights))
            self._covers = len(places) == len(params) and members <= places.keys()
            self.inside = [places.get(id(weight), -1) for weight in bundle.weights]
            self.others = [place for key, place in places.items() if key not in members]
        if bundle is not None and self._covers:
            return bundle
        spread()
        return None


def parameters_of(module: nn.Module) -> list[Tensor]:
    known = Bundle.live.parameters_of.get(id(module)) if Bundle.live else None
    return known or torch_private.all_parameters(module)


def take_grads(weights: Sequence[Tensor], grads: Sequence[Tensor | None], *, keeps: bool) -> list[Tensor | None]:
    """Keep the contiguous bf16 gradients of stored weights. Returns the rest, to be accumulated in fp32."""
    rest = list(grads)
    if not halves:
        return rest
    widen_grads([weight for weight, grad in zip(weights, grads, strict=True) if grad is not None])
    with torch_private.unobserved():
        for index, (record, grad) in enumerate(zip(records_of(weights), grads, strict=True)):
            if record is None or grad is None:
                continue
            is_first = keeps and not (record.may_have_wide_grad and torchs_grad(weights[index]) is not None)
            record.may_have_wide_grad = not is_first
            if is_first:
                record.grad, record.grad_factor, rest[index] = grad, None, None
    return rest


def widen_grads(weights: Sequence[Tensor]) -> None:
    """Turn the bf16 gradients that are kept for these weights into their fp32 `.grad`."""
    spread()
    found = zip(weights, map(halves.get, map(id, weights)), strict=True) if halves else ()
    pairs = [(weight, record) for weight, record in found if record is not None and record.grad is not None]
    if not pairs:
        return
    with torch_private.unobserved(), torch.inference_mode(False), torch.no_grad():
        kept: list[Any] = [record.grad for _, record in pairs]
        for (weight, record), wide in zip(pairs, torch_private.cast_all(kept, torch.float32), strict=True):
            set_grad(weight, wide if record.grad_factor is None else wide.mul_(record.grad_factor))


def set_grad(weight: Tensor, grad: Tensor | None) -> None:
    if record := halves.get(id(weight)):
        record.grad, record.may_have_wide_grad = None, grad is not None
    _TORCHS_GRAD.__set__(weight, grad)


@functools.cache
def drop_on_zeroing() -> None:
    """`zero_grad` reads each `.grad` before it drops it, which would widen them all for nothing."""
    splits: weakref.WeakKeyDictionary[Any, Split] = weakref.WeakKeyDictionary()

    def wrap(owner: Any, params_of: Callable[[Any], list[Tensor]]) -> None:
        plain = owner.zero_grad

        @functools.wraps(plain)
        def zero_grad(self: Any, set_to_none: bool = True) -> None:
            if not (halves and set_to_none and self.__hash__) or torch.compiler.is_compiling():
                return plain(self, set_to_none)
            params, split = params_of(self), splits.get(self) or splits.setdefault(self, Split())
            if bundle := split.of(params):
                Bundle.live, Bundle.dropped, params = None, weakref.ref(bundle), [params[i] for i in split.others]
            with torch_private.unobserved():
                for param in params:
                    set_grad(param, None)
            return None

        owner.zero_grad = zero_grad

    wrap(nn.Module, parameters_of)
    wrap(Optimizer, lambda optimizer: [param for group in optimizer.param_groups for param in group["params"]])
