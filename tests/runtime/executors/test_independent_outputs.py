"""One autograd node stands for a compiled or replayed pass, where the original has a graph for each output."""

import itertools

import pytest
import torch
from torch import nn

import autohalf
import autohalf_kernels as kernels
from helpers import events, in_place_of_inductor, notes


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
    in_place_of_inductor(monkeypatch, torch._dynamo.lookup_backend("aot_eager"))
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


def test_two_backward_passes_where_one_output_has_only_some_of_the_others_weights(device):
    class Adapted(Twins):
        def __init__(self):
            super().__init__()
            self.adapter = nn.Linear(8, 8)

        def forward(self, a, b):
            return super().forward(a, self.adapter(b))

    def step(model, x):
        for output in model(x, 2 * x):
            autohalf.backward(output.square().mean())

    torch.testing.assert_close(trained(device, step, [Adapted], compile="whole"), trained(device, step, [Adapted]))


class Quantised(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, book):
        return x + book.mean(0).round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def with_a_view(self, h):
    before, h = h[:, :4], self.first(h).tanh()
    return before, h, self.second(h)


def with_a_write(self, h):
    before = h.tanh() * 2
    h += self.first(before)
    return before, self.second(h), self.first(before)


def with_a_function(self, h):
    h = self.first(h)
    return h[:, :4] * 1, Quantised.apply(h, self.second.weight), self.second(h)


@pytest.mark.parametrize("cell", [with_a_view, with_a_write, with_a_function])
@pytest.mark.parametrize("used", [(0,), (1,), (2,), (0, 1)])
def test_the_same_weights_get_gradients_whichever_outputs_are_used(device, cell, used):
    class Cell(nn.Module):
        forward = cell

        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def step(stem, earlier, later, x):
        outputs = later(earlier(stem(x) * 1)[1])
        chosen = used if next(count) % 9 > 5 else range(3)  # after the audit
        autohalf.backward(sum(outputs[place].square().mean() for place in chosen))

    models, count = [lambda: nn.Linear(8, 8), Cell, Cell], itertools.count()
    expected = trained(device, step, models)
    torch.testing.assert_close(trained(device, step, models, compile="whole"), expected)
    assert events()["graphs compiled"] == 3, notes()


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
