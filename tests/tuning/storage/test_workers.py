"""Trials under torchrun, side by side, and shared through a database."""

import collections
import contextlib
import glob
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import optuna
import pytest

from autohalf.tuning.storage import database
from helpers import convert, user_environment, write
from tuning.model import SCRIPT, like_original, modelled
from tuning.sandbox.test_habits import running_trials
from tuning.sandbox.test_sandbox import wait_until
from tuning.scripts import write_loop

LOADED = """
import os, time, torch
from torch.utils.data import DataLoader
net = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
for x in DataLoader(torch.randn(1600, 8), batch_size=16, shuffle=True):
    loss = net(x).square().mean()
    loss.backward(); optimizer.step(); optimizer.zero_grad()
    torch.save(net.state_dict(), "best.pt")
    if os.environ["RANK"] == "1" and "dtype" in os.environ["AUTOHALF_RECIPE"]:
        raise ValueError("one rank fails")
"""


@pytest.mark.slow
def test_trials_under_torchrun(tune, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    write({"train.py": LOADED, "best.pt": "mine"})
    assert "convert --ddp" in tune("--nproc-per-node", "2", status=1).stderr
    convert(level="O0", ddp=True)
    done = tune("--nproc-per-node", "2", "--trials", "2", "--run-steps", "1")
    original, sound, failed = done.trials
    assert original["samples_per_second"] == pytest.approx(16_000 / original["step_ms"])
    assert sound["recipe"]["ddp"] and sound["step_ms"] and len(sound["rank_memory"]) == 2 and all(sound["rank_memory"])
    assert (failed["status"], failed["reason"]) == ("crashed", "rank 1: ValueError: one rank fails")
    assert Path("best.pt").read_text() == "mine" and not running_trials()


@pytest.mark.slow
def test_ranks_that_run_out_of_memory_are_sharded(tune, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    failure = """    if "fsdp" not in os.environ["AUTOHALF_RECIPE"]:\n        raise torch.OutOfMemoryError("out of memory")\n"""
    write({"train.py": LOADED[: LOADED.index("    if os.environ")] + failure})
    convert(level="O0", ddp=True)
    # Without finals there is no winner, so the table tells.
    lines = tune("--nproc-per-node", "2", "--trials", "1", "--run-steps", "1", status=1).stderr.splitlines()
    assert lines[0].startswith("the original: out-of-memory")
    assert any(line.startswith("trial 1 of 1") and "fsdp" in line and line.endswith("ok") for line in lines)


def test_each_card_takes_trials(tune, project, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    write_loop(before="print('card', os.environ['CUDA_VISIBLE_DEVICES'])")
    done = tune("--gpus", "7,9", "--trials", "3", "--run-steps", "1")
    cards = {path.read_text().split()[1] for path in project.glob(".autohalf/studies/*/[1-3]/output.txt")}
    assert cards == {"7", "9"} and len({trial["summary"] for trial in done.trials}) == 4


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(database, "RETRY_PAUSES_S", (0.0,))


def test_a_second_worker_adds_to_the_first_and_another_source_is_refused(study, tmp_path):
    storage = ("--storage", f"sqlite:///{tmp_path}/shared.db")
    first = study(modelled, "--trials", "3", *storage)
    shutil.rmtree(".autohalf")
    second = study(modelled, "--trials", "5", *storage)
    assert [name for name in second.runs if name.isdecimal()] == ["0", "4", "5"]
    assert [trial["summary"] for trial in second.trials[:4]] == [trial["summary"] for trial in first.trials]
    write({"train.py": SCRIPT + "\n"})
    assert "differs from the study" in (refusal := study(modelled, *storage, status=1).stderr) and "sources" in refusal


def test_other_hardware_is_refused(study, tmp_path, monkeypatch):
    storage = ("--storage", f"sqlite:///{tmp_path}/shared.db", "--trials", "1")
    study(modelled, *storage)
    monkeypatch.setattr("tuning.model.ORIGINAL", like_original(device="another GPU"))
    assert "in: device" in study(modelled, *storage, status=1).stderr


def test_a_database_that_goes_away_loses_no_finished_trial(study, tmp_path, quick_retries, monkeypatch):
    storage = ("--storage", f"sqlite:///{tmp_path}/shared.db", "--trials", "3")

    def gone(*args, **kwargs):
        raise optuna.exceptions.StorageInternalError("the connection is closed")

    with monkeypatch.context() as broken:

        def outcome(candidate, name):
            if name == "2":
                broken.setattr(optuna.storages.RDBStorage, "set_trial_user_attr", gone)
            return modelled(candidate, name)

        assert "the connection is closed. Finished trials are kept" in study(outcome, *storage, status=1).stderr
    again = study(modelled, *storage)
    assert [name for name in again.runs if name.isdecimal()] == ["0", "3"] and len(again.trials) == 4


@pytest.mark.parametrize(
    ("url", "status"),
    [
        ("postgresql://me:s3cret@127.0.0.1:{port}/db", 1),
        ("postgresql://me@127.0.0.1:{port}/db?password=s3cret", 1),
        ("postgresql://me:a@s3cret@127.0.0.1:{port}/db", 2),
        ("postgresql://me:s3cret@127.0.0.1:no/db", 2),
        ("nothing://me:s3cret@127.0.0.1:{port}/db", 1),
    ],
)
def test_an_unusable_database_is_named_without_its_password(url, status, study, quick_retries):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        done = study(modelled, "--storage", url.format(port=closed.getsockname()[1]), status=status)
    assert "s3cret" not in done.stderr and ("--storage" in done.stderr or "127.0.0.1" in done.stderr)


@pytest.fixture
def postgresql():
    found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    if not found:
        pytest.skip("PostgreSQL is not installed, so sharing a study through it is not tested")
    user = {"user": "nobody"} if os.geteuid() == 0 else {}  # it refuses to run as root
    with tempfile.TemporaryDirectory() as folder, socket.socket() as free:
        os.chmod(folder, 0o777)
        Path(folder, "password").write_text("s3cret")
        setup = ["-D", f"{folder}/data", "-U", "me", "-A", "password", "--pwfile", f"{folder}/password", "--no-sync"]
        subprocess.run([found, *setup], check=True, capture_output=True, cwd=folder, **user)
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
        free.close()
        options = ["-D", f"{folder}/data", "-h", "127.0.0.1", "-p", str(port), "-k", folder, "-F"]
        with subprocess.Popen([Path(found).resolve().with_name("postgres"), *options], cwd=folder, **user) as server:
            status = Path(folder, "data", "postmaster.pid")
            try:
                wait_until(lambda: status.exists() and "ready" in status.read_text())
                yield f"postgresql://me:s3cret@127.0.0.1:{port}/postgres"
            finally:
                server.send_signal(2)


WORKER = """
import sys
from autohalf import cli
from autohalf.tuning.search import finals
from autohalf.tuning.storage import database
database.HEARTBEAT_S, database.SILENT_S, finals.MOST_TRIED = 0.5, 8.0, 0
sys.exit(cli.main(sys.argv[1:]))
"""
REPORTS = """
if "AUTOHALF_RECIPE" in os.environ and os.environ["WORKER"] == "0":
    open(os.environ["SIGNALS"] + "/hangs", "w").write(os.environ["AUTOHALF_RECIPE"]); __import__("time").sleep(300)
while "AUTOHALF_RECIPE" in os.environ and not os.path.exists(os.environ["SIGNALS"] + "/hangs"):
    __import__("time").sleep(0.1)
"""


@pytest.mark.slow
def test_three_workers_finish_a_study_although_one_is_killed(postgresql, tmp_path, monkeypatch):
    (signals := tmp_path / "signals").mkdir()
    options = ["--trials", "6", "--json", "--allow-unprotected", "--allow-write", signals, "--storage", postgresql]
    workers = []
    with contextlib.ExitStack() as stack:
        for number in range(3):
            (folder := tmp_path / f"machine{number}").mkdir()
            monkeypatch.chdir(folder)
            write_loop(before=REPORTS)
            environment = user_environment(WORKER=str(number), SIGNALS=str(signals), CUDA_VISIBLE_DEVICES="")
            command = [sys.executable, "-c", WORKER, "tune", "train.py", *options]
            workers.append(
                subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
            )
            stack.callback(workers[-1].kill)
        wait_until(lambda: (signals / "hangs").exists() and (signals / "hangs").read_text(), seconds=200)
        workers[0].kill()
        outputs = [worker.communicate(timeout=300) for worker in workers]

    assert [worker.returncode for worker in workers[1:]] == [0, 0], outputs
    first, second = ([(t["recipe"], t["timings_ms"]) for t in json.loads(out)["trials"][1:]] for out, _ in outputs[1:])
    assert first == second and len(first) == 6 and all(timings for _, timings in first)
    lost = json.loads((signals / "hangs").read_text())
    assert any(lost.items() <= recipe.items() for recipe, _ in first)
    runs = [
        json.loads(path.read_text())["candidate"] for path in tmp_path.glob("machine*/.autohalf/studies/*/*/trial.json")
    ]
    assert sorted(collections.Counter(map(json.dumps, runs)).values()) == [1] * 6
    stored = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(b"s3cret" in data for data in stored) and "s3cret" not in str(outputs)
