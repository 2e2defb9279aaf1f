"""Tells whether a dataset still holds what its workers were started with.

Small state is compared whole before each batch, and so are lists and arrays up to a size. Of everything long, the
entries of the batch itself are compared too, between the worker's view and the script's.
"""

import collections
import itertools
import operator
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset

from ..core import torch_private
from ..python_state import object_kinds, places
from ..python_state.snapshot import SAMPLED_ITEMS, Snapshot
from ..python_state.state_guard import StateGuard

# What is compared whole for each batch: together, about two milliseconds.
COMPARED_ITEMS, COMPARED_BYTES = 1 << 17, 1 << 22
ELEMENTS_OF_A_ROW = 512


class DatasetState:
    def __init__(self, dataset: Any, collate: Any) -> None:
        snapshot = Snapshot([dataset, collate], for_dataset=True)
        self.objects, self.tensors = list(snapshot.objects.values()), snapshot.tensors
        self._dataset, self._places, self._guard = dataset, snapshot.places, StateGuard(snapshot)
        self._host = [t for t in self.tensors if t.is_cpu and t.layout == torch.strided and not t.is_nested]
        self._bulk = sorted([*snapshot.bulk, *self._host], key=_size)
        self._whole = list(_within_budget(self._bulk))
        self._contents = list(map(_contents, self._whole))
        self._measures = self._measure()
        # A shallow copy does not follow into entries such as dicts.
        settled = {id(item) for item in self._whole if _is_array(item) or all(map(_is_frozen, _sample(item)))}
        self._by_row = [
            item for item in self._bulk if id(item) not in settled and not isinstance(item, set | frozenset)
        ]

    def unchanged(self) -> bool:
        if self._guard.first_change() is not None or self._measure() != self._measures:
            return False
        return all(map(_is_still, self._whole, self._contents))

    def digest(self) -> int:
        """Of the plain values, which compare across processes."""
        entries = (entry for place in self._places for entry in place.recorded.items())
        values = (value for key, value in entries if key != "__module__")  # a spawned worker renames `__main__`
        plain = sorted(repr(value) for value in values if isinstance(value, int | float | str))
        return zlib.crc32("\0".join(plain).encode(errors="replace"))

    def digest_of_rows(self, indices: Any) -> int:
        rows, dataset = [index for index in indices if isinstance(index, int)], self._dataset
        while isinstance(dataset, Subset):
            rows, dataset = [int(dataset.indices[row]) for row in rows], dataset.dataset
        found = sorted(
            zlib.crc32(repr(_summary(list(_rows_of(item, rows)), 4)).encode(errors="replace")) for item in self._by_row
        )
        return zlib.crc32(repr(found).encode())

    def _measure(self) -> list[Any]:
        return [*map(_size, self._bulk), *map(torch_private.version_of, self._host)]


def _is_array(item: Any) -> bool:
    return isinstance(item, Tensor) or object_kinds.is_array(item)


def _size(item: Any) -> int:
    return item.nbytes if hasattr(item, "nbytes") else len(item)


def _within_budget(bulk: list[Any]) -> Iterator[Any]:
    left = {True: COMPARED_BYTES, False: COMPARED_ITEMS}
    for item in bulk:
        left[_is_array(item)] -= _size(item)
        if left[_is_array(item)] >= 0:
            yield item


def _contents(item: Any) -> Any:
    if isinstance(item, Tensor):
        return item.detach().flatten().contiguous().view(torch.uint8).clone() if item.numel() else None
    if _is_array(item):
        return item.tobytes() if hasattr(item, "tobytes") else bytes(item)
    return [*item, *item.values()] if isinstance(item, dict) else list(item)


def _is_still(item: Any, before: Any) -> bool:
    now = _contents(item)
    if isinstance(now, Tensor):
        return torch.equal(now, before)
    if isinstance(now, list):
        return all(map(operator.is_, now, before)) or all(map(places.is_same, now, before))
    return bool(now == before)


def _sample(container: Any) -> Iterable[Any]:
    return itertools.islice(container.values() if isinstance(container, dict) else container, SAMPLED_ITEMS)


def _is_frozen(value: Any) -> bool:
    return all(map(_is_frozen, value)) if isinstance(value, tuple) else object_kinds.is_inert(value)


def _rows_of(item: Any, rows: list[int]) -> Iterator[Any]:
    if isinstance(item, dict):
        return map(item.get, rows)
    if isinstance(item, collections.deque) or getattr(item, "ndim", 1) == 0 or type(item).__name__ == "memmap":
        return iter(())  # reading a row of a file is the very work that the workers are for
    return (item[row] for row in rows if 0 <= row < len(item))


def _summary(value: Any, depth: int) -> Any:
    """Plain values that show a change to an entry. Of a large array, evenly spaced elements stand for all."""
    if isinstance(value, places.SCALARS):
        return value
    if (
        hasattr(value, "shape")
        and hasattr(value, "reshape")
        and getattr(value, "layout", torch.strided) == torch.strided
    ):
        flat = value.reshape(-1)
        return (
            _summary(flat[:: max(1, len(flat) // ELEMENTS_OF_A_ROW)].tolist(), 1)
            if getattr(value, "is_cpu", True)
            else None
        )
    if not depth:
        return None
    if isinstance(value, list | tuple):
        return [
            item if isinstance(item, places.SCALARS) else _summary(item, depth - 1)
            for item in value[: 2 * ELEMENTS_OF_A_ROW]
        ]
    entries = (
        value
        if isinstance(value, dict)
        else None
        if object_kinds.is_inert(value)
        else object_kinds.attributes_of(value)
    )
    return _summary(list(entries.values()), depth) if entries else None
