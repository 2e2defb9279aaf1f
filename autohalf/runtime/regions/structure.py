"""Takes arguments and results apart into their leaves, and builds them again around other tensors.

Torch does that for tuples, lists and dicts. Dataclasses and distributions keep all that they are in their attributes,
so they can be built again too, without running their constructors. So can graph objects.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributions import Distribution

from ..core import torch_private
from ..python_state import object_kinds
from . import graph_objects


class Structure(NamedTuple):
    containers: Any  # as torch describes them
    records: tuple[tuple[int, type, "Structure"], ...] = ()  # each with its place among their leaves
    constants: graph_objects.Constants | None = None  # if it is that of a graph object

    def classes(self) -> Iterator[type]:
        for _, kind, inner in self.records:
            yield from (kind, *inner.classes(), *(inner.constants.classes if inner.constants else ()))


def flatten(value: Any, opened: list[Any] | None = None) -> tuple[list[Any], Structure]:
    """`opened` gathers the records. One that stands twice stays a leaf the second time, as no copy could do that."""
    found, containers = torch_private.tree_flatten(value)
    if not any(map(_is_record_class, set(map(type, found)))):
        return found, Structure(containers)
    leaves, records, opened = [], [], [] if opened is None else opened
    for place, item in enumerate(found):
        if is_record(item) and not any(item is other for other in opened):
            opened.append(item)
            contents, constants = _contents_of(item)
            own, inner = flatten(contents, opened)
            leaves += own
            records.append((place, type(item), inner._replace(constants=constants)))
        else:
            leaves.append(item)
    return leaves, Structure(containers, tuple(records))


def _contents_of(record: Any) -> tuple[dict, graph_objects.Constants | None]:
    return graph_objects.opened(record) if graph_objects.is_graph_class(type(record)) else (vars(record), None)


def unflatten(leaves: Iterable[Any], structure: Structure) -> Any:
    if not structure.records:
        return torch_private.tree_unflatten(leaves, structure.containers)
    return _build(iter(leaves), structure)


def _build(leaves: Iterator[Any], structure: Structure) -> Any:
    records, items = {place: rest for place, *rest in structure.records}, []
    for place in range(structure.containers.num_leaves):
        items.append(_build_record(leaves, *records[place]) if place in records else next(leaves))
    return torch_private.tree_unflatten(items, structure.containers)


def _build_record(leaves: Iterator[Any], kind: Any, structure: Any) -> Any:
    record, contents = object.__new__(kind), _build(leaves, structure)
    vars(record).update(
        graph_objects.closed(record, contents, structure.constants) if structure.constants else contents
    )
    return record


def containers_in(value: Any) -> list[Any]:
    """Its lists and dicts, as often as they stand in it. `unflatten` makes each of them anew."""
    found: list[Any] = []
    records: list[Any] = []

    def note(item: Any) -> bool:
        found.extend([item] if isinstance(item, list | dict) else [])
        return False

    flatten(value, records)
    torch_private.tree_leaves([value, *(_contents_of(record)[0] for record in records)], is_leaf=note)
    return found[1:]


def is_record(item: Any) -> bool:
    """A dataclass without tensors is a configuration, of which only the fields that are read matter."""
    kind: Any = type(item)
    if not _is_record_class(kind):
        return False
    if graph_objects.is_graph_class(kind):
        return graph_objects.can_be_opened(item)
    return isinstance(item, Distribution) or any(
        isinstance(leaf, Tensor | Distribution) for leaf in torch_private.tree_leaves(vars(item))
    )


@functools.lru_cache(maxsize=4096)
def _is_record_class(kind: Any) -> bool:
    # Not `is_dataclass`: a trial run would take that module's code for the script's, and follow every attribute.
    is_known = graph_objects.is_graph_class(kind) or issubclass(kind, Distribution)
    if not (is_known or hasattr(kind, "__dataclass_fields__")) or issubclass(kind, nn.Module):
        return False
    has_other_state = kind.__new__ is not object.__new__ or any(vars(base).get("__slots__") for base in kind.__mro__)
    has_attributes = bool(kind.__dictoffset__) and not hasattr(kind, "__del__")
    return has_attributes and not has_other_state and object_kinds.is_readable(kind)
