"""A trial run leaves no trace, and is stopped before it does what could not be taken back."""

import collections
import copy
import io
import logging
import os
import random
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autohalf.runtime.python_state.trial_runs import NoTrial, TrialRuns, without_saved_tensors

CALLS = 0


def tried_twice(call):
    """The first run is watched, and the second is taken back by what the first has shown."""
    trials = TrialRuns([call])
    return trials.run(call), trials.run(call)


@pytest.mark.parametrize(
    "draw",
    [
        lambda device: random.random(),
        lambda device: random.gauss(0, 1),
        lambda device: np.random.rand(),
        lambda device: torch.rand(3).tolist(),
        lambda device: F.dropout(torch.ones(64, device=device)).tolist(),
    ],
    ids=["python", "python's gauss", "numpy", "torch", "dropout"],
)
def test_the_global_generators_are_put_back(draw, device):
    draw(device)
    first, second = tried_twice(lambda: draw(device))
    assert first == second == draw(device) != draw(device)


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (lambda device: random.Random(0), lambda own: own.random()),
        (lambda device: np.random.default_rng(0), lambda own: own.random()),
        (lambda device: np.random.RandomState(0), lambda own: own.rand()),
        (torch.Generator, lambda own: torch.rand(3, generator=own, device=own.device).tolist()),
    ],
    ids=["python", "numpy", "numpy's RandomState", "torch"],
)
def test_a_generator_of_the_scripts_own_is_put_back(make, draw, device):
    own = make(device)
    first, second = tried_twice(lambda: draw(own))
    assert first == second == draw(own) != draw(own)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.BatchNorm1d(4),
        lambda: nn.BatchNorm1d(4, momentum=None),
        lambda: nn.InstanceNorm1d(4, track_running_stats=True),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
    ],
    ids=["batch norm", "cumulative batch norm", "instance norm", "spectral norm"],
)
def test_running_statistics_are_put_back(make, device):
    layer, x = make().to(device), torch.randn(8, 4, 4, device=device)
    with torch.no_grad():
        for weight in layer.parameters():
            weight.normal_()
    before = copy.deepcopy(layer.state_dict())
    first, second = tried_twice(lambda: layer(x).tolist())
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
    assert first == second == layer(x).tolist()
    assert any(not torch.equal(value, before[name]) for name, value in layer.state_dict().items())


def test_writes_to_overlapping_views_are_taken_back(device):
    memory = torch.arange(6.0, device=device)

    def write():
        memory[:4].add_(10)
        memory.data[2:].mul_(2)
        torch.neg(memory[:1], out=memory[5:])
        return memory.tolist()

    assert tried_twice(write) == ([10, 11, 24, 26, 8, -10],) * 2
    assert memory.tolist() == [0, 1, 2, 3, 4, 5]


class Counted:
    __slots__ = ("calls",)
    instances = 0


def test_python_state_is_put_back():
    state = types.SimpleNamespace(
        calls=0, gone=1, log=[0], table={"a": 1}, seen={1}, recent=collections.deque([1, 2], 2), array=np.zeros(3)
    )
    counted, in_cell = Counted(), 0
    counted.calls = 0

    def describe():
        return repr((sorted(vars(state).items()), counted.calls, Counted.instances, in_cell, CALLS))

    def change():
        global CALLS
        nonlocal in_cell
        CALLS, in_cell, state.calls, state.added = CALLS + 1, in_cell + 1, state.calls + 1, True
        counted.calls, Counted.instances = counted.calls + 1, Counted.instances + 1
        del state.gone
        state.log.insert(0, 1)
        state.table["b"] = state.table.pop("a")
        state.seen ^= {1, 2}
        state.recent.append(3)
        state.array += 1
        return describe()

    before = describe()
    first, second = tried_twice(change)
    assert first == second != before == describe()


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
def test_the_order_of_a_dict_is_put_back(kind):
    bank = kind(oldest=1, newest=2)

    def replace_oldest():
        bank["incoming"] = bank.pop(next(iter(bank)))

    TrialRuns([replace_oldest]).run(replace_oldest)
    assert list(bank) == ["oldest", "newest"]


def test_an_environment_variable_is_put_back(monkeypatch):
    monkeypatch.setenv("TRIAL_PHASE", "before")

    def change():
        os.environ["TRIAL_PHASE"] += " and after"

    with pytest.raises(NoTrial, match="putenv"):
        tried_twice(change)
    assert os.environ["TRIAL_PHASE"] == "before"


def log_to(stream):
    logger = logging.Logger("training")
    logger.addHandler(logging.StreamHandler(stream))
    logger.warning("loss")


ACTIONS = {
    "print": lambda stream: print("loss"),
    "write to stdout": lambda stream: sys.stdout.write("loss"),
    "write to an open file": lambda stream: stream.write("loss"),
    "log": log_to,
    "open": lambda stream: open("losses.txt", "w").close(),
    "write_text": lambda stream: Path("losses.txt").write_text("loss"),
    "mkdir": lambda stream: os.makedirs("losses"),
    "torch.save": lambda stream: torch.save(torch.ones(1), "losses.pt"),
    "np.save": lambda stream: np.save("losses.npy", np.ones(1)),
    "tofile": lambda stream: np.ones(1).tofile("losses.bin"),
    "seed": lambda stream: torch.manual_seed(1),
}


@pytest.mark.parametrize("action", ACTIONS.values(), ids=ACTIONS)
def test_it_stops_before_acting_on_the_world(action, project, capfd):
    steps, stream, random_state = [], io.StringIO(), torch.get_rng_state()

    def call():
        steps.append("started")
        try:
            action(stream)
        except Exception:  # a script's handler must not swallow the stop
            steps.append("failed")

    with pytest.raises(NoTrial) as stop:
        TrialRuns([call]).run(call)
    assert not stop.value.has_failed and stop.value.where.file == __file__
    assert (steps, stream.getvalue(), tuple(capfd.readouterr()), os.listdir()) == ([], "", ("", ""), [])
    assert torch.equal(torch.get_rng_state(), random_state) and sys.getprofile() is None


def test_it_stops_before_a_backward_pass(device):
    layer = nn.Linear(2, 2).to(device)

    def call():
        layer(torch.ones(2, device=device)).sum().backward()

    with pytest.raises(NoTrial, match="backward pass"):
        TrialRuns([call]).run(call)
    assert layer.weight.grad is None


def test_it_does_not_advance_an_iterator():
    batches = iter([1, 2])
    with pytest.raises(NoTrial, match="cannot be read"):
        tried_twice(lambda: next(batches))
    assert next(batches) == 1


@pytest.mark.parametrize("error", [ValueError, torch.OutOfMemoryError])
def test_a_run_that_fails_is_taken_back_too(error, device):
    steps, total = [], torch.zeros(1, device=device)

    def call():
        steps.append(total.add_(1))
        raise error("half way")

    with pytest.raises(NoTrial) as stop:
        TrialRuns([call]).run(call)
    assert (stop.value.has_failed, stop.value.is_out_of_memory) == (error is ValueError, error is not ValueError)
    assert not steps and total == 0


def test_a_call_that_differentiates_gets_its_activations_after_all(device):
    x = torch.full((1,), 3.0, device=device, requires_grad=True)

    def slope():
        return torch.autograd.grad(x * x, x)[0].item()

    assert without_saved_tensors(TrialRuns([slope]), slope) == 6 and x.grad is None
