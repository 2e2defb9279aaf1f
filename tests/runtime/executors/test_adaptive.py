"""A model without a CUDA graph is timed in each form. The tests set the clock, so that each form wins in turn."""

import collections
import copy
import types

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import autohalf
from autohalf.runtime.core.state import runtime
from autohalf.runtime.core.thread_state import thread
from autohalf.runtime.executors import adaptive
from helpers import events, notes

pytestmark = pytest.mark.usefixtures("graph_device", "reference_kernels")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS = 45


def layers():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))


class Branching(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.head = inner, nn.Linear(8, 8)

    def forward(self, x):
        h = self.inner(x)
        return self.head(h / max(1.0, h.abs().max().item()))


class Checkpointing(Branching):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def nested():
    return Branching(nn.Sequential(layers(), Branching(layers())))


@pytest.fixture
def train(monkeypatch):
    monkeypatch.setattr(adaptive, "WINDOW", 4)
    monkeypatch.setattr(adaptive, "FP32_MEMORY", 0)  # the GPU may be shared

    def train(make, seconds, **recipe):
        """`seconds` are what a step takes in each form. Returns the losses, and the form of each step."""
        now, forms, losses = 0.0, [], []
        monkeypatch.setattr(adaptive, "synchronised_clock", lambda: now)
        autohalf.reset()
        if seconds:
            autohalf.configure(**{"dtype": "bf16", "graphs": True, "adapt": True} | recipe)
        torch.manual_seed(0)
        model = make().to(DEVICE)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        if isinstance(model, Branching):
            model.head.register_forward_hook(lambda *_: setattr(optimizer, "form", form_now()))
        for _ in range(STEPS):
            optimizer.form, x = "graph", torch.randn(16, 8).to(DEVICE)
            with autohalf.autocast():
                loss = (model(x) - x).square().mean()
            forms.append(optimizer.form)
            optimizer.zero_grad()
            autohalf.backward(loss)
            optimizer.step()
            losses.append(loss.item())
            now += seconds.get(forms[-1], 1)
        return losses, forms

    return train


def form_now():
    return "whole" if thread.mode else "parts" if thread.parts else "written"


@pytest.mark.parametrize(
    ("seconds", "winner", "told"),
    [
        ({"whole": 1.3, "written": 1.0, "parts": 0.5}, "parts", "Branching runs with CUDA graphs for its parts"),
        ({"whole": 1.3, "written": 1.0, "parts": 1.1}, "written", "1000.0 ms as written, against 1300.0 ms"),
        ({"whole": 1.0, "written": 1.01, "parts": 1.0}, "written", "as written"),
        ({"whole": 1.0, "written": 3.0, "parts": 1.2}, "whole", "it waits for the GPU"),
    ],
)
def test_the_fastest_form_goes_on(seconds, winner, told, train):
    expected, _ = train(nested, {})
    losses, forms = train(nested, seconds)
    assert losses == pytest.approx(expected, rel=0.01)
    assert set(forms) == set(seconds) and set(forms[-10:]) == {winner} and told in notes()
    assert (events()["CUDA graphs captured"], bool(events()["models run in parts"])) == (2, winner == "parts")


def test_parts_that_lose_give_their_graphs_up(train):
    model = nested()
    train(lambda: model, {"parts": 2})
    assert [state.module() for state in runtime.models.values()] == [model]


def test_a_hopeless_form_gets_one_turn(train):
    assert train(nested, {"written": 3})[1].count("written") == adaptive.WINDOW


def test_a_model_with_a_graph_is_not_timed(train):
    train(layers, {"graph": 1})
    assert events()["CUDA graph replays"] == STEPS - 5 and not notes()


@pytest.mark.parametrize(
    ("make", "recipe", "tried"),
    [
        (nested, {"adapt": False}, {"whole"}),
        (nested, {"graphs": False}, {"whole", "written"}),
        (nested, {"dtype": "fp16"}, {"whole", "written"}),
        (nested, {"black_list": ["module:head"]}, {"whole", "written"}),
        (lambda: Checkpointing(layers()), {}, {"whole", "written"}),
        (lambda: Branching(nn.Linear(8, 8)), {}, {"whole", "written"}),
    ],
)
def test_only_forms_that_can_train_the_same_are_tried(make, recipe, tried, train):
    expected, _ = train(make, {})
    losses, forms = train(make, {"whole": 2}, **recipe)
    assert set(forms) == tried and losses == pytest.approx(expected, rel=0.01)


def test_fp32_is_not_tried_without_the_memory_for_it(train, monkeypatch):
    monkeypatch.setattr(adaptive, "FP32_MEMORY", 2)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 1 << 40)
    assert set(train(nested, {"whole": 2})[1]) == {"whole"}


