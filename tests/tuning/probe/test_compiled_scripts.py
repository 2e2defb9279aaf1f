"""A script that calls torch.compile itself is measured as it runs on its own."""

import re
from pathlib import Path

import pytest

from autohalf.recipe import Recipe
from autohalf.tuning.candidates.trials import Candidate
from helpers import write

SCRIPT = """
import math, torch
from torch import nn
def counting(graph, inputs):
    return lambda *args: runs.append(1) or graph.forward(*args)
runs = []
options = dict(backend=counting, fullgraph=True, dynamic={dynamic})
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(8), nn.Linear(8, 8)
    def forward(self, x):
        h = self.mix(self.norm(x))
        {inside}
        return x + (h @ h.transpose(-1, -2) / math.sqrt(8)).softmax(-1) @ h
class Net(nn.Sequential):
    def forward(self, x):
        return super().forward(x)
net = Net(nn.Conv2d(1, 2, 3, padding=1), nn.BatchNorm2d(2), Block(), Block(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
def loss_of(x):
    return net(x).square().mean()
{compiling}
for step in range(40):
    loss = loss_of(torch.randn(6, 1, 4, 8))
    loss.backward()
    optimizer.step(); optimizer.zero_grad()
    print("graphs", len(runs)); runs.clear()
"""
WAYS = {
    "model": "net = torch.compile(net, **options)",
    "in place": "net.compile(**options)",
    "function": "loss_of = torch.compile(loss_of, **options)",
    "blocks": "net[2].compile(**options); net[3].compile(**options)",
}
O2 = Candidate(Recipe(level="O2", dtype="bf16"))


def write_script(way, *, dynamic=None, inside=""):
    write({"train.py": SCRIPT.format(compiling=WAYS[way], dynamic=dynamic, inside=inside)})


def graphs_a_step(trial):
    return set(map(int, re.findall(r"^graphs (\d+)", trial.log.read_text(), re.MULTILINE)))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.slow
def test_its_graphs_stay_whole_and_its_model_is_still_seen(way, real_study):
    write_script(way)
    started = real_study()
    original, trial = started.reference, started.try_out(1, O2, {})
    assert trial.status in ("ok", "pruned"), trial.reason
    assert graphs_a_step(original) == graphs_a_step(trial) == {2 if way == "blocks" else 1}
    found = original.measurement
    assert (found.batch_size, found.has_convolutions, found.has_batch_statistics) == (6, True, True)
    assert found.last_layer.endswith("4") and any(name.endswith("2.mix.weight") for name in found.gradients)
    assert found.losses[0] != started.baseline.disturbed.losses[0] == pytest.approx(found.losses[0], rel=0.05)


@pytest.mark.slow
def test_sizes_may_be_symbolic(real_study):
    write_script("function", dynamic=True)
    assert graphs_a_step(real_study().reference) == {1}


@pytest.mark.parametrize("way", ["model", "function"])
@pytest.mark.slow
def test_a_diagnosis_sees_its_ops(way, real_study):
    write_script(way, inside="h = (h + h.detach().abs() * 1024) - h.detach().abs() * 1024")
    started = real_study()
    trial = started.try_out(1, O2, {})
    assert trial.status == "diverged" and "train.py:13: sub in " in trial.reason
    entries = tuple(entry for fault in trial.faults for entry in fault["entries"])
    assert started.run("", "2", Candidate(Recipe(level="O2", dtype="bf16", black_list=entries))).status == "ok"


@pytest.mark.slow
def test_a_model_that_is_compiled_whole_is_traced_once(runner):
    write_script("model")
    script = (
        Path("train.py").read_text().replace("    return lambda *args", "    print('traced')\n    return lambda *args")
    )
    write({"train.py": script})
    assert runner().run("0", Candidate(None)).log.read_text().count("traced") == 1
