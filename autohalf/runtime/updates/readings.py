"""What `.item()` gives while an update is watched or captured, when the number does not exist yet."""

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor


class Reading:
    """It can be stored, returned and used in sums. Any other use would need the number, and refuses the graph."""

    __slots__ = ("_compute", "_kind", "_refuse")
    __array_ufunc__ = None  # NumPy then leaves the arithmetic to this class

    def __init__(self, compute: Callable[[], Any], kind: type, refuse: Callable[[str], NoReturn]) -> None:
        self._compute, self._kind, self._refuse = compute, kind, refuse

    @classmethod
    def of(cls, tensor: Tensor, refuse: Callable[[str], NoReturn]) -> "Reading":
        return cls(
            tensor.item, float if tensor.is_floating_point() else bool if tensor.dtype == torch.bool else int, refuse
        )

    def __neg__(self) -> "Reading":
        return Reading(lambda: -self._compute(), type(-self._kind(1)), self._refuse)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        """`isinstance` answers as for the number."""
        return self._kind


def number_for(leaf: Any) -> Any:
    """After a replay."""
    return leaf._compute() if type(leaf) is Reading else leaf


def _needing_the_number(reading: Reading, *_: Any) -> NoReturn:
    reading._refuse("it uses the value of an `.item()` before it ends")


def _noted(operation: Callable[[Any, Any], Any], *, reflected: bool) -> Callable[[Reading, Any], Reading]:
    def method(reading: Reading, other: Any) -> Reading:
        left, right = (other, reading) if reflected else (reading, other)
        may_raise = operation is operator.truediv and (
            type(right) is Reading or (type(right) in (int, float) and not right)
        )
        if type(other) not in (int, float, Reading) or may_raise:
            _needing_the_number(reading)
        kind = type(operation(left.__class__(1), right.__class__(1)))
        return Reading(lambda: operation(number_for(left), number_for(right)), kind, reading._refuse)

    return method


def _add_number_protocol() -> None:
    for name in ("add", "sub", "mul", "truediv"):
        setattr(Reading, f"__{name}__", _noted(getattr(operator, name), reflected=False))
        setattr(Reading, f"__r{name}__", _noted(getattr(operator, name), reflected=True))
    binary = [f"{side}{name}" for name in ("floordiv", "mod", "divmod", "pow", "and", "or") for side in ("", "r")]
    others = "eq ne lt le gt ge hash bool int float complex index round trunc floor ceil abs pos str repr format"
    for name in (*binary, *others.split()):
        setattr(Reading, f"__{name}__", _needing_the_number)


_add_number_protocol()
