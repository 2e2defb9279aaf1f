"""Proposes candidates: known good recipes first, then Optuna's among those that may still win, and none twice."""

import collections
import copy
import dataclasses
import itertools
import math
import warnings
from collections.abc import Hashable, Iterator

import optuna

from autohalf_rules import RULES

from ...runtime.core.activity import Event
from ..candidates.effects import TRACED, counted, idle_words, runs_alike
from ..candidates.intervals import EQUAL_WITHIN
from ..candidates.space import PLAIN_CONVERT, UNCOMPILED, Space, Values
from ..candidates.trials import Candidate, Trial
from .prospects import Prospects, Result

SAMPLER_ASKS = 3
TOLERANCES = (1.03, 1.15, 1.5, math.inf)  # how much slower than the leader a proposal may be expected to be
PENALTY = 3.0  # a failed trial counts as this many times the original's time: TPE learns nothing from a FAIL
WORTH_COMPILING = 1.03  # a gain over all uncompiled trials so far
LENGTHEN_THE_DIFF = ("whole_step", "overlap")
USUAL_EXCESS = 2.0  # where a trial ran out of memory before its peak was known
STOCK_TRIAL = 3  # early, so that a time budget leaves room for it
MOST_REASONS = 4
USUAL_COST_OF_NOT_COMPILING, NEAR_MISS = 1.15, 1.001
# Switching these off is tried only once some trial has shown that there is something to switch off.
_NEED_EVENTS = {"checkpointing": (Event.CHECKPOINT, Event.CHECKPOINT_OFF), "fuse_backward": (Event.FUSED_BACKWARD,)}


