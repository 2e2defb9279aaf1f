import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autohalf


def block(*middle):
    return nn.Sequential(nn.Linear(8, 32), *middle, nn.GELU(), nn.Linear(32, 8))


class Around(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.block, self.compute, self.place = block(), compute, torch.randn(64, 8)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        return self.compute(self, x)


def store(module, x):
    module.penalty = (y := module.block(x)).square().mean()
    return y


MODELS = {
    "plain": (block, True),
    "batch statistics": (lambda: block(nn.BatchNorm1d(32)), False),
    "its own loss": (lambda: Around(lambda m, x: m.block(x).square().sum()), True),
    "a dict": (lambda: Around(lambda m, x: {"y": m.block(x), "none": None}), True),
    "mixed samples": (lambda: Around(lambda m, x: m.block(x - x.mean(0))), True),
    "causal in time": (lambda: Around(lambda m, x: m.block(x.cumsum(0))), True),
    "positions": (lambda: Around(lambda m, x: m.block(x + m.place[: len(x)].to(x.device))), True),
    "batch size": (lambda: Around(lambda m, x: m.block(x) / len(x)), True),
    "a counter": (lambda: Around(lambda m, x: m.block(x + m.seen.add_(1))), True),
    "a stored term": (lambda: Around(store), True),
    "Python's random": (lambda: Around(lambda m, x: m.block(x * random.random())), True),
    "a write to its input": (lambda: Around(lambda m, x: m.block(x.mul_(2))), True),
}


def step(model, x):
    random.seed(0)
    with autohalf.autocast():
        y = model(x.clone())
    y = y["y"] if isinstance(y, dict) else y
    coupled = F.cross_entropy(y @ x.T, torch.arange(len(x), device=x.device)) if y.dim() else y
    autohalf.backward(loss := coupled + getattr(model, "penalty", 0))
    return loss, [weight.grad for weight in model.parameters()], list(model.buffers())


@pytest.mark.parametrize("name", MODELS)
def test_a_split_step_is_the_whole_one(name, device):
    build, is_split = MODELS[name]
    model, x = build().to(device), torch.randn(13, 8, device=device)
    twin = copy.deepcopy(model)
    expected = step(model, x)
    autohalf.configure(level="O0", micro_batches=4)
    torch.testing.assert_close(step(twin, x), expected)
    assert ("batches split" in autohalf.report()["events"]) == is_split
    assert all("forward" not in vars(part) for part in twin.modules())


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_in_16_bits_with_dropout(level, dtype, device):
    """The gradient has to belong to the masks that the result was computed with."""
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5)).to(device)
    autohalf.configure(level=level, dtype=dtype, micro_batches=3)
    for _ in range(4):
        model.zero_grad()
        with autohalf.autocast():
            y = model(torch.randn(12, 8, device=device))
        autohalf.backward(y.sum())
        torch.testing.assert_close(model[0].bias.grad, 2.0 * (y != 0).sum(0))
    assert autohalf.report()["events"]["batches split"] == 4


def test_no_activation_is_kept():
    model, kept = block(), []
    autohalf.configure(level="O0", micro_batches=4)
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape) or t, lambda t: t),
        autohalf.autocast(),
    ):
        model(torch.randn(16, 8))
    assert not any(32 in shape for shape in kept)
