"""A model that is called several times before one backward pass has graphs for each of those calls."""

import pytest
import torch
from torch import nn

import autohalf
from helpers import events

pytestmark = pytest.mark.usefixtures("graph_device")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS = 12


@pytest.mark.parametrize("calls, replayed", [(2, 2), (6, 4)])
@pytest.mark.parametrize("level", ["O0", "O3"])
def test_a_model_that_is_called_again_before_its_backward_pass(calls, replayed, level, reference_kernels):
    results = []
    for graphs in (False, True):
        autohalf.reset()
        autohalf.configure(level=level, dtype="bf16", graphs=graphs)
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 8)).to(DEVICE)
        optimizer = autohalf.fuse(torch.optim.Adam(model.parameters(), eps=0.01))
        for _ in range(STEPS):
            before, x = events()["CUDA graph replays"], torch.randn(16, 8).to(DEVICE)
            with autohalf.autocast():
                views = [model(x)]
                views += [model(views[0] + shift) for shift in range(1, calls)]
            autohalf.backward(torch.stack(views).sin().sum(0).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        results.append((views, model.state_dict()))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    assert events()["CUDA graph replays"] - before == replayed


@pytest.mark.parametrize("create_graph, replayed", [(True, 2), (False, 3)])
def test_a_critic_with_a_gradient_for_its_input_under_cudnns_autotuner(create_graph, replayed, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    results = []
    for graphs in (True, False):
        autohalf.reset()
        autohalf.configure(level="O0", graphs=graphs)
        torch.manual_seed(0)
        critic = nn.Sequential(nn.Conv2d(3, 5, 3), nn.Tanh(), nn.Conv2d(5, 1, 3)).to(DEVICE)
        optimizer = torch.optim.SGD(critic.parameters(), 0.01)
        for _ in range(STEPS):
            before, (real, fake, mixed) = events()["CUDA graph replays"], torch.randn(3, 2, 3, 7, 7).to(DEVICE)
            with autohalf.autocast():
                gap, score = critic(fake) - critic(real), critic(mixed := mixed.clone().requires_grad_())
            (slope,) = autohalf.grad(score.sum(), mixed, create_graph=create_graph)
            autohalf.backward(gap.mean() + slope.square().sum())
            optimizer.step()
            optimizer.zero_grad()
        results.append(critic.state_dict())
        assert events()["CUDA graph replays"] - before == replayed * graphs
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
