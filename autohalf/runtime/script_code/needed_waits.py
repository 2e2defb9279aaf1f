"""Code that may rely on `.item()` having waited for the GPU: copies that are still under way, and clocks."""

from types import CodeType, FrameType

from . import scopes
from .bytecode import Op, index_at, nested_code, ops_of
from .caching import RecentAnswers, cached_by_code
from .control_flow import Paths, reachable
from .expressions import callee_name
from .reach import functions_in_reach, names_in
from .totals import SETTLING
from .transfers import is_host, leads_to_host, transfers_in

_CLOCKS = frozenset(
    ("time", "time_ns", "perf_counter", "perf_counter_ns", "monotonic", "monotonic_ns", "default_timer", "now")
)
_EVENT_READS = frozenset(("elapsed_time",))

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
            for transfer in transfers_in(part):
                if not transfer.target or (on_gpu and leads_to_host(names, transfer.target)):
                    return f"{part.co_filename}:{transfer.line} {transfer.what}"
    parts = [part for whole in (code, *(h.__code__ for h in helpers)) for part in (whole, *nested_code(whole))]
    has_open_target = any(transfers_in(part) for part in parts if part is not code)
    return _in_the_loop(code, caller.f_lasti, _timers([part for part in parts if part is not code]), has_open_target)


@cached_by_code
def _in_the_loop(code: CodeType, offset: int, timers: frozenset[str], has_open_target: bool) -> str | None:
    ops = ops_of(code)
    start = index_at(ops, offset)
    for index in reachable(ops, start, Paths.NORMAL, lambda index: callee_name(ops, index) in SETTLING):
        op = ops[index]
        if _reads_clock(ops, index) or callee_name(ops, index) in timers:
            return f"line {op.line} reads a clock"
        if has_open_target and op.kind == "constant" and is_host(op.value):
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