def run_steps(model, step, winner, monkeypatch):
    monkeypatch.setattr(adaptive, "WINDOW", 4)
    monkeypatch.setattr(adaptive, "FP32_MEMORY", 0)
    monkeypatch.setattr(adaptive, "SHORTEST_TURN_S", 0)
    monkeypatch.setattr(adaptive.Race, "_winner", lambda race: winner)
    autohalf.configure(dtype="bf16", graphs=True, adapt=True)
    for number in range(STEPS):
        with autohalf.autocast():
            result = step(model.to(DEVICE), torch.randn(16, 8).to(DEVICE), number)
        autohalf.backward(result.square().mean())


OTHER_FORMS = pytest.mark.parametrize("winner", [adaptive.Form.AS_WRITTEN, adaptive.Form.PARTS])


@OTHER_FORMS
@pytest.mark.parametrize("first_rollout", [0, 38])
def test_a_part_that_the_script_calls_too_gives_the_same_numbers_in_both(first_rollout, winner, monkeypatch):
    def step(model, x, number):
        with torch.no_grad():
            alone = model.inner(x) if number >= first_rollout else None
        with model.inner.register_forward_hook(lambda *seen: inside.append(seen[-1].float())):
            result = model(x)
        assert alone is None or torch.equal(alone, inside[-1])
        return result

    inside = []
    run_steps(Branching(layers()), step, winner, monkeypatch)


@OTHER_FORMS
def test_an_old_policy_gives_the_same_numbers(winner, monkeypatch):
    def step(model, x, number):
        with torch.no_grad():
            expected = old.to(DEVICE)(x)
        assert torch.equal(result := model(x), expected)
        return result

    run_steps(copy.deepcopy(old := nested()), step, winner, monkeypatch)


class Tapping(nn.Sequential):
    def forward(self, x, context):
        context.tap = self[0](x)
        self.queue.append(context.tap.detach())
        return self[2](self[1](context.tap))


@OTHER_FORMS
def test_what_is_left_on_an_argument_or_in_a_deque_is_fp32_in_every_form(winner, monkeypatch):
    class Tapped(Branching):
        def forward(self, x, context):
            h = self.inner(x, context) + self.side(context.tap) + self.side(self.inner.queue[0])
            return h / max(1.0, h.abs().max().item())

    def step(model, x, number):
        result = model(x, context := types.SimpleNamespace())
        assert context.tap.dtype == model.inner.queue[-1].dtype == torch.float32
        return result

    model = Tapped(Tapping(*layers()))
    model.side, model.inner.queue = nn.Linear(16, 8), collections.deque(maxlen=3)
    run_steps(model, step, winner, monkeypatch)


@OTHER_FORMS
def test_checkpointing_may_start_late(winner, monkeypatch):
    class Late(Branching):
        def forward(self, x, is_late):
            return super().forward(checkpoint(self.head, x, use_reentrant=False) if is_late else x)

    def step(model, x, number):
        return checkpoint(model, x, False, use_reentrant=False) if number == 43 else model(x, number > 40)

    run_steps(model := Late(layers()), step, winner, monkeypatch)
    assert all(weight.grad.isfinite().all() for weight in model.parameters()) and "Late" in notes()
