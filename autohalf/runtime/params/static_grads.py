"""Recognises the buffers in which replays leave gradients.

The script never gets hold of one, and the runtime never changes its form. So whatever was worked out from the dtypes,
strides and addresses of some of them holds for as long as the gradients are those same objects.
"""

import operator
import weakref
from collections.abc import Iterable

from torch import Tensor

from ..core.owned import ByObject
from ..core.state import runtime


class _Declared(ByObject[bool]):
    """The buffers that are alive."""


def declare(buffers: Iterable[Tensor]) -> None:
    """Each serves one weight, and reaches the script only as a copy."""
    for buffer in buffers:
        runtime.part(_Declared).set(buffer, True)


def are_all(grads: list[Tensor]) -> bool:
    return bool(grads) and all(map(runtime.part(_Declared).__contains__, grads))


class Remembered:
    """Some gradients, if all of them are such buffers. It does not keep them alive."""

    def __init__(self, grads: list[Tensor]) -> None:
        self._references = list(map(weakref.ref, grads)) if are_all(grads) else []

    def are(self, grads: list[Tensor]) -> bool:
        if not grads or len(grads) != len(self._references):
            return False
        return all(map(operator.is_, [reference() for reference in self._references], grads))
