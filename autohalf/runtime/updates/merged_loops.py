"""Runs a loop over weights with each of its ops on many weights at once, where its function can have no graph.

An EMA often counts its updates and computes its decay from that. Such Python still runs at every call.
"""

import collections
import inspect
import itertools
import operator
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..core import activity, torch_private
from ..core.refusals import FastPath
from ..core.thread_state import thread
from ..regions.call import Call
from ..regions.region import Executor, Rest
from .loop_source import Helpers, with_loops_handed_to

CHUNK_BYTES = 1 << 26  # the size of a result in between
_KIND = operator.attrgetter("dtype", "device", "layout", "is_nested")
_SHAPE, _BYTES = operator.attrgetter("shape"), operator.attrgetter("nbytes")


class MergedLoops(Executor):
    path = FastPath.CUDA_GRAPHS

    def run(self, call: Call, rest: Rest) -> Any:
        if not thread.in_own_call or thread.has_graph_owner or (merged := with_merged_loops(call)) is None:
            return rest(call)
        return merged(*call.args, **call.kwargs)


def with_merged_loops(call: Call) -> Any:
    """The function of a step that runs no model, or None."""
    function = call.traceable[1]
    if call.models or type(function) is not types.FunctionType:
        return None
    if (code := with_loops_handed_to(_HELPERS, function.__code__, function.__code__.co_filename)) is None:
        return None
    merged = types.FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    merged.__kwdefaults__ = function.__kwdefaults__
    return merged


def _rows(given: Iterable[Any], attached: tuple[bool, ...], *numbers: tuple) -> Iterable[Any]:
    """The loop's own rows, or a few rows of columns that stand for them."""
    if type(given) is not zip or not all(map(_is_a_plain_number, numbers)):
        return given
    # Only what is stored already may be fetched ahead of the loop's body.
    if not all(type(source) in _STORED for source in given.__reduce__()[1]):
        return given
    rows = list(given)
    if not rows or len(rows[0]) != len(attached) or not _are_alike_and_apart(rows):
        return rows
    seen_by_autograd = (tensor for row in rows for tensor in itertools.compress(row, attached))
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in seen_by_autograd):
        return rows
    activity.count(activity.Event.MERGED_LOOP)
    return _chunks(rows)


def _listed(parameters: Any) -> Any:
    is_torchs = getattr(parameters, "gi_code", None) is nn.Module.parameters.__code__
    return torch_private.listed(parameters) if is_torchs else parameters


_HELPERS = Helpers(_rows, _listed)
_CONTAINERS: list[Any] = [[], (), {}.values(), collections.OrderedDict().values()]
_STORED = {type(iter(kind)) for kind in _CONTAINERS}


def _is_a_plain_number(path: tuple) -> bool:
    """A property might give each weight another."""
    value, *attributes = path
    for name in attributes:
        value = inspect.getattr_static(value, name, None)
    return isinstance(value, int | float)


def _are_alike_and_apart(rows: list[tuple]) -> bool:
    """So that the order of the rows has no effect."""
    tensors = list(itertools.chain.from_iterable(rows))
    if not set(map(type, tensors)) <= {Tensor, nn.Parameter}:
        return False
    if set(map(_KIND, tensors)) != {(torch.float32, tensors[0].device, torch.strided, False)}:
        return False
    first, *others = (list(map(_SHAPE, column)) for column in zip(*rows, strict=True))
    with_gaps = itertools.filterfalse(Tensor.is_contiguous, tensors)
    if any(other != first for other in others) or not all(
        tensor.is_contiguous(memory_format=torch.channels_last) for tensor in with_gaps
    ):
        return False
    spans = sorted(zip(map(Tensor.data_ptr, tensors), map(_BYTES, tensors), strict=True))
    return all(start + size <= following for (start, size), (following, _) in itertools.pairwise(spans))


def _chunks(rows: list[tuple]) -> Iterator[list["_Column"]]:
    ends = itertools.accumulate(row[0].nbytes for row in rows)
    for _, chunk in itertools.groupby(zip(ends, rows, strict=True), lambda pair: pair[0] // CHUNK_BYTES):
        yield [_Column(list(tensors)) for tensors in zip(*(row for _, row in chunk), strict=True)]


class _Column:
    """It has the operations that `loop_source` allows."""

    __array_ufunc__ = None  # a NumPy number then leaves the product to this class

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors = tensors

    @property
    def data(self) -> "_Column":
        return _Column([tensor.data for tensor in self._tensors])

    def detach(self) -> "_Column":
        return _Column(list(map(Tensor.detach, self._tensors)))

    def mul_(self, factor: Any) -> "_Column":
        torch_private.multiply_(self._tensors, factor)
        return self

    def add_(self, other: "_Column", alpha: float = 1) -> "_Column":
        torch_private.add_(self._tensors, (other if alpha == 1 else other * alpha)._tensors)
        return self

    def sub_(self, other: "_Column", alpha: float = 1) -> "_Column":
        return self.add_(other, -alpha)

    def copy_(self, other: "_Column") -> "_Column":
        torch_private.copy_(self._tensors, other._tensors)
        return self

    def lerp_(self, end: "_Column", weight: float) -> "_Column":
        """From the nearer end, as torch does it."""
        step = (end - self).mul_(weight if abs(weight) < 0.5 else weight - 1)
        return self.add_(step) if abs(weight) < 0.5 else self.copy_(step.add_(end))

    def __mul__(self, factor: float) -> "_Column":
        return _Column(torch_private.copies(self._tensors)).mul_(factor)

    __rmul__ = __mul__

    def __add__(self, other: "_Column") -> "_Column":
        return _Column(torch_private.copies(self._tensors)).add_(other)

    def __sub__(self, other: "_Column") -> "_Column":
        return (other * -1).add_(self)
