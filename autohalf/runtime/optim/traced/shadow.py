"""A copy of an optimizer's Python state for a step to run on, whose changes can be dropped or kept."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.optim import Optimizer

from .obstacles import Untraceable, is_plain

MOST_OBJECTS = MOST_ITEMS = 256

Changes = list[tuple[Any, Any]]  # a list or a dict of the real optimizer, with its new contents


class _Unmentioned:
    """Stands for something whose name the step's code does not mention."""

    def __init__(self, real: Any) -> None:
        self.real = real

    def _refuse(self, *_: Any) -> NoReturn:
        raise Untraceable("its step computes the names of attributes or options")

    __getattr__ = __bool__ = __call__ = __iter__ = __getitem__ = __len__ = __eq__ = __hash__ = _refuse


class Shadow:
    """`params` has the stand-ins of each group, and `state` their state."""

    def __init__(self, real: Optimizer, names: set[str], params: list[list[Any]], state: dict[Any, Any]) -> None:
        self.code: list[Any] = [type(real)]  # the functions and classes that the step can reach from it
        self.attributes: set[str] = set()
        self._names = names
        self._copies: dict[int, Any] = {}
        self._reals: dict[int, Any] = {}
        self._containers: list[tuple[Any, Any]] = []
        self._params = [(listed, list(listed)) for listed in params]
        self._pair(real.state, state)
        for group, listed in zip(real.param_groups, params, strict=True):
            self._pair(group["params"], listed)
        for group in real.param_groups:
            self._fill(group, self._pair(group, {}))
        self._copy(real.param_groups)
        self.optimizer = self._copy_object(real)

    def changes(self) -> Changes:
        if any(list(map(id, listed)) != list(map(id, before)) for listed, before in self._params):
            raise Untraceable("its step changes the lists of parameters")
        pairs = ((real, self._contents(copy)) for real, copy in self._containers)
        return [(real, contents) for real, contents in pairs if real != contents]

    def _pair(self, real: Any, copy: Any) -> Any:
        self._copies[id(real)], self._reals[id(copy)] = copy, real
        if len(self._copies) > MOST_OBJECTS + 2 * len(self._params):
            raise Untraceable("its step uses too many objects")
        return copy

    def _copy(self, value: Any) -> Any:
        kind = type(value)
        if is_plain(value):
            return value
        if id(value) in self._copies:
            return self._copies[id(value)]
        if inspect.isfunction(value) or inspect.isbuiltin(value) or kind is functools.partial:
            self.code.append(value)
            return self._pair(value, value)
        if kind is tuple:
            return self._pair(value, tuple(map(self._copy, value)))
        if kind in (list, dict) and len(value) <= MOST_ITEMS:
            self._containers.append((value, copy := self._pair(value, kind())))
            if kind is list:
                copy += map(self._copy, value)
            else:
                copy.update({self._copy(key): self._copy(item) for key, item in value.items()})
            return copy
        if kind in (list, dict):
            raise Untraceable(f"its step uses a long {kind.__name__}")
        if isinstance(value, Tensor | nn.Module | Optimizer | type) or callable(getattr(value, "__del__", None)):
            raise Untraceable(f"its step uses a {kind.__name__} beside its parameters' state")
        self.code.append(kind)
        return self._copy_object(value)

    def _copy_object(self, value: Any) -> Any:
        kind = type(value)
        try:
            copy, attributes = self._pair(value, object.__new__(kind)), vars(value)
        except TypeError:
            raise Untraceable(f"its step uses a {kind.__name__}") from None
        if any(vars(base).get("__slots__") for base in kind.__mro__):
            raise Untraceable(f"its step uses a {kind.__name__}")
        self.attributes.update(attributes)
        self._fill(attributes, vars(copy), but="step" if isinstance(value, Optimizer) else None)  # a scheduler's
        return copy

    def _fill(self, real: dict[Any, Any], copy: dict[Any, Any], but: str | None = None) -> None:
        self._containers.append((real, copy))
        for name, value in real.items():
            is_needed = (name in self._names and name != but) or id(value) in self._copies
            copy[name] = self._copy(value) if is_needed or is_plain(value) else _Unmentioned(value)

    def _contents(self, copy: Any) -> Any:
        if type(copy) is list:
            return list(map(self._real, copy))
        return {self._real(key): self._real(value) for key, value in copy.items()}

    def _real(self, value: Any) -> Any:
        kind = type(value)
        if kind is _Unmentioned:
            return value.real
        if is_plain(value):
            return value
        if id(value) in self._reals:
            return self._reals[id(value)]
        if kind in (list, dict):
            return self._contents(value)
        if kind is tuple:
            return tuple(map(self._real, value))
        raise Untraceable("its step keeps a tensor or an object outside its parameters' state")


def keep(changes: Changes) -> None:
    for real, contents in changes:
        if type(real) is list:
            real[:] = contents
        else:
            real.update(contents)
            for key in real.keys() - contents.keys():
                del real[key]


def changed_keys(changes: Changes) -> Iterator[Any]:
    """None stands for a list."""
    for real, contents in changes:
        yield from (
            [None] if type(real) is list else (k for k, v in contents.items() if k not in real or real[k] is not v)
        )
