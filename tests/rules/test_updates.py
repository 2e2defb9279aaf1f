"""Which lines move into `run_update`, and which functions get a decorator. Each script prints what it did before."""

import re
import textwrap
from pathlib import Path

import pytest

from autohalf.cli import main
from helpers import convert, run, with_graphs, write

HEAD = """\
import copy, random
import torch
from torch import nn
torch.manual_seed(0), random.seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 8), nn.Linear(8, 3)
    def forward(self, x):
        return self.second(self.first(x).tanh())
one, other = Net().to(device), Net().to(device)
slow, total, log = copy.deepcopy(one), 0.0, []
for_one, for_other = torch.optim.SGD(one.parameters(), 0.1), torch.optim.RMSprop(other.parameters())
"""
FIRST = "loss = one(x).square().mean()\nfor_one.zero_grad()\nloss.backward()\nfor_one.step()\n"
SECOND = (
    "second = (other(x) - one(x).detach()).abs().mean()\nsecond.backward()\nfor_other.step()\nfor_other.zero_grad()\n"
)
SOFT_UPDATE = "for theirs, ours in zip(slow.parameters(), one.parameters()):\n    theirs.data.lerp_(ours.data, 0.1)\n"
NORM = """\
def norm_of(model):
    total = 0.0
    for weight in model.parameters():
        if weight.grad is not None:
            total += weight.grad.data.norm(2).item() ** {}
    return total ** 0.5
"""
TIMM_NORM = """\
def norm_of(parameters, norm_type=2.0):
    parameters = [p for p in parameters if p.grad is not None]
    if len(parameters) == 0:
        return torch.tensor(0.)
    return torch.norm(torch.stack([torch.norm(p.grad.detach(), norm_type) for p in parameters]), norm_type)
"""


def indented(text):
    return textwrap.indent(text, "    ")


def converted(step, above="", **settings):
    """The converted text and the events of its run."""
    body = indented(f"x = torch.randn(5, 3).to(device)\n{step}")
    end = "print(total, *map(float, log), *(net(x).sum().item() for net in (one, other, slow)))\n"
    write({"train.py": (original := f"{HEAD}{above}for step in range(12):\n{body}{end}")})
    expected = run(counting=False).stdout
    settings = {"level": "O0", "graphs": True, "whole_step": True} | settings
    convert(**settings)
    text, outcome = Path("train.py").read_text(), run(prepare=[with_graphs], counting=False)
    assert list(map(float, outcome.stdout.split())) == pytest.approx(list(map(float, expected.split())), abs=1e-4)
    convert(**settings)
    assert Path("train.py").read_text() == text
    main(["undo", "train.py", "--write"])
    assert Path("train.py").read_text() == original
    return text, outcome.report["events"]


@pytest.mark.parametrize(
    "step, functions, replays",
    [
        (FIRST + "value = loss.item()\n" + SECOND + "total += value\n", 1, 7),
        (FIRST + "with torch.no_grad():\n" + indented(SOFT_UPDATE), 1, 7),
        (FIRST + "total += loss.item()\n" + SECOND, 2, 14),
        (FIRST + "log.append(loss.item())\nif step % 2:\n" + indented(SECOND + SOFT_UPDATE), 2, 8),
        (FIRST + "x = x * random.random()\n" + SECOND, 2, 14),
        (FIRST, 0, 0),
    ],
    ids=["two passes", "soft update", "running total", "every other step", "draw in Python", "one pass"],
)
def test_what_moves(step, functions, replays, project):
    text, events = converted(step)
    assert (text.count("def run_update"), events.get("whole updates replayed", 0)) == (functions, replays)


@pytest.mark.parametrize(
    "step, kept_outside",
    [
        (FIRST + "if step > 99:\n    unset.add_(1)\n" + SECOND + "unset = x\n", "unset"),
        (FIRST + SOFT_UPDATE + "total += ours.sum().item()\n", "ours"),
    ],
    ids=["a name that may be unbound", "a loop's variable that is read later"],
)
def test_what_stays_in_place(step, kept_outside, project):
    functions = re.findall(r"def run_update.*?return", converted(step)[0], re.DOTALL)
    assert not any(kept_outside in function for function in functions)


