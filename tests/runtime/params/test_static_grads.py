"""Kernel tables that are kept for static buffers still follow whatever the script moves between two steps."""

import weakref

import pytest
import torch
from torch import nn

import autohalf
from autohalf.runtime.core.state import runtime
from autohalf.runtime.params import grad_store, static_grads
from autohalf_kernels import triton_runs_on
from autohalf_kernels.tables import TensorTable


def moves_a_weight(weights, optimizer):
    weights[0].data = weights[0].data + 1


def moves_a_moment(weights, optimizer):
    moment = optimizer.state[weights[1]]["exp_avg"]
    moment.data = moment + 1


def sets_a_gradient(weights, optimizer):
    weights[0].grad = torch.ones_like(weights[0])


def drops_a_gradient(weights, optimizer):
    weights[1].grad = None


def reverses_a_group(weights, optimizer):
    optimizer.param_groups[0]["params"].reverse()


def train(device, *, in_buffers, turns, change=None):
    """`turns` says which of two sets of buffers each step finds its gradients in."""
    autohalf.configure(level="O2", kernels="autohalf", graphs=True)
    torch.manual_seed(0)
    weights = [nn.Parameter(torch.randn(size).to(device)) for size in (4, 7)]
    sets = [[torch.empty_like(weights[0], dtype=torch.bfloat16), torch.empty_like(weights[1])] for _ in range(2)]
    static_grads.declare([*sets[0], *sets[1]])
    optimizer, norms = torch.optim.AdamW(weights, lr=0.1), []
    clip = autohalf.clip_grad_norm_ if in_buffers else nn.utils.clip_grad_norm_
    if in_buffers:
        autohalf.fuse(optimizer)
    for step, turn in enumerate(turns):
        grads = [buffer.copy_(torch.randn(buffer.shape)) for buffer in sets[turn]]
        if in_buffers:
            grad_store.accumulate(weights, runtime.weight_states(weights), grads)
        else:
            weights[0].grad, weights[1].grad = (grad.float().clone() for grad in grads)
        if change and step == 1:
            change(weights, optimizer)
        norms.append(clip(weights, 0.5))
        optimizer.step()
        optimizer.zero_grad()
    return weights, norms


@pytest.mark.parametrize(
    "change", [None, moves_a_weight, moves_a_moment, sets_a_gradient, drops_a_gradient, reverses_a_group]
)
def test_same_as_torch(change, device):
    turns = [0, 0, 0] if change else [0, 1, 0]
    torch.testing.assert_close(*(train(device, in_buffers=way, turns=turns, change=change) for way in (True, False)))


def test_tables_are_filled_once(device, monkeypatch):
    if not triton_runs_on(torch.empty(0, device=device).device):
        pytest.skip("needs Triton")
    filled, refresh = [], TensorTable.refresh
    monkeypatch.setattr(TensorTable, "refresh", lambda table, *args: (filled.append(table), refresh(table, *args)))
    train(device, in_buffers=True, turns=[0, 0])
    assert len(filled) == 4  # clipping's and Adam's, for each dtype


def test_only_declared_buffers_are_recognised_and_none_is_kept_alive():
    buffer, other = torch.ones(1), torch.ones(1)
    static_grads.declare([buffer])
    remembered, reference = static_grads.Remembered([buffer]), weakref.ref(buffer)
    assert remembered.are([buffer]) and not remembered.are([other]) and not remembered.are([buffer, other])
    assert not static_grads.Remembered([buffer, other]).are([buffer, other])
    del buffer
    assert reference() is None
