"""The call of a `whole_step` function, whose lines once stood in the caller: `a, b = compute_loss(x, y)`."""

import itertools
import re
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from ..core import activity
from . import scopes
from .bytecode import IS_SUPPORTED, Op, index_at, nested_code, ops_of
from .caching import RecentAnswers, cached_by_code
from .control_flow import Paths, first_read
from .expressions import callee_index, callee_name, stores_after
from .reach import functions_in_reach

_MOVE_BACK = "Run `autohalf convert` again, or move the lines out of the function"

_helper_notes = RecentAnswers()


def unread_results(function: Callable[..., Any], caller: FrameType) -> frozenset[int]:
    """The positions in the returned tuple that no code can read. `caller` is the frame that is making the call."""
    if not IS_SUPPORTED or scopes.is_watched(caller):
        return frozenset()
    return _unread(caller.f_code, caller.f_lasti, function.__name__)


def unread_by_step(model: object, caller: FrameType, function: CodeType, unread: frozenset[int]) -> frozenset[int]:
    """For `a, b = model(x)` in a `whole_step` function: the positions that it only returns, at `unread` ones."""
    if caller.f_code is not function:
        return frozenset()
    name, positions = _only_returned(function, caller.f_lasti, unread)
    # In `a, b = list(map(model, x))`, the model is called from the same frame.
    return positions if positions and scopes.values_of(caller, (name,))[0] is model else frozenset()


def check_names(function: Callable[..., Any], caller: FrameType) -> None:
    """Notes each name that means something else than it would if the function's lines stood in the caller.

    Nothing is mended: whoever edited the function may have meant a variable to be its own.
    """
    if not IS_SUPPORTED or (code := getattr(function, "__code__", None)) is None:
        return
    messages, hidden = _compare(caller.f_code, caller.f_lasti, id(code))
    for message in messages:
        activity.note(message)
    for message in _helper_notes.get(caller, _notes_on_helpers, function, caller, hidden) if hidden else ():
        activity.note(message)


@cached_by_code
def _unread(caller: CodeType, offset: int, function_name: str) -> frozenset[int]:
    ops = ops_of(caller)
    call = index_at(ops, offset)
    if callee_name(ops, call) != function_name or ops[call + 1].opname != "UNPACK_SEQUENCE":
        return frozenset()
    return frozenset(
        position
        for position, store in enumerate(stores_after(ops, call))
        if scopes.is_private(caller, ops[store]) and not first_read(ops, store + 1, ops[store].value, Paths.ALL)
    )


@cached_by_code
def _only_returned(function: CodeType, offset: int, unread: frozenset[int]) -> tuple[str, frozenset[int]]:
    """With the name of the variable that is called."""
    ops = ops_of(function)
    call = index_at(ops, offset)
    callee = callee_index(ops, call)
    if callee is None or ops[callee].kind != "load" or ops[call + 1].opname != "UNPACK_SEQUENCE":
        return "", frozenset()
    harmless = {id(op) for items in _returned_variables(ops) for place, op in enumerate(items) if place in unread}
    read = {op.value for op in ops if op.kind == "load" and id(op) not in harmless}
    stores = enumerate(ops[store] for store in stores_after(ops, call))
    return ops[callee].value, frozenset(
        position for position, store in stores if store.value not in read and scopes.is_private(function, store)
    )


def _returned_variables(ops: list[Op]) -> Iterator[list[Op]]:
    """The loads of each `return a, b`. From Python 3.12 on, one that follows a `with` block stands there twice."""
    for index, (build, end) in enumerate(itertools.pairwise(ops)):
        if (build.opname, end.opname) == ("BUILD_TUPLE", "RETURN_VALUE"):
            items = ops[index - build.value : index]
            if all(op.kind == "load" for op in items) and not any(op.is_jump_target for op in (*items[1:], build)):
                yield items


@cached_by_code
def _compare(caller: CodeType, offset: int, function_id: int) -> tuple[list[str], dict[CodeType, str]]:
    """What to say in any case, and what to say of each helper if it turns out that the function can run it."""
    function = next((code for code in caller.co_consts if id(code) == function_id), None)
    ops = ops_of(caller)
    call = index_at(ops, offset)
    if function is None or not (stores := stores_after(ops, call)):  # then its lines never stood here
        return [], {}
    returned = {ops[store].value for store in stores}
    assigned = _assigned(function)
    messages = []
    for name, is_early in assigned.items():
        if name not in returned and (read := _later_read(caller, stores[-1] + 1, name)):
            messages.append(
                f"{caller.co_filename}:{read.line}: this does not see the {name} that {function.co_name} assigns. "
                f"Add {name} to what it returns and to the targets of its call on line {ops[call].line}, or run "
                "`autohalf convert` again"
            )
        elif is_early and (read := first_read(ops, ops[call].handler, name, Paths.CAUGHT)):
            messages.append(
                f"{caller.co_filename}:{read.line}: after an exception in {function.co_name}, this sees the {name} "
                f"from before the call. {_MOVE_BACK}"
            )
    if reflection := scopes.reflection_in(function):
        messages.append(
            f"{caller.co_filename}:{reflection.line}: {reflection.value} sees the variables of {function.co_name}, "
            f"not those around it. {_MOVE_BACK}"
        )
    return messages, dict(_helpers_out_of_step(caller, function, assigned))


def _assigned(function: CodeType) -> dict[str, bool]:
    """Its own variables, each with whether it goes on computing after assigning them."""
    ops = ops_of(function)
    foreign = {*function.co_freevars, *(op.value for op in ops if op.opname == "LOAD_FAST_AND_CLEAR")}
    found: dict[str, bool] = {}
    for index, op in enumerate(ops):
        if op.kind == "store" and op.opname != "STORE_GLOBAL" and op.value not in foreign:
            goes_on = any(later.kind in ("call", "operator") and later.line > op.line for later in ops[index:])
            found.setdefault(op.value, goes_on)
    return found


def _later_read(caller: CodeType, start: int, name: str) -> Op | None:
    if read := first_read(ops_of(caller), start, name, Paths.CAUGHT):
        return read
    for inner in nested_code(caller):
        if read := scopes.outer_use(inner, caller, name):
            return read
    texts = (constant for constant in caller.co_consts if isinstance(constant, str))
    return scopes.reflection_in(caller) if any(re.search(rf"(^|[{{(]){name}\b(?! \w)", t) for t in texts) else None


def _helpers_out_of_step(
    caller: CodeType, function: CodeType, assigned: dict[str, bool]
) -> Iterator[tuple[CodeType, str]]:
    """The caller's inner functions that use its variable while the function works on a copy."""
    parameters = function.co_varnames[: function.co_argcount]
    for helper in nested_code(caller):
        for name in dict.fromkeys([*assigned, *parameters]):
            use = scopes.outer_use(helper, caller, name, ("load", "store") if assigned.get(name) else ("store",))
            if use and helper is not function:
                yield (
                    helper,
                    f"{caller.co_filename}:{use.line}: while {function.co_name} runs, the {name} here is not the "
                    f"{name} in that function. {_MOVE_BACK}",
                )


def _notes_on_helpers(function: Callable[..., Any], caller: FrameType, hidden: dict[CodeType, str]) -> list[str]:
    code = function.__code__
    arguments = scopes.values_of(caller, code.co_varnames[: code.co_argcount])
    reached = [helper.__code__ for helper in functions_in_reach([function, *arguments], code.co_names)]
    return [hidden[part] for helper in reached for part in (helper, *nested_code(helper)) if part in hidden]
