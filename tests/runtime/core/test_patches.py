"""The runtime's changes to torch can be taken back, and live beside those of other libraries."""

import functools
import os
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import optimizer as optimizers

import autohalf
from autohalf.runtime.core import torch_private
from autohalf.runtime.core.patches import Patch
from autohalf.runtime.core.state import runtime
from autohalf.runtime.distributed import batch_norm, exchange, loss_means, own_collectives
from autohalf.runtime.distributed.fsdp import checkpoints, own_ddp
from autohalf.runtime.frameworks import training_mode
from autohalf.runtime.fused_ops import recurrent_dropout
from autohalf.runtime.updates import recording
from helpers import ProductCounter, events, in_place_of_inductor

PACKAGES = ("nn", "optim", "autograd", "amp", "_tensor", "utils.checkpoint", "utils.data")
RECIPES = [
    {"level": "O3", "dtype": "bf16", "kernels": "autohalf", "graphs": True, "overlap": True},
    {"level": "O2", "dtype": "fp16", "tf32": True, "cudnn_benchmark": True, "black_list": ["head"]},
    {"level": "O1", "dtype": "bf16", "compile": "whole", "channels_last": True},
]


def is_code(value):
    return callable(value) or isinstance(value, property | classmethod | staticmethod)


def census():
    """Each function and class in those parts of torch that a script calls, with the classes' members and settings."""
    prefixes, found = tuple(f"torch.{name}" for name in PACKAGES), {}
    for module_name, module in list(sys.modules.items()):
        if module_name == "torch" or module_name.startswith(prefixes):
            for name, value in vars(module).items():
                if isinstance(value, type):
                    found[module_name, name] = (
                        value,
                        {k: member for k, member in vars(value).items() if is_code(member)},
                    )
                elif is_code(value):
                    found[module_name, name] = value
    hooks = (
        *torch_private.global_hooks(),
        optimizers._global_optimizer_pre_hooks,
        optimizers._global_optimizer_post_hooks,
    )
    return found | {
        "hooks": list(map(dict, hooks)),
        "settings": (torch.get_float32_matmul_precision(), torch.backends.cudnn.benchmark),
        "environment": {name: value for name, value in os.environ.items() if name.startswith("AUTOHALF")},
    }


def changed_since(before):
    now = census()
    return [key for key, value in before.items() if now.get(key) != value]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)), nn.Linear(8, 4)

    def forward(self, x):
        return self.head(self.body(x))


@autohalf.whole_step
def compute_loss(model, x):
    with autohalf.autocast(logits=True):
        logits = model(x)
    return F.cross_entropy(logits, x[:, :4].argmax(1))


def train(device, steps=7):
    model = autohalf.attach(Net().to(device))
    optimizer = autohalf.fuse(torch.optim.AdamW(model.parameters()))
    for step in range(steps):
        autohalf.zero_grad(optimizer) if step % 2 else optimizer.zero_grad()
        autohalf.backward(compute_loss(model, autohalf.async_copy(torch.randn(4, 8)).to(device)))
        autohalf.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return model, optimizer


@pytest.fixture
def untouched(graph_device, monkeypatch):
    """The census after torch's own first uses, at which its compiler and its optimizers patch its classes."""
    in_place_of_inductor(monkeypatch, torch._dynamo.lookup_backend("eager"))
    train(graph_device, 1)
    torch.compile(nn.Linear(2, 2), backend="eager")(torch.ones(2))
    yield census()
    torch.compiler.reset()


def test_reset_takes_back_every_patch(untouched, graph_device):
    for recipe in RECIPES:
        autohalf.configure(**recipe)
        train(graph_device)
    autohalf.configure(level="O0")
    with exchange.as_the_runtimes_own_use():  # as under --ddp
        batch_norm.install()
        loss_means.note_counts()
        own_collectives.watch()
        own_ddp.meet_before_collectives()
    checkpoints.keep_whole(nn.ReLU())
    recording.prepare()
    training_mode.skip_idle_switches()
    recurrent_dropout.split_under_graphs()
    assert {key[0] if isinstance(key, tuple) else key for key in runtime.patches.installed} == set(Patch) - {
        Patch.REHEARSAL,
        Patch.CAUSAL_TEST,
        Patch.HOST_ACTIONS,
    }
    assert all(events()[name] for name in ("CUDA graph replays", "graphs compiled", "weights stored in 16 bits"))
    assert {("torch", "Tensor"), ("torch.nn", "Module"), "hooks", "settings"} <= set(changed_since(untouched))
    autohalf.reset()
    assert changed_since(untouched) == []


