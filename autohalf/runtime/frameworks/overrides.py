"""Overrides a public method on one of a framework's objects. Its class, and all other instances, stay as they are."""

import functools
import gc
import weakref
from collections.abc import Callable
from typing import Any

from ..core.state import runtime


class _Drivers(weakref.WeakSet):
    """The Trainers, Fabrics and Accelerators that have overrides."""


def override(owner: Any, name: str, function: Callable[..., Any], *bound: Any) -> None:
    """`function` is given `bound`, the method as it was, and the call's arguments. The owner can still be pickled."""
    if not is_overridden(owner, name):
        earlier = vars(owner).get(name) or functools.partial(getattr(type(owner), name), owner)
        setattr(owner, name, _Override(function, *bound, earlier))


def is_overridden(owner: Any, name: str) -> bool:
    return isinstance(vars(owner).get(name), _Override)


class _Override(functools.partial):
    pass


def is_inherited(owner: Any, name: str, packages: tuple[str, ...]) -> bool:
    """Whether the method is the library's own, so that it may be replaced by one that does the same."""
    method = getattr(type(owner), name)
    return name not in vars(owner) and method.__module__.partition(".")[0] in packages


def collect_predecessors(driver: Any) -> None:
    """An override is a reference cycle, which would keep a discarded Trainer's model and optimizer on the GPU."""
    drivers = runtime.part(_Drivers)
    if drivers:
        gc.collect()
    drivers.add(driver)
