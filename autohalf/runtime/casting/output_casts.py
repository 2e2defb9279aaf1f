"""Whatever leaves a model is fp32 again: its result, what it stores on itself, and what hooks receive."""

import collections
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import RemovableHandle

from ..core import torch_private
from ..core.autograd_graph import MODELS, UPCAST
from ..core.owned import ByObject
from ..core.patches import Patch
from ..core.state import runtime
from ..core.tensors import map_nested, tensors_in
from ..core.thread_state import thread
from ..scaling import scaled_hooks
from .layouts import row_major
from .leftovers import is_a_helper, may_hold_results, stores_of
from .policy import Policy

HELPERS_DEPTH = 3  # leaves room for its attributes and their items. A trainer would lead to everything


class Own16BitAttributes(ByObject[set[str]]):
    """For each module whose attributes are watched, those that the script itself keeps in 16 bits."""


def upcast_result(result: Any, policy: Policy, *, is_alone: bool = True) -> Any:
    """Unless a tensor `is_alone`, the model may have computed its other results from it."""
    made: dict[int, tuple[Tensor, Tensor]] = {}

    def upcast(given: Tensor) -> Tensor:
        nonlocal is_alone
        if isinstance(given, nn.Parameter):
            return given
        if id(given) in made:  # it is returned under two names
            return made[id(given)][1]
        tensor = row_major(given) if policy.recipe.channels_last and given.layout == torch.strided else given
        if tensor.dtype == policy.low and (tensor := tensor.float()).grad_fn is not None:
            tensor.grad_fn.metadata.update({UPCAST: get_gradient_edge(given), MODELS: [policy.model]})  # type: ignore[attr-defined]
            if policy.low == torch.float16 and thread.in_own_call:
                tensor.grad_fn.register_prehook(scaled_hooks.note_if_unscaled)
        if tensor.requires_grad:
            if not is_alone:
                runtime.patches.install(Patch.GRADIENT_HOOKS, scaled_hooks.install)
            is_alone = False
        made[id(given)] = given, tensor
        if tensor is not given and vars(given):
            vars(tensor).update(map_nested(upcast, dict(vars(given))))
        return tensor

    try:
        return map_nested(upcast, result)
    finally:
        made.clear()  # `upcast` refers to itself, and would keep them until the next collection


class Holders:
    """The arguments of a call in which its forward can leave results: lists, dicts and the script's own objects."""

    def __init__(self, arguments: Iterable[Any]) -> None:
        self._depths = [(value, depth) for value in arguments if (depth := _depth_to_start_at(type(value))) is not None]  # type: ignore[arg-type]
        self._given: dict[int, Tensor] = {}
        self._map(lambda tensor: self._given.setdefault(id(tensor), tensor))

    def upcast_additions(self, policy: Policy) -> None:
        self._map(lambda tensor: tensor if id(tensor) in self._given else upcast_result(tensor, policy, is_alone=False))

    def _map(self, convert: Callable[[Tensor], Tensor]) -> None:
        for value, depth in self._depths:
            map_nested(convert, value, depth)


@functools.lru_cache(maxsize=1024)
def _depth_to_start_at(kind: type) -> int | None:
    if issubclass(kind, dict | list | tuple | collections.deque):
        return 0
    return HELPERS_DEPTH if is_a_helper(kind) and not issubclass(kind, Tensor) else None  # type: ignore[arg-type]


def watch_attributes(module: nn.Module) -> None:
    """What is 16-bit before the module first runs, such as a memory bank, is so by the script's choice."""
    watched = runtime.part(Own16BitAttributes)
    if module not in watched:
        with torch_private.unobserved():
            held = ((name, store[name]) for store, name in stores_of(module) if may_hold_results(store[name]))
            watched.set(module, {name for name, value in held if any(t.element_size() == 2 for t in tensors_in(value))})


@torch_private.outside_the_compiler
def upcast_attributes(modules: Iterable[nn.Module], policy: Policy) -> None:
    def upcast(tensor: Tensor) -> Tensor:
        is_result = tensor.dtype == policy.low or tensor.grad_fn is not None
        return upcast_result(tensor, policy, is_alone=False) if is_result else tensor

    watched = runtime.part(Own16BitAttributes)
    for module in modules:
        exempt = watched.get(module)
        for store, name in () if exempt is None else stores_of(module):
            if may_hold_results(value := store[name]) and name not in (exempt or ()):
                store[name] = map_nested(upcast, value, HELPERS_DEPTH if is_a_helper(type(value)) else 0)  # type: ignore[arg-type]


def upcast_for_hooks(module: nn.Module, policy: Policy) -> RemovableHandle:
    return module.register_forward_hook(lambda module, args, result: upcast_result(result, policy), prepend=True)