class Search:
    def __init__(self, space: Space, reference: Trial, run_steps: int | None, memory_limit: float | None) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._space, self._failure_score = space, math.log(PENALTY * (reference.step_ms or 1.0))
        self._on_gpu = reference.measurement.on_cuda
        self._seeds, self._seeds_taken = self._known_good(), 0
        self._eager: Values = {}
        self._needed_to_fit: Values = {}
        self._follow_ups: collections.deque[Values] = collections.deque()
        self._first_to_run: Values = {}
        self._scores: dict[Hashable, float | None] = {}  # by program; None while it runs
        self._results: list[Result] = []
        self._best: tuple[float, Values] = (math.inf, {})
        self._best_uncompiled = math.inf
        self._run_steps, self._memory_limit = run_steps, memory_limit
        self._stock: tuple[Candidate, int] | None = None

    def include(self, stock: Candidate, within: int, *, is_last: bool = False) -> None:
        """Among so many trials, unless there is only one."""
        self._stock = stock, max(2, within if is_last else min(within, STOCK_TRIAL))

    def _known_good(self) -> Iterator[Values]:
        first = self._space.usually_fastest()
        if not self._on_gpu:  # most CPUs have no 16-bit arithmetic
            yield first | {"level": "O0"}
        yield first
        for change in filter(self._space.holds, [{"takeover": False}, {"checkpointing": False}]):
            yield self._leader() | change
        for change in filter(self._space.holds, [{name: True} for name in TRACED]):
            yield self._leader() | change
        self._eager = self._eager or self._uncompiled(self._leader())
        yield (eager := self._eager)
        needless = {}
        for name in LENGTHEN_THE_DIFF:
            yield (without := self._space.within(eager | {name: False}))
            before, after = (self._score(self._space.candidate(values)) for values in (eager, without))
            if before is not None and after is not None and after < before + math.log(EQUAL_WITHIN):
                needless[name] = False
        for unit in self._space.choices["compile"][1:-1]:
            yield self._uncompiled(self._leader()) | needless | {"compile": unit}
        for change in [needless, *self._space.changes()]:
            yield self._leader() | needless | change | self._needed_to_fit

    def _uncompiled(self, values: Values) -> Values:
        return self._space.within(values | UNCOMPILED | self._needed_to_fit)

    def _is_uncompiled(self, values: Values) -> bool:
        return values["compile"] == "off" and values == self._uncompiled(values)

    def can_wait(self, values: Values) -> bool:
        """Whether a trial compiles for long, and the next proposals do not build on it. So it is with the stock one."""
        if not values or not self._best[1]:
            return not values
        compiles_anew = values["compile"] in self._space.choices["compile"][1:-1] or not values["fuse_backward"]
        return compiles_anew or any(values[name] > self._uncompiled(values)[name] for name in TRACED)

    def _leader(self) -> Values:
        return self._best[1] or self._first_to_run or self._space.usually_fastest()

    def _program(self, candidate: Candidate) -> Hashable:
        """That of an earlier trial, if the candidate differs from it only in settings that did not apply."""
        for earlier in (result.trial for result in self._results if result.trial.idle):
            ours, theirs = candidate.recipe, earlier.candidate.recipe
            is_comparable = not candidate.is_stock and candidate.batching == earlier.candidate.batching
            if is_comparable and ours and theirs and runs_alike(ours, theirs, earlier.idle):
                candidate = earlier.candidate
                break
        return self._space.abilities.program(candidate) if self._space.abilities else candidate

    def _score(self, candidate: Candidate) -> float | None:
        return self._scores.get(self._program(candidate))

    def ask(self) -> tuple[Candidate, Values] | None:
        """None once the space is used up."""
        for candidate, values in self._candidates():
            if (program := self._program(candidate)) not in self._scores:
                self._scores[program] = None
                return candidate, values
        return None

    def forecast(self, running: Candidate, values: Values, count: int) -> Iterator[Candidate]:
        """The next `count` proposals, if no trial brings news. The stock recipe comes first, since it is certain."""
        twin = self._twin()
        if self._stock and self._program(self._stock[0]) not in self._scores and count:
            twin.exclude(self._stock[0])
            count -= 1
            yield self._stock[0]
        for _ in range(count):
            if values:
                twin.tell(twin._uneventful(running, values))
            if (asked := twin.ask()) is None:
                return
            running, values = asked
            yield running

    def _twin(self) -> "Search":
        twin = copy.copy(self)
        twin._space = dataclasses.replace(self._space, needed=copy.deepcopy(self._space.needed))
        twin._follow_ups, twin._scores, twin._results = self._follow_ups.copy(), dict(self._scores), list(self._results)
        twin._seeds = itertools.islice(twin._known_good(), self._seeds_taken, None)
        return twin

    def _uneventful(self, candidate: Candidate, values: Values) -> Trial:
        """A made-up trial that just misses the best of its kind, and is refused what others were."""
        score = self._best[0] if self._best[1] else 0.0
        if self._is_uncompiled(values):
            is_known = math.isfinite(self._best_uncompiled)
            score = self._best_uncompiled if is_known else score + math.log(USUAL_COST_OF_NOT_COMPILING)
        trial = Trial(candidate, (), "ok", timings_ms=[NEAR_MISS * math.exp(score)], values=values)
        for earlier in (result.trial for result in self._results if result.values == self._best[1]):
            trial.measurement = earlier.measurement
        idle = {name: value for result in self._results for name, value in result.trial.idle.items()}
        trial.idle = {name: value for name, value in idle.items() if getattr(candidate.recipe, name) != value}
        return trial

    def _candidates(self) -> Iterator[tuple[Candidate, Values]]:
        if self._stock and len(self._scores) + 1 >= self._stock[1]:
            yield self._stock[0], {}
        for values in map(self._space.within, self._proposals()):
            for name, events in _NEED_EVENTS.items():
                values = values if self._has_seen(events) else self._space.within(values | {name: True})
            yield self._space.candidate(values), values
        if self._stock:
            yield self._stock[0], {}

    def _has_seen(self, events: tuple[Event, ...]) -> bool:
        return any(counted(result.trial.measurement, *events) for result in self._results)

    def _proposals(self) -> Iterator[Values]:
        while self._follow_ups:
            yield self._follow_ups.popleft()
        while (seed := next(self._seeds, None)) is not None:
            self._seeds_taken += 1
            yield seed
        prospects = Prospects(self._space, self._results, self._uncompiled(self._leader()))
        for tolerance in map(math.log, TOLERANCES):
            sampled = self._sampled(prospects.choices(tolerance))
            yield from (values for values in sampled if prospects.handicap(values) <= tolerance)
            yield from prospects.neighbours(tolerance)  # the sampler keeps repeating itself
        for values in prospects.neighbours(math.inf):
            yield from (values | {"compile": unit} for unit in self._space.choices["compile"])

    def _sampled(self, choices: dict[str, list]) -> Iterator[Values]:
        """From a study of its own, since Optuna does not let a parameter's choices change."""
        distributions: dict[str, optuna.distributions.BaseDistribution] = {
            name: optuna.distributions.CategoricalDistribution(options)
            for name, options in choices.items()
            if len(options) > 1
        }
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            sampler = optuna.samplers.TPESampler(n_startup_trials=3, multivariate=True, seed=len(self._scores))
        study = optuna.create_study(sampler=sampler)
        for values, score, _ in self._results:
            if all(values[name] in options for name, options in choices.items()):
                params = {name: values[name] for name in distributions}
                study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=score))
        for _ in range(SAMPLER_ASKS if distributions else 0):
            study.tell(asked := study.ask(distributions), state=optuna.trial.TrialState.FAIL)
            yield {name: options[0] for name, options in choices.items()} | asked.params

    def exclude(self, candidate: Candidate) -> None:
        """Another worker is running it."""
        self._scores.setdefault(self._program(candidate), None)

    def limits(self) -> list[str]:
        """Why the space is as small as it is."""
        space, reasons = self._space, []
        if space.pins:
            reasons.append(f"you pinned {', '.join(space.pins)}")
        if not self._on_gpu:
            reasons.append("CUDA graphs, compiling and the other settings for a GPU are not tried on this device")
        for note in space.abilities.declined[:MOST_REASONS] if space.abilities else ():
            reasons.append(f"{note.path}:{note.line}: {note.message}")
        if space.abilities and (off := sorted(set(RULES) - space.abilities.converter.rules)):
            reasons.append(f"rules are switched off ({', '.join(off)})")
        trials = (result.trial for result in self._results)
        idle = [word for t in trials if t.candidate.recipe for word in idle_words(t.candidate.recipe, t.idle)]
        if idle:
            reasons.append(f"{', '.join(dict.fromkeys(idle))} did not apply, so other recipes would run as these did")
        return reasons or ["the script offers no other setting"]

    def tell(self, trial: Trial) -> None:
        """Also of a trial that an earlier or another tuner asked for."""
        was_timed = trial.status in ("ok", "pruned") and trial.step_ms
        score = math.log(trial.cost_ms(self._run_steps)) if was_timed else self._failure_score
        self._scores[self._program(trial.candidate)] = score
        if not trial.values or not self._space.holds(trial.values):
            return
        trial.values = self._space.within(trial.values)  # an earlier release had fewer settings
        self._results.append(Result(trial.values, score, trial))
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
        lacks_graphs = not self._space.holds({"graphs": True}) or _was_refused_graphs(trial)
        # Plain `convert` then times the model's parts and the script as written, and a tune must not end behind it.
        if lacks_graphs and self._space.holds({"adapt": True, "compile": "off"}):
            passes = self._leader()["accumulation"]
            self._follow_ups.append(self._space.defaults() | PLAIN_CONVERT | {"accumulation": passes})

    def _follow_timing(self, values: Values, score: float) -> None:
        leader = self._best[1]
        if self._is_uncompiled(values) and not values["adapt"]:
            if score < self._best_uncompiled - math.log(WORTH_COMPILING):
                units = leader.get("compile", "off"), *self._space.choices["compile"]
                unit = next((unit for unit in units if unit != "off"), "off")
                self._follow_ups.append(
                    values | {name: leader.get(name, values[name]) for name in TRACED} | {"compile": unit}
                )
            self._best_uncompiled = min(score, self._best_uncompiled)
        for name in (name for name in TRACED if leader and values[name] and not leader[name]):
            without = self._score(self._space.candidate(values | {name: False}))
            if without is not None and score < without - math.log(WORTH_COMPILING):
                self._follow_ups.append(leader | {name: True})  # the lead may have changed while it compiled
        if score < self._best[0]:
            self._best = score, values

    def _follow_memory_failure(self, trial: Trial) -> None:
        peak, limit = trial.measurement.peak_memory, self._memory_limit
        excess = peak / limit if peak and limit and trial.step_ms else USUAL_EXCESS
        # Beside a recipe that fits, only one that ran faster is worth slimming.
        is_promising = not self._best[1] or (trial.step_ms and math.log(trial.cost_ms(self._run_steps)) < self._best[0])
        may_chunk = not any("chunk_loss" in result.trial.idle for result in self._results)
        values = trial.values if may_chunk else self._space.within(trial.values | {"chunk_loss": False})
        if is_promising and (leaner := self._space.leaner(values, excess, may_chunk=may_chunk)):
            self._follow_ups.append(leaner)
            self._needed_to_fit = {"chunk_loss": True} if leaner["chunk_loss"] else {}


def _was_refused_graphs(trial: Trial) -> bool:
    refusals = trial.measurement.runtime.get("refusals", [])
    is_refused = any(refusal["path"] == "cuda_graphs" and not refusal["quiet"] for refusal in refusals)
    return is_refused or "graphs" in trial.idle
