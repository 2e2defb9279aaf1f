"""`autohalf tune` and `autohalf report`."""

import contextlib
import os
import time
from pathlib import Path
from typing import Any

from ..common.errors import CommandError, UnusableInput
from ..convert.conversion import Conversion, Converter
from ..convert.output.diffs import readable_diff, unified_diff
from ..convert.output.terminal import say, show_diff
from ..runtime.core.activity import Event
from ..tuning.candidates.effects import counted
from ..tuning.candidates.intervals import speedup, speedup_interval
from ..tuning.candidates.trials import Trial
from ..tuning.report import explanation
from ..tuning.report.display import LiveProgress, new_console, show, trial_table
from ..tuning.report.page import page
from ..tuning.request import Request
from ..tuning.search.budget import Budget, OutOfTime
from ..tuning.search.compiled_code import hand_over
from ..tuning.search.dispatch import Dispatch
from ..tuning.search.finals import Finals
from ..tuning.search.runner import TrialRunner
from ..tuning.search.study import Study
from ..tuning.storage import record
from ..tuning.storage.database import Database, SharedLedger
from ..tuning.storage.ledger import Ledger
from ..tuning.storage.store import FORMAT_VERSION, Store, write_json
from .target import require_runnable

_IN_JSON = (
    "speedup", "speedup_range", "speedup_over_stock", "speedup_limit", "payback_steps", "device", "reference",
    "contributions", "fast_paths", "findings", "trials",
)  # fmt: skip


def tune(
    converter: Converter, request: Request, protection: str | None = None, budget: Budget | None = None
) -> tuple[Conversion, dict[str, Any]]:
    """The winner's changes, and the fields that `--json` adds."""
    protection = require_runnable(converter, request, protection)
    if request.storage and request.fresh:
        raise UnusableInput("a shared study is never thrown away; --study-name starts another")
    database = Database(request.storage) if request.storage else None
    progress = LiveProgress(console := new_console())
    with Store() as store:
        runner = TrialRunner(converter, request, protection, store.folder, store.cache)
        with progress.bar, contextlib.closing(runner.head_starts):
            runner.budget = budget or runner.budget
            try:
                study = Study(runner, store, progress)
            except OutOfTime:
                raise CommandError("the time budget ended before the original was measured") from None
            _search(study, database)
            try:
                best = (finals := Finals(study)).winner()
            except CommandError:
                console.print(trial_table([trial.as_dict() for trial in study.trials], 0, None))
                raise
            if hand_over(finals.compiled_code(best), runner):
                study.remarks.append("Its compiled code is now in torch's own cache, so your run starts sooner.")
        study.remarks += [_about_float8(best)] if request.base.float8 else []
        conversion = runner.conversion(best.candidate)
        found = _record(study, best) | {"verified": finals.verified, "diff": readable_diff(conversion.changes)}
        (store.folder / "best.diff").write_bytes(unified_diff(conversion.changes))
        write_json(store.folder / record.NAME, found)
    show(console, found)
    say(f"Each trial's output is in {os.path.relpath(store.folder)}. `autohalf report` makes a page of this study.")
    return conversion, {name: found[name] for name in _IN_JSON} | {"best": best.as_dict()}


def _about_float8(best: Trial) -> str:
    if counted(best.measurement, Event.FLOAT8):
        return (
            "This CHANGES THE ARITHMETIC: large layers multiply in float8, as you asked. Only the first steps' losses "
            "were compared, and those cannot show its effect on a long run; --verify-steps compares more."
        )
    return (
        "You asked for float8, but the winner ran without it. `autohalf explain --float8` says what stands in its way."
    )


def _search(study: Study, database: Database | None) -> None:
    request, store = study.request, study.store
    if study.resume() and (kept := store.kept()):
        study.remarks.append(f"Resumed {os.path.relpath(store.folder)} after {len(kept)} trials; --fresh starts anew.")
    ledger: Ledger
    if database:
        ledger = SharedLedger(database, request.study_name, study.identity, store, request.trials)
        study.remarks.append(f"The trials are shared as {ledger.name} in {database.shown}.")
    else:
        ledger = Ledger(store, request.trials)
    dispatch = None
    with contextlib.closing(ledger), contextlib.suppress(OutOfTime):
        (dispatch := Dispatch(study, ledger)).run()
    count = sum(trial.number > 0 for trial in study.trials)
    if dispatch is None or dispatch.is_out_of_time:
        study.remarks.append(f"The time budget allowed {count} of {request.trials} trials; the same command goes on.")
    elif dispatch.is_exhausted:
        recipes = "was only 1 recipe" if count == 1 else f"were only {count} different recipes"
        study.remarks.append(f"There {recipes} to try: {'; '.join(dispatch.why_exhausted())}.")


def _record(study: Study, best: Trial) -> record.Record:
    identity, reference = study.identity, study.reference
    return {
        "format": FORMAT_VERSION,
        "finished": time.strftime("%Y-%m-%d %H:%M"),
        "script": study.runner.converter.project.entry,
        **{name: identity[name] for name in ("args", "sources", "device", "torch")},
        "command": study.request.launch and list(study.request.launch.command),
        "protection": study.runner.protection,
        "trials": [trial.as_dict() for trial in study.trials],
        "reference": study.trials.index(reference),
        "best": study.trials.index(best),
        "speedup": speedup(reference, best),
        "speedup_range": speedup_interval(reference, best),
        "speedup_over_stock": explanation.speedup_over_stock(study.trials, best),
        "speedup_limit": explanation.speedup_limit(reference, best),
        "fast_paths": explanation.fast_paths(study, best),
        "payback_steps": explanation.payback_steps(reference, best),
        "contributions": explanation.contributions(study.trials, best),
        "findings": list(explanation.findings(study, best)),
    }


def report(study: str | None, output: str | None) -> None:
    folder = record.find(study)
    try:
        text = page(found := record.load(folder))
        show(new_console(), found)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        fault = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise CommandError(
            f"{folder / record.NAME} is damaged ({fault}); the same `autohalf tune` command writes it again"
        ) from error
    (path := Path(output) if output else folder / "report.html").write_text(text, "utf-8", "replace")
    diff = folder / "best.diff"
    show_diff(found["diff"], diff.read_bytes() if diff.exists() else found["diff"].encode(errors="replace"))
    say(f"The page is {os.path.relpath(path)}")
