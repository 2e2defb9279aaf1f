"""Shows from its bytecode that a step reaches nothing but its optimizer, constants, mathematics and torch.

Such a step can be run on a copy of the optimizer any number of times without a trace, except for its warnings.
"""

import builtins
import functools
import inspect
import itertools
import logging
import types
import warnings
from typing import Any

from ...core.origins import Origin, origin_of_class, origin_of_namespace
from ...script_code import bytecode
from .obstacles import Untraceable, is_plain

# Not `id`, `hash` or `type`, which would tell a stand-in from its parameter.
_BUILTINS = (
    "abs all any bool callable dict divmod enumerate filter float getattr hasattr int isinstance iter len list map max "
    "min next pow range reversed round sorted str sum super tuple zip"
)
_HARMLESS = (*map(vars(builtins).get, _BUILTINS.split()), warnings.warn)
_NEVER_CALLED = ("__init__", "__post_init__", "__init_subclass__", "__repr__", "__getstate__", "__setstate__")
_WITH_EFFECTS = ("torch.distributed", "torch.random", "torch.serialization", "torch.cuda", "torch.utils")


class Purity:
    """Of all code that has been shown to it. `names` are the attributes and keys that this code mentions."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self._stored: set[str] = set()
        self._seen: dict[int, Any] = {}
        self._classes: list[type] = []

    def admit(self, code: list[Any], own_attributes: set[str]) -> bool:
        """Functions, and classes whose instances the step can reach. True if there are further `names` now."""
        if all(id(value) in self._seen for value in code):
            return False
        if not bytecode.IS_SUPPORTED:
            raise Untraceable("this Python's bytecode is not known")
        before = len(self.names)
        for value in code:
            self._admit_class(value) if isinstance(value, type) else self._admit(value, "a function")
        size = None
        while size != (size := (len(self.names), len(self._seen))):
            for base in list(self._classes):
                self._admit_members(base, own_attributes)
        return len(self.names) > before

    def _admit_class(self, kind: type) -> None:
        self._seen[id(kind)] = kind
        self._classes += [base for base in kind.__mro__ if base is not object and base not in self._classes]

    def _admit_members(self, base: type, own_attributes: set[str]) -> None:
        is_own = origin_of_class(base) in (Origin.USER, Origin.LIBRARY)
        for name, member in vars(base).items():
            if name.startswith("__"):
                if is_own and inspect.isfunction(member) and name not in _NEVER_CALLED:
                    self._admit(member, name)
            elif name in self.names and name != "step":
                if not is_own and callable(member):
                    raise Untraceable(f"its step calls {base.__name__}.{name}")
                if name in self._stored - own_attributes:
                    raise Untraceable(f"its step may change {base.__name__}.{name}")
                self._admit(member.fget if isinstance(member, property) else getattr(base, name), name)

    def _admit(self, value: Any, name: str) -> None:
        owner = value.__self__ if inspect.ismethod(value) else None
        value = value.__func__ if isinstance(owner, type) else value
        if is_plain(value) or id(value) in self._seen or isinstance(owner, logging.Logger):
            return
        self._seen[id(value)] = value
        if inspect.isfunction(value) and origin_of_namespace(value.__globals__) in (Origin.USER, Origin.LIBRARY):
            self._read(value)
        elif inspect.isfunction(value) and hasattr(value, "__wrapped__") and _is_torchs(value):
            self._admit(value.__wrapped__, name)  # such as `no_grad`
        elif isinstance(value, functools.partial):
            for part in (value.func, *value.args, *value.keywords.values()):
                self._admit(part, name)
        elif type(value) is dict and value and all(map(callable, value.values())):  # a table of schedules
            for entry in value.values():
                self._admit(entry, name)
        elif not _is_harmless(value):
            raise Untraceable(f"its step uses {name}")

    def _read(self, function: types.FunctionType) -> None:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._admit(default, f"a default argument of {function.__name__}")
        for code in (function.__code__, *bytecode.nested_code(function.__code__)):
            self.names |= {*code.co_names, *_strings_in(code.co_consts)}
            ops = bytecode.ops_of(code)
            for at, op in enumerate(ops):
                is_outer = "GLOBAL" in op.opname or ("DEREF" in op.opname and op.value in cells)
                if op.opname.startswith("IMPORT") or (is_outer and op.kind != "load"):
                    raise Untraceable(f"its step assigns or imports {op.value}")
                if op.opname.startswith("LOAD") and "ATTR" in op.opname or op.kind == "attribute":
                    if op.value == "step":
                        raise Untraceable("its step calls another step")
                elif op.opname in ("STORE_ATTR", "DELETE_ATTR"):
                    self._stored.add(op.value)
                elif is_outer and op.value != "__class__":
                    self._admit_outer(function, cells.get(op.value) if "DEREF" in op.opname else None, ops[at:])

    def _admit_outer(self, function: types.FunctionType, cell: Any, ops: list[bytecode.Op]) -> None:
        """`ops` start with the loading of a global or of a closure's variable."""
        name = ops[0].value
        try:
            value = cell.cell_contents if cell else {**vars(builtins), **function.__globals__}[name]
        except (KeyError, ValueError):
            raise Untraceable(f"its step uses {name}, which is not defined yet") from None
        attributes = list(itertools.takewhile(lambda op: op.kind == "attribute", ops[1:]))
        if ops[len(attributes) + 1].opname in ("STORE_ATTR", "DELETE_ATTR"):
            raise Untraceable(f"its step changes {name}")
        for op in attributes:  # of `args.lr` or `np.sqrt`, only the end is used
            if is_plain(value) or type(value) is dict or not _has_fixed_attribute(value, op.value):
                break
            value, name = getattr(value, op.value), f"{name}.{op.value}"
        self._admit(value, name)


def _has_fixed_attribute(owner: Any, name: str) -> bool:
    if isinstance(owner, types.ModuleType | type | logging.Logger):
        return hasattr(owner, name)
    return name in getattr(owner, "__dict__", ())


def _strings_in(constants: Any) -> list[str]:
    nested = (_strings_in(constant) for constant in constants if isinstance(constant, tuple | frozenset))
    return [*(constant for constant in constants if isinstance(constant, str)), *itertools.chain(*nested)]


def _is_torchs(function: types.FunctionType) -> bool:
    return origin_of_namespace(function.__globals__) is Origin.TORCH


def _is_harmless(value: Any) -> bool:
    """torch's functions are, since a trace lets none of them near a real tensor."""
    module = str(getattr(getattr(value, "__objclass__", value), "__module__", type(value).__module__))
    if any(value is known for known in _HARMLESS) or (isinstance(value, type) and issubclass(value, BaseException)):
        return True
    if module.partition(".")[0] == "torch":
        is_constant = type(value).__name__ in ("memory_format", "layout")
        is_code = inspect.isroutine(value) or isinstance(value, type)
        return is_constant or (is_code and not module.startswith(_WITH_EFFECTS))
    if module == "logging":
        return inspect.isfunction(value)
    return module == "math" or type(value).__name__ == "ufunc"
