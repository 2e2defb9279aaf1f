"""Where the result of an `async_item` call goes, and whether the script could see it before it is a plain number."""

import sys
from types import CodeType, FrameType
from typing import NamedTuple

from . import scopes
from .bytecode import IS_SUPPORTED, Op, index_at, ops_of
from .caching import cached_by_code
from .control_flow import Paths, reachable
from .expressions import callee_name, use_of

DEFERRING = ("async_item", "later")
SETTLING = ("sync_items", "settled")


class _Total(NamedTuple):
    name: str
    references: int | None  # for a list: those that the caller itself holds while it appends


def why_visible(caller: FrameType, numbers: tuple[type, ...]) -> str | None:
    """None if a stand-in for the number stays unseen until it is settled. `numbers` are what it can be added to."""
    if not IS_SUPPORTED:
        return "this Python's bytecode is unknown"
    total = _hidden_total(caller.f_code, caller.f_lasti)
    if isinstance(total, str):
        return total
    if scopes.is_watched(caller):
        return f"{total.name} can be read from outside the running code; a function's own variable cannot"
    [value], unshared = scopes.values_of(caller, (total.name,)), [None]
    if total.references is None:
        return None if issubclass(type(value), numbers) else f"{total.name} is not a plain number"
    if type(value) is not list:
        return f"{total.name} is not a plain list"
    # No reading of code finds every alias, and the count does.
    has_alias = sys.getrefcount(value) - sys.getrefcount(unshared) != total.references
    return f"{total.name} has another name" if has_alias else None


@cached_by_code
def _hidden_total(code: CodeType, offset: int) -> _Total | str:
    ops = ops_of(code)
    call = index_at(ops, offset)
    sink = _sink(ops, call) if callee_name(ops, call) in DEFERRING else None
    if sink is None:
        return "the value is not just added to a variable or a list"
    variable, end = sink
    name, is_list = variable.value, variable.kind == "load"
    if not scopes.is_private(code, variable):
        return f"other code can read {name}"

    def replaces(index: int) -> bool:
        return ops[index].matches("store", name) and not ops[index - 1].matches("operator", "+=")

    for index in reachable(ops, end, Paths.ALL, replaces):
        if ops[index].matches("load", name) and not _is_blind(ops, index, is_list):
            return f"line {ops[index].line} can read {name} before `{name} = autohalf.sync_items({name})`"
    return _Total(name, (1 if variable.opname.endswith("BORROW") else 2) if is_list else None)


def _sink(ops: list[Op], producer: int) -> tuple[Op, int] | None:
    """For `total += value * n` and `total.append(value)`: the op that names the total, and where it has the value."""
    while (use := use_of(ops, producer)) and ops[use.by].matches("operator", "+", "-", "*", "/"):
        producer = use.by
    if use is None or use.values_above:
        return None
    if ops[use.by].matches("operator", "+=") and ops[use.by + 1].kind == "store":
        return ops[use.by + 1], use.by + 1
    appends = (index for index in reversed(range(producer)) if _append_call(ops, index) == use.by)
    return next(((ops[index], use.by + 1) for index in appends), None)


def _append_call(ops: list[Op], load: int) -> int | None:
    """The call, if a statement `variable.append(value)` starts at this op."""
    if ops[load].kind != "load" or not ops[load + 1].matches("attribute", "append"):
        return None
    use = use_of(ops, load + 1)
    is_statement = use and use.values_above == 1 and ops[use.by].matches("call", 1)
    return use.by if use and is_statement and ops[use.by + 1].opname == "POP_TOP" else None


def _is_blind(ops: list[Op], load: int, is_list: bool) -> bool:
    """Whether the load only serves to add to the total or to settle it."""
    if is_list and _append_call(ops, load) is not None:
        return True
    use = use_of(ops, load)
    if use is None or not ops[use.by + 1].matches("store", ops[load].value):
        return False
    adds = ops[use.by].matches("operator", "+=") and use.values_above == 1
    return adds or callee_name(ops, use.by) in SETTLING
