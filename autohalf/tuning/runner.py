"""Runs one candidate in a protected process of its own."""

import dataclasses
import json
import os
import shutil
import signal
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..conversion import Converter
from ..diffs import Change, unified_diff
from ..errors import CommandError
from .environment import cache_variables, download_caches, trial_environment
from .measurement import Measurement, Plan
from .request import Request
from .sandbox.job import DEVICES, SETUP_FAILED, Job, copy_root, python_module
from .sandbox.launch import Outcome, new_scratch, run_job
from .sandbox.protection import refused_write
from .store import taking_turns
from .trials import Candidate, Status, Trial


class TrialRunner:
    def __init__(self, converter: Converter, request: Request, protection: str, study: Path, cache: Path) -> None:
        """The `cache` starts empty, so that the first trial to compile shows what a cold start costs."""
        self.converter, self.request, self.protection = converter, request, protection
        self.study, self.cache = study, cache
        self.is_warm = sys.platform == "linux"  # elsewhere, forking after torch's import is not safe
        self.downloads: dict[str, str] = {}
        self.refusals: dict[str, None] = {}

    def run(self, name: str, candidate: Candidate, *, timeout: float | None = None, **fields: Any) -> Trial:
        """`fields` are those of `Plan`. The run's output is kept in the study under `name`."""
        shutil.rmtree(folder := self.study / name, ignore_errors=True)
        folder.mkdir()
        recipe, batching, timeout = candidate.recipe, candidate.batching, timeout or self.request.timeout
        changes = self.converter.convert(recipe, dict(batching.constants)).changes if recipe else []
        arguments = (*self.request.script_arguments, *batching.arguments)
        with taking_turns():
            job, plan = self._job(folder, changes, arguments, fields)
            outcome = run_job(job, trial_environment(), timeout, warm=self.is_warm)
        (log := folder / "output.txt").write_text(outcome.output, encoding="utf-8")
        trial = Trial(candidate, arguments, "ok", log=log, diff_lines=_changed_lines(changes))
        try:
            trial.measurement = measured = Measurement(**json.loads(plan.result_path(0).read_text()))
        except (OSError, ValueError):
            trial.status, trial.reason = _explain_silence(outcome, timeout)
        else:
            trial.status, trial.reason, trial.startup_s = _status(measured), measured.error or "", measured.startup_s
            trial.timings_ms = [measured.step_ms] if measured.step_ms and not measured.error else []
        if refusal := refused_write(outcome.output):
            self.refusals[refusal] = None
            trial.reason = refusal if trial.status == "crashed" else trial.reason
        return trial

    def _job(self, folder: Path, changes: list[Change], arguments: tuple[str, ...], fields: dict) -> tuple[Job, Plan]:
        project, scratch = self.converter.project, new_scratch()
        replacements = {}
        for number, change in enumerate(changes):
            Path(holder := os.path.join(scratch, f"converted{number}")).write_bytes(change.after)
            replacements[str(change.path)] = holder
        # Only the run that fills it may write to the folder of downloads.
        (shared := self.cache / "shared").mkdir(exist_ok=True)
        own: Iterable = (folder, shared, *filter(None, [fields.get("survey")]))
        kept = [os.path.realpath(p) for p in (*own, *download_caches(project.root), *self.request.allowed_writes)]
        copy = None if self.protection == "overlay" else copy_root(scratch)
        plan = Plan(kept[0], str(project.root), copy=copy, writable=[scratch, *kept, *DEVICES], **fields)
        Path(plan_path := os.path.join(kept[0], "plan.json")).write_text(json.dumps(dataclasses.asdict(plan)))
        job = Job(
            protection=self.protection,
            project=str(project.root),
            folder=os.getcwd(),
            scratch=scratch,
            command=[*python_module("autohalf.tuning.probe"), plan_path, *project.command],
            kept=kept,
            sources=[str(file.path) for file in project.files.values()],
            arguments=list(arguments),
            replacements=replacements,
            downloads=self.downloads,
            variables=cache_variables(Path(kept[1]), Path(scratch)),
        )
        return job, plan


def _changed_lines(changes: list[Change]) -> int:
    return sum(line.startswith((b"+", b"-")) for line in unified_diff(changes).splitlines())


def _status(measured: Measurement) -> Status:
    if not measured.error:
        return "pruned" if measured.pruned else "ok"
    if measured.out_of_memory:
        return "out-of-memory"
    return "diverged" if measured.error.startswith("FloatingPointError: autohalf") else "crashed"


def _explain_silence(outcome: Outcome, timeout: float) -> tuple[Status, str]:
    if outcome.status is None:
        return "timed-out", f"it timed out after {timeout:g} s"
    if outcome.status == SETUP_FAILED:
        raise CommandError(f"a trial could not be isolated, so it was not run: {outcome.output.strip()}")
    if outcome.status == 128 + signal.SIGKILL:
        return "out-of-memory", "it was killed, which is how the system answers a lack of memory"
    if outcome.status - 128 in signal.valid_signals():
        return "crashed", f"it died of a signal: {signal.strsignal(outcome.status - 128)}"
    return "crashed", f"it ended its own process, with status {outcome.status}"
