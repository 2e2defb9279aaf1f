"""Remembers the Python state that some code can reach, and tells cheaply whether any of it has changed.

Loader workers and CUDA graphs both freeze that state, so both must stop when it moves.
"""

import collections
import dis
import functools
import itertools
import operator
import os
import sys
import sysconfig
import types
import zlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ..core import torch_private

_SCALARS = (int, float, str, bytes, type(None))
_LIBRARIES = tuple({sysconfig.get_path(kind) for kind in ("stdlib", "platstdlib", "purelib", "platlib")})
_OWN_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
MAX_OBJECTS = 50_000
LONG = 64  # of a longer container, the length and a sample are watched
ARRAY_SAMPLE = 256


class Snapshot:
    def __init__(self, *roots: Any) -> None:
        self.objects: list[Any] = []
        self.tensors: list[Tensor] = []
        self._arrays: list[Any] = []
        self._dicts: list[dict] = []
        self._lists: list[Any] = []
        self._entries: list[tuple[Any, Any]] = []  # single globals, class attributes and samples of long containers
        self._sized: list[Any] = []
        self._cells: list[types.CellType] = []
        self._walk(roots)
        # Most of a module's dicts are empty tables of hooks, which are quickest to check on their own.
        self._empty, self._dicts = [d for d in self._dicts if not d], [d for d in self._dicts if d]
        self._host_tensors = [tensor for tensor in self.tensors if tensor.is_cpu]
        self._values, self._measures = self._current_values(), self._current_measures()

    def unchanged(self) -> bool:
        try:
            values = self._current_values()
        except (LookupError, ValueError):
            return False
        if any(self._empty) or len(values) != len(self._values) or self._current_measures() != self._measures:
            return False
        return all(map(operator.is_, values, self._values)) or all(map(_same, values, self._values))

    def digest(self) -> int:
        """Of the plain values, which compare across processes."""
        plain = sorted(repr(value) for value in self._values if isinstance(value, int | float | str))
        return zlib.crc32("\0".join(plain).encode(errors="replace"))

    def _current_values(self) -> list[Any]:
        return [
            *itertools.chain.from_iterable(map(dict.values, self._dicts)),
            *itertools.chain.from_iterable(self._lists),
            *itertools.starmap(operator.getitem, self._entries),
            *(cell.cell_contents for cell in self._cells),
        ]

    def _current_measures(self) -> list[int]:
        return [
            *map(len, self._sized),
            *map(torch_private.version_of, self._host_tensors),
            *(zlib.crc32(array.flat[:: max(1, array.size // ARRAY_SAMPLE)].tobytes()) for array in self._arrays),
        ]

    def _walk(self, roots: tuple) -> None:
        pending = collections.deque(roots)
        seen: set[int] = set()
        while pending and len(seen) < MAX_OBJECTS:
            item = pending.popleft()
            if not isinstance(item, _SCALARS) and id(item) not in seen:
                seen.add(id(item))
                self.objects.append(item)
                pending.extend(self._watch(item))

    def _watch(self, item: Any) -> Iterator[Any]:
        """Register what can change in `item`, and yield what it leads to."""
        if isinstance(item, Tensor):
            self.tensors.append(item)
        elif isinstance(item, dict):
            yield from self._watch_dict(item)
        elif isinstance(item, list | tuple | collections.deque):
            yield from self._watch_sequence(item)
        elif isinstance(item, set):
            self._sized.append(item)
        elif isinstance(item, types.FunctionType):
            yield from self._watch_function(item)
        elif isinstance(item, types.MethodType):
            yield from (item.__self__, item.__func__)
        elif isinstance(item, functools.partial):
            yield from (item.func, item.args, item.keywords)
        elif isinstance(item, staticmethod | classmethod):
            yield item.__func__
        elif isinstance(item, property):
            yield item.fget
        elif isinstance(item, type):
            yield from self._watch_class(item)
        elif type(item).__module__ == "numpy" and type(item).__name__ == "ndarray":
            self._arrays.append(item)
        elif not isinstance(item, types.ModuleType) and type(item).__module__.partition(".")[0] not in _BYSTANDERS:
            yield type(item)
            if isinstance(attributes := getattr(item, "__dict__", None), dict):
                self._dicts.append(attributes)
                yield from attributes.values()

    def _watch_dict(self, item: dict) -> Iterator[Any]:
        if len(item) <= LONG or isinstance(next(iter(item.values())), nn.Module | nn.Parameter):
            self._dicts.append(item)
            yield from item.values()
        else:
            self._sized.append(item)
            for key in itertools.islice(item, LONG):
                self._entries.append((item, key))
                yield item[key]

    def _watch_sequence(self, item: Any) -> Iterator[Any]:
        if len(item) <= LONG:
            self._lists.append(item)
            yield from item
        else:
            self._sized.append(item)
            for index in range(0, len(item), len(item) // 16):
                self._entries.append((item, index))
                yield item[index]

    def _watch_class(self, cls: type) -> Iterator[Any]:
        for base in cls.__mro__:
            if _is_users(getattr(sys.modules.get(base.__module__), "__file__", None), base.__module__):
                for name, value in vars(base).items():
                    if name in ("__call__", "__getitem__", "__getitems__", "__len__") or not name.startswith("__"):
                        self._entries.append((vars(base), name))
                        yield value

    def _watch_function(self, function: types.FunctionType) -> Iterator[Any]:
        yield getattr(function, "__wrapped__", None)
        if not _is_users(function.__code__.co_filename, function.__module__):
            return
        global_names, attribute_names = _names_in(function.__code__)
        namespaces = [function.__globals__]
        for namespace in namespaces:  # grows: `config.rate` reads a global of another of the user's files
            for name in sorted(global_names if namespace is function.__globals__ else attribute_names):
                if name in namespace and not name.startswith("__"):
                    self._entries.append((namespace, name))
                    yield (value := namespace[name])
                    if isinstance(value, types.ModuleType) and _is_users(getattr(value, "__file__", None), ""):
                        namespaces += [] if any(vars(value) is known for known in namespaces) else [vars(value)]
        for cell in function.__closure__ or ():
            try:
                contents = cell.cell_contents
            except ValueError:
                continue
            self._cells.append(cell)
            yield contents
        yield function.__defaults__


# Their objects change as they are used, without changing what the user's code computes.
_BYSTANDERS = frozenset({"logging", "pathlib", "tqdm", "rich", "threading", "enum", "typing", "abc"})


def _is_users(path: str | None, module: str) -> bool:
    if path is None:
        return module in ("__main__", "__mp_main__")
    return not path.startswith((*_LIBRARIES, _OWN_FOLDER, "<frozen")) and "site-packages" not in path


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[set[str], set[str]]:
    """The globals that the code touches, and all names, attributes included."""
    global_names = {op.argval for op in dis.get_instructions(code) if op.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")}
    all_names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            global_names |= _names_in(constant)[0]
            all_names |= _names_in(constant)[1]
    return global_names, all_names


def _same(new: Any, old: Any) -> bool:
    return new is old or (isinstance(new, _SCALARS) and type(new) is type(old) and new == old)