def test_a_model_keeps_its_gradients_and_trains_on_after_a_reset(graph_device):
    results = []
    for looks_before in (True, False):
        torch.manual_seed(0)
        autohalf.configure(**RECIPES[0])
        model, optimizer = train(graph_device)
        assert events()["CUDA graph replays"]
        if looks_before:
            assert all(weight.grad is not None for weight in model.parameters())
        autohalf.reset()
        optimizer.step()
        results.append(([weight.grad for weight in model.parameters()], model.state_dict()))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_nothing_is_patched_when_switched_off(untouched, graph_device, monkeypatch):
    monkeypatch.setenv("AUTOHALF", "off")
    before = untouched | {"environment": {**untouched["environment"], "AUTOHALF": "off"}}
    for recipe in RECIPES:
        autohalf.configure(**recipe)
        with ProductCounter() as products:
            train(graph_device, 3)
        assert set(products.counts) == {torch.float32}
    assert not runtime.patches.installed and changed_since(before) == []


LIBRARY = """
import torch

class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient

class Layer(torch.nn.Linear):
    def forward(self, x):
        return Double.apply(super().forward(x))

class Descent(torch.optim.SGD):
    def step(self):
        super().step()
"""


@pytest.mark.parametrize("recipe", RECIPES[:2], ids=lambda recipe: recipe["dtype"])
def test_another_librarys_classes_are_left_as_they_are(recipe, graph_device, monkeypatch):
    library = type(sys)("some_library")
    library.__file__ = "/somewhere/site-packages/some_library.py"
    monkeypatch.setitem(sys.modules, library.__name__, library)
    exec(LIBRARY, vars(library))
    model = library.Layer(8, 4).to(graph_device)
    optimizer = library.Descent(model.parameters(), lr=0.1)
    before = {kind: dict(vars(kind)) for kind in (library.Double, library.Layer, library.Descent)}
    autohalf.configure(**recipe | {"black_list": []})
    autohalf.fuse(optimizer)
    for _ in range(7):
        with autohalf.autocast():
            loss = model(torch.randn(2, 8, device=graph_device)).sum()
        autohalf.backward(loss)
        optimizer.step()
    assert events()["Double ran in fp32"] and {kind: dict(vars(kind)) for kind in before} == before
    assert (type(model), type(optimizer), type(model.weight)) == (library.Layer, library.Descent, nn.Parameter)


# Each method that the runtime replaces, a recipe under which it does, and a use of it.
SHARED = {
    "Module.__call__": (nn.Module, "__call__", RECIPES[0], lambda model, optimizer: nn.ReLU()(torch.ones(1))),
    "Module.zero_grad": (nn.Module, "zero_grad", RECIPES[0], lambda model, optimizer: model.zero_grad()),
    "Optimizer.zero_grad": (torch.optim.Optimizer, "zero_grad", RECIPES[0], lambda _, optimizer: optimizer.zero_grad()),
    "AdamW.step": (torch.optim.AdamW, "step", RECIPES[0], lambda model, optimizer: optimizer.step()),
    "Tensor.register_hook": (
        torch.Tensor,
        "register_hook",
        RECIPES[1],
        lambda model, _: model.head.bias.register_hook(id),
    ),
}


@pytest.fixture(params=SHARED.values(), ids=SHARED)
def shared(request):
    """A way to wrap that method as a profiler would, the recipe, and a way to ask whether the wrapper is called."""
    owner, name, recipe, use = request.param
    torch.optim.AdamW([torch.ones(1)])  # torch wraps the class's step when the first is made
    original, calls = vars(owner).get(name), []

    def patch():
        plain = getattr(owner, name)

        @functools.wraps(plain)
        def counting(*args, **kwargs):
            calls.append(None)
            return plain(*args, **kwargs)

        setattr(owner, name, counting)

    def times_called(model, optimizer):
        calls.clear()
        use(model, optimizer)
        return len(calls)

    yield patch, recipe | {"graphs": False}, times_called
    autohalf.reset()
    if original is not None:
        setattr(owner, name, original)
    elif name in vars(owner):
        delattr(owner, name)


@pytest.mark.parametrize("whose_is_first", ["theirs", "ours"])
def test_another_librarys_patch_keeps_working_beside_ours(shared, whose_is_first, graph_device):
    patch, recipe, times_called = shared
    autohalf.configure(**recipe)
    if whose_is_first == "ours":
        train(graph_device, 4)
    patch()
    with ProductCounter() as products:
        model, optimizer = train(graph_device, 4)
    assert set(products.counts) - {torch.float32} and times_called(model, optimizer) == 1


@pytest.mark.parametrize("whose_is_first", ["theirs", "ours"])
def test_another_librarys_patch_outlasts_a_reset(shared, whose_is_first, graph_device):
    patch, recipe, times_called = shared
    autohalf.configure(**recipe)
    if whose_is_first == "theirs":
        patch()
    model, optimizer = train(graph_device, 4)
    if whose_is_first == "ours":
        patch()
    autohalf.reset()
    assert times_called(model, optimizer) == 1
