"""Runs the untouched script, and learns what trials are compared with."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ...common.errors import CommandError
from ..candidates.space import PARTS
from ..candidates.trials import Candidate, Trial
from ..candidates.verdict import first_non_finite_step
from ..measurement import Measurement
from ..request import Request
from .jobs import last_lines
from .runner import TrialRunner

FEWEST_STEPS = 6

Progress = Callable[[str, Trial | None], None]  # called with a label when a run starts, and again with its result


@dataclass
class Baseline:
    original: Trial
    reference: Trial  # the original, or if that runs out of memory, the nearest thing that fits
    disturbed: Measurement | None = None

    def plan(self, candidate: Candidate) -> dict[str, Any]:
        """For a run that is compared with the reference."""
        measured, recipe = self.reference.measurement, candidate.recipe
        plan = {"compared_steps": len(measured.losses), "timed_steps": measured.timed_steps, "seeds": measured.seeds}
        plan |= {"leader": measured.seat, "lowers_first_scale": measured.has_grad_scaler}
        plan |= {"times_itself": True} if measured.has_raced or (recipe and recipe.adapt) else {}
        waits = recipe and (recipe.workers or (recipe.workers is None and measured.data_share > 0.02))
        if recipe and waits and measured.loader_batch_sizes:
            # Workers start with a lead of two batches each, which flatters the first steps.
            plan |= {"settling_steps": 2 + 2 * (recipe.workers or 8), "timed_steps": max(measured.timed_steps, 48)}
        return plan


def establish(runner: TrialRunner, progress: Progress) -> Baseline:
    def run(label: str, name: str, candidate: Candidate, **plan: Any) -> Trial:
        progress(label, None)
        progress(label, trial := runner.run(name, candidate, **plan))
        return trial

    os.makedirs(downloads := str(runner.cache / "downloads"), exist_ok=True)
    original = run("the original", "0", Candidate(None), survey=downloads)
    runner.downloads = original.measurement.downloads
    inputs, needs_the_machine = original.measurement.inputs, original.measurement.needs_the_machine
    if runner.is_warm and (original.measurement.needs_own_start or may_be_the_forks_fault(original)):
        runner.is_warm = False
        original = run("the original, in a fresh interpreter", "0", Candidate(None))
    elif runner.downloads:
        original = run("the original, with its downloads in place", "0", Candidate(None))
    if runner.downloads and original.status == "crashed":
        runner.downloads = {}
        original = run("the original, without them", "0", Candidate(None))
    runner.libraries = original.measurement.libraries
    reference = original
    for candidate in _sharded(runner, "O0") if _is_too_large(original, runner.request) else ():
        tried = run(f"in place of the original: {candidate.summary()}", "0-sharded", candidate)
        reference = original if problem_of(tried) or _is_too_large(tried, runner.request) else tried
    for candidate in (*_leaner(runner), *_sharded(runner, "O3")) if reference.status == "out-of-memory" else ():
        reference = run(f"in place of the original: {candidate.summary()}", "0-leaner", candidate)
        if reference.status != "out-of-memory":
            break
    if reference.candidate.recipe and reference.candidate.recipe.fsdp:  # then so are all trials
        runner.request = dataclasses.replace(runner.request, base=dataclasses.replace(runner.request.base, fsdp=True))
    _require_usable(original, reference)
    reference.measurement.inputs, reference.measurement.needs_the_machine = inputs, needs_the_machine

    baseline = Baseline(original, reference)
    plan = baseline.plan(Candidate(None)) | {"disturb": True, "profile": True}
    again = run("the original again, to learn its noise", "0-disturbed", reference.candidate, **plan)
    if not problem_of(again):
        baseline.disturbed = again.measurement
        reference.timings_ms += again.timings_ms
        reference.measurement.gpu_ms = again.measurement.gpu_ms
    return baseline


def may_be_the_forks_fault(original: Trial) -> bool:
    return original.status in ("crashed", "timed-out") and "EOFError" not in original.reason


def _is_too_large(original: Trial, request: Request) -> bool:
    peak, limit = original.measurement.peak_memory, request.memory_limit
    return original.status == "out-of-memory" or bool(peak and limit and peak > limit)


def _sharded(runner: TrialRunner, level: str) -> list[Candidate]:
    """Empty, unless the script runs on several ranks that each hold the whole model, and can be sharded."""
    base = runner.request.base
    if (runner.request.nproc_per_node or 1) < 2 or base.fsdp:
        return []
    try:
        return [
            Candidate(runner.converter.convert(dataclasses.replace(base, level=level, workers=0, fsdp=True)).recipe)
        ]
    except CommandError:
        return []


def _leaner(runner: TrialRunner) -> Iterator[Candidate]:
    """fp32 first, so that 16 bits have something to be judged by."""
    settings = [("O0", count) for count in PARTS] + [("O2", count) for count in (1, 4, 32)]
    settings = [("O2", 1)] if runner.request.base.fsdp else settings  # a sharded model takes its batch whole
    eager = dataclasses.replace(runner.request.base, graphs=False, whole_step=False, compile="off", workers=0)
    for level, count in [("O1", 1)] if runner.converter.is_stock else settings:
        yield Candidate(dataclasses.replace(eager, level=level, micro_batches=count))


def _require_usable(original: Trial, reference: Trial) -> None:
    if problem := problem_of(reference):
        if reference is not original:
            problem = f"it runs out of memory, and with {reference.candidate.summary()} too it fails: {problem}"
        raise CommandError(f"the untouched script cannot be tuned: {problem}{last_lines(reference.log)}")


def problem_of(run: Trial) -> str | None:
    measured = run.measurement
    if "EOFError" in run.reason:
        return "it asks for input on standard input, which trials keep closed (EOFError)"
    if run.status == "timed-out":
        return f"{run.reason}. If it is only slow to start, raise --trial-timeout"
    if run.status != "ok":
        return run.reason
    if step := first_non_finite_step(measured):
        return f"its own loss is not finite (NaN or inf) from step {step} on"
    if not measured.stays_finite:
        return f"its own loss stops being finite (NaN or inf) within {measured.steps} steps"
    if not measured.steps:
        return "it ended without a training step in its own process"
    if measured.steps < FEWEST_STEPS or run.step_ms is None:
        return f"it ended after {measured.steps} steps, too few to time: at least {FEWEST_STEPS} are needed"
    return None
