"""`autohalf explain`: one short protected run, and what became of each fast path in it."""

import argparse
import contextlib
import json
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..common import state_folder
from ..common.errors import CommandError, UnusableInput
from ..convert.conversion import Converter
from ..convert.output.terminal import printable, say
from ..recipe import Recipe
from ..tuning.candidates.abilities import FASTEST, Abilities
from ..tuning.candidates.trials import Candidate, Trial
from ..tuning.measurement import Plan
from ..tuning.report import explanation
from ..tuning.report.display import LiveProgress, new_console
from ..tuning.report.fast_paths import FastPaths, as_lines
from ..tuning.sandbox.supervisor import remove_tree
from ..tuning.search.baseline import may_be_the_forks_fault, problem_of
from ..tuning.search.jobs import last_lines
from ..tuning.search.runner import TrialRunner
from .convert import needed_for_float8, stated_settings
from .target import require_runnable, target_of

WARM_UP = {"compared_steps": 8, "settling_steps": 8}  # for compiling, captures and workers
NOTABLE = 0.3  # of a step
POLL_S = 0.1


def explain(arguments: argparse.Namespace) -> None:
    stated = stated_settings(arguments)
    if arguments.as_is and stated:
        raise UnusableInput("--as-is runs the script unchanged, so it takes no settings")
    converter, request, protection, _ = target_of(arguments)
    protection, earlier = require_runnable(converter, request, protection), converter.earlier_recipe()
    is_as_is = arguments.as_is or (earlier is not None and not stated and not converter.plain)
    wanted = None if is_as_is else _recipe(converter, stated)
    folder = state_folder.new_entry("runs")
    try:
        trial = _run(runner := TrialRunner(converter, request, protection, folder, folder / "cache"), wanted)
    finally:
        remove_tree(folder / "cache")
    if problem := problem_of(trial):
        under = f" under {wanted.summary()} (--as-is runs it unchanged)" if wanted else ""
        raise CommandError(f"the script cannot be explained{under}: {problem}{last_lines(trial.log)}")
    conversion = converter.convert(recipe) if (recipe := wanted or earlier) else None
    ran = conversion.recipe if conversion and wanted else earlier
    notes = [*(conversion.notes if conversion else ()), *Abilities(converter, request.base).declined]
    found = {
        "script": converter.project.entry,
        "converted": earlier is not None,
        "ran_as_is": is_as_is,
        "recipe": ran and ran.as_dict(),
        "device": trial.measurement.device,
        **{name: trial.as_dict()[name] for name in ("step_ms", "time_split", "samples_per_second", "peak_memory")},
        "speedup_limit": explanation.speedup_limit(trial, trial),
        "fast_paths": FastPaths(converter, wanted or earlier, trial.measurement, notes, moved=not is_as_is).rows(),
        "findings": [*_findings(trial), *(f"In the run, {refusal}" for refusal in runner.refusals)],
        "output": os.path.relpath(trial.log or folder),
    }
    print(json.dumps(found, indent=2) if arguments.json else printable("\n".join(_lines(found, ran))))


def _recipe(converter: Converter, stated: dict[str, Any]) -> Recipe:
    """For a script that has none, all that may make it faster. Compiling would outlast the rest of the run."""
    stated = stated | needed_for_float8(converter.recipe_for(stated), stated) if stated.get("float8") else stated
    if converter.earlier_recipe():
        return converter.recipe_for(stated)
    fastest = FASTEST | {"compile": "off"}
    if stated.get("micro_batches", 1) > 1:
        fastest = {"level": "O2"}
    return converter.recipe_for(fastest | stated)


def _run(runner: TrialRunner, recipe: Recipe | None) -> Trial:
    progress, candidate, name = LiveProgress(new_console()), Candidate(recipe), "0"

    def run(how: str) -> Trial:
        say(f"Running {runner.converter.project.entry} {how}:\n  loading torch, and the script's data and model")
        with _telling_phases(Plan(str(runner.study / name)).phase_path):
            return runner.run(name, candidate, profile=True, tells_phases=True, **WARM_UP)

    with progress.bar:
        trial = run("for a few steps, under protection")
        is_forks_fault = trial.status == "crashed" and may_be_the_forks_fault(trial)
        if runner.is_warm and (trial.measurement.needs_own_start or is_forks_fault):
            runner.is_warm = False
            trial = run("again, in a fresh interpreter")
    if trial.status == "diverged" and trial.step_ms:  # an audit has switched a path off, and its refusal says so
        trial.status = "ok"
    return trial


@contextlib.contextmanager
def _telling_phases(path: Path) -> Iterator[None]:
    def follow() -> None:
        told, is_over = 0, False
        while not is_over:
            is_over = ended.wait(POLL_S)
            with contextlib.suppress(OSError):
                for phase in path.read_text().splitlines()[told:]:
                    say(f"  {phase}")
                    told += 1

    path.unlink(missing_ok=True)
    ended = threading.Event()
    (follower := threading.Thread(target=follow, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        follower.join()


def _findings(trial: Trial) -> Iterator[str]:
    split, step_ms = trial.time_split or {}, trial.step_ms or 0.0
    if split.get("data", 0) > NOTABLE * step_ms:
        yield "It waits for data. More DataLoader workers, or less work in the dataset, would help most."
    elif trial.measurement.on_cuda and split.get("host", 0) > NOTABLE * step_ms:
        yield "The GPU waits for the host. CUDA graphs, fewer syncs such as .item(), or a larger batch would help most."
    if limit := explanation.speedup_limit(trial, trial):
        yield f"If the GPU never waited, its own work would allow {limit:.2f}x this speed."
    yield from (f"While it ran: {note}" for note in explanation.other_notes(trial))
    yield from explanation.device_caveat(trial.measurement.device)


def _lines(found: dict[str, Any], recipe: Recipe | None) -> Iterator[str]:
    script, split = found["script"], found["time_split"]
    if found["ran_as_is"]:
        yield f"{script} ran as it is, {f'with {recipe.summary()}' if recipe else 'unconverted'}."
    elif recipe:
        yield f"{script} ran as `autohalf convert` would rewrite it for {recipe.summary()}. No file was changed."
    yield f"\nA step takes {found['step_ms']:.1f} ms on {found['device']}{':' if split else '.'}"
    places = {"gpu": "GPU busy", "host": "waiting for the host", "data": "waiting for data"}
    for place, name in (places if found["speedup_limit"] else {"host": "computing", "data": places["data"]}).items():
        if split:
            yield f"  {name:<21}{split[place]:7.1f} ms {split[place] / found['step_ms']:5.0%}"
    yield "\nFast paths:"
    yield from as_lines(found["fast_paths"])
    yield ""
    yield from found["findings"]
    yield f"The script's output is in {found['output']}."
