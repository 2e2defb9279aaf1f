"""The script's own functions that some objects lead to."""

import contextlib
import functools
import os
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from .bytecode import nested_code
from .caching import cached_by_code

MAX_ITEMS = 256  # a longer container holds data, not callbacks

_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib") + os.sep, __file__.rpartition("runtime")[0], "<frozen")
_LEAVES = frozenset((int, float, bool, str, bytes, type(None)))


@cached_by_code
def names_in(code: CodeType) -> frozenset[str]:
    """The globals and attributes that it mentions."""
    return frozenset(name for part in (code, *nested_code(code)) for name in part.co_names)


def functions_in_reach(roots: Iterable[Any], attributes: Iterable[str] = ()) -> list[FunctionType]:
    """Through globals, closures, classes, attributes and hooks. `attributes` are looked up in modules among `roots`."""
    pending, seen, found = _with_members(roots, attributes), {}, []
    own_classes = functools.cache(_own_classes)
    while pending:
        value = pending.pop()
        if type(value) in _LEAVES or id(value) in seen:
            continue
        seen[id(value)] = value
        if type(value) is FunctionType and _is_own_file(value.__code__.co_filename):
            found.append(value)
            names = names_in(value.__code__)
            pending += _with_members([*map(value.__globals__.get, names), *_closed_over(value)], names)
        else:
            pending += _parts(value, own_classes)
    return found


def _with_members(values: Iterable[Any], attributes: Iterable[str]) -> list[Any]:
    found, modules = list(values), set()
    for value in found:
        if type(value) is ModuleType and value not in modules and _is_own_module(value):
            modules.add(value)
            found += map(vars(value).get, attributes)
    return found


def _parts(value: Any, own_classes: Callable[[Any], list[type]]) -> Iterable[Any]:
    """Asks for the type, since `isinstance` and `getattr` can run the value's own code."""
    kind = type(value)
    for container in (dict, list, tuple):
        if issubclass(kind, container):
            is_short = container.__len__(value) <= MAX_ITEMS  # type: ignore[arg-type]
            return (dict.values(value) if container is dict else container.__iter__(value)) if is_short else ()  # type: ignore[arg-type]
    if kind is FunctionType:  # a library's decorator
        return _closed_over(value)
    if kind in (MethodType, staticmethod, classmethod):
        return [value.__func__, getattr(value, "__self__", None)]
    if kind is functools.partial:
        return [value.func, value.args, value.keywords]
    if kind is property:
        return [value.fget]
    if issubclass(kind, type):
        return [member for cls in own_classes(value) for member in vars(cls).values()]
    if kind.__dictoffset__ and kind is not ModuleType and (callable(value) or own_classes(kind)):
        with contextlib.suppress(Exception):  # a proxy's `__dict__` may be a property
            return [kind, *object.__getattribute__(value, "__dict__").values()]
    return ()


def _closed_over(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            continue


def _is_own_file(path: str) -> bool:
    return not path.startswith(_LIBRARY_FOLDERS) and "site-packages" not in path and "dist-packages" not in path


def _is_own_module(module: ModuleType) -> bool:
    names = vars(module)
    return any(map(_is_own_file, [names["__file__"]] if names.get("__file__") else names.get("__path__", ())))


def _own_classes(cls: type) -> list[type]:
    """Among the class and its bases."""

    def is_own_method(member: Any) -> bool:
        function = member.__func__ if type(member) in (staticmethod, classmethod) else member
        return type(function) is FunctionType and _is_own_file(function.__code__.co_filename)

    return [base for base in cls.__mro__ if any(map(is_own_method, vars(base).values()))]
