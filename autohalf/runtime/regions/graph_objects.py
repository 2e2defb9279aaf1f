"""Opens PyTorch Geometric's `Data`, `HeteroData` and `Batch`. Their tensors lie in stores that point back at them."""

import functools
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ..core import torch_private
from ..core.thread_state import thread

_PARENT, _CACHE = "_parent", "_cached_attr"  # the library's own copies do without the cache too
_BOUNDARIES = ("_slice_dict", "_inc_dict")  # of the graphs in a batch. They stay on the CPU


class _Store(NamedTuple):
    attributes: dict


class Constants:
    """The classes and boundaries in a graph object and in each of its stores. They are compared by value."""

    def __init__(self, of_parts: list[dict]) -> None:
        self.of_parts = of_parts
        leaves, structure = torch_private.tree_flatten(of_parts)
        self.classes = [leaf for leaf in leaves if isinstance(leaf, type)]
        with torch_private.unobserved():
            self.key = structure, tuple(map(_value_of, leaves))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constants) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


def _value_of(leaf: Any) -> Hashable:
    return (leaf.shape, repr(leaf.tolist())) if isinstance(leaf, Tensor) else leaf


def is_graph_class(kind: type) -> bool:
    return _derives(kind, "BaseData")


def _is_store(item: Any) -> bool:
    return _derives(cast(Any, type(item)), "BaseStorage")


@functools.lru_cache(maxsize=4096)
def _derives(kind: Any, name: str) -> bool:
    return any(base.__name__ == name and str(base.__module__).startswith("torch_geometric.") for base in kind.__mro__)


def can_be_opened(graph: Any) -> bool:
    """Any other is read where it lies, which serves as long as each step is given the same object."""
    stores = [item for item in torch_private.tree_leaves(vars(graph)) if _is_store(item)]
    if not stores or not all(vars(store).get(_PARENT, type(None))() is graph for store in stores):
        return False
    contents, constants = _taken_apart(graph)
    with torch_private.unobserved():
        tensors = (leaf for leaf in torch_private.tree_leaves(contents) if isinstance(leaf, Tensor))
        are_plain = all(type(t) is Tensor and t.is_cuda and t.layout is torch.strided for t in tensors)
        return are_plain and all(map(_is_on_the_host, torch_private.tree_leaves(constants)))


def _is_on_the_host(leaf: Any) -> bool:
    return leaf.is_cpu if isinstance(leaf, Tensor) else leaf is None or isinstance(leaf, int | type)


def opened(graph: Any) -> tuple[dict, Constants]:
    contents, constants = _taken_apart(graph)
    return contents, Constants(constants)


def _taken_apart(graph: Any) -> tuple[dict, list[dict]]:
    constants: list[dict] = [{name: value for name, value in vars(graph).items() if isinstance(value, type)}]
    others = {name: value for name, value in vars(graph).items() if name not in constants[0]}

    def without_parent(item: Any) -> Any:
        if not _is_store(item):
            return item
        attributes = {name: value for name, value in vars(item).items() if name not in (_PARENT, _CACHE)}
        boundaries = {name: attributes.pop(name) for name in _BOUNDARIES if name in attributes}
        constants.append({"kind": type(item), "boundaries": boundaries})
        return _Store(attributes)

    return torch_private.tree_map(without_parent, others), constants


def _own_copy(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf


def closed(graph: Any, contents: dict, constants: Constants) -> dict:
    """The attributes for a new `graph`."""
    of_stores = constants.of_parts[1:]
    if thread.watcher is None:  # the script may write to the boundaries of a batch that it gets
        of_stores = torch_private.tree_map(_own_copy, of_stores)
    remaining = iter(of_stores)

    def with_parent(item: Any) -> Any:
        if type(item) is not _Store:
            return item
        own = next(remaining)
        store = object.__new__(own["kind"])
        vars(store).update(item.attributes | own["boundaries"] | {_PARENT: weakref.ref(graph)})
        return store

    return constants.of_parts[0] | torch_private.tree_map(
        with_parent, contents, is_leaf=lambda item: type(item) is _Store
    )
