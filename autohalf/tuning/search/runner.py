"""Runs one candidate in a protected process of its own."""

import os
import shutil
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

from ...common.errors import CommandError, UnusableInput
from ...convert.conversion import Conversion, Converter
from ...convert.output.diffs import Change, unified_diff
from ..candidates import stock
from ..candidates.trials import Candidate, Status, Trial
from ..measurement import Measurement, Plan
from ..probe import preloading
from ..request import Request
from ..sandbox.job import SETUP_FAILED, python_module
from ..sandbox.launch import Outcome, RunningJob
from ..sandbox.preloaded import Launcher
from ..sandbox.protection import held_back_uploads, refused_write
from ..storage.store import read_json, taking_turns
from .budget import Budget
from .environment import trial_environment
from .head_starts import HeadStarts, Result, Run
from .jobs import Jobs, Work, launcher
from .room import was_crowded

_NOT_CONVERTED = (
    "the converted source did not run: autohalf.configure was never called. Is another copy of the project installed?"
)


class TrialRunner:
    def __init__(self, converter: Converter, request: Request, protection: str, study: Path, cache: Path) -> None:
        """The `cache` starts empty, so that the first trial to compile shows what a cold start costs."""
        self.converter, self.request, self.protection = converter, request, protection
        self.study, self.cache = study, cache
        self.jobs, self.budget = Jobs(request, protection, converter.project.root, cache), Budget(request.time_budget)
        self.is_warm, self.cards = _may_fork(request), _cards(request)
        self.head_starts = HeadStarts(self._start, cache / "head_starts", self.cards[0])
        self._converted: dict[Candidate, list[Change]] = {}
        self.place = threading.local()  # `card`: where this thread's trials run
        self.downloads: dict[str, str] = {}
        self.libraries: list[str] = []  # to load before the fork
        self.refusals: dict[str, None] = {}

    def converter_of(self, candidate: Candidate) -> Converter:
        return stock.converter(self.converter) if candidate.is_stock else self.converter

    def conversion(self, candidate: Candidate) -> Conversion:
        if candidate.recipe is None:
            return Conversion(self.request.base, [], [])
        return self.converter_of(candidate).convert(candidate.recipe, dict(candidate.batching.constants))

    def run(self, name: str, candidate: Candidate, *, timeout: float | None = None, **fields: Any) -> Trial:
        """`fields` are those of `Plan`. The run's output is kept in the study under `name`."""
        run, timeout = Run(candidate, fields), timeout or self.request.trial_timeout
        if self.head_starts.is_busy:
            result = self.head_starts.take(run, folder := self._empty_folder(name), timeout, self.budget)
            (folder / "output.txt").write_text(result.outcome.output, encoding="utf-8")
            if result.outcome.status != SETUP_FAILED and _stands(
                trial := self._trial(run, folder, result, timeout), run
            ):
                return trial
            self.head_starts.make_way()
            (folder / "output.txt").replace(self.study / f"{name}-beside-others.txt")
        folder, card = self._empty_folder(name), getattr(self.place, "card", self.cards[0])
        work = self._work(run, card)
        with taking_turns(card):
            started = time.monotonic()
            plan, outcome = self.jobs.run(folder, work, trial_environment(), timeout, self.budget)
        return self._trial(run, folder, Result(plan, outcome, time.monotonic() - started), timeout)

    def _empty_folder(self, name: str) -> Path:
        shutil.rmtree(folder := self.study / name, ignore_errors=True)
        folder.mkdir()
        return folder

    def _start(self, folder: Path, run: Run) -> tuple[Plan, RunningJob]:
        return self.jobs.start(folder, self._work(run, self.cards[0]), trial_environment())

    def _changes(self, candidate: Candidate) -> list[Change]:
        if candidate not in self._converted:
            self._converted[candidate] = self.conversion(candidate).changes
        return self._converted[candidate]

    def _trial(self, run: Run, folder: Path, result: Result, timeout: float) -> Trial:
        candidate, (plan, outcome, seconds), changes = run.candidate, result, self._changes(run.candidate)
        arguments = (*self.request.script_arguments, *candidate.batching.arguments)
        trial = Trial(candidate, arguments, "ok", log=folder / "output.txt", diff_lines=_changed_lines(changes))
        trial.seconds = seconds
        if (measured := _measurement(plan, self.request.nproc_per_node or 1)) is None:
            trial.status, trial.reason = _explain_silence(outcome, timeout)
        else:
            trial.measurement = measured
            trial.status, trial.reason, trial.startup_s = _status(measured), measured.error or "", measured.startup_s
            trial.timings_ms = [measured.step_ms] if measured.step_ms and not measured.error else []
            if trial.status == "ok" and (mismatch := _executor_mismatch(trial)):
                trial.status, trial.reason = "diverged", mismatch
            if measured.is_configured is False and any(b".configure(level=" in change.after for change in changes):
                trial.status, trial.reason, trial.timings_ms = "crashed", trial.reason or _NOT_CONVERTED, []
        self.refusals |= dict.fromkeys(held_back_uploads(outcome.output))
        if refusal := refused_write(outcome.output):
            self.refusals[refusal] = None
            trial.reason = refusal if trial.status == "crashed" else trial.reason
        return trial

    def _work(self, run: Run, card: str | None) -> Work:
        (candidate, fields), changes = run, self._changes(run.candidate)
        project, request, more = self.converter.project, self.request, list(candidate.batching.arguments)
        if request.launch:
            work = launcher(
                request.launch.command, Plan(started=[*request.launch.program], more_arguments=more, **fields)
            )
        else:
            probe = [*_torchrun(request), *python_module("autohalf.tuning.probe")]
            work = Work(probe, project.command, [*request.script_arguments, *more], Plan(**fields))
        work.changes, work.sources = changes, [str(file.path) for file in project.files.values()]
        work.downloads, work.is_warm = self.downloads, self.is_warm
        work.variables |= {preloading.VARIABLE: " ".join(self.libraries)}
        work.variables |= {"CUDA_VISIBLE_DEVICES": card} if card else {}
        work.variables |= {"AUTOHALF_TRIAL_RANKS": "1"} if request.nproc_per_node else {}
        return work


