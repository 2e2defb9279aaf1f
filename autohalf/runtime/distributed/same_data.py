"""Checks that all ranks have built the same dataset, and go through it in the same order.

They start from one random state, but each process orders a set of strings in its own way, and a generator without a
seed differs too. No sample is fetched for this, since that may open files or change the dataset.
"""

import heapq
import math
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from ..core import ranks
from ..core.origins import Origin, origin_of_class, script_location
from ..core.owned import ByObject
from ..core.state import runtime

_ROWS, _NUMBERS_OF_A_ROW, _MAX_DEPTH = 16, 4096, 4
Excerpt = list[Any]  # of numbers and strings


class _Checked(ByObject[bool]):
    """Once an object has served batches, its caches hold each rank's own samples."""


def check_dataset(loader: DataLoader) -> None:
    own = dict(_excerpts("dataset", loader.dataset, 0)) | dict(_tables_read_by(loader.collate_fn))
    own["len(loader)"] = [len(loader)]
    first, *others = ranks.from_each_rank(own)
    for name in first:
        if any(name in other and _differ(first[name], other[name]) for other in others):
            raise RuntimeError(
                f"autohalf: the ranks have built different data for the loader at {script_location()}: `{name}` "
                "differs. Sort a set before its items are numbered or listed, and give each random generator a seed."
            )


def check_order(first_batch: list) -> None:
    if ranks.from_rank_0(own := repr(first_batch)) != own:
        raise RuntimeError(
            f"autohalf: the ranks shuffle differently at {script_location()}. Give the sampler's generator a seed "
            "that is the same in every process."
        )


def _differ(first: Excerpt, second: Excerpt) -> bool:
    """What a GPU has computed may be rounded differently, and a few labels may follow from that."""
    return len(first) != len(second) or sum(map(_is_unlike, first, second)) > len(first) / 4


def _is_unlike(first: Any, second: Any) -> bool:
    if isinstance(first, float) and isinstance(second, float):
        return math.isfinite(first + second) and not math.isclose(first, second, rel_tol=1e-2)
    return first != second


def _excerpts(name: str, value: Any, depth: int) -> Iterator[tuple[str, Excerpt]]:
    if depth > _MAX_DEPTH:
        return
    if _is_array(value):
        yield name, [_magnitude(value[row]) for row in _spread(len(value))] if value.ndim else []
    elif type(value) is dict and len(value) > 1 and all(map(_is_numbering, value.items())):
        yield name, [repr(entry) for entry in heapq.nsmallest(_ROWS, value.items(), key=repr)]
    elif type(value) is dict:
        for key in heapq.nsmallest(_ROWS, (key for key in value if isinstance(key, str))):
            yield from _excerpts(f"{name}[{key!r}]", value[key], depth + 1)
    elif type(value) in (list, tuple):
        items = {place: value[place] for place in _spread(len(value))}
        yield name, [_plain(item) for item in items.values() if isinstance(item, int | float | str | os.PathLike)]
        for place, item in items.items():
            yield from _excerpts(f"{name}[{place}]", item, depth + 1)
    elif _may_hold_data(value) and value not in (checked := runtime.part(_Checked)):
        checked.set(value, True)
        yield from _tables_read_by(getattr(type(value), "__getitem__", None))
        for attribute, held in list(vars(value).items()):
            yield from _excerpts(f"{name}.{attribute}", held, depth + 1)


def _tables_read_by(function: Any) -> Iterator[tuple[str, Excerpt]]:
    """A vocabulary is often a global variable."""
    for name in function.__code__.co_names if hasattr(function, "__code__") else ():
        if type(table := function.__globals__.get(name)) is dict and all(map(_is_numbering, table.items())):
            yield from _excerpts(name, table, _MAX_DEPTH)


def _may_hold_data(value: Any) -> bool:
    is_own = isinstance(value, Dataset) or origin_of_class(type(value)) is Origin.USER
    return is_own and hasattr(value, "__dict__") and hasattr(type(value), "__weakref__")


def _is_numbering(entry: tuple[Any, Any]) -> bool:
    return isinstance(entry[0], str) and type(entry[1]) is int


def _is_array(value: Any) -> bool:
    if type(value) is torch.Tensor:
        return value.layout == torch.strided and not (value.is_nested or value.is_quantized or value.is_meta)
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray) and value.dtype.kind in "biuf"


def _magnitude(row: Any) -> float | int:
    numbers = row.reshape(-1)[:_NUMBERS_OF_A_ROW].tolist()
    return sum(abs(number) for number in numbers if number is not None)  # None: masked


def _plain(item: Any) -> Any:
    """Each rank may have unpacked its files into a temporary folder."""
    return os.path.basename(item) if isinstance(item, str | os.PathLike) else item


def _spread(length: int) -> range:
    return range(0, length, -(-length // _ROWS) or 1)
