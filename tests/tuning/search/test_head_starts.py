"""Runs that start side by side, and are timed one at a time."""

import sys
from pathlib import Path

import pytest

from autohalf.recipe import Recipe
from autohalf.tuning.candidates.trials import Candidate, Trial
from autohalf.tuning.request import Request
from autohalf.tuning.search import room
from autohalf.tuning.search.head_starts import HeadStarts
from helpers import write
from tuning.model import like_original, modelled
from tuning.sandbox.test_sandbox import wait_until
from tuning.scripts import write_loop

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux pauses runs")

# Each run's steps, and the ticks of a detached child of it, go to one real file in their order.
LOGS = """
import time
log, owner = open({path!r}, "a", 1), os.getpid()
if not os.fork():
    os.setsid()
    while True:
        print(owner, "tick", file=log)
        time.sleep(0.002)
"""
BINDS = "import socket; (server := socket.socket(socket.AF_UNIX)).bind({name!r})"


@pytest.fixture
def three_at_once(monkeypatch):
    monkeypatch.setattr(room, "runs_at_once", lambda *_: 3)


def test_nothing_else_runs_while_a_trial_is_timed(three_at_once, with_finals, tune, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    write_loop(before=LOGS.format(path=str(shared / "log")), inside="print(owner, step, file=log)", steps=70)
    done = tune("--trials", "2", "--level", "O1", "--dtype", "bf16", "--allow-write", str(shared))
    assert [trial["status"] in ("ok", "pruned") for trial in done.trials] == [True] * 3
    assert not list(Path(".autohalf").rglob("*beside-others*"))
    lines = [line.split() for line in (shared / "log").read_text().splitlines()]
    owners, has_overlapped = [owner for owner, _ in lines], False
    for owner in dict.fromkeys(owners):
        if steps := [n for n, (who, step) in enumerate(lines) if who == owner and step != "tick" and int(step) >= 8]:
            assert set(owners[steps[0] : steps[-1]]) == {owner}
            has_overlapped |= len(set(owners[owners.index(owner) : steps[0]])) > 1
    assert has_overlapped


def test_a_run_that_fails_beside_others_is_repeated_alone(three_at_once, real_study, tmp_path):
    write_loop(before=BINDS.format(name=f"\0{tmp_path.name}{id(tmp_path)}"))
    study, candidates = real_study(), [Candidate(Recipe(level, "bf16")) for level in ("O1", "O2")]
    study.expect(candidates)
    wait_until(lambda: any(started.job.has_ended(0) for started in study.runner.head_starts._started))
    assert [study.run("", str(number), each).status for number, each in enumerate(candidates, 1)] == ["ok", "ok"]
    (first_try,) = study.store.folder.glob("*beside-others*")
    assert "Address already in use" in first_try.read_text() and not study.runner.head_starts.is_busy


@pytest.mark.gpu
def test_trials_share_a_gpu_as_they_start(with_finals, usual_timing, tune, monkeypatch):
    monkeypatch.setattr(room, "available_cores", lambda: 8)
    write_loop(before="torch.set_default_device('cuda')", steps=2000)
    done = tune("--trials", "3", "--compile", "off")
    assert any("side by side" in finding for finding in done.findings), done.findings
    assert all(trial["step_ms"] for trial in done.trials) and not list(Path(".autohalf").rglob("*beside-others*"))


@pytest.mark.parametrize("holds_a_port", [False, True])
def test_a_port_is_noticed(holds_a_port, runner, tmp_path):
    write_loop(before="import socket; server = socket.create_server(('127.0.0.1', 0))" * holds_a_port, steps=1)
    assert runner().run("0", Candidate(None), survey=str(tmp_path)).measurement.needs_the_machine == holds_a_port


@pytest.mark.parametrize(
    ("seen", "wishes", "expected"),
    [
        ({}, {}, 7),
        ({}, {"one_at_a_time": True}, 1),
        ({"peak_memory": 25e9, "free_memory": 58e9}, {}, "the GPU's memory has no room for two"),
        ({"free_memory": 40e9}, {}, 2),
        ({"needs_the_machine": True}, {}, "the script holds a port or named shared memory"),
        ({}, {"allow_write": ("out",)}, "what they change is not all thrown away"),
    ],
)
def test_how_many_runs_start_at_once(seen, wishes, expected, monkeypatch):
    monkeypatch.setattr(room, "available_cores", lambda: 16)
    monkeypatch.setattr(room, "_available_host_memory", lambda: 120e9)
    sizes = {"peak_memory": 5.6e9, "free_memory": 78e9, "device_memory": 85e9, "host_memory": 3e9}
    original = Trial(Candidate(None), (), "ok", measurement=like_original(**sizes | seen))
    assert room.runs_at_once(original, Request(**wishes), "overlay") == expected


def test_forecasts_change_no_proposal_and_mostly_come_true(study, monkeypatch):
    def outcome(candidate, name):
        foreseen.append(candidate in expected[1:])
        expected[:] = latest
        found = modelled(candidate, name)
        return like_original(step_ms=found.step_ms * (1 if candidate.recipe.compile == "off" else 0.85))

    def expect(self, runs):
        latest[:] = [run.candidate for run, _ in zip(runs, range(4), strict=False)]

    write({"train.py": "import torch\nfor x in loader:\n    loss = model(x.cuda())\n    loss.backward()\n"})
    expected, latest, foreseen = [], [], []
    alone = study(outcome, "--trials", "12")
    monkeypatch.setattr(room, "runs_at_once", lambda *_: 4)
    monkeypatch.setattr(HeadStarts, "expect", expect)
    foreseen.clear()
    ahead = study(outcome, "--trials", "12", "--fresh")
    assert [t["recipe"] for t in ahead.trials if not t["stock"]] == [
        t["recipe"] for t in alone.trials if not t["stock"]
    ]
    assert ahead.trials[-1]["stock"] and sum(foreseen) >= 0.7 * len(foreseen)
