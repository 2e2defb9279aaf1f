"""Changes the arguments with which a framework's own constructor is called.

A subclass may take other arguments than its base, and rename, add or build options. Only the call that it makes to
the base has a known meaning, so that is the one that is changed.
"""

import abc
import dis
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Generic

from ..core.refusals import FastPath, refuse

_BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Call:
    """The arguments of one call by name, however they were passed."""

    def __init__(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any], instance: Any = None) -> None:
        """With an `instance`, `function` is the `__init__` that is about to run on it."""
        self.args, self.kwargs, self.instance = list(args), dict(kwargs), instance
        self._target, self._preset = target_of(function), getattr(function, "keywords", {})
        self._parameters = list(inspect.signature(function).parameters.values())[instance is not None :]
        self._positions = [parameter.name for parameter in self._parameters if parameter.kind in _BY_POSITION]

    def get(self, name: str) -> Any:
        """What was passed, or else None."""
        return (self._preset | dict(zip(self._positions, self.args, strict=False)) | self.kwargs).get(name)

    def accepts(self, name: str, *rivals: str) -> bool:
        """A subclass's `**kwargs` will do, unless its code passes on a value of its own for `name` or a rival."""
        kinds = {parameter.name: parameter.kind for parameter in self._parameters}
        if name in kinds:
            return True
        return inspect.Parameter.VAR_KEYWORD in kinds.values() and {name, *rivals}.isdisjoint(
            _words_in_wrapping_constructors(self._target, name)
        )

    def default(self, name: str) -> Any:
        return next((p.default for p in self._parameters if p.name == name and p.default is not p.empty), None)

    def set(self, name: str, value: Any) -> None:
        if name in self._positions[: len(self.args)]:
            self.args[self._positions.index(name)] = value
        else:
            self.kwargs[name] = value


def target_of(function: Any) -> Any:
    return function.func if isinstance(function, functools.partial) else function


def _words_in_wrapping_constructors(kind: Any, parameter: str) -> Iterator[str]:
    """The strings and keywords in each `__init__` above the first that has this parameter."""
    for subclass in getattr(kind, "__mro__", ()):
        if code := getattr(inspect.unwrap(vars(subclass).get("__init__", object)), "__code__", None):
            if parameter in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
                return
            for constant in code.co_consts:
                words = constant if isinstance(constant, tuple) else (constant,)
                yield from (word for word in words if isinstance(word, str))


def library_base(kind: Any, packages: tuple[str, ...], name: str) -> type | None:
    """The class of this name in one of these packages, if `kind` is it or derives from it."""
    bases = reversed(kind.__mro__) if isinstance(kind, type) else ()
    return next((b for b in bases if b.__name__ == name and b.__module__.partition(".")[0] in packages), None)


def construct(kind: Any, base: Any, adjust: Callable[[Call], None], args: tuple, kwargs: dict[str, Any]) -> Any:
    """`kind(*args, **kwargs)`, after `adjust` has changed the call to `base.__init__`.

    Where that call is out of reach, `adjust` gets the call to `kind` itself, which has no instance.
    """
    if not _can_be_intercepted(kind, base):
        call = Call(kind, args, kwargs)
        adjust(call)
        return kind(*call.args, **call.kwargs)

    def intercept(self: Any, /, *args: Any, **kwargs: Any) -> None:
        self.__class__ = kind
        call = Call(base.__init__, args, kwargs, self)
        adjust(call)
        base.__init__(self, *call.args, **call.kwargs)

    if kind.__init__ is base.__init__:
        made = kind.__new__(kind)
        intercept(made, *args, **kwargs)
        return made
    # Until it calls `super().__init__`, the object has a class whose order of bases leads through `intercept`.
    interceptor = type(base.__name__, (base,), {"__init__": intercept})
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    temporary = type(kind.__name__, (kind, interceptor), names)
    made = temporary(*args, **kwargs)
    if type(made) is temporary:
        made.__class__ = kind
        refuse(
            FastPath.MIXED_PRECISION,
            kind.__name__,
            "the precision stays as it is, since it reaches its base without super()",
        )
    return made


def _can_be_intercepted(kind: Any, base: type) -> bool:
    if type(kind) not in (type, abc.ABCMeta) or kind.__new__ is not object.__new__:
        return False
    subclasses = kind.__mro__[: kind.__mro__.index(base)]
    if any("__init_subclass__" in vars(subclass) for subclass in kind.__mro__[:-1] if subclass is not Generic):
        return False  # it would register the temporary class
    constructors = [inspect.unwrap(subclass.__init__) for subclass in subclasses if "__init__" in vars(subclass)]
    return all(map(_goes_through_super, constructors))


def _goes_through_super(constructor: Any) -> bool:
    """And has no use for `type(self)` but its name. Judged from bytecode, since a notebook's class has no source."""
    if not inspect.isfunction(constructor) or "super" not in constructor.__code__.co_names:
        return False
    loads = [step.argval for step in dis.get_instructions(constructor) if step.opname.startswith("LOAD_")]
    own = constructor.__code__.co_varnames[0]
    return not any(
        (first, second) in (("type", own), (own, "__class__")) and third != "__name__"
        for first, second, third in zip(loads, loads[1:], loads[2:], strict=False)
    )
