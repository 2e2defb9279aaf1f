"""Overrides a public method on one of a framework's objects. Its class, and all other instances, stay as they are."""

import functools
import gc
import weakref
from collections.abc import Callable
from typing import Any

from ..core.refusals import note
from ..core.state import runtime


class _Drivers(weakref.WeakSet):
    """The Trainers, Fabrics and Accelerators that have overrides."""


def override(owner: Any, name: str, function: Callable[..., Any], *bound: Any) -> None:
    """`function` is given `bound`, the owner's own method, and the call's arguments. The owner can still be pickled."""
    if not is_overridden(owner, name):
        earlier = vars(owner).get(name) or _Inherited(owner, name)
        setattr(owner, name, _Override(function, *bound, earlier))


class _Inherited:
    """The class's method. It is looked up at each call, since a script may patch the class after making the object."""

    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name, self._latest = owner, name, getattr(type(owner), name, None)

    def __reduce__(self) -> tuple:
        return _Inherited, (self._owner, self._name)  # a patch may be a lambda

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (method := getattr(type(self._owner), self._name)) is not self._latest:
            _part_from_saved(self._owner, self._name, self._latest)
            self._latest = method
        return method(self._owner, *args, **kwargs)


def _part_from_saved(owner: Any, name: str, earlier: Any) -> None:
    """The patch may call the override, which the script has saved in the belief that it is the method before it."""
    if isinstance(saved := vars(owner).get(name), _Override):
        setattr(owner, name, _Override(saved.func, *saved.args))
        saved.__setstate__((_call_saved, (owner, name, earlier), {}, None))  # type: ignore[attr-defined]


def _call_saved(owner: Any, name: str, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    note(
        f"The script has saved an object's `{name}` and then patched {type(owner).__name__}. If it did that twice "
        "with no call in between, the first patch is lost. Saving the method from the class avoids this."
    )
    return method(owner, *args, **kwargs)


def is_overridden(owner: Any, name: str) -> bool:
    return isinstance(vars(owner).get(name), _Override)


class _Override(functools.partial):
    pass


def override_inherited(
    packages: tuple[str, ...], owner: Any, name: str, function: Callable[..., Any], *bound: Any
) -> None:
    """For a `function` that relies on what the library's method does. It stands aside for any other method."""
    method = getattr(type(owner), name)
    home = getattr(method, "__globals__", {}).get("__name__", "")  # `functools.wraps` gives a patch its `__module__`
    if name not in vars(owner) and home.partition(".")[0] in packages:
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
