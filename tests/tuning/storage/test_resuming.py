import functools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from autohalf.tuning.storage.store import Store
from helpers import user_environment, write
from tuning.model import modelled
from tuning.sandbox.test_sandbox import is_running, wait_until
from tuning.scripts import write_loop


def studies():
    return sorted(Path(".autohalf/studies").iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)])
def test_an_interrupted_study_leaves_no_process_and_resumes(number, tmp_path, tune):
    (signals := tmp_path / "signals").mkdir()
    (signals / "hang").touch()
    hang = f"open('{signals}/pid', 'w').write(str(os.getpid())); __import__('time').sleep(300)"
    write_loop(inside=f"if h.dtype != torch.float32 and os.path.exists('{signals}/hang'): {hang}")
    options = ["--trials", "3", "--dtype", "fp16", "--allow-write", str(signals)]
    command = [sys.executable, "-m", "autohalf", "tune", "train.py", "--allow-unprotected", *options]
    tuner = subprocess.Popen(
        command, env=user_environment(), stderr=subprocess.PIPE, preexec_fn=lambda: signal.signal(2, signal.SIG_DFL)
    )
    wait_until(lambda: (signals / "pid").exists() and (signals / "pid").read_text())
    tuner.send_signal(number)
    assert b"Traceback" not in tuner.communicate()[1]
    wait_until(lambda: not is_running(int((signals / "pid").read_text())))

    (signals / "hang").unlink()
    done = tune(*options)
    finished = 0 if done.device != "cpu" else 1  # on a CPU, the first trial is in fp32
    assert len(done.trials) == 4 and len(studies()) == 1 and not os.listdir(".autohalf/caches")
    assert ("trial 1 of 3" not in done.stderr) == bool(finished) and "trial 2 of 3" in done.stderr


def test_a_torn_write_costs_only_its_own_trial(tune):
    write_loop()
    first = tune("--trials", "2")
    for path in (studies()[0] / "2" / "trial.json", studies()[0] / "study.json"):
        path.write_bytes(path.read_bytes()[:100])
    again = tune("--trials", "2")
    assert "trial 1 of" not in again.stderr and "trial 2 of" in again.stderr and len(studies()) == 1
    assert [trial["recipe"] for trial in again.trials] == [trial["recipe"] for trial in first.trials]


@pytest.mark.parametrize("change", ["script", "arguments", "configuration", "torch", "device", "held", "fresh"])
def test_a_change_starts_a_new_study(change, tune, study):
    if change != "configuration":  # only a real run shows which files it reads
        tune = functools.partial(study, modelled)
    write({"settings.json": "1"})
    write_loop(before="open('settings.json').read()")
    tune("--trials", "1")
    options = {"arguments": ["--", "--other"], "fresh": ["--fresh"]}.get(change, [])
    if change in ("script", "configuration"):
        with open("train.py" if change == "script" else "settings.json", "a") as file:
            file.write("\n")
    elif change in ("torch", "device"):
        stated = json.loads((path := studies()[0] / "identity.json").read_text())
        stated["identity"][change] = "another"
        path.write_text(json.dumps(stated))
    with Store() as other_tune:
        assert change != "held" or other_tune.take_up(studies()[0])
        assert "trial 1 of 1" in tune("--trials", "1", *options).stderr
    assert len([folder for folder in studies() if (folder / "study.json").exists()]) == 2
