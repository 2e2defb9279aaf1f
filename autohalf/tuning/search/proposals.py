"""Proposes candidates: known good recipes first, then Optuna's, and none twice."""

import collections
import math
import random
import warnings
from collections.abc import Iterator

import optuna

from ..candidates.intervals import EQUAL_WITHIN
from ..candidates.space import UNCOMPILED, Space, Values
from ..candidates.trials import Candidate, Trial

ASKS_PER_TRIAL, SAMPLER_ASKS = 100, 3
PENALTY = 3.0  # a failed trial counts as this many times the original's time: TPE learns nothing from a FAIL
WORTH_COMPILING = 1.03  # a gain over all uncompiled trials so far
LENGTHEN_THE_DIFF = ("whole_step", "overlap")
USUAL_EXCESS = 2.0  # where a trial ran out of memory before its peak was known


class Search:
    def __init__(self, space: Space, reference: Trial, run_steps: int | None, memory_limit: float | None) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            sampler = optuna.samplers.TPESampler(n_startup_trials=5, multivariate=True, group=True, seed=0)
        self._study = optuna.create_study(sampler=sampler)
        self._distributions: dict[str, optuna.distributions.BaseDistribution] = {
            name: optuna.distributions.CategoricalDistribution(options) for name, options in space.choices.items()
        }
        self._space, self._failure_score = space, math.log(PENALTY * (reference.step_ms or 1.0))
        self._seeds = self._known_good(on_gpu=reference.measurement.device != "cpu")
        self._follow_ups: collections.deque[Values] = collections.deque()
        self._first_to_run: Values = {}
        self._scores: dict[Candidate, float | None] = {}  # None while it runs
        self._best: tuple[float, Values] = (math.inf, {})
        self._best_uncompiled = math.inf
        self._run_steps, self._memory_limit = run_steps, memory_limit
        self._random = random.Random(0)

    def _known_good(self, on_gpu: bool) -> Iterator[Values]:
        first = self._space.usually_fastest()
        if not on_gpu:  # most CPUs have no 16-bit arithmetic
            yield first | {"level": "O0"}
        yield first
        yield (eager := self._leader() | UNCOMPILED)
        needless = {}
        for name in LENGTHEN_THE_DIFF:
            yield (without := eager | {name: False})
            before, after = (self._scores.get(self._space.candidate(values)) for values in (eager, without))
            if before is not None and after is not None and after < before + math.log(EQUAL_WITHIN):
                needless[name] = False
        for unit in self._space.choices["compile"][1:-1]:
            yield self._leader() | needless | {"compile": unit}
        for change in [needless, *self._space.changes()]:
            yield self._leader() | needless | change

    def _leader(self) -> Values:
        return self._best[1] or self._first_to_run or self._space.usually_fastest()

    def ask(self) -> tuple[Candidate, Values] | None:
        """None once the space is used up."""
        for values in self._proposals():
            if (candidate := self._space.candidate(values)) not in self._scores:
                self._scores[candidate] = None
                return candidate, values
        return None

    def _proposals(self) -> Iterator[Values]:
        while self._follow_ups:
            yield self._follow_ups.popleft()
        while (seed := next(self._seeds, None)) is not None:
            yield seed
        for _ in range(SAMPLER_ASKS):
            self._study.tell(asked := self._study.ask(self._distributions), state=optuna.trial.TrialState.FAIL)
            yield (values := asked.params | UNCOMPILED)
            if (score := self._scores[self._space.candidate(values)]) is not None:
                self._teach(values, score)
        # The sampler keeps repeating itself: the best so far, with as few changes as it takes to be new.
        for attempt in range(50 * ASKS_PER_TRIAL):
            values = self._space.defaults() | self._best[1]
            for name in self._random.choices(list(self._space.choices), k=1 + attempt // ASKS_PER_TRIAL):
                values[name] = self._random.choice(self._space.choices[name])
            yield values if attempt > 10 * ASKS_PER_TRIAL else values | UNCOMPILED

    def exclude(self, candidate: Candidate) -> None:
        """Another worker is running it."""
        self._scores.setdefault(candidate, None)

    def _teach(self, values: Values, score: float) -> None:
        self._study.add_trial(optuna.trial.create_trial(params=values, distributions=self._distributions, value=score))

    def tell(self, trial: Trial) -> None:
        """Also of a trial that an earlier or another tuner asked for."""
        was_timed = trial.status in ("ok", "pruned") and trial.step_ms
        score = math.log(trial.cost_ms(self._run_steps)) if was_timed else self._failure_score
        self._scores[trial.candidate] = score
        if trial.values.keys() != self._distributions.keys() or not self._space.holds(trial.values):
            return
        self._teach(trial.values, score)
        if trial.status == "diverged":
            self._first_to_run = self._first_to_run or trial.values
        if entries := [entry for fault in trial.faults for entry in fault["entries"]]:
            self._space.needed.setdefault(trial.values["dtype"], []).extend(entries)
            self._follow_ups.append(trial.values)
        if trial.status == "crashed" and trial.values["channels_last"] and trial.values["compile"] != "off":
            self._follow_ups.append(trial.values | {"channels_last": False})  # Inductor mistakes the layout of 1x1 maps
        if trial.status == "out-of-memory" and (not self._best[1] or trial.values["level"] != "O0"):
            self._follow_memory_failure(trial)
        if was_timed:
            self._follow_timing(trial.values, score)

    def _follow_timing(self, values: Values, score: float) -> None:
        if values["compile"] == "off":
            if score < self._best_uncompiled - math.log(WORTH_COMPILING):
                units = self._best[1].get("compile", "off"), *self._space.choices["compile"]
                self._follow_ups.append(values | {"compile": next((unit for unit in units if unit != "off"), "off")})
            self._best_uncompiled = min(score, self._best_uncompiled)
        if score < self._best[0]:
            self._best = score, values

    def _follow_memory_failure(self, trial: Trial) -> None:
        peak, limit = trial.measurement.peak_memory, self._memory_limit
        excess = peak / limit if peak and limit and trial.step_ms else USUAL_EXCESS
        # Beside a recipe that fits, only one that ran faster is worth slimming.
        is_promising = not self._best[1] or (trial.step_ms and math.log(trial.cost_ms(self._run_steps)) < self._best[0])
        if is_promising and (leaner := self._space.leaner(trial.values, excess)):
            self._follow_ups.append(leaner)
