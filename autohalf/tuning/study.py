"""Runs the original, the trials and the finalists, and keeps the record."""

import hashlib
import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import CommandError
from ..recipe import COMPILE, Recipe
from .measurement import Measurement
from .search import Search, Space
from .trials import Candidate, Trial, TrialRunner
from .verdict import divergence, first_non_finite_step

FORMAT_VERSION = 1
FEWEST_STEPS = 6
PRUNE_RATIO = 1.5
FINALISTS = 2
SMALLEST_GAIN = 0.05
EQUAL_WITHIN = 0.02
OUT_OF_REACH = 1.15  # luck does not make up for this much
SHOWN_OUTPUT_LINES = 12

Progress = Callable[[str, Trial | None], None]  # called with a label when a run starts, and again with its result


class Study:
    def __init__(self, runner: TrialRunner, base: Recipe, progress: Progress, run_steps: int | None = None) -> None:
        self.runner, self.base, self.progress, self.run_steps = runner, base, progress, run_steps
        self.trials: list[Trial] = []
        self.best: Trial | None = None
        self._disturbed: Measurement | None = None

    @property
    def original(self) -> Trial:
        return self.trials[0]

    @property
    def speedup(self) -> float:
        assert self.best and self.best.step_ms and self.original.step_ms
        return self.original.step_ms / self.best.step_ms

    @property
    def speedup_range(self) -> tuple[float, float]:
        """From the least to the most favourable pair of runs."""
        assert self.best
        before, after = self.original.timings_ms, self.best.timings_ms
        return (1.0, 1.0) if self.best is self.original else (min(before) / max(after), max(before) / min(after))

    @property
    def payback_steps(self) -> int | None:
        """After how many steps the winner has made up for its slower start."""
        assert self.best and self.best.step_ms and self.original.step_ms
        extra_s, saved_ms = self.best.startup_s - self.original.startup_s, self.original.step_ms - self.best.step_ms
        return math.ceil(max(0.0, 1000 * extra_s) / saved_ms) if saved_ms > 0 else None

    def run(self, count: int) -> None:
        self._run_original()
        space = Space.of(self.base, self.original.measurement, self.runner.converter)
        search = Search(space, self.original, self.run_steps)
        for number in range(1, count + 1):
            if (candidate := search.ask()) is None:
                break
            fastest = min(self._cost(trial) for trial in self.trials if trial.status == "ok")
            self.trials.append(
                trial := self._run(f"trial {number} of {count}", str(number), candidate, PRUNE_RATIO * fastest)
            )
            trial.startup_s = max(other.startup_s for other in self.trials if _shares_compiled_code(other, trial))
            search.tell(trial)
            self.save()
        self.best = self._pick_winner()
        self.save()

    def _run_original(self) -> None:
        self.progress("the original", None)
        self.trials.append(original := self.runner.run("0", Candidate(None)))
        self.save()
        if problem := _unusable(original):
            assert original.log
            lines = original.log.read_text(encoding="utf-8").replace("\r", "\n").strip().splitlines()
            shown = "".join(f"\n  | {line[:200]}" for line in lines[-SHOWN_OUTPUT_LINES:])
            raise CommandError(f"the untouched script cannot be tuned: {problem}{shown}")
        self.progress("the original", original)
        self.progress(label := "the original again, to learn its noise", None)
        again = self.runner.run("0-disturbed", Candidate(None), disturb=True, **self._plan(Candidate(None)))
        if not _unusable(again):
            self._disturbed = again.measurement
            original.timings_ms += again.timings_ms
        self.progress(label, again)

    def _plan(self, candidate: Candidate) -> dict[str, Any]:
        measured, recipe = self.original.measurement, candidate.recipe
        plan = {"compared_steps": len(measured.losses), "timed_steps": measured.timed_steps}
        if (
            recipe
            and measured.loader_batch_sizes
            and (recipe.workers or (recipe.workers is None and measured.data_share > 0.02))
        ):
            # Workers start with a lead of two batches each, which flatters the first steps.
            plan |= {"settling_steps": 2 + 2 * (recipe.workers or 8), "timed_steps": max(measured.timed_steps, 48)}
        return plan

    def _run(self, label: str, name: str, candidate: Candidate, give_up_above_ms: float | None = None) -> Trial:
        self.progress(f"{label}: {candidate.summary()}", None)
        trial = self.runner.run(name, candidate, give_up_above_ms=give_up_above_ms, **self._plan(candidate))
        if trial.status in ("ok", "pruned"):
            if reason := divergence(trial.measurement, self.original.measurement, self._disturbed):
                trial.status, trial.reason = "diverged", reason
            elif trial.step_ms is None:
                trial.status, trial.reason = "crashed", "it ended before it could be timed"
            elif trial.status == "pruned":
                trial.reason = "stopped early: far slower than the best so far"
        self.progress(f"{label}: {candidate.summary()}", trial)
        return trial

    def _cost(self, trial: Trial) -> float:
        return trial.cost_ms(self.run_steps)

    def _contenders(self) -> list[Trial]:
        """The trials that beat the original by more than noise, best first."""
        bar = min(self.original.timings_ms) / (1 + SMALLEST_GAIN)
        faster = [trial for trial in self.trials[1:] if trial.status == "ok" and max(trial.timings_ms) < bar]
        return sorted((t for t in faster if self._cost(t) < self._cost(self.original)), key=self._cost)

    def _ranked(self, trials: list[Trial]) -> list[Trial]:
        """By cost, but those that equal the best come in the order of their simplicity."""
        bar = (1 + EQUAL_WITHIN) * min(map(self._cost, trials), default=0.0)
        equals = sorted((trial for trial in trials if self._cost(trial) <= bar), key=_complexity)
        return equals + sorted((trial for trial in trials if trial not in equals), key=self._cost)

    def _pick_winner(self) -> Trial:
        """The fastest of many trials is partly the luckiest, so the finalists run once more."""
        confirmed: list[Trial] = []
        for finalist in self._ranked(self._contenders())[: 2 * FINALISTS]:
            if confirmed and self._cost(finalist) > OUT_OF_REACH * self._cost(confirmed[0]):
                break
            number = self.trials.index(finalist)
            again = self._run(f"trial {number} again", f"{number}-again", finalist.candidate)
            finalist.status, finalist.reason = again.status, again.reason
            finalist.timings_ms += again.timings_ms
            if finalist in self._contenders():
                confirmed.append(finalist)
            if len(confirmed) == FINALISTS:
                break
        return self._ranked(confirmed)[0] if confirmed else self.original

    def save(self) -> None:
        project, measured = self.runner.converter.project, self.original.measurement
        record = {
            "format": FORMAT_VERSION,
            "script": project.entry,
            "args": list(self.runner.arguments),
            "sources": {name: hashlib.sha256(file.data).hexdigest() for name, file in project.files.items()},
            "device": measured.device,
            "torch": measured.torch_version,
            "protection": self.runner.protection,
            "trials": [trial.as_dict() for trial in self.trials],
            "best": self.trials.index(self.best) if self.best else None,
        }
        path: Path = self.runner.study / "study.json"
        path.with_suffix(".tmp").write_text(json.dumps(record, indent=1))
        os.replace(path.with_suffix(".tmp"), path)


