"""One autograd node stands for a compiled or replayed pass, where the original has a graph for each output."""

import pytest
import torch
from torch import nn

import autohalf
import autohalf_kernels as kernels
from autohalf.runtime.core import torch_private
from helpers import events, notes


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))

    def forward(self, a, b):
        return self.body(a), self.body(b)


class Twins(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = Heads().body

    def forward(self, a, b):
        return self.encoder(a), self.encoder(b)


@pytest.fixture(autouse=True)
def quick_compiler(monkeypatch):
    monkeypatch.setattr(torch_private, "inductor", torch._dynamo.lookup_backend("aot_eager"))
    yield
    torch.compiler.reset()


def trained(device, step, models, **recipe):
    autohalf.reset()
    autohalf.configure(**{"level": "O0", **recipe})
    torch.manual_seed(0)
    made = nn.ModuleList(make() for make in models).to(device)
    optimizer = torch.optim.AdamW(made.parameters(), lr=0.01, weight_decay=1.0)
    for _ in range(9):
        optimizer.zero_grad()
        with autohalf.autocast():
            step(*made, torch.randn(4, 8).to(device))
        optimizer.step()
    return made.state_dict()


def test_outputs_that_share_only_weights_may_each_have_a_backward_pass(device):
    def step(model, x):
        for output in model(x, 2 * x):
            autohalf.backward(output.square().mean())

    expected = trained(device, step, [Twins])
    torch.testing.assert_close(trained(device, step, [Twins], compile="whole"), expected)
    assert events()["graphs compiled"] and "the parts of Twins are compiled" in notes()


def test_a_model_behind_an_unused_output_of_a_replay_gets_no_gradient(graph_device):
    def step(side, model, x):
        autohalf.backward(model(x, side(x))[0].square().mean())

    models = [lambda: nn.Linear(8, 8), Heads]
    expected = trained(graph_device, step, models)
    torch.testing.assert_close(trained(graph_device, step, models, graphs=True), expected)
    assert events()["CUDA graph replays"]


def test_a_model_that_autograd_grad_goes_through_in_fp16_is_not_compiled(device):
    def step(model, x):
        (slope,) = autohalf.grad(model(x.requires_grad_()).sum(), x)
        autohalf.backward(model(x.detach() + slope.sign()).square().mean())

    recipe = {"models": [lambda: Heads().body], "level": "O2", "dtype": "fp16"}
    expected = trained(device, step, **recipe)
    torch.testing.assert_close(trained(device, step, **recipe, compile="whole"), expected)
    assert "may have to repeat its pass" in notes()


class Withheld(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: None)


@pytest.mark.parametrize("kernel", [kernels.aligned_linear, lambda x, w, b: kernels.normalize(x, w[0], b, 1e-5)])
def test_a_kernel_hands_on_a_withheld_gradient(device, kernel):
    tensors = [torch.randn(shape, device=device, requires_grad=True) for shape in ((4, 8), (8, 8), (8,))]
    Withheld.apply(kernel(*tensors)).sum().backward()
    assert all(tensor.grad is None for tensor in tensors)
