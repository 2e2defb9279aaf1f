"""Code that may rely on `.item()` having waited for the GPU: copies that are still under way, and clocks."""

from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from . import scopes
from .bytecode import Op, index_at, nested_code, ops_of
from .caching import RecentAnswers, cached_by_code
from .control_flow import Paths, reachable
from .expressions import callee_index, callee_name
from .reach import functions_in_reach, names_in
from .totals import SETTLING

_CLOCKS = frozenset(
    ("time", "time_ns", "perf_counter", "perf_counter_ns", "monotonic", "monotonic_ns", "default_timer", "now")
)
_EVENT_READS = frozenset(("elapsed_time",))
_FACTORIES = ("empty", "zeros", "ones", "full", "rand", "arange", "tensor", "new_")

_recent = RecentAnswers()


def why_wait_is_needed(caller: FrameType, on_gpu: bool) -> str | None:
    return _recent.get(caller, _why_needed, caller, on_gpu)


def _why_needed(caller: FrameType, on_gpu: bool) -> str | None:
    code = caller.f_code
    own = (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
    variables = {name: caller.f_globals.get(name) for name in names_in(code)}
    variables |= zip(own, scopes.values_of(caller, own), strict=True) if scopes.is_function(code) else ()
    helpers = functions_in_reach(variables.values(), names_in(code))
    for whole, names in [(code, variables), *((helper.__code__, helper.__globals__) for helper in helpers)]:
        for part in (whole, *nested_code(whole)):
            for line, what, target in _transfers(part):
                if target is None or (on_gpu and _is_host(names.get(target))):
                    return f"{part.co_filename}:{line} {what}"
    parts = [part for whole in (code, *(h.__code__ for h in helpers)) for part in (whole, *nested_code(whole))]
    has_open_target = any(target for part in parts if part is not code for _, _, target in _transfers(part))
    return _in_the_loop(code, caller.f_lasti, _timers([part for part in parts if part is not code]), has_open_target)


@cached_by_code
def _in_the_loop(code: CodeType, offset: int, timers: frozenset[str], has_open_target: bool) -> str | None:
    ops = ops_of(code)
    start = index_at(ops, offset)
    for index in reachable(ops, start, Paths.NORMAL, lambda index: callee_name(ops, index) in SETTLING):
        op = ops[index]
        if _reads_clock(ops, index) or callee_name(ops, index) in timers:
            return f"line {op.line} reads a clock"
        if has_open_target and op.kind == "constant" and _is_host(op.value):
            return f"line {op.line} may have a helper copy to the host without waiting"
    return None


def _reads_clock(ops: list[Op], index: int) -> bool:
    name = callee_name(ops, index)
    return name in _EVENT_READS or (name in _CLOCKS and ops[index].value == 0)


@cached_by_code
def _has_clock(code: CodeType) -> bool:
    ops = [] if (_CLOCKS | _EVENT_READS).isdisjoint(code.co_names) else ops_of(code)
    return any(_reads_clock(ops, index) for index in range(len(ops)))


def _timers(helpers: list[CodeType]) -> frozenset[str]:
    """The names of those that read a clock, themselves or through one another."""
    found = {code.co_name for code in helpers if _has_clock(code)}
    while more := {c.co_name for c in helpers if not found.isdisjoint(c.co_names + c.co_freevars)} - found:
        found |= more
    return frozenset(found)


def _is_host(value: Any) -> bool:
    return (type(value) is str or type(value).__name__ == "device") and str(value).partition(":")[0] == "cpu"


@cached_by_code
def _transfers(code: CodeType) -> list[tuple[int, str, str | None]]:
    """Each with its line, what it does, and the variable whose value decides whether it goes to the host."""
    keywords = {name for constant in code.co_consts if type(constant) is tuple for name in constant}
    if {"non_blocking", "pin_memory", "Stream", "copy_"}.isdisjoint({*keywords, *code.co_names}):
        return []
    ops = ops_of(code)
    return [(op.line, *found) for index, op in enumerate(ops) if op.kind == "call" for found in _transfer(ops, index)]


def _transfer(ops: list[Op], call: int) -> Iterator[tuple[str, str | None]]:
    callee, last = callee_index(ops, call), ops[call - 1]
    name = "" if callee is None else ops[callee].value
    keywords = last.value if last.opname == "KW_NAMES" or ops[call].opname.endswith("_KW") else ()
    is_passed_on = any(op.matches("attribute", "to", "cuda") for op in ops[call + 1 : call + 3])
    if name == "Stream":
        yield "uses a stream of its own", None
    elif (name == "pin_memory" or ("pin_memory" in keywords and name.startswith(_FACTORIES))) and not is_passed_on:
        yield "keeps pinned memory", None
    elif ("non_blocking" in keywords or (name == "copy_" and ops[call].value > 1)) and name != "cuda":
        what, arguments = "may copy to the host without waiting", ops[(callee or call) + 1 : call]
        if name != "to" or any(op.kind == "constant" and _is_host(op.value) for op in arguments):
            yield what, None
        else:
            yield from ((what, op.value) for op in arguments if op.kind == "load")
