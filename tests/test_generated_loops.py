"""Training scripts made of a kind of state, a side effect, a schedule and a recipe, each beside its original."""

import runpy
import textwrap
from pathlib import Path
from typing import NamedTuple

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

import autohalf
from helpers import convert, events, notes

EXAMPLES, STEPS = 5, 20


class State(NamedTuple):
    """A gain that the forward pass reads and the loop sets to `value`."""

    read: str
    write: str
    at_top: str = ""
    in_init: str = ""
    lies_on_the_gpu: bool = False


class Effect(NamedTuple):
    in_forward: str = ""
    in_loop: str = ""
    can_be_replayed: bool = True


CLOSURE = """
def make_gain():
    gain = 1.0
    def get():
        return gain
    def put(value):
        nonlocal gain
        gain = value
    return get, put
get_gain, put_gain = make_gain()
"""
SLOTS = """
class Options:
    __slots__ = ("gain",)
options = Options()
options.gain = 1.0
"""
STATES = {
    "attribute": State("self.gain", "model.gain = value", in_init="self.gain = 1.0"),
    "dict": State("config['k150']", "config['k150'] = value", "config = {f'k{n}': 1.0 for n in range(300)}"),
    "slots": State("self.options.gain", "options.gain = value", SLOTS, "self.options = options"),
    "global": State("GAIN", "GAIN = value", "GAIN = 1.0"),
    "closure": State("get_gain()", "put_gain(value)", CLOSURE),
    "class attribute": State("Defaults.gain", "Defaults.gain = value", "class Defaults:\n    gain = 1.0"),
    "host tensor": State("gain", "gain.data.fill_(value)", "gain = torch.tensor(1.0)"),
    "buffer": State("self.gain", "model.gain.fill_(value)", "", "self.register_buffer('gain', torch.ones(1))", True),
    "NumPy array": State("float(gains[1])", "gains[1] = value", "gains = np.ones(3)"),
}
EFFECTS = {
    "none": Effect(),
    "loss left on the module": Effect("self.penalty = h.square().mean()", "loss = loss + model.penalty"),
    "list that is drained": Effect(
        "penalties.append(h.square().mean())", "while penalties:\n    loss = loss + penalties.pop()"
    ),
    "counter": Effect("self.calls += 1", can_be_replayed=False),
    "buffer updated in place": Effect("self.level.mul_(0.8).add_(h.detach().abs().mean())"),
}
CHANGES = {"once": "step == 11", "never": "step < 0", "every few steps": "step % 4 == 3", "every step": "step >= 0"}
EVALUATIONS = {
    "none": "",
    "without gradients": "model.eval()\nwith torch.no_grad():\n    figures.append(model(x).abs().mean().item())\nmodel.train()",
    "with gradients": "model.eval()\nfigures.append(model(x).abs().mean().item())\nmodel.train()",
}
# Each with the relative error that its arithmetic allows. A gain that is missed makes far more.
RECIPES = {
    "O0": ({"level": "O0"}, 1e-4),
    "O1 bf16": ({"level": "O1", "dtype": "bf16"}, 2e-2),
    "O2 fp16": ({"level": "O2", "dtype": "fp16"}, 5e-3),
    "O3 bf16": ({"level": "O3", "dtype": "bf16", "kernels": "autohalf"}, 2e-2),
}

SCRIPT = """
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
penalties, figures = [], []
{at_top}

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.calls = nn.Linear(8, 16), nn.Linear(16, 4), 0
        self.register_buffer("level", torch.zeros(1))
{in_init}

    def forward(self, x):
        h = torch.tanh(self.first(x))
{in_forward}
        return self.last(h) * {read}

model = Net().to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-3)
for step in range({steps}):
    if {changes}:
        value = 2.0 + step % 3
{write}
    x = torch.randn(32, 8).to(device)
    y = 0.3 * x[:, :4]
    prediction = model(x)
    loss = F.mse_loss(prediction, y)
{in_loop}
    loss.backward()
    if (step + 1) % {accumulation} == 0:
        optimizer.step()
        optimizer.zero_grad()
    figures.append(loss.item())
    if step % 7 == 6:
{evaluation}
        penalties.clear()
    figures.append(model.level.item())
"""


class Loop(NamedTuple):
    state: str
    effect: str
    changes: str
    evaluation: str
    accumulation: int
    recipe: str

    def source(self):
        state, effect = STATES[self.state], EFFECTS[self.effect]
        nested = {"in_init": state.in_init, "write": state.write, "in_forward": effect.in_forward}
        nested["evaluation"] = EVALUATIONS[self.evaluation]
        return SCRIPT.format(
            **{name: textwrap.indent(lines, 8 * " ") for name, lines in nested.items()},
            in_loop=textwrap.indent(effect.in_loop, 4 * " "),
            at_top=state.at_top,
            read=state.read,
            changes=CHANGES[self.changes],
            accumulation=self.accumulation,
            steps=STEPS,
        )

    def has_to_replay(self):
        is_steady = self.changes in ("never", "once") or STATES[self.state].lies_on_the_gpu
        return is_steady and EFFECTS[self.effect].can_be_replayed


def loops(state):
    effect, changes, evaluation, recipe = (st.sampled_from(list(of)) for of in (EFFECTS, CHANGES, EVALUATIONS, RECIPES))
    return st.builds(Loop, st.just(state), effect, changes, evaluation, st.integers(1, 3), recipe)


def outcome():
    autohalf.reset()
    names = runpy.run_path("train.py", run_name="__main__")
    model = names["model"]
    weights = torch.cat([weight.detach().flatten() for weight in model.parameters()])
    return torch.tensor(list(map(float, names["figures"]))), weights, model.calls


def replays_of_checked(loop):
    recipe, tolerance = RECIPES[loop.recipe]
    Path("train.py").write_text(loop.source())
    figures, weights, calls = outcome()
    convert(**recipe, graphs=True, whole_step=True)
    found_figures, found_weights, found_calls = outcome()
    torch.testing.assert_close(found_figures, figures, rtol=tolerance, atol=0)
    assert (found_weights - weights).norm() <= tolerance * weights.norm()
    assert found_calls == calls
    assert not autohalf.report()["audit"], "the checks of state have let something through"
    assert events()["CUDA graph replays"] or not loop.has_to_replay(), notes()
    return events()["CUDA graph replays"]


@pytest.mark.parametrize("state", STATES)
def test_a_generated_loop_trains_as_its_original(state, project, graph_device):
    replays = []

    @hypothesis.seed(list(STATES).index(state))
    @hypothesis.settings(max_examples=EXAMPLES, phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink])
    @hypothesis.given(loops(state))
    def check(loop):
        replays.append(replays_of_checked(loop))

    check()
    assert sum(replays) >= STEPS // 2
