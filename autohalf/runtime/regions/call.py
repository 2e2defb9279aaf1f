"""One call of a region, with all that an executor needs to know of it."""

import functools
import sys
from collections import UserDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..casting.policy import Policy
from ..core import torch_private
from ..core.state import ModelState
from ..python_state.places import SCALARS
from .structure import Structure, flatten, unflatten


@dataclass
class Call:
    function: Callable[..., Any]  # runs it eagerly, and offers the regions inside it
    traceable: tuple  # a function for torch.compile to trace instead, and the arguments that precede the call's own
    args: tuple
    kwargs: dict
    modules: list[nn.Module]  # the outermost ones that it owns
    models: list[ModelState]
    policies: list[Policy]  # of those that run in 16 bits
    context: tuple = ()  # what else its code can reach, such as a closure's cells
    opens_records: bool = False  # the tensors in a dataclass count among its own, and a copy of the call copies that

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    @functools.cached_property
    def flat(self) -> tuple[list[Any], Structure]:
        """The leaves of its arguments, and their structure."""
        return flatten_arguments(self.args, self.kwargs, self.records if self.opens_records else None)

    @functools.cached_property
    def records(self) -> list[Any]:
        """Those that `flat` has opened."""
        return []

    def opened(self) -> "Call":
        return self._with(self.args, self.kwargs, opens_records=True)

    @property
    def tensors(self) -> list[Tensor]:
        """One that it is given twice is listed once."""
        return list({id(leaf): leaf for leaf in self.flat[0] if isinstance(leaf, Tensor)}.values())

    @property
    def roots(self) -> list[Any]:
        """The objects from which it can read state."""
        objects = (leaf for leaf in self.flat[0] if not isinstance(leaf, (Tensor, *SCALARS)))
        return [*self.modules, *objects, *self.flat[1].classes(), *self.context]

    def with_tensors(self, tensors: list[Tensor] | None = None) -> "Call":
        """A copy with lists and dicts of its own, and with these tensors in place of the call's."""
        replacements = {} if tensors is None else dict(zip(map(id, self.tensors), tensors, strict=True))
        leaves = [replacements.get(id(leaf), leaf) for leaf in self.flat[0]]
        args, kwargs = unflatten(leaves, self.flat[1])
        args, kwargs = tuple(map(_closed, args)), {name: _closed(value) for name, value in kwargs.items()}
        return self.with_arguments(args, kwargs)

    def with_function(self, function: Callable[..., Any]) -> "Call":
        copy = self.with_arguments(self.args, self.kwargs)
        copy.function = function
        return copy

    def with_arguments(self, args: tuple, kwargs: dict) -> "Call":
        return self._with(args, kwargs, opens_records=self.opens_records)

    def _with(self, args: tuple, kwargs: dict, *, opens_records: bool) -> "Call":
        # Not `dataclasses.replace`: a trial run would take its `getattr` for the script's, and follow every attribute.
        owned = self.modules, self.models, self.policies, self.context
        return Call(self.function, self.traceable, args, kwargs, *owned, opens_records)

    def for_trial(self) -> "Call":
        """With other tensors over the same memory, whose shapes and autograd history a trial run is free to change."""
        with torch_private.unobserved():
            return self.with_tensors(list(map(_twin, self.tensors)))


def flatten_arguments(args: tuple, kwargs: dict, opened: list[Any] | None) -> tuple[list[Any], Structure]:
    """Records are opened only if there is a list for them."""
    if any(isinstance(value, UserDict) for value in (*args, *kwargs.values())):
        args, kwargs = tuple(map(_opened, args)), {name: _opened(value) for name, value in kwargs.items()}
    if opened is not None:
        return flatten((args, kwargs), opened)
    leaves, containers = torch_private.tree_flatten((args, kwargs))
    return leaves, Structure(containers)


class _Batch(NamedTuple):
    """A BatchEncoding or a BatchFeature in a form that torch can flatten."""

    module: str
    name: str
    entries: dict


def _opened(value: Any) -> Any:
    kind = type(value)
    is_batch = isinstance(value, UserDict) and kind.__module__.startswith("transformers.")
    return _Batch(kind.__module__, kind.__name__, value.data) if is_batch else value


def _closed(value: Any) -> Any:
    return vars(sys.modules[value.module])[value.name](value.entries) if type(value) is _Batch else value


def _twin(tensor: Tensor) -> Tensor:
    if type(tensor) is not Tensor or not torch_private.has_storage(tensor) or tensor.is_inference():
        return tensor
    twin = torch_private.without_version(tensor).requires_grad_(tensor.requires_grad)
    twin = twin if tensor.is_leaf else _AsComputed.apply(twin)
    vars(twin).update(vars(tensor))
    return twin


class _AsComputed(torch.autograd.Function):
    """Neither a leaf nor a view of one, which an in-place op would refuse."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return torch_private.without_version(leaf)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient
