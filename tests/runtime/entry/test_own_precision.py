"""A model in the script's own precision gets the other fast paths, and with `takeover` the recipe's casting too."""

import contextlib
import types

import pytest
import torch
from torch import nn

import autohalf
from helpers import ProductCounter, events, notes, with_quick_compiler

STEPS, REPLAYS = 8, 3
BF16, FP16 = torch.bfloat16, torch.float16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.layer = nn.LayerNorm(8), nn.Linear(8, 8)

    def forward(self, h):
        return h + self.layer(self.norm(h)).tanh()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(8, 4)

    def forward(self, x):
        h = self.blocks(x)
        with torch.autocast(x.device.type, enabled=False):
            return self.head(h.to(self.head.weight.dtype))


class WithABlock(Net):
    dtype = BF16

    def forward(self, x):
        with torch.autocast(x.device.type, self.dtype):
            return super().forward(x)


def made(form, device, dtype=BF16):
    """The model, and what the script opens around its call."""
    torch.manual_seed(0)
    model = (WithABlock() if form == "inside" else Net()).to(device)
    if form == "weights":
        model.to(dtype)
    elif form == "wrapped":  # as Accelerate does it
        model.forward = types.MethodType(torch.autocast(device, dtype)(Net.forward), model)
    elif form == "inside":
        model.dtype = dtype
    return model, (lambda: torch.autocast(device, dtype)) if form == "around" else contextlib.nullcontext


def in_a_block(model, around, x):
    with around(), autohalf.autocast():
        return model(x).float().square().mean()


def train(model, around, compute_loss=in_a_block, steps=STEPS):
    optimizer, losses, weight = torch.optim.SGD(model.parameters(), lr=0.1), [], next(model.parameters())
    for step in range(steps):
        losses.append(compute_loss(model, around, torch.randn(16, 8).to(weight)))
        autohalf.backward(losses[-1])
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
    return losses, list(model.parameters())


@pytest.fixture(autouse=True)
def quick_compiler(monkeypatch):
    with_quick_compiler(monkeypatch)
    yield
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("form", "dtype", "recipe"),
    [
        ("weights", BF16, {"level": "O2", "compile": "blocks"}),
        ("weights", torch.float64, {"level": "O0"}),
        ("around", BF16, {"level": "O0", "compile": "blocks"}),
        ("around", BF16, {"level": "O2"}),
        ("wrapped", BF16, {"level": "O2"}),
        ("inside", BF16, {"level": "O1"}),
    ],
    ids=str,
)
def test_it_trains_bit_for_bit_as_the_original_in_graphs(form, dtype, recipe, graph_device):
    expected = train(*made(form, graph_device, dtype))
    autohalf.configure(**recipe, dtype="fp16", graphs=True)
    tolerance = 0.02 if "compile" in recipe else 0
    torch.testing.assert_close(train(*made(form, graph_device, dtype)), expected, rtol=tolerance, atol=tolerance / 10)
    assert events()["CUDA graph replays"] == REPLAYS and bool(events()["graphs compiled"]) == ("compile" in recipe)
    assert events()["audits"] and not autohalf.report()["audit"]
    assert ("keeps its own precision" in notes()) == (recipe["level"] != "O0") and "no CUDA" not in notes()


def test_autocasts_state_picks_the_graph_and_its_cached_casts_stay_out(graph_device):
    def compute_loss(model, switches, x):
        with torch.autocast(graph_device, BF16, enabled=next(switches)):
            before = model.blocks[0].layer(x).detach()  # which fills the cache
            with autohalf.autocast():
                return (model(x) * before[:, :4]).square().mean()

    def run():
        return train(made("plain", graph_device)[0], iter([True, False] * 6), compute_loss, 12)

    expected = run()
    autohalf.configure(level="O0", graphs=True)
    torch.testing.assert_close(run(), expected, rtol=0, atol=0)
    assert (events()["CUDA graphs captured"], notes()) == (2, "")


def products(model, around, x):
    with ProductCounter() as counter, around(), autohalf.autocast():
        result = model(x)
        after = result @ result.T
    return counter.counts, result.dtype, after.dtype


@pytest.mark.parametrize("form", ["around", "wrapped", "inside"])
@pytest.mark.parametrize(
    ("scripts", "asked", "low"), [(BF16, "auto", BF16), (FP16, "auto", FP16), (FP16, "bf16", BF16)]
)
def test_takeover_follows_the_scripts_dtype_unless_another_is_named(form, scripts, asked, low, device):
    autohalf.configure(level="O2", dtype=asked, takeover=True, black_list=["blocks.0"])
    model, around = made(form, device, scripts)
    for _ in range(2):
        counts, returned, after = products(model, around, torch.randn(2, 8, device=device))
        counts[after] -= 1
        assert (+counts, returned) == ({low: 1, torch.float32: 2}, torch.float32)
        assert after == (scripts if form == "around" else torch.float32)
    assert len(autohalf.report()["notes"]) == (asked != "auto") and not torch.is_autocast_enabled(device)


@pytest.mark.parametrize(("form", "how"), [("around", "whole"), ("wrapped", "blocks")])
def test_a_step_that_is_taken_over_trains_as_a_plain_one(form, how, graph_device):
    autohalf.configure(level="O2", dtype="bf16")
    expected = train(*made("plain", graph_device))
    autohalf.configure(level="O2", dtype="bf16", takeover=True, graphs=True, compile=how)
    found = train(*made(form, graph_device, FP16), autohalf.whole_step(in_a_block))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    assert events()["CUDA graph replays"] == REPLAYS and events()["graphs compiled"] and "no " not in notes()


def compiled(how, model, **options):
    return torch.compile(model, **options) if how == "wrapper" else (model.compile(**options), model)[1]


@pytest.mark.parametrize(("how", "form", "level"), [("wrapper", "around", "O0"), ("in place", "plain", "O2")])
def test_a_model_that_the_script_compiles_gets_graphs(how, form, level, graph_device):
    results, backend = [], "inductor" if graph_device == "cuda" else "aot_eager"
    for fast in (False, True):
        autohalf.configure(level=level, dtype="bf16", graphs=fast, compile="blocks" if fast else "off")
        model, around = made(form, graph_device)
        results.append(train(compiled(how, model, backend=backend), around))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    assert (events()["CUDA graph replays"], events()["graphs compiled"], notes()) == (REPLAYS, 0, "")


def test_a_mode_with_graphs_of_its_own_gets_none_of_ours(graph_device):
    autohalf.configure(level="O0", graphs=True)
    model, around = made("plain", graph_device)
    with torch.compiler.set_stance("force_eager"):
        train(compiled("wrapper", model, mode="reduce-overhead"), around)
    assert not events()["CUDA graph replays"] and "CUDA graphs of its own" in notes()
