"""However a loop treats its gradients after a replay, it gets what it gets without graphs."""

import copy

import pytest
import torch
from torch import nn

import autohalf
from autohalf.runtime.params import grad_store, static_grads
from helpers import events

LATE = 9  # a step after the capture


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Tanh())
        self.head, self.spare = nn.Linear(16, 8), nn.Linear(16, 8)
        self.heat = nn.Parameter(torch.ones(()))  # never stored

    def forward(self, x):
        return self.head(self.body(x)) * self.heat.exp()


class Loop:
    def __init__(self, device):
        self.model, self.other = Net().to(device), Net().to(device)
        self.optimizer, self.others = self.adam(self.model), self.adam(self.other)

    def adam(self, *parts):
        return autohalf.fuse(torch.optim.AdamW([{"params": part.parameters()} for part in parts], lr=1e-2, eps=1e-3))

    def loss(self, x, model=None):
        with autohalf.autocast():
            return (model or self.model)(x).sin().mean()

    def update(self):
        norm = autohalf.clip_grad_norm_(self.model.parameters(), 0.05)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm


def never_zeroes(loop, x, step):
    autohalf.backward(loop.loss(x))
    loop.optimizer.step()


def zeroes_between_forward_and_backward(loop, x, step):
    loss = loop.loss(x)
    loop.model.zero_grad()
    autohalf.backward(loss)
    loop.optimizer.step()


def zeroes_one_part(loop, x, step):
    autohalf.backward(loop.loss(x))
    loop.model.head.zero_grad()
    return loop.update()


def clips_twice_and_one_part(loop, x, step):
    autohalf.backward(loop.loss(x))
    part = loop.model.head if step % 2 else loop.model
    return autohalf.clip_grad_norm_(part.parameters(), 0.1), loop.update()


def reads_and_edits_clipped_gradients(loop, x, step):
    autohalf.backward(loop.loss(x))
    autohalf.clip_grad_norm_(loop.model.parameters(), 0.05)
    kept = loop.model.head.weight.grad.mul_(3) if step % 3 == 0 else None
    if step == LATE + 1:
        loop.model.head.bias.grad = None
    loop.optimizer.step()
    loop.optimizer.zero_grad()
    return kept


def steps_twice(loop, x, step):
    autohalf.backward(loop.loss(x))
    loop.optimizer.step()
    return loop.update()


def has_two_optimizers(loop, x, step):
    if not step:
        loop.optimizer, loop.others = loop.adam(loop.model.body), loop.adam(loop.model.head)
    autohalf.backward(loop.loss(x))
    loop.others.step()
    norm = loop.update()
    loop.model.zero_grad()
    return norm


def is_a_gan(loop, x, step):
    with autohalf.autocast():
        fake = loop.model(x)
    loop.others.zero_grad()
    autohalf.backward(-loop.loss(fake.detach(), loop.other))
    loop.others.step()
    autohalf.backward(loop.loss(fake, loop.other))
    return loop.update()


def calls_backward_itself(loop, x, step):
    loop.loss(x).backward()
    return loop.update()


def asks_late_for_gradients(loop, x, step):
    found = torch.autograd.grad(loop.loss(x), loop.model.head.weight) if step == LATE else None
    autohalf.backward(loop.loss(x))
    return found, loop.update()


def asks_for_the_inputs_gradient(loop, x, step):
    found = torch.autograd.grad(loop.loss(x.requires_grad_()), x)
    autohalf.backward(loop.loss(x))
    return found, x.grad, loop.update()


def adds_a_hook_late(loop, x, step):
    loss = loop.loss(x)
    if step == LATE:
        loop.model.head.weight.register_hook(torch.neg)
        loop.model.heat.register_hook(torch.neg)
    autohalf.backward(loss)
    return loop.update()


def adds_a_penalty_late(loop, x, step):
    loss = loop.loss(x)
    autohalf.backward(loss + loop.model.head.weight.square().sum() if step == LATE else loss)
    return loop.update()


def freezes_late(loop, x, step):
    loop.model.head.requires_grad_(step < LATE)
    autohalf.backward(loop.loss(x))
    return loop.update()


