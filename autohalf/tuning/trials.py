"""One trial: a recipe, run in a process of its own."""

import dataclasses
import json
import math
import os
import signal
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ..conversion import Converter
from ..diffs import Change
from ..errors import CommandError
from ..recipe import Recipe
from .environment import download_caches, trial_environment
from .measurement import Measurement, Plan
from .sandbox.job import DEVICES, SETUP_FAILED, Job
from .sandbox.launch import Outcome, new_scratch, python_module, run_job

Status = Literal["ok", "diverged", "out-of-memory", "crashed", "timed-out", "pruned"]


@dataclass(frozen=True)
class Candidate:
    recipe: Recipe | None  # None: the untouched original
    extra_arguments: tuple[str, ...] = ()

    def summary(self) -> str:
        return " ".join([self.recipe.summary() if self.recipe else "original", *self.extra_arguments])


@dataclass(eq=False)  # two runs with equal figures are still two trials
class Trial:
    candidate: Candidate
    arguments: tuple[str, ...]
    status: Status
    reason: str = ""
    measurement: Measurement = field(default_factory=Measurement)
    log: Path | None = None
    timings_ms: list[float] = field(default_factory=list)  # finalists are timed more than once
    startup_s: float = 0.0  # with cold caches, as the user's own run will have them

    @property
    def step_ms(self) -> float | None:
        return sum(self.timings_ms) / len(self.timings_ms) if self.timings_ms else None

    @property
    def samples_per_second(self) -> float | None:
        samples = self.measurement.samples_per_step
        return 1000 * samples / self.step_ms if samples and self.step_ms else None

    def cost_ms(self, run_steps: int | None) -> float:
        """Of one step, with its share of the start-up if the run's length is known."""
        return (self.step_ms or math.inf) + (1000 * self.startup_s / run_steps if run_steps else 0.0)

    def as_dict(self) -> dict[str, Any]:
        return {
            "recipe": self.candidate.recipe and self.candidate.recipe.as_dict(),
            "args": list(self.arguments),
            "status": self.status,
            "reason": self.reason,
            "step_ms": self.step_ms,
            "timings_ms": self.timings_ms,
            "startup_s": self.startup_s,
            "samples_per_second": self.samples_per_second,
            "peak_memory": self.measurement.peak_memory,
            "runtime_notes": self.measurement.runtime.get("notes", []),
        }


class TrialRunner:
    def __init__(
        self, converter: Converter, arguments: tuple[str, ...], protection: str, timeout: float, study: Path
    ) -> None:
        self.converter, self.arguments, self.protection, self.timeout = converter, arguments, protection, timeout
        # The study's own, so that the first trial to compile shows what a cold start costs.
        self.study, self.cache = study, study / "cache"
        self.cache.mkdir(exist_ok=True)

    def run(self, name: str, candidate: Candidate, **plan: Any) -> Trial:
        """`plan` holds fields of `Plan`. The trial's output and converted sources are kept under `name`."""
        (folder := self.study / name).mkdir()
        changes = self.converter.convert(candidate.recipe).changes if candidate.recipe else []
        arguments = (*self.arguments, *candidate.extra_arguments)
        outcome = run_job(self._job(folder, changes, arguments, plan), trial_environment(self.cache), self.timeout)
        (log := folder / "output.txt").write_text(outcome.output, encoding="utf-8")
        try:
            measurement = Measurement(**json.loads((folder / "measurement.json").read_text()))
        except (OSError, ValueError):
            return Trial(candidate, arguments, *self._explain_silence(outcome), log=log)
        timings = [measurement.step_ms] if measurement.step_ms else []
        trial = Trial(candidate, arguments, "pruned" if measurement.pruned else "ok", "", measurement, log, timings)
        trial.startup_s = measurement.startup_s
        if measurement.error:
            overflowed = measurement.error.startswith("FloatingPointError: autohalf")
            trial.status = "out-of-memory" if measurement.out_of_memory else "diverged" if overflowed else "crashed"
            trial.reason, trial.timings_ms = measurement.error, []
        return trial

    def _job(self, folder: Path, changes: list[Change], arguments: tuple[str, ...], plan: dict[str, Any]) -> Job:
        project, scratch = self.converter.project, new_scratch()
        replacements = {}
        for number, change in enumerate(changes):
            Path(holder := os.path.join(scratch, f"converted{number}")).write_bytes(change.after)
            replacements[str(change.path)] = holder
        kept = [os.path.realpath(path) for path in (folder, self.cache, *download_caches(project.root))]
        writable = None if self.protection == "overlay" else [scratch, *kept, *DEVICES]
        written = Plan(os.path.join(kept[0], "measurement.json"), writable=writable, **plan)
        Path(plan_path := os.path.join(kept[0], "plan.json")).write_text(json.dumps(dataclasses.asdict(written)))
        command = [*python_module("autohalf.tuning.probe"), plan_path, project.entry]
        sources = [str(file.path) for file in project.files.values()]
        return Job(
            self.protection,
            str(project.root),
            os.getcwd(),
            scratch,
            command,
            kept,
            sources,
            list(arguments),
            replacements,
        )

    def _explain_silence(self, outcome: Outcome) -> tuple[Status, str]:
        if outcome.status is None:
            return "timed-out", f"it timed out after {self.timeout:g} s"
        if outcome.status == SETUP_FAILED:
            raise CommandError(f"a trial could not be isolated, so it was not run: {outcome.output.strip()}")
        if outcome.status == 128 + signal.SIGKILL:
            return "out-of-memory", "it was killed, which is how the system answers a lack of memory"
        if outcome.status - 128 in signal.valid_signals():
            return "crashed", f"it died of a signal: {signal.strsignal(outcome.status - 128)}"
        return "crashed", f"it ended its own process, with status {outcome.status}"