def test_a_function_that_updates_weights_gets_graphs_without_whole_step(project):
    text, events = converted(
        FIRST + "follow(slow, one)\n", "def follow(slow, one):\n" + indented(SOFT_UPDATE), whole_step=False
    )
    assert "@autohalf.graphed\ndef follow" in text and events["whole updates replayed"] == 7


@pytest.mark.parametrize("hook, captures", [("", 1), ("one.register_forward_hook(lambda *_: 1 / 0)\n", 2)])
def test_a_direct_call_of_forward_counts_as_the_models_unless_it_has_hooks(hook, captures, project):
    step = FIRST.replace("one(x)", "one.forward(x)") + ("if step == 11:\n    handle.remove()\n" if hook else "")
    text, events = converted(step, hook and f"handle = {hook}", whole_step=False)
    assert "autohalf.whole_model(one.forward)(x)" in text and events["CUDA graphs captured"] == captures


@pytest.mark.parametrize(
    "function, argument, is_fused",
    [
        (NORM.format(2), "one", True),
        (NORM.format(1), "one", False),
        (NORM.format(2).replace("model.parameters", "model.second.parameters"), "one", False),
        (NORM.format(2).replace("total ** 0.5", "max(total ** 0.5, 1e-9)"), "one", False),
        (TIMM_NORM, "one.parameters()", True),
        (TIMM_NORM, "one.parameters(), 1.0", False),
        (TIMM_NORM.replace("is not None", "is not None and p.grad.max() < 0.3"), "one.parameters()", False),
    ],
    ids=["loop", "another sum", "a part", "a lower bound", "stack", "another norm", "a test of values"],
)
def test_a_scripts_own_gradient_norm(function, argument, is_fused, project):
    _, events = converted(
        FIRST.replace("for_one.step", f"log.append(norm_of({argument}))\nfor_one.step"), function, kernels="autohalf"
    )
    assert bool(events.get("gradient norms in one launch")) == is_fused


def test_an_average_that_counts_its_updates_gets_its_loop_merged(project):
    average = """
class Average:
    def __init__(self):
        self.updates = 0

    @torch.no_grad()
    def follow(self, slow, one):
        self.updates += 1
        decay = min(0.99, self.updates / (9 + self.updates))
        for theirs, ours in zip(slow.parameters(), one.parameters()):
            theirs.mul_(decay).add_(ours.detach(), alpha=1 - decay)

average = Average()
"""
    text, events = converted(
        FIRST + "average.follow(slow, one)\naverage.follow(slow, one)\n", average, whole_step=False
    )
    assert "@autohalf.graphed\n    def follow" in text and events["loops over weights merged"]


LOSS_UNDER_ACCELERATE = """
from accelerate import Accelerator
class Objective:
    def loss(self, model, x):
        return (model(x) - x).square().mean()
class Scaled(Objective):
    def loss(self, model, x):
        {}
        return 2 * super().loss(model, x)
def make():
    return Scaled()
accelerator, objective = Accelerator(), make()
one, for_one = accelerator.prepare(one, for_one)
for step in range(12):
    loss = objective.loss(one, torch.randn(5, 3).to(device))
    accelerator.backward(loss)
    for_one.step()
"""


@pytest.mark.parametrize("line, decorated", [("x = x + 1", 1), ("print(x)", 0)])
def test_a_loss_function_under_accelerate_gets_graphs(line, decorated, project):
    write({"train.py": HEAD + LOSS_UNDER_ACCELERATE.format(line)})
    convert(graphs=True)
    text = Path("train.py").read_text()
    assert text.count("graphed") == text.count("Scaled(Objective):\n    @autohalf.graphed") == decorated
