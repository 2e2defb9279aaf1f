import copy

import pytest
import torch
from torch import nn

import autohalf


@pytest.fixture
def model(device):
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 1)).to(device)


@pytest.fixture
def x(device):
    return torch.randn(32, 6).to(device)


def loss_of(model, x, factor=1.0):
    with autohalf.autocast():
        return factor * model(x).square().mean()


def backward(loss, **options):
    autohalf.backward(loss, **options)  # one call site, as in a loop


def grads(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


def weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def settle(model, x):
    for _ in range(5):
        backward(loss_of(model, x))
    model.zero_grad()


@pytest.mark.parametrize(("factor", "scale"), [(1e-10, None), (1.0, None), (1e9, None), (1e-5, 2.0**20), (1.0, 1000)])
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.filterwarnings("ignore:Using backward")
def test_accumulated_gradients_are_true_sized_from_the_first_step(model, x, factor, scale, create_graph):
    twin = copy.deepcopy(model)
    autohalf.configure(dtype="fp16", loss_scale=scale)
    for part in x.chunk(8):
        backward(loss_of(model, part, factor), create_graph=create_graph)
        (factor * twin(part).square().mean()).backward()
        assert ((grads(model) - grads(twin)) / factor).norm() < 3e-3 * (grads(twin) / factor).norm()


def test_a_late_overflow_skips_one_step_and_leaves_the_optimizer_untouched(model, x):
    autohalf.configure(dtype="fp16")
    optimizer = autohalf.fuse(torch.optim.AdamW(model.parameters(), lr=0.1))
    settle(model, x)
    before = weights(model)
    for factor in (1.0, 1e6, 1.0):
        backward(loss_of(model, x, factor))
    assert nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite()
    optimizer.step()
    assert torch.equal(weights(model), before) and not any(optimizer.state.values())
    optimizer.zero_grad()
    backward(loss_of(model, x))
    optimizer.step()
    assert not torch.equal(weights(model), before) and autohalf.report()["skipped_steps"] == 1


@pytest.mark.parametrize("set_to_none", [True, False])
def test_an_overflow_does_not_cancel_another_optimizers_step(model, x, set_to_none, device):
    autohalf.configure(dtype="fp16")
    generator = nn.Linear(6, 6).to(device)
    critic_optimizer, generator_optimizer = (torch.optim.SGD(m.parameters(), lr=0.1) for m in (model, generator))
    both = nn.Sequential(generator, model)
    settle(both, x)
    before = weights(generator), weights(model)
    backward(loss_of(both, x, 1e6))
    generator_optimizer.step()
    critic_optimizer.zero_grad(set_to_none)
    autohalf.backward(loss_of(model, x))
    critic_optimizer.step()
    assert torch.equal(weights(generator), before[0]) and not torch.equal(weights(model), before[1])


def test_a_closure_never_loses_an_evaluation(model, x):
    autohalf.configure(dtype="fp16")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    settle(model, x)
    optimizer.step(lambda: backward(loss_of(model, x, 1e6)))
    assert grads(model).norm() > 1e3 and autohalf.report()["skipped_steps"] == 0


def test_endless_overflow_names_the_module(model, x):
    autohalf.configure(dtype="fp16", audit=False)  # which would move the module to fp32
    nn.init.constant_(model[2].weight, 1e6)
    with pytest.raises(FloatingPointError, match=r"output of 2 \(Linear\)"):
        for _ in range(40):
            backward(loss_of(model, x))


def test_a_fixed_scale_that_is_too_large_is_an_error(model, x):
    autohalf.configure(dtype="fp16", loss_scale=1e12)
    with pytest.raises(FloatingPointError, match=r"gradient of 2 \(Linear\).*lower loss_scale"):
        for _ in range(40):
            backward(loss_of(model, x))


@pytest.mark.parametrize("factor", [1e-9, 1e8])
def test_grad_is_true_sized(model, x, factor):
    expected = torch.autograd.grad(model(x).square().mean(), model.parameters())
    autohalf.configure(dtype="fp16")
    found = autohalf.grad(loss_of(model, x, factor), model.parameters())
    assert all((a / factor - b).norm() < 5e-3 * b.norm() for a, b in zip(found, expected, strict=True))


def test_an_object_with_its_own_backward_is_passed_through():
    class Engine:
        def backward(self, loss, extra):
            return loss, extra

    assert autohalf.backward(Engine(), 1, extra=2) == (1, 2)


@pytest.mark.parametrize("factor", [1e-9, 1e7])
def test_a_graph_that_runs_only_once_starts_with_a_fitting_scale(model, x, factor):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return self[2](torch.utils.checkpoint.checkpoint(self[1], self[0](x), use_reentrant=True))

    expected = torch.cat([g.flatten() for g in torch.autograd.grad(model(x).square().mean(), model.parameters())])
    autohalf.configure(dtype="fp16")
    backward(loss_of(Checkpointed(*model), x, factor))
    assert (grads(model) / factor - expected).norm() < 3e-3 * expected.norm()


def test_an_unconverted_backward_through_fp16_is_pointed_out(model, x):
    autohalf.configure(dtype="fp16")
    backward(loss_of(model, x))
    assert not autohalf.report()["notes"]
    loss_of(model, x).backward()
    assert "without loss scaling" in autohalf.report()["notes"][0]


@pytest.mark.parametrize("kind", ["full_backward_hook", "full_backward_pre_hook"])
def test_a_modules_backward_hook_sees_true_gradients(kind, device):
    net, seen = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 1)).to(device), []
    getattr(net[1], f"register_{kind}")(lambda module, *gradients: seen.append(gradients[-1][0]) or gradients[0])
    autohalf.configure(dtype="fp16")
    with autohalf.autocast():
        loss = net(torch.randn(4, 8, device=device)).mean()
    autohalf.backward(loss)
    assert seen[-1].tolist() == [[0.25]] * 4 and net[1].bias.grad.item() == 1
