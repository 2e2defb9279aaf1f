"""`autohalf tune`."""

import os
import shlex
import shutil
from dataclasses import dataclass

from .. import state_folder
from ..conversion import Conversion, Converter
from ..diffs import unified_diff
from ..errors import CommandError
from ..output import deliver, say
from ..recipe import Recipe
from .display import LiveProgress, new_console, trial_table
from .sandbox.launch import choose_protection
from .study import Study
from .trials import TrialRunner

UNSTEADY = 1.25


@dataclass(frozen=True)
class Request:
    base: Recipe  # the settings that the user has fixed
    script_arguments: tuple[str, ...]
    trials: int
    timeout: float
    protection: str
    allow_unprotected: bool
    run_steps: int | None = None  # of the real run, if the user gives it


def tune(converter: Converter, request: Request, *, as_json: bool, write: bool) -> None:
    converter.convert(request.base)  # what cannot be converted should fail before anything runs
    if not converter.analysis.backward_sites:
        raise CommandError("tune times training steps, and the script has no backward call; use convert for inference")
    protection = choose_protection(request.protection, converter.project.root, request.allow_unprotected)
    folder = state_folder.new_entry("studies")
    console = new_console()
    progress = LiveProgress(console)
    runner = TrialRunner(converter, request.script_arguments, protection, request.timeout, folder)
    study = Study(runner, request.base, progress, request.run_steps)
    try:
        with progress.bar:
            study.run(request.trials)
    finally:
        shutil.rmtree(runner.cache, ignore_errors=True)
    console.print()
    console.print(trial_table(study))
    console.print()

    assert study.best
    recipe = study.best.candidate.recipe
    conversion = converter.convert(recipe) if recipe else Conversion(request.base, [], [])
    (folder / "best.diff").write_bytes(unified_diff(conversion.changes))
    _summarise(study, request, converter.project.entry)
    deliver(
        conversion.changes,
        conversion.notes,
        as_json=as_json,
        write=write,
        best=study.best.as_dict(),
        speedup=study.speedup,
        speedup_range=study.speedup_range,
        payback_steps=study.payback_steps,
        device=study.original.measurement.device,
        trials=[trial.as_dict() for trial in study.trials],
    )


def _summarise(study: Study, request: Request, script: str) -> None:
    assert study.best
    best, device = study.best, study.original.measurement.device
    if len(study.trials) <= request.trials:
        say(f"There were only {len(study.trials) - 1} different recipes to try.")
    if best is study.original:
        say("The original is fastest: no recipe that trains the same beat it by more than noise.")
    else:
        say(f"Best: {best.candidate.summary()}, {study.speedup:.2f}x as fast as the original on {device}.")
        say("Single runs give between {:.2f}x and {:.2f}x.".format(*study.speedup_range))
    if max(timings := study.original.timings_ms) > UNSTEADY * min(timings):
        say(
            f"The original's own runs took between {min(timings):.1f} and {max(timings):.1f} ms a step, so the timings "
            "are unreliable. Is something else running? `autohalf doctor` may tell."
        )
    if study.payback_steps and (extra_s := best.startup_s - study.original.startup_s) >= 1:
        advice = "" if request.run_steps else " For a shorter run, give its length with --run-steps."
        say(f"It takes {extra_s:.0f} s longer to start, which pays back after {study.payback_steps:,} steps.{advice}")
    for note in best.measurement.runtime.get("notes", []):
        say(f"While it ran: {note}")
    if best.candidate.extra_arguments:
        say(f"Run it with: {shlex.join(['python', script, *best.arguments])}")
    if device == "cpu":
        say("This was measured on a CPU, and does not carry over to a GPU.")
    say(f"The record and each trial's output are in {os.path.relpath(study.runner.study)}.")
