"""How a user steers `tune`: the launch command, pinned settings and the time budget. And `explain`."""

import json
import sys
from pathlib import Path

import pytest

from autohalf import cli
from autohalf.recipe import Recipe
from autohalf.tuning.candidates.trials import Candidate
from helpers import write
from tuning.model import modelled
from tuning.scripts import LOOP, write_loop

SHORT = ("--trials", "1", "--run-steps", "1", "--dtype", "bf16", "--level", "O1")


def tune_command(capfd, *command):
    status = cli.main(["tune", "--json", "--allow-unprotected", *SHORT, "--", *command])
    out, err = capfd.readouterr()
    return status, json.loads(out or "{}"), err


@pytest.mark.slow
def test_a_shell_script_is_followed_to_the_training_script(tune, capfd):
    write_loop("src/fit.py", before="assert passes == 2 and os.environ['STAGE'] == 'fit' and os.path.exists('made')")
    write({"prepare.py": "open('made', 'w').close()\n"})
    write({"run.sh": f"set -e\n{sys.executable} prepare.py\nSTAGE=fit {sys.executable} src/fit.py -n 2\n"})
    status, done, err = tune_command(capfd, "bash", "run.sh")
    assert status == 0, err
    original, converted = done["trials"]
    assert converted["losses"] == pytest.approx(original["losses"], rel=0.02) != []
    assert converted["losses"] != original["losses"] and not Path("made").exists()


def test_a_command_that_trains_nothing_gets_a_clear_error(tune, capfd):
    status, _, err = tune_command(capfd, "bash", "-c", "echo nothing")
    assert status != 0 and "train" in err and "Traceback" not in err


@pytest.mark.slow
def test_training_is_followed_into_spawned_processes(real_study):
    body = LOOP.format(before="", inside="", steps=40).strip().replace("\n", "\n    ")
    guard = 'if __name__ == "__main__":\n    mp.spawn(train, nprocs=1)\n'
    write({"train.py": f"import torch.multiprocessing as mp\ndef train(rank):\n    {body}\n{guard}"})
    trial = real_study().runner.run("converted", Candidate(Recipe(dtype="bf16")))
    assert trial.status == "ok" and trial.step_ms and trial.measurement.runtime_dtype == "bf16"


def test_pinned_settings_hold_in_every_trial_of_ours(tune):
    write_loop()
    done = tune("--trials", "3", "--run-steps", "1", "--level", "O2", "--kernels", "torch")
    ours = [trial["recipe"] for trial in done.trials[1:] if not trial["summary"].startswith("stock")]
    assert ours and {(recipe["level"], recipe["kernels"]) for recipe in ours} == {("O2", "torch")}


def test_a_time_budget_ends_the_search_with_a_winner_that_was_timed_again(study, monkeypatch):
    clock = [0.0]

    def ten_seconds_each(candidate, name):
        clock[0] += 10
        return modelled(candidate, name)

    monkeypatch.setattr("autohalf.tuning.search.budget.monotonic", lambda: clock[0])
    done = study(ten_seconds_each, "--time-budget", "75")
    assert 1 < len(done.trials) <= 9 and done.speedup > 1 and len(done.best["timings_ms"]) > 1
    assert any("The time budget allowed" in finding for finding in done.findings)


@pytest.mark.parametrize("is_converted", [False, True])
def test_explain_names_each_fast_path_and_the_line_that_rules_one_out(is_converted, tune, capfd):
    write_loop()
    settings = ["--dtype", "bf16", "--level", "O2", "--graphs"]
    if is_converted:
        assert cli.main(["convert", "train.py", "--write", *settings]) == 0
    before = Path("train.py").read_text()
    capfd.readouterr()
    assert cli.main(["explain", "train.py", "--json", "--allow-unprotected", *([] if is_converted else settings)]) == 0
    found = json.loads(capfd.readouterr().out)
    assert found["converted"] == found["ran_as_is"] == is_converted and Path("train.py").read_text() == before
    assert sum(found["time_split"].values()) == pytest.approx(found["step_ms"])
    paths = {path["name"]: path for path in found["fast_paths"]}
    states = [paths[name]["state"] for name in ("mixed precision", "CUDA graphs", "torch.compile")]
    assert states == ["active", "refused", "off"]
    (reason,) = (reason for reason in paths["CUDA graphs"]["reasons"] if reason["cause"].startswith("Sequential"))
    assert reason["file"] == "train.py" and "net(x)" in before.splitlines()[reason["line"] - 1] and reason["remedy"]