def _may_fork(request: Request) -> bool:
    """Elsewhere, forking after torch's import is not safe. Launchers start their own processes."""
    return sys.platform == "linux" and not request.nproc_per_node and not request.launch


def begin_importing_torch(request: Request) -> None:
    """In the process that trials are forked from, while this one reads the project."""
    if _may_fork(request):
        Launcher.of(trial_environment())


def _stands(trial: Trial, run: Run) -> bool:
    """Of a run that started beside others. They may be to blame for a failure, so that has to show again alone."""
    if trial.status not in ("ok", "pruned", "diverged") or was_crowded(trial.measurement):
        return False
    return bool(trial.step_ms) or trial.status == "diverged" or run.fields.get("timed_steps") == 0


def _cards(request: Request) -> list[str | None]:
    """For each trial that can run at one time, its CUDA_VISIBLE_DEVICES. Numbers count the visible cards."""
    visible, each = (
        list(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))),
        request.nproc_per_node or 1,
    )
    if len(set(request.gpus)) < len(request.gpus) or len(request.gpus) % each:
        raise UnusableInput(f"--gpus needs different cards, {each} for each trial")
    if beyond := [card for card in request.gpus if visible and card.isdecimal() and int(card) >= len(visible)]:
        raise UnusableInput(f"--gpus names card {beyond[0]}, and CUDA_VISIBLE_DEVICES shows only {len(visible)}")
    cards = [visible[int(card)] if visible and card.isdecimal() else card for card in request.gpus]
    return [",".join(cards[start : start + each]) for start in range(0, len(cards), each)] or [None]  # type: ignore[return-value]


def _torchrun(request: Request) -> list[str]:
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={request.nproc_per_node}", "--no-python"]
    return [*python_module("torch.distributed.run"), *options] if request.nproc_per_node else []


def _measurement(plan: Plan, ranks: int) -> Measurement | None:
    """Rank 0's, unless a rank failed before that was done. The others fail in its wake."""
    written = {int(path.stem.partition("-")[2] or 0) for path in Path(plan.folder).glob("measurement*.json")}
    found = {rank: Measurement(**fields) for rank in written if (fields := read_json(plan.result_path(rank)))}
    ranks = max([ranks, *(measured.ranks for measured in found.values())])
    failed = sorted(
        (rank for rank in found if found[rank].error), key=lambda rank: plan.result_path(rank).stat().st_mtime_ns
    )
    rank = 0 if not failed or (0 in found and 0 not in failed) else failed[0]
    if (measured := found.get(rank)) and ranks > 1:
        measured.error = measured.error and f"rank {rank}: {measured.error}"
        measured.ranks, measured.rank_memory = (
            ranks,
            [found[n].peak_memory if n in found else None for n in range(ranks)],
        )
        measured.peak_memory = max(filter(None, measured.rank_memory), default=None)
    return measured


def _changed_lines(changes: list[Change]) -> int:
    return sum(line.startswith((b"+", b"-")) for line in unified_diff(changes).splitlines())


def _status(measured: Measurement) -> Status:
    if not measured.error:
        return "pruned" if measured.pruned else "ok"
    if measured.out_of_memory:
        return "out-of-memory"
    return "diverged" if "FloatingPointError: autohalf" in measured.error else "crashed"


def _executor_mismatch(trial: Trial) -> str | None:
    """A module that an audit has moved to fp32 is mended. A wrong replay or wrong code may have harmed some steps."""
    found = (finding for finding in trial.audit_findings if finding["path"] != "mixed_precision")
    return next((f"an audit of {finding['region']} found that {finding['cause']}" for finding in found), None)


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
