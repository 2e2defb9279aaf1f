"""One step of an optimizer that loops over its parameters in Python.

Its own `step` runs at every step, but on a copy of the optimizer that has two stand-ins for each set of like
parameters. The ops that it applies to them are then run for the whole set. Until that moment nothing real has changed,
so any obstacle leads to an ordinary step. Now and then all parameters get stand-ins, to show that two speak for all.
"""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from ...core import activity, torch_private
from ...core.refusals import FastPath, first_line, refuse
from ...core.state import runtime
from ...params import bf16_weights
from . import program, shadow
from .alike import WEIGHT, Alike, sets_of
from .obstacles import Untraceable, is_plain
from .program import Path
from .purity import Purity
from .recording import NewFact, Recording
from .tracer import Tracer

# What a traced step costs the host, in the launches that it has to save.
FOR_A_PARAMETER, FOR_A_TRACED_OP, FOR_A_TENSOR_IN_AN_OP = 3, 10, 0.2
MOST_PATHS, MOST_FACTS, MOST_FORMS = 8, 8, 64
LONGEST_INTERVAL, TOLD_AFTER = 500, 3


class _Trace(NamedTuple):
    paths: dict[Alike, list[Path]]
    changes: shadow.Changes
    result: Any


class _NoGain(Untraceable):
    pass


class _Unlike(Untraceable):
    """The stand-ins do not speak for all parameters."""


