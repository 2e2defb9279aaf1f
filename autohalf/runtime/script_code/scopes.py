"""Who, besides a frame's own code, can see its variables."""

import builtins
import inspect
import os
import sys
from types import CodeType, FrameType
from typing import Any

from .bytecode import Op, nested_code, ops_of
from .caching import cached_by_code

_REFLECTING_FUNCTIONS = ("locals", "globals", "eval", "exec", "breakpoint", "embed", "currentframe")
_REFLECTING_ATTRIBUTES = (
    "_getframe", "currentframe", "f_locals", "f_globals", "__globals__", "set_trace", "interact", "dump_session",
)  # fmt: skip


def is_function(code: CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_OPTIMIZED)


def is_watched(frame: FrameType) -> bool:
    """By a debugger, or by code that runs later in the same globals: a notebook's cells, a prompt, an importer."""
    if sys.gettrace() is not None:
        return True
    code, names = frame.f_code, frame.f_globals
    if is_function(code):
        return False
    is_script = names.get("__name__") == "__main__" and names.get("__file__") == code.co_filename
    is_interactive = sys.flags.inspect or "ps1" in vars(sys) or "__IPYTHON__" in vars(builtins)
    return bool(not is_script or code.co_name != "<module>" or is_interactive or os.environ.get("PYTHONINSPECT"))


def is_private(code: CodeType, store: Op) -> bool:
    """Whether only the code's own loads can read the variable, in a frame that is not watched."""
    if is_function(code):
        return "_FAST" in store.opname and not reflection_in(code)
    inner = list(nested_code(code))
    return not any(map(reflection_in, [code, *inner])) and not any(outer_use(c, code, store.value) for c in inner)


def outer_use(inner: CodeType, outer: CodeType, name: str, kinds: tuple[str, ...] = ("load",)) -> Op | None:
    """Where `inner` uses a variable of `outer`, which is the function around it or its module."""
    if name not in (inner.co_freevars if is_function(outer) else inner.co_names):
        return None
    endings = ("DEREF",) if is_function(outer) else ("GLOBAL", "GLOBALS", "NAME")
    uses = (op for op in ops_of(inner) if op.kind in kinds and op.value == name and op.opname.endswith(endings))
    return next(uses, None)


@cached_by_code
def reflection_in(code: CodeType) -> Op | None:
    """An op that may reach variables without naming them."""
    if {*_REFLECTING_FUNCTIONS, *_REFLECTING_ATTRIBUTES, "vars", "modules", "__main__"}.isdisjoint(code.co_names):
        return None
    ops = [op for op in ops_of(code) if op.kind != "null"]
    for op, following in zip(ops, ops[1:], strict=False):
        if (
            (op.matches("load", *_REFLECTING_FUNCTIONS) and op.opname.endswith(("GLOBAL", "NAME")))
            or op.matches("attribute", *_REFLECTING_ATTRIBUTES)
            or (op.matches("load", "vars") and following.kind != "load")
            or (op.matches("load", "sys") and following.matches("attribute", "modules"))
            or (op.opname == "IMPORT_NAME" and op.value == "__main__")
        ):
            return op
    return None


def values_of(frame: FrameType, names: tuple[str, ...]) -> list[Any]:
    """Those of the frame's variables. None for one that is not set."""
    if not is_function(frame.f_code):
        return [frame.f_globals.get(name) for name in names]
    variables = frame.f_locals
    values = [variables.get(name) for name in names]
    if type(variables) is dict and not reflection_in(frame.f_code) and sys.gettrace() is None:
        variables.clear()  # before 3.13 the frame keeps this copy, which would keep the step's tensors alive
    return values
