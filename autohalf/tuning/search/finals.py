"""Picks the winner: the best trials run again, in turn with the original, until their gain is sure or gone."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

from ...common.errors import CommandError
from ...recipe import COMPILE, Recipe
from ..candidates import verdict
from ..candidates.effects import as_it_ran
from ..candidates.intervals import EQUAL_WITHIN, speedup, speedup_interval
from ..candidates.trials import Candidate, Trial
from .budget import OutOfTime
from .study import Study

FINALISTS, MOST_TRIED = 2, 6
FEWEST_ROUNDS, MOST_ROUNDS = 2, 4
SMALLEST_GAIN = 1.05
OUT_OF_REACH = 1.15  # luck does not make up for this much
PRECISE_ENOUGH, STEADY = 1.1, 1.02
LARGER_BATCHES = (2, 4)


class Finals:
    def __init__(self, study: Study) -> None:
        self._study, self._reference, self._request = study, study.reference, study.request
        # Where the original does not fit, anything that does is a gain.
        self._must_gain = study.is_eligible(study.baseline.original)
        self._long_runs: list[Trial] = []
        self._is_out_of_time = False
        self.verified: dict[str, list] | None = None  # the losses of the longer comparison

    def winner(self) -> Trial:
        self._study.runner.budget.reserve(0.0, self._study.runner.budget.verifying_s)
        waiting = self._contenders()
        while waiting:
            finalists = self._first_of(waiting)
            waiting = [trial for trial in waiting if trial not in finalists]
            with self._while_time_lasts("before the finalists were timed in full, so their figures are less sure"):
                self._retime([trial for trial in finalists if not trial.retimed_ms])
            self._study.runner.head_starts.close()
            for best in self._ranked(list(filter(self._gains, finalists))):
                with self._while_time_lasts("before --verify-steps was done, so no recipe counts as verified"):
                    if self._holds_for_longer(best):
                        return self._with_larger_batch(best)
            if any(trial.status == "ok" for trial in finalists):
                break  # they were too slow, and the rest are slower
        if not self._must_gain and self._is_out_of_time:
            raise CommandError("the time budget ended before a recipe that fits in memory was verified")
        if not self._must_gain:
            peaks = [trial.measurement.peak_memory or 0 for trial in self._study.trials if trial.step_ms]
            raise CommandError(
                f"no recipe that trains the same fits in memory; the leanest took {min(peaks) / 1e9:.2f} GB. "
                "More --trials may find one"
            )
        return self._with_larger_batch(self._reference)

    def begin(self) -> None:
        """While the last trial is still compiling. If that does not get into the finals, nothing is left to time."""
        self._retime(self._first_of(self._contenders()))

    def forecast(self) -> list[Candidate]:
        """The runs that are sure to come if no later trial takes the lead."""
        finalists = [trial for trial in self._first_of(self._contenders()) if not trial.retimed_ms]
        return self._round(finalists) * FEWEST_ROUNDS if finalists else []

    def _contenders(self) -> list[Trial]:
        return self._ranked([trial for trial in self._study.trials[1:] if self._is_contender(trial)])[:MOST_TRIED]

    def _first_of(self, waiting: list[Trial]) -> list[Trial]:
        if any(trial.retimed_ms for trial in waiting):  # the finals began early, and only the stock recipe came later
            waiting = [trial for trial in waiting if trial.retimed_ms or trial.candidate.is_stock]
        return [trial for trial in waiting[:FINALISTS] if self._cost(trial) <= OUT_OF_REACH * self._cost(waiting[0])]

    def _round(self, running: list[Trial]) -> list[Candidate]:
        return [self._without_idle_settings(trial) for trial in dict.fromkeys([self._reference, *running])]

    @contextlib.contextmanager
    def _while_time_lasts(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except OutOfTime:
            self._is_out_of_time = True
            if (remark := f"The time budget ended {consequence}.") not in self._study.remarks:
                self._study.remarks.append(remark)

    def _cost(self, trial: Trial) -> float:
        return trial.cost_ms(self._request.run_steps)

    def _is_contender(self, trial: Trial) -> bool:
        if not self._study.is_eligible(trial) or not self._must_gain:
            return self._study.is_eligible(trial)
        return speedup(self._reference, trial) >= SMALLEST_GAIN and self._cost(trial) < self._cost(self._reference)

    def _gains(self, trial: Trial) -> bool:
        return self._is_contender(trial) and (not self._must_gain or speedup_interval(self._reference, trial)[0] > 1)

    def _ranked(self, trials: list[Trial]) -> list[Trial]:
        """By cost, but those that equal the best come in the order of their simplicity."""
        equals = sorted(self._best_and_its_equals(trials), key=_complexity)
        return equals + sorted((trial for trial in trials if trial not in equals), key=self._cost)

    def _best_and_its_equals(self, trials: list[Trial]) -> list[Trial]:
        bar = EQUAL_WITHIN * min(map(self._cost, trials), default=0.0)
        return [trial for trial in trials if self._cost(trial) <= bar]

    def _retime(self, finalists: list[Trial]) -> None:
        """Further rounds are for the leader and its equals, and leave out one whose own runs agree."""
        for done in range(MOST_ROUNDS):
            running = finalists = [trial for trial in finalists if trial.status == "ok"]
            if done >= FEWEST_ROUNDS:
                undecided = [trial for trial in self._best_and_its_equals(finalists) if not self._is_settled(trial)]
                running = [trial for trial in undecided if max(trial.timings_ms) > STEADY * min(trial.timings_ms)]
            if not finalists or (done >= FEWEST_ROUNDS and not undecided):
                return
            # Once one more round is needed the host is noisy, so the rest start loading with it.
            ahead = (FEWEST_ROUNDS if done < FEWEST_ROUNDS else MOST_ROUNDS) - done
            for place, trial in enumerate(dict.fromkeys([self._reference, *running])):
                self._study.expect((self._round(running) * ahead)[place:])
                self._run_again(trial)

    def _run_again(self, trial: Trial) -> None:
        number, count = self._study.trials.index(trial), len(trial.retimed_ms) + 1
        label, lacks_profile = f"final {count} of trial {number}", trial.measurement.gpu_ms is None and count == 1
        plan = {"profile": lacks_profile, "compiled_code": str(self.compiled_code(trial)) if number else None}
        again = self._study.run(label, f"{number}-final-{count}", self._without_idle_settings(trial), **plan)
        if trial is not self._reference:
            trial.status, trial.reason, trial.diff_lines = again.status, again.reason, again.diff_lines
            trial.asked, trial.candidate = trial.asked or trial.candidate.recipe, again.candidate
        trial.timings_ms += again.timings_ms
        trial.retimed_ms += again.timings_ms
        trial.measurement.gpu_ms = trial.measurement.gpu_ms or again.measurement.gpu_ms

    def compiled_code(self, trial: Trial) -> Path:
        """Where a finalist leaves what torch.compile made for it."""
        return self._study.runner.jobs.shared / f"compiled-{trial.number}-{trial.candidate.batching.factor}"

    def _without_idle_settings(self, trial: Trial) -> Candidate:
        """The diff should not carry edits that do nothing, unless the user has asked for them."""
        idle = {name: value for name, value in trial.idle.items() if name not in self._request.pinned}
        if not idle or trial.candidate.recipe is None:
            return trial.candidate
        pins = {name: getattr(trial.candidate.recipe, name) for name in self._request.pinned}
        recipe = dataclasses.replace(as_it_ran(trial.candidate.recipe, idle), **pins)
        return dataclasses.replace(trial.candidate, recipe=recipe)

    def _is_settled(self, trial: Trial) -> bool:
        ratio, high = speedup(self._reference, trial), speedup_interval(self._reference, trial)[1]
        return not self._is_contender(trial) or (self._gains(trial) and high / ratio <= PRECISE_ENOUGH)

    def _holds_for_longer(self, best: Trial) -> bool:
        if not (steps := self._request.verify_steps) or best is self._reference:
            return True
        self._study.runner.budget.reserve(0.0, 0.0)
        if not self._long_runs:
            self._long_runs = [self._run_long(self._reference, steps, disturb=noisy) for noisy in (False, True)]
        expected, disturbed = (run.measurement for run in self._long_runs)
        if failed := next((run for run in self._long_runs if run.status != "ok"), None):
            raise CommandError(f"the original does not last {steps} steps: {failed.reason}")
        run = self._run_long(best, steps)
        if reason := run.reason or verdict.divergence(run.measurement, expected, disturbed):
            best.status, best.reason = "diverged" if run.status == "ok" else run.status, f"over {steps} steps, {reason}"
            return False
        self.verified = {"original": self._long_runs[0].as_dict()["losses"], "best": run.as_dict()["losses"]}
        return True

    def _run_long(self, trial: Trial, steps: int, *, disturb: bool = False) -> Trial:
        study, number = self._study, self._study.trials.index(trial)
        plan = study.baseline.plan(trial.candidate) | {"compared_steps": steps, "timed_steps": 0, "disturb": disturb}
        timeout = self._request.trial_timeout + 3 * steps * max(trial.step_ms or 0, self._reference.step_ms or 0) / 1000
        study.progress(label := f"{steps} steps of {trial.candidate.summary()}{', disturbed' * disturb}", None)
        run = study.runner.run(f"{number}-long{'-disturbed' * disturb}", trial.candidate, timeout=timeout, **plan)
        study.progress(label, run)
        return run

    def _with_larger_batch(self, best: Trial) -> Trial:
        with self._while_time_lasts("before larger batches were tried in full"):
            for larger in self._gains_from_larger_batches(best):
                best = larger
        return best

    def _gains_from_larger_batches(self, best: Trial) -> Iterator[Trial]:
        study, start = self._study, best
        for factor in LARGER_BATCHES if self._request.allow_batch_change else ():
            if (batching := study.knobs.grown(start.measurement.passes_per_step, factor)) is None:
                study.remarks.append("The batch stays as it is: no one flag or constant was found to set it.")
                break
            candidate = dataclasses.replace(start.candidate, batching=batching)
            candidate = dataclasses.replace(
                candidate,
                recipe=candidate.recipe or Recipe(level="O0", ddp=self._request.base.ddp, fsdp=self._request.base.fsdp),
            )
            study.trials.append(trial := study.run(f"{factor} times the batch", f"batch-{factor}", candidate))
            expected = factor * (start.measurement.samples_per_step or 0)
            if trial.status == "ok" and trial.measurement.samples_per_step != expected:
                trial.status, trial.reason = "diverged", f"a step does not take {expected} samples"
            if trial.status != "ok" or SMALLEST_GAIN * self._cost(trial) > self._cost(best):
                break
            self._retime([trial])
            if not self._gains(trial) or SMALLEST_GAIN * self._cost(trial) > self._cost(best):
                break
            yield (best := trial)


def _complexity(trial: Trial) -> tuple:
    """Between equals: the smaller diff, fewer list entries, no loss scaling, a quicker start, the same arguments."""
    recipe = trial.candidate.recipe or Recipe()
    entries, start = len(recipe.black_list + recipe.white_list), (recipe.rewrites_graph, COMPILE.index(recipe.compile))
    arguments = len(trial.candidate.batching.arguments)
    return trial.diff_lines, entries, recipe.dtype == "fp16", start, arguments, trial.step_ms or 0.0