def _shares_compiled_code(earlier: Trial, trial: Trial) -> bool:
    """Then the later one found it in the cache, and a run of its own would not."""
    ours, theirs = trial.candidate.recipe or Recipe(), earlier.candidate.recipe or Recipe()
    return earlier is trial or ours.compile == theirs.compile != "off"


def _complexity(trial: Trial) -> tuple:
    """Between equals: fewer list entries, no loss scaling, a quicker start, a smaller diff, the script's arguments."""
    recipe = trial.candidate.recipe or Recipe()
    entries, edits = len(recipe.black_list + recipe.white_list), recipe.whole_step + recipe.overlap
    start = COMPILE.index(recipe.compile)
    return entries, recipe.dtype == "fp16", start, edits, len(trial.candidate.extra_arguments), trial.step_ms or 0.0


def _unusable(original: Trial) -> str | None:
    measured = original.measurement
    if "EOFError" in original.reason:
        return "it asks for input on standard input, which trials keep closed (EOFError)"
    if original.status == "timed-out":
        return f"{original.reason}. If it is only slow to start, raise --trial-timeout"
    if original.status != "ok":
        return original.reason
    if step := first_non_finite_step(measured):
        return f"its own loss is not finite (NaN or inf) from step {step} on"
    if not measured.stays_finite:
        return f"its own loss stops being finite (NaN or inf) within {measured.steps} steps"
    if not measured.steps:
        return "it ended without a training step in its own process"
    if measured.steps < FEWEST_STEPS or original.step_ms is None:
        return f"it ended after {measured.steps} steps, too few to time: at least {FEWEST_STEPS} are needed"
    return None
