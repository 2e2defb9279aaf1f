"""Runs the original and the trials, and judges each."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

from ...recipe import Recipe
from ..candidates import effects, stock, verdict
from ..candidates.batching import BatchKnobs
from ..candidates.space import Space
from ..candidates.trials import Batching, Candidate, Trial
from ..request import MEMORY_HEADROOM
from ..storage.identity import identity_of
from ..storage.store import Store
from . import baseline, room
from .baseline import Baseline, Progress
from .budget import OutOfTime
from .head_starts import Run
from .proposals import Search
from .runner import TrialRunner

PRUNE_RATIO = 1.5
MOST_DIAGNOSES = 4
RUNS_IN_FINALS = 2  # of the original and of the leader
_FAULT = "{path}:{line}: {message}"


class Study:
    def __init__(self, runner: TrialRunner, store: Store, progress: Progress) -> None:
        self.runner, self.store, self.progress = runner, store, progress
        self.remarks: list[str] = []
        self.baseline: Baseline = baseline.establish(runner, progress)
        self.request, self.reference = runner.request, self.baseline.reference  # which may have asked for shards
        self.trials = list(dict.fromkeys([self.baseline.original, self.reference]))
        self.identity = identity_of(runner.converter, self.request, self.reference.measurement)
        self.knobs = BatchKnobs.of(self.reference.measurement, self.request.script_arguments, runner.converter.analysis)
        self._diagnosed: set[Recipe] = set()
        self._examined: set[tuple] = set()
        self.set_aside: list[Candidate] = []  # trials that compile while later runs take their turns
        if isinstance(at_once := room.runs_at_once(self.baseline.original, self.request, runner.protection), str):
            self.remarks.append(f"Trials started one at a time: {at_once}.")
        elif at_once > 1:
            self.remarks.append(f"Up to {at_once} trials started side by side, and each was timed alone.")
            runner.head_starts.allow(at_once, self.reference)

    def resume(self) -> bool:
        """Goes on with an earlier study of the same thing, if the original still trains as it did then."""
        for folder, earlier in () if self.request.fresh else self.store.earlier(self.identity):
            now, then = self.reference.measurement, earlier.measurement
            now = dataclasses.replace(now, losses=now.losses[: len(then.losses)])
            if not verdict.divergence(then, now, self.baseline.disturbed) and self.store.take_up(folder):
                self.runner.study = folder
                return True
        self.store.begin(self.identity, self.reference)
        return False

    def new_search(self) -> Search:
        measured, request = self.reference.measurement, self.request
        is_tight = bool(request.max_memory) or self.reference is not self.baseline.original
        splits = self._exact(self.knobs.splits(self.knobs.total if is_tight else 2 * self.knobs.passes))
        space = Space.of(
            request.base, measured, self.runner.converter, splits, is_tight=is_tight, pinned=request.pinned
        )
        search = Search(space, self.reference, request.run_steps, request.memory_limit)
        if isinstance(found := stock.candidate(self.runner.converter, request, measured), str):
            self.remarks.append(f"The stock recipe was not tried: {found}.")
        else:
            # It compiles for longest and no proposal depends on it, so with a head start the others need not wait.
            is_last = self.runner.head_starts.room > 1 and not request.time_budget
            search.include(found, within=request.trials, is_last=is_last)
        return search

    def expect(self, candidates: Iterable[Candidate]) -> None:
        """Those that are likely to be run next, the most urgent first."""
        if self.runner.head_starts.room > 1:
            self.runner.head_starts.expect(map(self._run_of, itertools.chain(self.set_aside, candidates)))

    def is_still_starting(self, candidate: Candidate) -> bool:
        return self.runner.head_starts.is_on_its_way(self._run_of(candidate))

    def _run_of(self, candidate: Candidate) -> Run:
        return Run(candidate, self.baseline.plan(candidate))

    def require_time_for_a_trial(self) -> None:
        """Keeps enough of the time budget back to check and to time the leader again."""
        eligible = [trial for trial in self.trials if self.is_eligible(trial)] or [self.reference]
        pair = self.reference, min(eligible, key=lambda trial: trial.cost_ms(self.request.run_steps))
        verifying_s = 0.0
        if steps := self.request.verify_steps:
            verifying_s = sum(trial.seconds + steps * (trial.step_ms or 0) / 1000 for trial in (self.reference, *pair))
        self.runner.budget.reserve(RUNS_IN_FINALS * sum(trial.seconds for trial in pair), verifying_s)
        if self.runner.budget.left_s() < min(trial.seconds for trial in self.trials if trial.step_ms):
            raise OutOfTime

    def add(self, trial: Trial, search: Search) -> None:
        trial.startup_s = max(t.startup_s for t in [*self.trials, trial] if _shares_compiled_code(t, trial))
        self.trials.append(trial)
        for other in self.trials:
            self._reject_known_ruin(other)
        search.tell(trial)

    def _reject_known_ruin(self, trial: Trial) -> None:
        """It may have run beside the trial in which the fault was found, or without the means to mend it."""
        recipe = trial.candidate.recipe
        if trial.status != "ok" or recipe is None or trial.idle.get("level", recipe.level) == "O0":
            return
        alike = (t for t in self.trials if t.candidate.recipe and t.candidate.recipe.dtype == recipe.dtype)
        for fault in (fault for other in alike for fault in other.faults if fault["is_ruin"]):
            if not fault["entries"] or not set(fault["entries"]) <= set(recipe.black_list):
                trial.status, trial.reason = "diverged", _FAULT.format(**fault)

    def try_out(self, number: int, candidate: Candidate, values: dict[str, Any]) -> Trial:
        costs = [trial.cost_ms(self.request.run_steps) for trial in self.trials if self.is_eligible(trial)]
        limit = PRUNE_RATIO * min(costs) if costs else None
        # The search reads the profile of the leader alone.
        plan = {"give_up_above_ms": limit, "profile": True, "profile_below_ms": min(costs, default=None)}
        trial = self.run(f"trial {number} of {self.request.trials}", str(number), candidate, **plan)
        trial.values = values
        if trial.status in ("ok", "pruned", "diverged") and (plain := self._claim_diagnosis(trial)):
            self._diagnose(number, trial, plain)
        return trial

    def is_eligible(self, trial: Trial) -> bool:
        return trial.status == "ok" and not self._excess(trial)

    def _excess(self, trial: Trial) -> str | None:
        peak, limit, cap = trial.measurement.peak_memory, self.request.memory_limit, self.request.max_memory
        recipe, capacity = trial.candidate.recipe, trial.measurement.device_memory
        if not cap and capacity and recipe and not recipe.checkpointing:  # the script has it for lack of memory
            cap, limit = capacity, capacity * (1 - MEMORY_HEADROOM)
        if not peak or not limit or not cap or peak <= limit:
            return None
        return f"its peak of {peak / 1e9:.2f} GB leaves too little room under {cap / 1e9:.3g} GB"

    def run(self, label: str, name: str, candidate: Candidate, **plan: Any) -> Trial:
        self.progress(f"{label}: {candidate.summary()}", None)
        trial = self.runner.run(name, candidate, **self.baseline.plan(candidate) | plan)
        if trial.status in ("ok", "pruned") and candidate != self.reference.candidate:
            found, expected = trial.measurement, self.reference.measurement
            if candidate.recipe and not candidate.is_stock:
                trial.idle = effects.idle_settings(candidate.recipe, found, expected)
            if candidate.batching.factor > 1:  # it sees other batches, so only a breakdown can be told
                reason = verdict.breakdown(found, expected)
            else:
                reason = verdict.divergence(found, expected, self.baseline.disturbed)
            if reason:
                trial.status, trial.reason = "diverged", reason
            elif trial.step_ms is None:
                trial.status, trial.reason = "crashed", "it ended before it could be timed"
            elif excess := self._excess(trial):
                trial.status, trial.reason = "out-of-memory", excess
            elif trial.status == "pruned":
                trial.reason = "stopped early: far slower than the best so far"
        self.progress(f"{label}: {trial.summary()}", trial)
        return trial

    def _claim_diagnosis(self, trial: Trial) -> Recipe | None:
        """The recipe to examine op by op, if that is due and has not been done.

        So it is for each dtype's first trial: where the original is sensitive to rounding, its noise hides a fault.
        """
        recipe = trial.candidate.recipe
        if recipe is None or recipe.fsdp or trial.candidate.is_stock or self.runner.converter.is_stock:
            return None
        if trial.idle.get("level", recipe.level) == "O0":
            return None
        if recipe.white_list != self.request.base.white_list:
            return None
        # Only the arithmetic matters, and the plain way to run it lets each op be seen.
        plain = Recipe(min(recipe.level, "O2"), recipe.dtype, False, recipe.black_list, recipe.white_list, workers=0)
        plain = dataclasses.replace(plain, ddp=recipe.ddp, takeover=recipe.takeover)
        if trial.status == "diverged":
            if plain in self._diagnosed or len(self._diagnosed) == MOST_DIAGNOSES:
                return None
            self._diagnosed.add(plain)
        else:
            key = plain.dtype, plain.level, trial.values.get("black", "")
            if not self._examined.isdisjoint([key, (plain.dtype, "O2", "")]):  # that one rounds the most
                return None
            self._examined.add(key)
        return plain

    def _diagnose(self, number: int, trial: Trial, plain: Recipe) -> None:
        converter, has_diverged = self.runner.converter, trial.status == "diverged"
        self.progress(label := f"trial {number}, op by op", None)
        candidate, measured = Candidate(plain, trial.candidate.batching), trial.measurement
        steps = verdict.first_non_finite_step(measured) or (
            len(measured.losses) if measured.stays_finite else measured.steps
        )
        plan = {
            "compared_steps": max(1, steps * has_diverged),
            "timed_steps": 0,
            "diagnose": True,
            "without_dropout": True,
        }
        run = self.runner.run(f"{number}-diagnosis", candidate, **self.baseline.plan(candidate) | plan)
        if has_diverged or any(fault["is_ruin"] and fault["entries"] for fault in run.measurement.faults):
            for fault in run.measurement.faults:
                path, line = converter.place_before(plain, fault["path"], fault["line"])
                entries = fault["entries"] if "precision-lists" in converter.rules else []
                trial.faults.append(fault | {"path": path, "line": line, "entries": entries})
        if trial.faults:
            cause = _FAULT.format(**trial.faults[0])
            trial.status, trial.reason = "diverged", f"{trial.reason}; {cause}" if has_diverged else cause
            self.progress(label, trial)

    def _exact(self, splits: dict[int, Batching]) -> dict[int, Batching]:
        """One step in fp32 shows a loss that couples samples or weighs them by their batch."""
        if not splits or "batch-split" not in self.runner.converter.rules:
            return {}
        nearest = min(splits, key=lambda count: (count < self.knobs.passes, abs(count - self.knobs.passes)))
        base = self.request.base
        recipe = self.reference.candidate.recipe or Recipe("O0", workers=0, ddp=base.ddp, fsdp=base.fsdp)
        plan = self.baseline.plan(Candidate(None)) | {"compared_steps": 1, "timed_steps": 0, "without_dropout": True}
        plan |= {"in_fp32": True}  # the script's own 16 bits would round a split step differently
        self.progress("checking that the batch can be split", None)
        whole = self.runner.run("0-whole", Candidate(recipe), **plan)
        split = self.runner.run("0-split", Candidate(recipe, splits[nearest]), **plan)
        problem = next((run.reason or "it makes no step" for run in (split, whole) if not run.measurement.losses), None)
        if problem := problem or verdict.inexactness(split.measurement, whole.measurement):
            self.remarks.append(
                f"The accumulation stays as it is: with {' '.join(splits[nearest].words())}, {problem}."
            )
        return {} if problem else splits


def _shares_compiled_code(earlier: Trial, trial: Trial) -> bool:
    """Then the later one found it in the cache, and a run of its own would not."""
    ours, theirs = trial.candidate.recipe or Recipe(), earlier.candidate.recipe or Recipe()
    is_alike = earlier.candidate.is_stock == trial.candidate.is_stock
    is_alike &= all(getattr(ours, name) == getattr(theirs, name) for name in ("compile", *effects.TRACED))
    return earlier is trial or (is_alike and ours.compile != "off")
