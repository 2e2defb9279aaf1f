"""Reads numbers from the GPU without waiting for it. The sums are Python's own, in the script's order."""

import collections
import operator
from collections.abc import Callable
from typing import Any

import torch

from ..core import settings

MOST_UNREAD = 16

_unread: collections.deque["Pending"] = collections.deque()


def later(source: Any) -> Any:
    """`source.item()`, which arrives when `settled` asks for it."""
    is_number = isinstance(source, torch.Tensor) and source.numel() == 1 and (source.is_cuda or source.is_cpu)
    if settings.recipe is None or not is_number or torch.compiler.is_compiling():
        return source.item()
    copy = source.detach().to("cpu", non_blocking=True, copy=True)
    arrived = torch.cuda.current_stream(source.device).record_event() if source.is_cuda else None

    def read() -> Any:
        if arrived:
            arrived.synchronize()
        return copy.item()

    _unread.append(pending := Pending(read))
    if len(_unread) > MOST_UNREAD:
        _unread.popleft().value()
    return pending


def settled(total: Any) -> Any:
    """The plain number. A list is settled in place, and returned."""
    if type(total) is list:
        for index in reversed(range(len(total))):
            if type(total[index]) is Pending:
                total[index] = total[index].value()
    return total.value() if type(total) is Pending else total


def _deferred(operation: Callable[[Any, Any], Any], *, reflected: bool = False) -> Callable[["Pending", Any], Any]:
    def method(self: "Pending", other: Any) -> Any:
        left, right = (other, self) if reflected else (self, other)

        def compute() -> Any:
            return operation(settled(left), settled(right))

        # Anything but a number could change before it is used.
        return Pending(compute) if isinstance(other, int | float | Pending) else compute()

    return method


class Pending:
    __array_ufunc__ = None  # NumPy's numbers then leave the arithmetic to this class

    def __init__(self, compute: Callable[[], Any]) -> None:
        self._compute: Callable[[], Any] | None = compute
        self._value: Any = None

    def value(self) -> Any:
        if self._compute is not None:
            self._value, self._compute = self._compute(), None
        return self._value

    def __iadd__(self, other: Any) -> Any:
        """Waits for the step before, while the GPU has this one to work on."""
        return self.value() + other

    __add__, __radd__ = _deferred(operator.add), _deferred(operator.add, reflected=True)
    __sub__, __rsub__ = _deferred(operator.sub), _deferred(operator.sub, reflected=True)
    __mul__, __rmul__ = _deferred(operator.mul), _deferred(operator.mul, reflected=True)
    __truediv__, __rtruediv__ = _deferred(operator.truediv), _deferred(operator.truediv, reflected=True)

    # For a read that is added to the script after its conversion.
    def __float__(self) -> float:
        return float(self.value())

    def __format__(self, specification: str) -> str:
        return format(self.value(), specification)

    def __repr__(self) -> str:
        return repr(self.value())
