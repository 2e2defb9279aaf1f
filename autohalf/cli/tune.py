"""`autohalf tune` and `autohalf report`."""

import contextlib
import os
import time
from pathlib import Path
from typing import Any

from autohalf_rules.analysis.patterns.division import own_process_group

from ..common.errors import CommandError, UnusableInput
from ..convert.conversion import Conversion, Converter
from ..convert.output.diffs import readable_diff, unified_diff
from ..convert.output.terminal import say, show_diff
from ..tuning.candidates.intervals import speedup, speedup_interval
from ..tuning.candidates.trials import Trial
from ..tuning.report import explanation
from ..tuning.report.display import LiveProgress, new_console, show, trial_table
from ..tuning.report.page import page
from ..tuning.request import Request
from ..tuning.sandbox.protection import choose_protection
from ..tuning.search.dispatch import Dispatch
from ..tuning.search.finals import Finals
from ..tuning.search.runner import TrialRunner
from ..tuning.search.study import Study
from ..tuning.storage import record
from ..tuning.storage.database import Database, SharedLedger
from ..tuning.storage.ledger import Ledger
from ..tuning.storage.store import FORMAT_VERSION, Store, write_json

_IN_JSON = ("speedup", "speedup_range", "payback_steps", "device", "reference", "contributions", "findings", "trials")


def tune(converter: Converter, request: Request) -> tuple[Conversion, dict[str, Any]]:
    """The winner's changes, and the fields that `--json` adds."""
    converter.convert(request.base)  # what cannot be converted should fail before anything runs
    if not converter.trains:
        raise CommandError("tune times training steps, and the script has no backward call; use convert for inference")
    for file in converter.project.files.values():
        # The converted text is written over the source, inside the protection.
        if folder := next(filter(file.path.is_relative_to, request.allow_write), None):
            raise UnusableInput(f"--allow-write {folder} would let trials replace {file.name}; name a smaller folder")
    protection = choose_protection(request.protection, converter.project.root, request.allow_unprotected)
    if request.nproc_per_node and not (
        request.base.ddp or converter.analysis.drivers or own_process_group(converter.analysis)
    ):
        raise CommandError("the script runs as one process; `autohalf convert --ddp --write` prepares it for torchrun")
    if request.storage and request.fresh:
        raise UnusableInput("a shared study is never thrown away; --study-name starts another")
    database = Database(request.storage) if request.storage else None
    progress = LiveProgress(console := new_console())
    with Store() as store:
        with progress.bar:
            study = Study(TrialRunner(converter, request, protection, store.folder, store.cache), store, progress)
            _search(study, database)
            try:
                best = (finals := Finals(study)).winner()
            except CommandError:
                console.print(trial_table([trial.as_dict() for trial in study.trials], 0, None))
                raise
        recipe, constants = best.candidate.recipe, dict(best.candidate.batching.constants)
        conversion = converter.convert(recipe, constants) if recipe else Conversion(request.base, [], [])
        found = _record(study, best) | {"verified": finals.verified, "diff": readable_diff(conversion.changes)}
        (store.folder / "best.diff").write_bytes(unified_diff(conversion.changes))
        write_json(store.folder / record.NAME, found)
    show(console, found)
    say(f"Each trial's output is in {os.path.relpath(store.folder)}. `autohalf report` makes a page of this study.")
    return conversion, {name: found[name] for name in _IN_JSON} | {"best": best.as_dict()}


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
    with contextlib.closing(ledger):
        (dispatch := Dispatch(study, ledger)).run()
    if dispatch.is_exhausted:
        study.remarks.append(f"There were only {sum(t.number > 0 for t in study.trials)} different recipes to try.")


def _record(study: Study, best: Trial) -> record.Record:
    identity, reference = study.identity, study.reference
    return {
        "format": FORMAT_VERSION,
        "finished": time.strftime("%Y-%m-%d %H:%M"),
        "script": study.runner.converter.project.entry,
        **{name: identity[name] for name in ("args", "sources", "device", "torch")},
        "protection": study.runner.protection,
        "trials": [trial.as_dict() for trial in study.trials],
        "reference": study.trials.index(reference),
        "best": study.trials.index(best),
        "speedup": speedup(reference, best),
        "speedup_range": speedup_interval(reference, best),
        "payback_steps": explanation.payback_steps(reference, best),
        "contributions": explanation.contributions(study.trials, best),
        "findings": list(explanation.findings(study, best)),
    }


def report(study: str | None, output: str | None) -> None:
    found = record.load(folder := record.find(study))
    show(new_console(), found)
    (path := Path(output) if output else folder / "report.html").write_text(page(found), "utf-8", "replace")
    diff = folder / "best.diff"
    show_diff(found["diff"], diff.read_bytes() if diff.exists() else found["diff"].encode(errors="replace"))
    say(f"The page is {os.path.relpath(path)}")
