"""`study.json`: all that `tune` shows, so that `report` can show it again."""

import time
from pathlib import Path
from typing import Any

from ...common import state_folder
from ...common.errors import CommandError, UnusableInput
from ...recipe import Recipe
from .store import FORMAT_VERSION, read_json

Record = dict[str, Any]
NAME = "study.json"
_ADDED_IN_FORMAT_3: Record = {"fast_paths": [], "speedup_over_stock": None, "speedup_limit": None, "command": None}


def find(given: str | None) -> Path:
    """The folder of the named study, or of the one that finished last."""
    studies = Path(state_folder.NAME, "studies")
    if given:
        path = next((path for path in (Path(given), studies / given) if path.exists()), None)
        if path is None:
            raise UnusableInput(f"there is no study {given}")
        return path.parent if path.is_file() else path
    finished = [path for path in studies.glob(f"*/{NAME}") if (read_json(path) or {}).get("trials")]
    if not finished:
        raise CommandError(f"there is no finished study in {studies}; run `autohalf tune` first")
    return max(finished, key=lambda path: path.stat().st_mtime).parent


def load(folder: Path) -> Record:
    record = read_json(folder / NAME)
    if record is None:
        raise CommandError(f"{folder} holds no finished study; the same `autohalf tune` command resumes it")
    if "format" not in record:
        raise KeyError("format")
    if record.get("format") not in (1, 2, FORMAT_VERSION):
        raise CommandError(f"{folder / NAME} has format {record.get('format')!r}, which needs a newer autohalf")
    record = _from_format_1(record, folder) if record["format"] == 1 else record
    return record if record["format"] == FORMAT_VERSION else _ADDED_IN_FORMAT_3 | record


def _from_format_1(record: Record, folder: Path) -> Record:
    trials, best = record["trials"], record["best"]
    for trial in trials:
        summary = Recipe.from_dict(trial["recipe"]).summary() if trial["recipe"] else "original"
        added = {"summary": " ".join([summary, *trial["args"][len(record["args"]) :]]), "batch_factor": 1}
        trial.update({"losses": [], "faults": [], "time_split": None, "startup_s": 0.0, **added, **trial})
    diff = folder / "best.diff"
    return record | {
        "finished": time.strftime("%Y-%m-%d %H:%M", time.localtime((folder / NAME).stat().st_mtime)),
        "reference": 0,
        "speedup": best is not None and trials[0]["step_ms"] / trials[best]["step_ms"] or None,
        "speedup_range": None,
        "contributions": [],
        "verified": None,
        "findings": [],
        "diff": diff.read_text(errors="replace") if diff.exists() else "",
    }
