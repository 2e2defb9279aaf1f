"""Sizes that torch.compile has left open: plain numbers to reason with, and their values in a call."""

import functools
import math
import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core import torch_private

Size = int | torch.SymInt
LARGEST_FIXED = 1 << 31


class NotUnpadded(Exception):
    """The message says why."""


class OpenSize:
    """A symbolic size as the argument of a node, where torch.fx wants no SymInt."""

    def __init__(self, size: torch.SymInt) -> None:
        self.size = size

    def __repr__(self) -> str:
        return str(self.size)


@functools.cache
def _stand_in(unknown: Any) -> int:
    return random.Random(str(unknown)).getrandbits(64) | 1 << 64


def generic(size: Size | OpenSize) -> int:
    """Each unknown is a huge number of its own. What is equal or divisible for these is so for every batch."""
    size = size.size if isinstance(size, OpenSize) else size
    return size if isinstance(size, int) else _generic(torch_private.expression_of(size))


@functools.cache
def _generic(part: Any) -> int:
    if part.is_Add or part.is_Mul:
        return (sum if part.is_Add else math.prod)(map(_generic, part.args))
    if part.is_Pow and part.exp.is_Integer and part.exp > 0:
        return _generic(part.base) ** int(part.exp)
    return int(part) if part.is_Integer else _stand_in(part)


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    return tuple(map(generic, tensor.shape))


def is_contiguous(tensor: Tensor) -> bool:
    """The tensor's own method would tie the graph to the sizes of one call."""
    shape, strides = shape_of(tensor), map(generic, tensor.stride())
    return all(shape[dim] == 1 or stride == math.prod(shape[dim + 1 :]) for dim, stride in enumerate(strides))


def is_fixed(size: int) -> bool:
    """Of a generic size."""
    return 0 <= size < LARGEST_FIXED


class Sizes:
    """Works out symbolic sizes from the inputs of a call."""

    def __init__(self, examples: Sequence[Any]) -> None:
        self._expressions: dict[Any, int] = {}
        self._sources: dict[Any, tuple[int, int | None]] = {}  # a symbol's input, and its dimension there
        for place, example in sorted(enumerate(examples), key=lambda entry: not isinstance(entry[1], Tensor)):
            for dimension, size in enumerate(example.shape) if isinstance(example, Tensor) else [(None, example)]:
                if isinstance(size, torch.SymInt) and torch_private.expression_of(size).is_Symbol:
                    self._sources.setdefault(torch_private.expression_of(size), (place, dimension))
        self._known: dict[tuple[int, ...], list[int]] = {}

    @property
    def places(self) -> set[int]:
        return {place for place, _ in self._sources.values()}

    def index_of(self, size: torch.SymInt) -> int:
        """Its place in what `in_call` returns."""
        expression = torch_private.expression_of(size)
        if not expression.free_symbols <= self._sources.keys():
            raise NotUnpadded("one of its sizes depends on the values in a tensor")
        self._known.clear()
        return self._expressions.setdefault(expression, len(self._expressions))

    def in_call(self, inputs: Any) -> list[int]:
        values = tuple(inputs[at] if dim is None else inputs[at].shape[dim] for at, dim in self._sources.values())
        if values not in self._known:
            symbols = dict(zip(self._sources, values, strict=True))
            self._known[values] = [int(expression.subs(symbols)) for expression in self._expressions]
        return self._known[values]
