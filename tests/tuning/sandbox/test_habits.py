"""The projects in habits/ are awkward to run many times. Tuning must leave no trace of having done so."""

import contextlib
import json
import os
import re
import shutil
from pathlib import Path

import pytest

from autohalf.tuning.sandbox.preloaded import Launcher
from helpers import ROOT

HABITS = sorted(path.parent for path in (ROOT / "tests" / "habits").glob("*/expect.json"))
ABOUT_TIMING = "short_epochs_unseeded"
WRITE_LATE = ("wipes_run_folder", "sibling_outputs")


def snapshot(root):
    paths = (path for path in root.rglob("*") if ".autohalf" not in path.parts)
    return {path: path.read_bytes() if path.is_file() else None for path in paths}


def running_trials():
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            found += [int(entry.name)] if b"TUNED_BY=%d\0" % os.getpid() in (entry / "environ").read_bytes() else []
    return set(found) - {launcher.process.pid for launcher in Launcher.running}


@pytest.mark.slow
@pytest.mark.parametrize("habit", HABITS, ids=lambda habit: habit.name)
def test_habit(habit, protection, tmp_path, project, tune, request):
    expected = json.loads((habit / "expect.json").read_text())
    if protection != "unenforced" and expected["exit"] != [0]:
        pytest.skip("how a failure is reported does not depend on the protection")
    if protection != "unenforced" and habit.name == ABOUT_TIMING:
        pytest.skip("it is slow, and about timing and not about files")
    if habit.name in (ABOUT_TIMING, *WRITE_LATE):
        request.getfixturevalue("usual_timing")
    shutil.copytree(habit, project, dirs_exist_ok=True, ignore=shutil.ignore_patterns("_outputs", "__pycache__"))
    if (habit / "_outputs").exists():
        shutil.copytree(habit / "_outputs", tmp_path / "outputs")
    before = snapshot(tmp_path)
    timeout = "3" if habit.name == "waits_for_data" else "120"
    options = ["--trials", "1", "--trial-timeout", timeout, "--protection", protection]
    done = tune(*options, "--", *expected["args"], status=None)

    assert snapshot(tmp_path) == before and not running_trials()
    assert done.status in expected["exit"] and re.search(expected.get("stderr", ""), done.stderr), done.stderr
    if expected["exit"] == [0]:
        assert [trial["status"] in ("ok", "pruned") and trial["step_ms"] > 0 for trial in done.trials] == [True, True]
