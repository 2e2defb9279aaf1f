"""A number that is still on its way from the GPU."""

import math
import operator
from collections.abc import Callable
from typing import Any


class Pending:
    """Sums and products stay pending. Every other use waits, and gives what the number itself gives."""

    __slots__ = ("_compute", "_value")
    __array_priority__ = 1000  # NumPy then leaves the arithmetic to this class

    def __init__(self, compute: Callable[[], Any]) -> None:
        self._compute: Callable[[], Any] | None = compute

    def value(self) -> Any:
        if (compute := self._compute) is not None:
            self._value = compute()
            self._compute = None
        return self._value

    def __iadd__(self, other: Any) -> Any:
        """Waits for the step before, while the GPU has this one to work on."""
        return self.value() + other

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.value(), name)

    def __reduce__(self) -> tuple:
        return type(self.value()), (self.value(),)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        import numpy

        return numpy.array(self.value(), dtype)


def plain(number: Any) -> Any:
    return number.value() if type(number) is Pending else number


def _waiting(operation: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        return operation(*map(plain, reversed(operands) if reflected else operands))

    return method


def _deferred(operation: Callable[[Any, Any], Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Pending, other: Any) -> Any:
        left, right = (other, self) if reflected else (self, other)

        def compute() -> Any:
            return operation(plain(left), plain(right))

        # Anything but a number could change before it is used, and a division by zero has to raise on its own line.
        may_raise = operation is operator.truediv and (
            type(right) is Pending or type(right) in (int, float, bool) and not right
        )
        return Pending(compute) if isinstance(other, int | float | Pending) and not may_raise else compute()

    return method


def _add_number_protocol() -> None:
    for name in ("add", "sub", "mul", "truediv"):
        setattr(Pending, f"__{name}__", _deferred(getattr(operator, name)))
        setattr(Pending, f"__r{name}__", _deferred(getattr(operator, name), reflected=True))
    binary = {n: getattr(operator, f"__{n}__") for n in ("floordiv", "mod", "lshift", "rshift", "and", "or", "xor")}
    for name, operation in {**binary, "pow": pow, "divmod": divmod}.items():
        setattr(Pending, f"__{name}__", _waiting(operation))
        setattr(Pending, f"__r{name}__", _waiting(operation, reflected=True))
    comparisons = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
    signs = (operator.neg, operator.pos, operator.invert, abs)
    conversions = (bool, int, float, complex, operator.index, round, math.trunc, math.floor, math.ceil)
    for function in (*comparisons, *signs, *conversions, hash, str, repr, format):
        setattr(Pending, f"__{function.__name__}__", _waiting(function))


_add_number_protocol()
