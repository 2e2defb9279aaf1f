"""Tells at every step, and so quickly, whether anything in a snapshot has changed."""

import itertools
import operator
import types
import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from ..core import torch_private
from . import places
from .places import Change, Place, is_same
from .snapshot import Snapshot

_ATTRIBUTE = object.__getattribute__
_TABLES = (*torch_private.MODULE_TABLES, *torch_private.HOOK_TABLES)
_CONTENTS = operator.attrgetter("cell_contents")
_DESCRIBE_TENSOR = operator.attrgetter("shape", "dtype", "requires_grad")


class StateGuard:
    """It compares with what the snapshot recorded, which is the state before the call that was watched."""

    def __init__(self, snapshot: Snapshot, skipped: Collection = ()) -> None:
        self._skipped, self._places = skipped, list(snapshot.places)
        self._namespaces: list[Any] = []
        self._keys: list[Any] = []
        self._containers: list[Any] = []
        self._dicts: list[dict] = []
        self._sized: list[Any] = []
        self._sized_namespaces: list[Any] = []
        self._cells: list[Any] = []
        self._members: list[Any] = []
        self._with_members: list[Any] = []
        self._slow: list[Place] = []
        self._objects: list[weakref.ref] = []
        holders = {holder for holder, _ in skipped}
        # Most of a model's places are its modules' empty tables. It is enough that each module still has an empty one.
        self._empty_tables = {id(p.target) for p in self._places if _is_empty_table(p)} - holders
        self._with_tables: list[Any] = []
        self._table_names: list[str] = []
        self._empty_tables &= {id(place.recorded[name]) for place in self._places for name in _tables_in(place)}
        for place in self._places:
            if isinstance(place, places.Attributes):  # what is not watched would only be kept alive
                kept = {key for key in place.recorded if place.watches(key)}
                place.recorded = {key: value for key, value in place.recorded.items() if key in kept}
            self._sort(place, id(place.target) in holders)
            place.recorded.update({key: None for key in place.recorded if (id(place.target), key) in skipped})
        self._quick: tuple[list[int], list[Any]] | None = None  # as of the last time that a full comparison passed

    def _sort(self, place: Place, has_skipped_slots: bool) -> None:
        if isinstance(place, places.Attributes):
            keys = [key for key in place.recorded if (id(place.target), key) not in self._skipped]
            tables = [name for name in _tables_in(place) if id(place.recorded[name]) in self._empty_tables]
            self._with_tables += [place.mapping] * len(tables)
            self._table_names += tables
            keys = [key for key in keys if key not in tables]
            self._namespaces += [place.mapping] * len(keys)
            self._keys += keys
            self._sized.append(place.mapping)
            self._sized_namespaces.append(place.mapping)
        elif isinstance(place, places.ClassOf):
            self._objects.append(place.target)
        elif type(place) is places.Cell and place.recorded and not has_skipped_slots:
            self._cells.append(place.target)
        elif type(place) is places.Slots and not has_skipped_slots and place.recorded.keys() == place.members.keys():
            members = [member for name, member in place.members.items() if place.watches(name)]
            self._members += members
            self._with_members += [place.target] * len(members)
        elif has_skipped_slots or type(place) not in (places.Entries, places.Items, places.Members):
            self._slow.append(place)
        elif id(place.target) not in self._empty_tables:
            self._sized.append(place.target)
            if place.recorded:
                self._containers.append(place.target)
                self._dicts += [place.target] if type(place) is places.Entries else []

    def first_change(self) -> Change | None:
        try:
            sizes, values = quick = self._look()
        except (AttributeError, KeyError, ValueError, RuntimeError):
            # An attribute or a variable is gone, or another thread is changing a container.
            quick = None  # type: ignore[assignment]
        if quick and self._quick and sizes == self._quick[0] and all(map(operator.is_, values, self._quick[1])):
            return self._first_in(self._slow)
        if quick and self._quick and sizes == self._quick[0] and all(map(is_same, values, self._quick[1])):
            self._quick = quick
            return self._first_in(self._slow)
        change = self._first_in(self._places) or self._reordered()
        self._quick = None if change else quick
        return change

    def all_changes(self) -> list[Change]:
        return [change for place in self._places for change in place.changes() if change.slot not in self._skipped]

    def _look(self) -> tuple[list[int], list[Any]]:
        objects = list(map(weakref.ref.__call__, self._objects))
        return list(map(len, self._sized)), [
            any(map(operator.getitem, self._with_tables, self._table_names)),
            *map(operator.getitem, self._namespaces, self._keys),
            *map(_CONTENTS, self._cells),
            *map(types.MemberDescriptorType.__get__, self._members, self._with_members),
            *map(type, objects),
            *map(_ATTRIBUTE, objects, itertools.repeat("__dict__")),
            *map(next, map(reversed, filter(None, self._sized_namespaces))),  # a new key stands last
            *itertools.chain.from_iterable(self._containers),
            *itertools.chain.from_iterable(map(dict.values, self._dicts)),
        ]

    def _first_in(self, among: list[Place]) -> Change | None:
        found = (change for place in among for change in place.changes())
        return next((change for change in found if change.slot not in self._skipped), None)

    def _reordered(self) -> Change | None:
        for place in self._places:
            if type(place) is places.Entries and not all(map(is_same, place.read(), place.recorded)):
                return Change(place, next(iter(place.recorded)), None, None)
        return None


