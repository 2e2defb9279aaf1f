"""The places where a forward pass may leave activations behind, as far as its code shows them."""

import argparse
import collections
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from ..core import torch_private
from ..core.origins import Origin, origin_of_class, origin_of_namespace
from ..python_state.code_names import names_in, writes_of
from ..python_state.places import Cell

_CONTAINERS = (list, dict, collections.deque)
_FILLING = ("append", "appendleft", "extend", "insert", "setdefault", "update")


def stores_of(module: nn.Module) -> Iterator[tuple[dict, str]]:
    """Its attributes, and the globals, class attributes and closures that its code may fill."""
    yield from torch_private.attribute_stores(module)
    kind: Any = type(module)
    found = _stores_of_class(kind)
    if (patched := vars(module).get("forward")) is not None:
        found = found + _stores_behind([getattr(patched, "__func__", patched)], kind)
    yield from ((store, name) for store, name in found if name in store)


@functools.lru_cache(maxsize=1024)
def _stores_of_class(kind: type) -> list[tuple[dict, str]]:
    return _stores_behind([vars(base).get("forward") for base in kind.__mro__], kind)


def _stores_behind(forwards: list[Any], kind: type) -> list[tuple[dict, str]]:
    """It follows the script's functions and methods that they name. What is not a global is filled in place."""
    functions, stores = list(filter(_is_the_scripts, forwards)), list[tuple[dict, str]]()
    for function in functions:
        names, writes, space = names_in(function.__code__), writes_of(function.__code__), function.__globals__
        shared = {name: space[name] for name in names.globals if name in space} | _closure_of(function)
        helpers = {name: item for name, item in shared.items() if is_a_helper(type(item))}  # type: ignore[arg-type]
        owners = [kind, *map(type, helpers.values()), *filter(inspect.ismodule, shared.values())]
        shared |= {
            f".{name}": item
            for owner in owners
            for name in names.attributes
            if (item := inspect.getattr_static(owner, name, None)) is not None
        }
        methods = [item for item in shared.values() if _is_the_scripts(item)]
        functions += dict.fromkeys(method for method in methods if method not in functions)
        filled = dict(helpers) if any(map(_fills, [function, *methods])) else {}
        if _fills(function):
            filled |= {name: item for name, item in shared.items() if isinstance(item, _CONTAINERS)}
        stores += [(space if space.get(name) is item else filled, name) for name, item in filled.items()]
        stores += [(space, name) for name in names.globals.intersection(writes.keys)]
    return stores


def _closure_of(function: types.FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: held for name, cell in cells for held in Cell(cell, name).recorded.values()}


def _fills(function: types.FunctionType) -> bool:
    writes = writes_of(function.__code__)
    return bool(writes.keys or writes.computes_keys or not names_in(function.__code__).attributes.isdisjoint(_FILLING))


def _is_the_scripts(function: Any) -> bool:
    return inspect.isfunction(function) and origin_of_namespace(function.__globals__) is Origin.USER


def may_hold_results(value: Any) -> bool:
    return isinstance(value, (Tensor, tuple, Distribution, *_CONTAINERS)) or is_a_helper(type(value))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def is_a_helper(kind: type) -> bool:
    """An object of the script's own, such as a store of features or a running mean."""
    is_own = origin_of_class(kind) is Origin.USER or kind in (types.SimpleNamespace, argparse.Namespace)
    return is_own and not issubclass(kind, nn.Module | torch.utils.data.Dataset)
