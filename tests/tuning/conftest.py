import functools
from pathlib import Path

import pytest

from autohalf.common.errors import CommandError
from autohalf.convert.conversion import Converter
from autohalf.tuning.probe.watcher import FEWEST_TIMED
from autohalf.tuning.request import Request
from autohalf.tuning.sandbox.protection import choose_protection
from autohalf.tuning.search import finals
from autohalf.tuning.search import runner as runners
from autohalf.tuning.search.finals import MOST_ROUNDS, MOST_TRIED
from autohalf.tuning.search.runner import TrialRunner
from autohalf.tuning.search.study import Study
from autohalf.tuning.storage.store import Store
from helpers import write
from tuning.model import SCRIPT, runner_of


@functools.cache
def _chosen(kind, folder):
    return choose_protection(kind, Path(folder), allow_unprotected=True)


@pytest.fixture
def tune(tune, monkeypatch, tmp_path_factory):
    """Shorter still: each protection is tried once, the fewest steps are timed, and there are no finals."""
    monkeypatch.setattr(
        "autohalf.cli.target.choose_protection", lambda kind, *_: _chosen(kind, tmp_path_factory.getbasetemp())
    )
    monkeypatch.setattr(runners, "Plan", functools.partial(runners.Plan, timed_steps=FEWEST_TIMED))
    monkeypatch.setattr(finals, "MOST_TRIED", 0)
    return tune


@pytest.fixture
def with_finals(tune, monkeypatch):
    monkeypatch.setattr(finals, "MOST_TRIED", MOST_TRIED)


@pytest.fixture
def usual_timing(tune, monkeypatch):
    monkeypatch.setattr(runners, "Plan", functools.partial(runners.Plan, timed_steps=None))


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
def study(tune, with_finals, monkeypatch):
    """Tunes with `outcome(candidate, name)` in place of real trials."""
    write({"train.py": SCRIPT})
    monkeypatch.setattr("autohalf.tuning.search.finals.MOST_ROUNDS", MOST_ROUNDS)

    def run(outcome, *options, **more):
        monkeypatch.setattr("autohalf.cli.tune.TrialRunner", runner_of(outcome, runs := []))
        done = tune("--protection", "unenforced", *options, **more)
        done.runs = runs
        return done

    return run


@pytest.fixture
def store(tune):
    with Store() as store:
        yield store


@pytest.fixture
def runner(store):
    """For runs that need no comparison with the original."""

    def make(script="train.py", protection="unenforced", **wishes):
        return TrialRunner(Converter(script), Request(**wishes), protection, store.folder, store.cache)

    return make


@pytest.fixture
def real_study(runner, store):
    """Starts a study, whose trials the test then runs itself."""
    return lambda *args, **wishes: Study(runner(*args, **wishes), store, lambda *_: None)