def edits_the_optimizer(loop, x, step):
    state, weight = loop.optimizer.state, loop.model.head.weight
    autohalf.backward(loop.loss(x))
    if step == LATE:
        state[weight]["exp_avg"] = torch.ones_like(state[weight]["exp_avg"])
    elif step == LATE + 1:
        state[weight]["step"].zero_()
    elif step == LATE + 2:
        del state[weight]
    elif step == LATE + 3:
        loop.optimizer.load_state_dict(copy.deepcopy(loop.optimizer.state_dict()))
    elif step == LATE + 4:
        loop.optimizer.add_param_group({"params": [loop.optimizer.param_groups[0]["params"].pop(1)], "lr": 0.1})
    return loop.update()


@pytest.mark.parametrize("level", ["O2", "O3"])
@pytest.mark.parametrize(
    "habit",
    [
        never_zeroes, zeroes_between_forward_and_backward, zeroes_one_part, clips_twice_and_one_part,
        reads_and_edits_clipped_gradients, steps_twice, has_two_optimizers, is_a_gan, calls_backward_itself,
        asks_late_for_gradients, asks_for_the_inputs_gradient, adds_a_hook_late, adds_a_penalty_late, freezes_late,
        edits_the_optimizer,
    ],
)  # fmt: skip
def test_same_as_without_graphs(habit, level, graph_device):
    outcomes = []
    for graphs in (False, True):
        autohalf.configure(level=level if graphs else "O2", dtype="bf16", kernels="autohalf", graphs=graphs)
        torch.manual_seed(0)
        loop = Loop(graph_device)
        seen = [habit(loop, torch.randn(6, 8).to(graph_device), step) for step in range(LATE + 8)]
        states = [optimizer.state_dict()["state"] for optimizer in (loop.optimizer, loop.others)]
        outcomes.append((seen, loop.model.state_dict(), loop.other.state_dict(), states))
    torch.testing.assert_close(outcomes[1], outcomes[0], rtol=1e-4, atol=1e-6)
    assert events()["CUDA graph replays"] >= 4


def test_only_a_replay_leaves_its_gradients_in_static_buffers(graph_device):
    autohalf.configure(level="O3", dtype="bf16", kernels="autohalf", graphs=True)
    loop, are_static = Loop(graph_device), []
    for _ in range(LATE):
        autohalf.backward(loop.loss(torch.randn(6, 8).to(graph_device)))
        are_static.append(static_grads.are_all(grad_store.Gradients(list(loop.model.parameters())).tensors))
        loop.update()
    assert sum(are_static) == events()["CUDA graph replays"] > 0


@pytest.mark.parametrize(
    ("kind", "dropout", "dtype"), [(nn.LSTM, 0, "bf16"), (nn.GRU, 0, "fp16"), (nn.LSTM, 1e-9, "bf16")]
)
def test_recurrent_layers_with_a_state_that_the_script_carries(kind, dropout, dtype, graph_device):
    def train(graphs):
        autohalf.configure(level="O0" if graph_device == "cpu" else "O2", dtype=dtype, graphs=graphs)
        torch.manual_seed(0)
        model, state, losses = kind(8, 8, 2, dropout=dropout).to(graph_device), None, []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for _ in range(12):
            with autohalf.autocast(), torch.backends.mkldnn.flags(enabled=False):
                out, state = model(torch.randn(5, 4, 8).to(graph_device), state)
            state = tuple(part.detach() for part in state) if kind is nn.LSTM else state.detach()
            autohalf.backward(loss := out.sin().mean())
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss)
        return losses, model.state_dict()

    torch.testing.assert_close(train(False), train(True), rtol=1e-3, atol=1e-4)
    assert events()["CUDA graph replays"] == 7


@pytest.mark.parametrize("level", ["O2", "O3"])
def test_replays_go_on_after_a_layer_is_replaced(level, graph_device, reference_kernels):
    results = []
    for graphs in (False, True):
        autohalf.configure(level=level, dtype="bf16", graphs=graphs)
        torch.manual_seed(0)
        loop = Loop(graph_device)
        for step in range(2 * LATE):
            if step == LATE:
                loop.model.head = nn.Linear(16, 8).to(graph_device)  # the optimizer keeps the old one alive
                loop.optimizer.add_param_group({"params": loop.model.head.parameters()})
                replays = events()["CUDA graph replays"]
            autohalf.backward(loop.loss(torch.randn(4, 8).to(graph_device)))
            loop.update()
        results.append(loop.model.state_dict())
    assert events()["CUDA graph replays"] > replays > 0
    torch.testing.assert_close(*results, rtol=0, atol=2e-3)
