"""Real trials of small scripts."""

from pathlib import Path

import pytest

from autohalf import state_folder
from autohalf.conversion import Converter
from autohalf.recipe import Recipe
from autohalf.tuning.trials import Candidate, TrialRunner
from autohalf.tuning.verdict import divergence
from helpers import write

LOOP = """
import argparse, torch
parser = argparse.ArgumentParser(); parser.add_argument("-n", "--passes", type=int, default=2)
passes = parser.parse_args().passes
class Net(torch.nn.Linear):
    def forward(self, x):
        h = super().forward(x)
        {inside}
        return h
net = Net(8, 8)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
for step in range(40):
    for _ in range(passes):
        loss = net(torch.randn(16, 8)).square().mean()
        loss.backward()
    optimizer.step(); optimizer.zero_grad()
"""
BF16 = Candidate(Recipe(dtype="bf16"))


@pytest.fixture
def runner(project):
    def make(inside):
        write({"engine.py": LOOP.format(inside=inside), "train.py": "import engine\n"})
        return TrialRunner(Converter("train.py"), (), "unenforced", 120, state_folder.new_entry("studies"))

    return make


def test_a_trial_runs_the_converted_source_on_the_originals_batches(runner):
    trials = runner("print(h.dtype)")
    original, converted = trials.run("0", Candidate(None)), trials.run("1", BF16)
    assert "bfloat16" in converted.log.read_text() and "bfloat16" not in original.log.read_text()
    assert "autohalf" not in Path("engine.py").read_text()
    measured = original.measurement
    assert (measured.samples_per_step, measured.flags, len(measured.losses)) == (32, {"--passes": 2}, 20)
    assert divergence(converted.measurement, measured, None) is None


def test_silent_damage_in_16_bits_is_rejected(runner):
    trials = runner("h = (h + h.detach().abs() * 1024) - h.detach().abs() * 1024")
    original, disturbed = trials.run("0", Candidate(None)), trials.run("again", Candidate(None), disturb=True)
    assert "losses" in divergence(trials.run("1", BF16).measurement, original.measurement, disturbed.measurement)


@pytest.mark.parametrize(
    ("failure", "status"),
    [
        ("raise torch.OutOfMemoryError('full')", "out-of-memory"),
        ("1 / 0", "crashed"),
        ("import os; os.abort()", "crashed"),
    ],
)
def test_failures_are_told_apart(failure, status, runner):
    trial = runner(failure).run("1", BF16)
    assert (trial.status, trial.step_ms) == (status, None) and trial.reason


def test_a_script_outside_the_current_folder_with_an_absolute_output_path(protection, project, tmp_path):
    script = LOOP.format(inside="print(h.dtype)").replace("parse_args()", "parse_known_args()[0]")
    write({"../code/train.py": f"import sys\nopen(sys.argv[1][6:], 'w')\n{script}"})
    arguments = (f"--out={tmp_path}/code/result.txt",)
    trial = TrialRunner(
        Converter("../code/train.py"), arguments, protection, 120, state_folder.new_entry("studies")
    ).run("1", BF16)
    assert trial.status == "ok" and "bfloat16" in trial.log.read_text()
    assert [path.name for path in (tmp_path / "code").iterdir()] == ["train.py"]
