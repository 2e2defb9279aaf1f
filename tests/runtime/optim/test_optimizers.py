import copy
import gc
import io
import warnings
import weakref

import pytest
import torch
from torch import nn, optim

import autohalf
from autohalf.runtime.core.state import runtime
from autohalf.runtime.optim import gradient_norm
from autohalf.runtime.params import grad_store

MAKERS = {
    "Adam": lambda p: optim.Adam(p, lr=0.01, weight_decay=0.1),
    "AdamW": lambda p: optim.AdamW([{"params": p[:1], "lr": 0.02}, {"params": p[1:], "weight_decay": 0.0}], lr=0.01),
    "amsgrad": lambda p: optim.Adam(p, lr=0.01, amsgrad=True),
    "SGD": lambda p: optim.SGD(p, lr=0.1, momentum=0.9, dampening=0.1, weight_decay=0.01),
    "RMSprop": lambda p: optim.RMSprop(p, lr=0.01, momentum=0.5),
    "Adagrad": lambda p: optim.Adagrad(p, lr=0.1),
}


def make_params(device):
    torch.manual_seed(0)
    tensors = [torch.randn(5, 3), torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last), torch.randn(())]
    return [nn.Parameter(tensor.to(device)) for tensor in tensors]


def train(optimizer, params, steps, scheduler=None):
    for step in steps:
        optimizer.zero_grad()
        used = params if step % 3 == 1 else params[:2]  # the last one starts late and is used now and then
        sum((param - step).cos().sum() for param in used).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


def reloaded(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def goes_back_twice(optimizer, params, wrap):
    best = copy.deepcopy(optimizer.state_dict())
    for _ in range(2):
        optimizer.load_state_dict(best)
        train(optimizer, params, range(2))


def lends_its_state(optimizer, params, wrap):
    second = wrap(MAKERS["AdamW"](params))
    second.load_state_dict(optimizer.state_dict())
    for step in range(4):
        train((second, optimizer)[step % 2], params, [step])


def counts_in_one_tensor(optimizer, params, wrap):
    for state, zero in zip(optimizer.state.values(), [torch.tensor(0.0)] * 3, strict=True):
        state["step"] = zero
    for group in optimizer.param_groups:
        group["foreach"] = True  # as on a GPU; the other form reads the count after each parameter
    train(optimizer, params, range(2))


@pytest.mark.parametrize("habit", [goes_back_twice, lends_its_state, counts_in_one_tensor])
def test_step_counts_that_are_shared_stay_shared(habit, device):
    autohalf.configure(kernels="torch")
    results = []
    for wrap in (lambda optimizer: optimizer, autohalf.fuse):
        optimizer = wrap(MAKERS["AdamW"](params := make_params(device)))
        train(optimizer, params, range(2))
        habit(optimizer, params, wrap)
        results.append((params, reloaded(optimizer)["state"]))
    torch.testing.assert_close(*results)
    report = autohalf.report()
    assert bool(report["refusals"]) == (habit is counts_in_one_tensor) and any(
        "Adam" in name for name in report["events"]
    )


@pytest.mark.parametrize("kernels", ["torch", "autohalf"])
@pytest.mark.parametrize("name", MAKERS)
def test_same_updates_and_same_checkpoint(name, kernels, device):
    autohalf.configure(kernels=kernels)
    results = []
    for wrap in (lambda optimizer: optimizer, autohalf.fuse):
        optimizer = wrap(MAKERS[name](params := make_params(device)))
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*optimizer.step.*")
            train(optimizer, params, range(6), optim.lr_scheduler.StepLR(optimizer, 2, 0.5))
        results.append((params, reloaded(optimizer)))
    (params, plain), (fused_params, fused) = results
    torch.testing.assert_close(fused_params, params)
    torch.testing.assert_close(fused["state"], plain["state"])
    assert fused["param_groups"] == plain["param_groups"]
    if name.startswith("Adam"):
        assert [count for event, count in autohalf.report()["events"].items() if kernels in event] == [6]


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.parametrize("fused_first", [True, False])
def test_resuming_in_both_directions(name, fused_first, device):
    autohalf.configure()
    train(MAKERS[name](expected := make_params(device)), expected, range(6))
    first, second = MAKERS[name](params := make_params(device)), MAKERS[name](params)
    autohalf.fuse(first if fused_first else second)
    train(first, params, range(3))
    second.load_state_dict(reloaded(first))
    train(second, params, range(3, 6))
    torch.testing.assert_close(params, expected)


@pytest.mark.parametrize("name", ["Adam", "SGD"])
def test_state_with_other_strides_than_its_parameter(name, device):
    autohalf.configure()
    results = []
    for wrap in (lambda optimizer: optimizer, autohalf.fuse):
        optimizer = wrap(MAKERS[name](params := make_params(device)))
        train(optimizer, params, range(2))
        optimizer.state[params[1]] = {key: value.contiguous() for key, value in optimizer.state[params[1]].items()}
        train(optimizer, params, range(2, 5))
        results.append(params)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(("kind", "make"), [("sparse", optim.SGD), ("complex", optim.Adam)])
def test_gradients_that_fused_kernels_refuse(kind, make, device):
    autohalf.configure()
    layer = (nn.Embedding(5, 3, sparse=True) if kind == "sparse" else nn.Embedding(5, 3, dtype=torch.cfloat)).to(device)
    twin = copy.deepcopy(layer)
    for model, wrap in ((layer, autohalf.fuse), (twin, lambda optimizer: optimizer)):
        model.weight.grad = (
            torch.ones_like(model.weight).to_sparse(1) if kind == "sparse" else torch.ones_like(model.weight)
        )
        wrap(make(model.parameters(), lr=0.1)).step()
    torch.testing.assert_close(layer.weight, twin.weight)


def test_hooks_and_closures_run_once(device):
    autohalf.configure()
    optimizer, calls = autohalf.fuse(optim.Adam(params := make_params(device))), []
    optimizer.register_step_post_hook(lambda *_: calls.append("hook"))
    assert optimizer.step(lambda: (calls.append("closure"), params[0].sum().backward(), 7)[2]) == 7
    assert calls == ["closure", "hook"]


def test_a_discarded_optimizer_is_freed_at_once(device):
    autohalf.configure()
    optimizer = autohalf.fuse(optim.Adam(params := make_params(device)))
    train(optimizer, params, range(1))
    gc.collect()
    gc.disable()
    try:
        reference, optimizer = weakref.ref(optimizer), None
        assert reference() is None
    finally:
        gc.enable()


def test_freed_gradients_still_move_unused_parameters(device):
    autohalf.configure()
    results = []
    for zero in (autohalf.zero_grad, lambda optimizer: optimizer.zero_grad(set_to_none=False)):
        optimizer = optim.AdamW(params := make_params(device), lr=0.1)
        for step in range(4):
            zero(optimizer)
            sum(param.sum() for param in (params if step == 1 else params[:1])).backward()
            optimizer.step()
        results.append(params)
    torch.testing.assert_close(*results)


def test_each_order_of_the_gradients_keeps_its_table():
    autohalf.configure(level="O3", kernels="autohalf")
    weights = [torch.nn.Parameter(torch.ones(size)) for size in (1, 2, 6)]
    grad_store.accumulate(weights, states := runtime.weight_states(weights), list(map(torch.ones_like, weights)))
    for order in [weights, [weights[0], weights[2], weights[1]]] * 2:
        assert gradient_norm.in_one_launch(grad_store.Gradients(order)) == 3
    assert len(states[0].clipping) == 2
