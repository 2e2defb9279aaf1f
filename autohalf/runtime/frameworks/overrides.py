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
    """`function` is given `bound`, the owner's own method, and the call's arguments. The owner can still be pickled."""
    if not is_overridden(owner, name):
        earlier = vars(owner).get(name) or functools.partial(_call_method, owner, name)
        setattr(owner, name, _Override(function, *bound, earlier))


def _call_method(owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """It is looked up at each call, since a script may patch the class after it has made the object."""
    return getattr(type(owner), name)(owner, *args, **kwargs)


def is_overridden(owner: Any, name: str) -> bool:
    return isinstance(vars(owner).get(name), _Override)


class _Override(functools.partial):
    pass


def override_inherited(
    packages: tuple[str, ...], owner: Any, name: str, function: Callable[..., Any], *bound: Any
) -> None:
    """For a `function` that relies on what the library's method does. It stands aside for any other method."""
    method = getattr(type(owner), name)
    if name not in vars(owner) and method.__module__.partition(".")[0] in packages:
        override(owner, name, _unless_patched, owner, name, method, functools.partial(function, *bound))


def _unless_patched(
    owner: Any, name: str, method: Any, function: Any, earlier: Any, /, *args: Any, **kwargs: Any
) -> Any:
    return function(earlier, *args, **kwargs) if getattr(type(owner), name) is method else earlier(*args, **kwargs)


def collect_predecessors(driver: Any) -> None:
    """An override is a reference cycle, which would keep a discarded Trainer's model and optimizer on the GPU."""
    drivers = runtime.part(_Drivers)
    if drivers:
        gc.collect()
    drivers.add(driver)
