"""Starts the runs that are likely to come next, so that they load and compile side by side.

Each stops at a gate. When its turn comes it goes through, and all others are paused until it has been timed.
"""

import contextlib
import dataclasses
import itertools
import math
import shutil
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..candidates.trials import Candidate, Trial
from ..measurement import Plan
from ..probe.gate import LATE_FIELDS, POLL_S, Gate, Span
from ..sandbox.launch import Outcome, RunningJob
from ..storage.store import taking_turns
from .budget import Budget, OutOfTime

MOST_REPEATS = 2
# A run that keeps the others paused for longer may be waiting for a lock that one of them holds.
PATIENCE_S, PATIENCE_IN_ORIGINALS = 30.0, 3


class Run(NamedTuple):
    candidate: Candidate
    fields: dict[str, Any]  # of its plan


class Result(NamedTuple):
    plan: Plan
    outcome: Outcome
    seconds: float


Start = Callable[[Path, Run], tuple[Plan, RunningJob]]


@dataclass(eq=False)
class _Started:
    run: Run
    plan: Plan
    job: RunningJob
    time: float = field(default_factory=time.perf_counter)

    @property
    def gate(self) -> Gate:
        return Gate(self.plan.folder)


class HeadStarts:
    """For one thread. It holds the card's turn for as long as any of its runs exists."""

    def __init__(self, start: Start, folder: Path, card: str | None) -> None:
        self._start, self._card, self._turn = start, card, contextlib.ExitStack()
        self._folders = (folder / str(number) for number in itertools.count())
        self._started: list[_Started] = []
        self._pauses: list[Span] = []
        self._repeats, self._step_s, self._patience_s = 0, 0.0, PATIENCE_S
        self.room = 1  # for so many runs at once

    def allow(self, room: int, original: Trial) -> None:
        self.room, self._step_s = room, (original.step_ms or 0.0) / 1000
        self._patience_s = PATIENCE_S + PATIENCE_IN_ORIGINALS * original.seconds

    @property
    def is_busy(self) -> bool:
        return bool(self._started)

    def is_on_its_way(self, run: Run) -> bool:
        """Whether taking it now would mean waiting for it to reach its gate."""
        started = _find(run, self._started)
        return started is not None and not started.gate.is_reached and not started.job.has_ended(0)

    def expect(self, runs: Iterable[Run]) -> None:
        """The most urgent first. Those that were expected earlier stay until their room is needed."""
        spare, missing = list(self._started), []
        for run in itertools.islice(runs, self.room if self.room > 1 else 0):
            if found := _find(run, spare):
                spare.remove(found)
            else:
                missing.append(run)
        while spare and len(self._started) + len(missing) > self.room:
            self._discard(spare.pop())
        for run in missing:
            self._begin(run)

    def take(self, run: Run, folder: Path, timeout: float, budget: Budget) -> Result:
        """Leaves the run's files in the empty `folder`. The time that it was paused or has waited does not count."""
        deadline = time.perf_counter() + budget.allowance(math.inf)
        started = _find(run, self._started) or self._begin(run)
        gate, job = started.gate, started.job
        try:
            left_s = timeout - gate.working_s(started.time, self._pauses)
            _wait(job, lambda: gate.is_reached, min(deadline, time.perf_counter() + left_s))
            seconds, opened = gate.working_s(started.time, self._pauses), time.perf_counter()
            limit = min(deadline, opened + timeout - seconds)
            if gate.is_reached and not job.has_ended(0):
                self._let_through(started, run, min(limit, opened + self._patience_s))
            job.has_ended(max(0.0, limit - time.perf_counter()) if gate.is_left else 0)
        finally:
            outcome = self._remove(started)
        if outcome.status is None and time.perf_counter() >= deadline:
            raise OutOfTime
        for path in Path(started.plan.folder).iterdir():
            shutil.move(path, folder)
        plan = dataclasses.replace(started.plan, folder=str(folder))
        return Result(plan, outcome, seconds + time.perf_counter() - opened)

    def _let_through(self, started: _Started, run: Run, deadline: float) -> None:
        others, paused = [other for other in self._started if other is not started], time.perf_counter()
        with RunningJob.paused([other.job for other in others]):
            if not all(other.gate.is_reached for other in others):
                time.sleep(self._step_s)  # the GPU finishes the step that they had queued
            started.gate.open({name: run.fields[name] for name in LATE_FIELDS if name in run.fields}, self._pauses)
            _wait(started.job, lambda: started.gate.is_left, deadline)
        self._pauses.append((paused, time.perf_counter()))

    def make_way(self) -> None:
        """For a run that has to be repeated alone. Where that keeps happening, head starts cost more than they save."""
        self.close()
        self._repeats += 1
        self.room = self.room if self._repeats < MOST_REPEATS else 1

    def close(self) -> None:
        while self._started:
            self._discard(self._started[-1])

    def _begin(self, run: Run) -> _Started:
        if not self._started:
            self._turn.enter_context(taking_turns(self._card))
        (folder := next(self._folders)).mkdir(parents=True)
        early = _before_the_gate(run)
        self._started.append(
            _Started(early, *self._start(folder, Run(run.candidate, early.fields | {"has_gate": True})))
        )
        return self._started[-1]

    def _discard(self, started: _Started) -> None:
        self._remove(started)
        shutil.rmtree(started.plan.folder, ignore_errors=True)

    def _remove(self, started: _Started) -> Outcome:
        self._started.remove(started)
        outcome = started.job.end()
        if not self._started:
            self._turn.close()
        return outcome


def _before_the_gate(run: Run) -> Run:
    return Run(run.candidate, {name: value for name, value in run.fields.items() if name not in LATE_FIELDS})


def _find(run: Run, among: list[_Started]) -> _Started | None:
    return next((started for started in among if started.run == _before_the_gate(run)), None)


def _wait(job: RunningJob, is_done: Callable[[], bool], deadline: float) -> None:
    while not is_done() and time.perf_counter() < deadline and not job.has_ended(POLL_S):
        pass