class TracedStep:
    """Serves one optimizer, and holds no reference to it."""

    def __init__(self) -> None:
        self._purity, self._facts = Purity(), list[str]()
        self._steps = self._failures = self._last_checked = 0
        self._next_try: float = 2  # the first step makes the state, and raises any error where the script expects it
        self._forms: set[Any] = set()  # of the traces that have been checked against all parameters

    def take(self, optimizer: Optimizer, plain_step: Callable[..., Any]) -> tuple[Any] | None:
        """The step's result in a tuple. None, with nothing changed, if it has to be taken in the ordinary way."""
        self._steps += 1
        if self._steps < self._next_try:
            return None
        try:
            trace = self._checked_trace(optimizer, plain_step)
        except Untraceable as obstacle:
            self._note(type(optimizer).__name__, obstacle)
            return None
        self._failures = 0
        with torch.no_grad(), torch_private.unobserved():
            for alike, paths in trace.paths.items():
                program.run(paths, alike, optimizer.state)
                bf16_weights.mark_stale(runtime.weight_states(alike.columns[WEIGHT]))
        shadow.keep(trace.changes)
        activity.count(activity.Event.TRACED_STEP)
        return (trace.result,)

    def _note(self, name: str, obstacle: Untraceable) -> None:
        self._purity, self._failures = Purity(), self._failures + 1
        self._next_try = self._steps + min(2 ** (self._failures - 1), LONGEST_INTERVAL)
        if isinstance(obstacle, _Unlike):
            self._next_try, unchecked = float("inf"), (self._last_checked + 1, self._steps - 1)
            affected = unchecked if self._last_checked and unchecked[0] <= unchecked[1] else None
            refuse(FastPath.FUSED_OPTIMIZER, name, str(obstacle), affected_calls=affected)
        elif self._failures >= TOLD_AFTER:  # a step that only now and then does more is not worth a note
            refuse(FastPath.FUSED_OPTIMIZER, name, str(obstacle), quiet=isinstance(obstacle, _NoGain))

    def _checked_trace(self, optimizer: Optimizer, plain_step: Callable[..., Any]) -> _Trace:
        while True:
            try:
                with torch_private.unobserved():
                    sets = sets_of(optimizer, self._facts)
                trace = self._trace(optimizer, plain_step, sets, [alike for alike in sets for _ in range(2)])
                if not _pays(trace):
                    raise _NoGain("it is not on a GPU, or launches too few kernels to gain from grouping them")
                self._check(optimizer, plain_step, trace)
                return trace
            except NewFact as fact:
                if len(self._facts) == MOST_FACTS:
                    raise Untraceable("its step asks a great deal about each parameter") from None
                self._facts.append(str(fact))
            except Exception as error:  # if it is the step's own, the ordinary step raises it again
                raise Untraceable(f"its step cannot be traced ({first_line(error)})") from None

    def _check(self, optimizer: Optimizer, plain_step: Callable[..., Any], trace: _Trace) -> None:
        """Whenever the step does something new, and at growing intervals, since a zero rate hides much."""
        ops = frozenset(tuple(op.name for op in path.ops) for paths in trace.paths.values() for path in paths)
        form = ops, frozenset(shadow.changed_keys(trace.changes))
        if form in self._forms and self._steps < self._last_checked + min(self._last_checked, LONGEST_INTERVAL):
            return
        sets, self._purity = list(trace.paths), Purity()  # a global may stand for something else by now
        by_place = {place: alike for alike in sets for place in alike.places}
        whole = self._trace(optimizer, plain_step, sets, [by_place[place] for place in sorted(by_place)])
        if whole.paths != trace.paths or not _have_one_outcome(whole, trace):
            raise _Unlike("its step depends on the number or the order of its parameters")
        if form not in self._forms and len(self._forms) == MOST_FORMS:
            raise Untraceable("its step keeps changing")
        self._forms.add(form)
        self._last_checked = self._steps

    def _trace(self, optimizer: Optimizer, step: Callable[..., Any], sets: list[Alike], cast: list[Alike]) -> _Trace:
        """`cast` has a set for each stand-in. The step is run once for each way through its branches on tensors."""
        paths: dict[Alike, list[Path]] = {alike: [] for alike in sets}
        open_ways: dict[Alike, list[tuple[bool, ...]]] = {alike: [()] for alike in sets}
        first = None
        for _ in range(MOST_PATHS):
            ways = {alike: pending.pop() for alike, pending in open_ways.items() if pending}
            recordings = [Recording(alike, ways.get(alike, ())) for alike in cast]
            run = self._run(optimizer, step, recordings)
            if any(path != found[0] for found in run.paths.values() for path in found):
                raise _Unlike("its step depends on the number or the order of its parameters")
            if not _have_one_outcome(first := first or run, run):
                raise Untraceable("what its step keeps on the optimizer depends on a tensor's value")
            taken = {recording.alike: recording.ways for recording in recordings}
            for alike, planned in ways.items():
                paths[alike].append(run.paths[alike][0])
                open_ways[alike] += [(*taken[alike][:at], True) for at in range(len(planned), len(taken[alike]))]
            if not any(open_ways.values()):
                return _Trace(paths, run.changes, run.result)
        raise Untraceable("its step has too many branches on tensors")

    def _run(self, optimizer: Optimizer, step: Callable[..., Any], recordings: list[Recording]) -> _Trace:
        """With one path for each stand-in."""
        state: dict[Any, Any] = collections.defaultdict(dict)
        state.update({one.weight: dict(one.state) for one in recordings if one.state is not None})
        params: list[list[Any]] = [[] for _ in optimizer.param_groups]
        for recording in recordings:
            params[recording.alike.group].append(recording.weight)
        copy = shadow.Shadow(optimizer, self._purity.names, params, state)
        while self._purity.admit([step, *copy.code], copy.attributes):
            copy = shadow.Shadow(optimizer, self._purity.names, params, state)
        with Tracer() as tracer:
            result = step(copy.optimizer)
        if tracer.obstacle is not None:
            raise tracer.obstacle
        paths: dict[Alike, list[Path]] = {}
        for recording in recordings:
            paths.setdefault(recording.alike, []).append(recording.path(state.pop(recording.weight, None)))
        if state or not is_plain(result):
            raise Untraceable("its step returns a tensor, or keeps state that belongs to no parameter")
        return _Trace(paths, copy.changes(), result)


def _have_one_outcome(one: _Trace, other: _Trace) -> bool:
    changes = ([(id(real), contents) for real, contents in trace.changes] for trace in (one, other))
    return one.result == other.result and next(changes) == next(changes)


def _pays(trace: _Trace) -> bool:
    """Counted, not timed, so that all runs and all ranks round alike."""
    saved = 0.0
    for alike, paths in trace.paths.items():
        launches = len(paths[0].ops) * (1 - FOR_A_TENSOR_IN_AN_OP) if alike.columns[WEIGHT][0].is_cuda else 0
        saved += len(alike.places) * (launches - FOR_A_PARAMETER) - FOR_A_TRACED_OP * len(paths[0].ops) * len(paths)
    return saved > 0