def _is_empty_table(place: Place) -> bool:
    return type(place) is places.Entries and not place.recorded and place.label in _TABLES


def _tables_in(place: Place) -> list[str]:
    is_namespace = isinstance(place, places.Attributes)
    return [name for name in _TABLES if name in place.recorded and place.watches(name)] if is_namespace else []


class TensorGuard:
    """A graph reads GPU tensors at their addresses, and has the values of host tensors baked in."""

    def __init__(self, tensors: list[Tensor], by_version: list[Tensor]) -> None:
        """`by_version` are GPU tensors whose values have decided which kernels run."""
        with torch_private.unobserved():
            self._dense = [tensor for tensor in tensors if tensor.layout is torch.strided and not tensor.is_nested]
            self._on_host = [tensor for tensor in self._dense if not tensor.is_cuda]
            self._by_version = by_version
            self.host_bytes = sum(tensor.nbytes for tensor in self._on_host)
            self._expected: list[Any] | None = None
            self._expected_forms: list[Any] | None = None
            self._quick_check: Callable[..., bool] | None = None  # as of the last time that their forms were compared
            self._host_values: list[Tensor] = []

    def record(self) -> None:
        with torch_private.unobserved():
            self._expected, self._expected_forms, self._quick_check = self._look(), self._forms(), None
            self._host_values = [_bytes_of(tensor).clone() for tensor in self._on_host]

    def holds(self) -> bool:
        with torch_private.unobserved():
            same_values = map(torch.equal, map(_bytes_of, self._on_host), self._host_values)
            return self._look() == self._expected and self._forms_hold() and all(same_values)

    def _forms_hold(self) -> bool:
        if self._quick_check is not None and self._quick_check(*self._dense):
            return True
        if self._forms() != self._expected_forms:
            return False
        self._quick_check = torch_private.check_of_forms(self._dense)
        return True

    def _look(self) -> list[Any]:
        return [list(map(Tensor.data_ptr, self._dense)), list(map(torch_private.version_of, self._by_version))]

    def _forms(self) -> list[Any]:
        return [list(map(_DESCRIBE_TENSOR, self._dense)), list(map(Tensor.stride, self._dense))]


def _bytes_of(tensor: Tensor) -> Tensor:
    """So that NaN equals NaN."""
    return tensor.detach().resolve_conj().resolve_neg().flatten().contiguous().view(torch.uint8)
