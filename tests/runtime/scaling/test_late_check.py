"""A replayed fp16 step does not wait for its overflow check, and the script sees all that it sees with the wait."""

import copy
import gc
import math
import weakref

import pytest
import torch
from torch import nn

import autohalf
from autohalf.runtime.params.open_check import OpenCheck
from helpers import events

STEPS, UNCHECKED = 16, "fp16 steps without a wait"
SPOILED = {9: "gradient", 12: "batch"}  # after the capture


class Loop:
    def __init__(self, device, kind=torch.optim.AdamW):
        self.model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 8)).to(device)
        self.heat = nn.Parameter(torch.ones(4, device=device))
        groups = [{"params": self.model[:2].parameters()}, {"params": [*self.model[3].parameters(), self.heat]}]
        self.optimizer = autohalf.fuse(kind(groups, lr=1e-2, eps=1e-3))

    def backward(self, x, step):
        with autohalf.autocast():
            result = self.model(x * math.inf if SPOILED.get(step) == "batch" else x)
        # The loss keeps its size, and its gradient does not.
        result = result + (1e7 if SPOILED.get(step) == "gradient" else 0.0) * (result - result.detach())
        autohalf.backward(result.sin().mean() + 2)

    def clip(self):
        return autohalf.clip_grad_norm_(self.model.parameters(), 0.05)


def clips(loop):
    norm = loop.clip()
    loop.optimizer.step()
    return norm


def clips_a_part(loop):
    norms = autohalf.clip_grad_norm_(loop.model[3].parameters(), 0.01), loop.clip()
    loop.optimizer.step()
    return norms


def has_a_gradient_from_elsewhere(loop):
    loop.heat.grad = torch.ones_like(loop.heat)
    loop.optimizer.step()


def saves_at_each_step(loop):
    loop.optimizer.step()
    return copy.deepcopy(loop.optimizer.state_dict()["state"])


def copies_the_optimizer(loop):
    loop.optimizer.step()
    return copy.deepcopy(loop.optimizer).state_dict()["state"]


def reads_gradients_afterwards(loop):
    loop.optimizer.step()
    return loop.model[0].weight.grad.clone()


def reads_gradients_first(loop):
    seen = loop.model[0].weight.grad.clone()
    return seen, clips(loop)


def reads_gradients_in_a_hook(loop):
    with loop.optimizer.register_step_pre_hook(lambda *_: [weight.grad for weight in loop.model.parameters()] and None):
        loop.optimizer.step()


def train(device, update, kind=torch.optim.AdamW):
    torch.manual_seed(0)
    autohalf.reset()
    autohalf.configure(dtype="fp16", graphs=True, audit=False)
    loop, seen = Loop(device, kind), []
    for step in range(STEPS):
        loop.optimizer.zero_grad()
        loop.backward(torch.randn(32, 8).to(device), step)
        seen.append([update(loop), copy.deepcopy(loop.model.state_dict())])
    return [seen, loop.optimizer.state_dict()["state"], loop.heat], events()


@pytest.mark.parametrize(
    ("update", "kind", "waits"),
    [
        (clips, torch.optim.AdamW, False),
        (clips_a_part, torch.optim.Adam, False),
        (has_a_gradient_from_elsewhere, torch.optim.AdamW, False),
        (saves_at_each_step, torch.optim.AdamW, False),
        (copies_the_optimizer, torch.optim.AdamW, False),
        (reads_gradients_afterwards, torch.optim.AdamW, False),
        (reads_gradients_first, torch.optim.AdamW, True),
        (reads_gradients_in_a_hook, torch.optim.AdamW, True),
        (clips, torch.optim.RMSprop, True),
    ],
)
def test_the_same_as_with_a_wait(update, kind, waits, graph_device, monkeypatch):
    found, counts = train(graph_device, update, kind)
    monkeypatch.setattr("autohalf.runtime.scaling.late_check.fresh_weights", lambda way: None)
    expected, usual = train(graph_device, update, kind)
    torch.testing.assert_close(found, expected, equal_nan=True)
    assert counts["skipped steps"] == usual["skipped steps"] == counts["overflows"] == len(SPOILED)
    assert counts["CUDA graph replays"] > 8 and not usual[UNCHECKED]
    assert not counts[UNCHECKED] if waits else counts[UNCHECKED] >= counts["CUDA graph replays"] - 5


def test_the_check_is_read_only_at_the_next_backward_pass(graph_device, monkeypatch):
    autohalf.configure(dtype="fp16", graphs=True, audit=False)
    loop, order, settle = Loop(graph_device), [], OpenCheck.settle
    monkeypatch.setattr(OpenCheck, "settle", lambda check: order.append("read") or settle(check))
    for _ in range(9):
        order.append("backward")
        loop.backward(torch.randn(32, 8).to(graph_device), 0)
        order.append("update")
        clips(loop)
        loop.optimizer.zero_grad()
    assert order[-6:] == ["backward", "read", "update"] * 2
    moment, loop = weakref.ref(loop.optimizer.state[loop.model[0].weight]["exp_avg"]), None
    gc.collect()
    assert moment() is None
    autohalf.reset()
    assert not hasattr(torch.optim.Adam, "state") and not hasattr(torch.optim.AdamW, "state")


@pytest.mark.gpu
def test_a_steady_step_never_synchronizes():
    autohalf.configure(dtype="fp16", graphs=True, audit=False)
    loop, x = Loop("cuda"), torch.randn(32, 8, device="cuda")
    try:
        for step in range(12):
            torch.cuda.set_sync_debug_mode("error" if step > 8 else "default")  # it lets the wait for an event pass
            loop.backward(x, 0)
            clips(loop)
            loop.optimizer.zero_grad()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert events()[UNCHECKED] >= 3
