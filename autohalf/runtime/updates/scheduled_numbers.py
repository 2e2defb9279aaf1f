"""Hands a step the numbers that keep changing, such as a loss term's weight, as tensors, so that one graph serves."""

import collections
import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from ..audit import distance, fast_against_eager
from ..audit.schedule import Schedule, giving_memory_back
from ..core import activity, torch_private
from ..core.refusals import FastPath
from ..core.state import runtime
from ..core.thread_state import thread
from ..python_state.trial_runs import NoTrial, TrialRuns
from ..python_state.watcher import rehearsing_capture
from ..regions.call import Call
from ..regions.region import Executor, Region, Rest
from ..regions.structure import flatten
from . import recording
from .update_graph import UpdateGraph
from .update_validity import Rehearsal

CHANGES, WINDOW = 3, 32  # a number counts as scheduled once it has changed so often, each time within so many calls
SAME = 1e-3  # fp32 rounds the number, which Python holds in double precision


class ScheduledNumbers(Executor):
    """It stands before the region's graphs. Code that branches on such a tensor would wait for the GPU, which shows."""

    path = FastPath.CUDA_GRAPHS

    def __init__(self, region: Region) -> None:
        super().__init__(region)
        self._calls, self._schedule = 0, Schedule()
        self._latest: dict[Hashable, tuple[float, int]] = {}  # by place or keyword: its value, and since which call
        self._changes: collections.Counter[Hashable] = collections.Counter()
        self._scheduled: set[Hashable] = set()
        self._checked: set[tuple] = set()

    def run(self, call: Call, rest: Rest) -> Any:
        given = {key: value for key, value in (*enumerate(call.args), *call.kwargs.items()) if isinstance(value, float)}
        graphs = self.region.executors[self.region.executors.index(self) + 1]
        if not given or not graphs.is_enabled or not thread.in_own_call:
            return rest(call)
        self._calls += 1
        changing = {key for key, value in given.items() if self._keeps_changing(key, value)}
        if not changing or (device := _gpu_of(call)) is None:
            return rest(call)
        tensors = {key: torch.full((), given[key], dtype=torch.float32, device=device) for key in changing}
        args = tuple(tensors.get(place, value) for place, value in enumerate(call.args))
        changed = call.with_arguments(args, {name: tensors.get(name, value) for name, value in call.kwargs.items()})
        options = tuple(leaf for leaf in call.flat[0] if isinstance(leaf, int | str | None))  # they may pick a branch
        if changing - self._scheduled or options not in self._checked or self._schedule.is_due(self._calls):
            is_update = isinstance(graphs, UpdateGraph)
            with giving_memory_back(), rehearsing_capture(), thread.having(sets_steps_aside=is_update):
                cause = _why_different(call, changed, is_update=is_update)
            if cause:
                is_known = changing <= self._scheduled and options in self._checked
                affected = self._schedule.affected(self._calls) if is_known else None
                cause = f"a number that it is given keeps changing, and as a tensor {cause}"
                self.give_up(cause, affected_calls=affected, quiet=not affected)
                return rest(call)
            self._scheduled |= changing
            self._checked.add(options)
            self._schedule.passed(self._calls)
        activity.count(activity.Event.SCHEDULED_NUMBER)
        numbers = {id(tensors[key]): given[key] for key in changing}
        return rest(changed.with_function(functools.partial(_with_numbers_again, call.function, numbers)))

    def _keeps_changing(self, key: Hashable, value: float) -> bool:
        latest, since = self._latest.setdefault(key, (value, self._calls))
        if value != latest and key not in self._scheduled:
            self._changes[key] = self._changes[key] + 1 if self._calls - since <= WINDOW else 0
            self._latest[key] = value, self._calls
        return self._changes[key] >= CHANGES


def _with_numbers_again(function: Callable[..., Any], numbers: dict[int, float], /, *args: Any, **kwargs: Any) -> Any:
    """Only trial runs and captures get the tensors. An ordinary run may take a branch that none of them has tried."""
    if thread.in_own_call:
        args = tuple(numbers.get(id(value), value) for value in args)
        kwargs = {name: numbers.get(id(value), value) for name, value in kwargs.items()}
    return function(*args, **kwargs)


def _gpu_of(call: Call) -> torch.device | None:
    modules = (root for root in call.roots if isinstance(root, nn.Module))
    known = filter(None, (model.module() for model in runtime.models.values()))
    tensors = itertools.chain(call.tensors, *map(nn.Module.parameters, modules))
    devices = (
        tensor.device for tensor in itertools.chain(tensors, *map(nn.Module.parameters, known)) if tensor.is_cuda
    )
    return next(devices, None)


def _why_different(plain: Call, changed: Call, *, is_update: bool) -> str | None:
    """Completes "as a tensor ..."."""
    if is_update:
        recording.prepare()
    try:
        (kinds, expected), (found_kinds, found) = (_outcome(call, is_update=is_update) for call in (plain, changed))
    except NoTrial as problem:
        return f"it would not help, since {problem.cause}"
    if kinds != found_kinds:
        return "it would change the type of a result"
    errors = distance.relative_errors(distance.on_host(found), distance.on_host(expected))
    return None if all(error <= SAME for error in errors.values()) else "it would give other results"


def _outcome(call: Call, *, is_update: bool) -> tuple[list[Any], dict[Hashable, Tensor]]:
    trials, rehearsal = TrialRuns(call.roots), Rehearsal(call)

    def run() -> tuple[list[Any], dict[Hashable, Tensor]]:
        result = (rehearsal.call if is_update else call).for_trial().run()
        watcher = thread.watcher
        written = [t for t in watcher.snapshot.tensors if torch_private.storage_key(t) in watcher.access.written]
        losses = rehearsal.recording.losses
        return _kinds(result), fast_against_eager.results_of(
            (result, losses, rehearsal.recording.read_tensors, written)
        )

    kinds, samples = trials.run(run)
    for hazard in trials.watcher.hazards[:1]:
        raise NoTrial(hazard.cause)
    return [kinds, _kinds([change.new for change in trials.changes]), rehearsal.recording.actions], samples


def _kinds(value: Any) -> list[Any]:
    leaves, structure = flatten(value)
    return [structure, *((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf.__class__ for leaf in leaves)]
