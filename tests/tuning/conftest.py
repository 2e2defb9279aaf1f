import functools
from pathlib import Path

import pytest

from autohalf.conversion import Converter
from autohalf.errors import CommandError
from autohalf.tuning.finals import MOST_ROUNDS
from autohalf.tuning.request import Request
from autohalf.tuning.runner import TrialRunner
from autohalf.tuning.sandbox.protection import choose_protection
from autohalf.tuning.store import Store
from autohalf.tuning.study import Study
from helpers import write
from tuning.model import SCRIPT, runner_of


@functools.cache
def _unavailable(kind, folder):
    try:
        choose_protection(kind, Path(folder), allow_unprotected=False)
    except CommandError as error:
        return str(error)
    return None


@pytest.fixture(params=["overlay", "copy", "unenforced"])
def protection(request, tmp_path_factory):
    if request.param != "unenforced" and (reason := _unavailable(request.param, tmp_path_factory.getbasetemp())):
        pytest.skip(reason)
    return request.param


@pytest.fixture
def enforced(protection):
    if protection == "unenforced":
        pytest.skip("nothing holds other programs back")
    return protection


@pytest.fixture
def study(tune, monkeypatch):
    """Tunes with `outcome(candidate, name)` in place of real trials."""
    write({"train.py": SCRIPT})
    monkeypatch.setattr("autohalf.tuning.finals.MOST_ROUNDS", MOST_ROUNDS)

    def run(outcome, *options, **more):
        monkeypatch.setattr("autohalf.tuning.command.TrialRunner", runner_of(outcome, runs := []))
        done = tune("--protection", "unenforced", *options, **more)
        done.runs = runs
        return done

    return run


@pytest.fixture
def real_study(tune):
    """Starts a study, whose trials the test then runs itself."""
    with Store() as store:

        def start(script="train.py", protection="unenforced", **wishes):
            runner = TrialRunner(Converter(script), Request(**wishes), protection, store.folder, store.cache)
            return Study(runner, store, lambda *_: None)

        yield start
