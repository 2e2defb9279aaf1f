"""Why a step has to be taken in the ordinary way."""

import types
from typing import Any

import torch

_PLAIN = frozenset((int, float, bool, str, types.NoneType, torch.dtype, torch.device, torch.Size))


class Untraceable(BaseException):
    """Its argument is the cause. It is no `Exception`, which the optimizer's own code might catch."""


def is_plain(value: Any) -> bool:
    """Immutable, and comparable by value."""
    kind = type(value)
    if kind in _PLAIN or (kind.__module__ == "numpy" and kind.__name__.startswith(("float", "int", "bool"))):
        return True
    return kind in (tuple, frozenset) and all(map(is_plain, value))
