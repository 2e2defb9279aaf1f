"""Code that may rely on `.item()` having waited for the GPU: copies that are still under way, and clocks."""

import ast
from typing import TYPE_CHECKING

from .. import trees
from ..origins import origins
from ..project import Project
from ..source import Source, last_name
from .hazards import Hazard, may_be_true

if TYPE_CHECKING:
    from .. import Analysis

_FACTORIES = ("empty", "zeros", "ones", "full", "rand", "arange", "tensor", "new_")
_CLOCKS = ("time", "time_ns", "perf_counter", "perf_counter_ns", "monotonic", "monotonic_ns", "default_timer", "now")


def unfinished_copy(project: Project) -> Hazard | None:
    """The wait for a step's loss may be all that completes it, or that keeps the next batch from overwriting it."""
    for source, call in project.calls:
        name = last_name(call.func) or ""
        is_pinned = name == "pin_memory" or (name.startswith(_FACTORIES) and may_be_true(call, "pin_memory"))
        if is_pinned and not _is_sent_at_once(project, source, call):
            return Hazard(source, call, "the script keeps pinned memory of its own")
        if name == "Stream" and any(full.startswith("torch.") for full in project.full_names(source, call.func)):
            return Hazard(source, call, "the script uses a stream of its own")
        if _may_download_without_waiting(project, source, call, name):
            return Hazard(source, call, "the script may copy to the host without waiting")
    return None


def clock_reads(analysis: "Analysis", source: Source, loop: ast.AST) -> list[ast.Call]:
    """The loop's calls that read a clock, themselves or in a helper."""
    clocks = (call for name in (*_CLOCKS, "elapsed_time") for call in analysis.project.calls_by_name.get(name, []))
    timers = {owner.scope_of(call) for owner, call in clocks if _reads_clock(call)}
    calls = [node for node in trees.walk(loop) if isinstance(node, ast.Call)] if timers else []
    return [c for c in calls if _reads_clock(c) or not timers.isdisjoint(analysis.models.reached_from([(source, c)]))]


def _reads_clock(call: ast.Call) -> bool:
    return last_name(call.func) == "elapsed_time" or (last_name(call.func) in _CLOCKS and not call.args)


def _is_sent_at_once(project: Project, source: Source, pinned: ast.AST) -> bool:
    if project.is_call_to(source, source.parent[pinned], "autohalf.async_copy"):
        pinned = source.parent[pinned]
    return getattr(source.parent[pinned], "attr", None) in ("to", "cuda")


def _may_download_without_waiting(project: Project, source: Source, call: ast.Call, name: str) -> bool:
    flags = call.args[1:] if name in ("to", "copy_") else []
    if not may_be_true(call, "non_blocking") and not any(getattr(flag, "value", None) is True for flag in flags):
        return False
    if name != "to":
        return name != "cuda"
    return goes_to_host(project, source, call)


def goes_to_host(project: Project, source: Source, call: ast.Call) -> bool:
    """Whether a call of `.to` may be given the CPU, other than as the stand-in for a missing GPU."""
    targets = [*call.args[:1], *(given.value for given in call.keywords if given.arg == "device")]
    return any(
        "'cpu" in ast.unparse(origin)
        and not any("cuda" in ast.unparse(v) for v in _alternatives(project, owner, origin))
        for target in targets
        for owner, origin in origins(project, source, target)
    )


def _alternatives(project: Project, source: Source, value: ast.expr) -> list[ast.expr]:
    """The whole choice that the value is a branch of, and what else its variable is set to."""
    while isinstance(choice := source.parent[value], ast.IfExp):
        value = choice
    target = choice.targets[0] if isinstance(choice, ast.Assign) else None
    return [
        value,
        *(binding.value for binding in (project.definitions(source, target) if target else []) if binding.value),
    ]
