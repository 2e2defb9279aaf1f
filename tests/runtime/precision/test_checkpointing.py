"""Gradient checkpointing under compiled blocks and graphs, and switched off."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import autohalf
from helpers import events, notes, with_quick_compiler

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.up, self.down = norm(16), nn.Linear(16, 64), nn.Linear(64, 16)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class SelfCheckpointing(Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Net(nn.Module):
    def __init__(self, segment, norm, is_stem_frozen):
        super().__init__()
        self.stem, self.head = nn.Linear(16, 16).requires_grad_(not is_stem_frozen), nn.Linear(16, 4)
        kind = SelfCheckpointing if segment is inside_the_block else Block
        self.blocks, self.segment = nn.ModuleList(kind(norm) for _ in range(2)), segment

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = self.segment(block, x)
        return self.head(x)


def usual(block, x):
    return checkpoint(block, x, use_reentrant=False)


def reentrant(block, x):
    return checkpoint(block, x, use_reentrant=True)


def inside_the_block(block, x):
    return block(x)


def through_a_wrapper(block, x):
    def custom_forward(*inputs):
        outputs = block(*inputs)
        return outputs  # noqa: RET504

    return checkpoint(custom_forward, x, use_reentrant=True)


def through_a_function(block, x):
    return checkpoint(lambda x: block(x) / 2, x, use_reentrant=False)


def train(segment, norm=nn.LayerNorm, is_stem_frozen=False, freezes_at=None, **recipe):
    """Also returns whether the last pass kept a block's wide activations for its backward pass."""
    autohalf.reset()
    autohalf.configure(**recipe)
    torch.manual_seed(0)
    model, kept = Net(segment, norm, is_stem_frozen).to(DEVICE), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(10):
        if step == freezes_at:
            model.stem.requires_grad_(False)
        counting = torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape) or t.detach(), lambda t: t)
        with counting if step == 9 else torch.enable_grad(), autohalf.autocast():
            out = model(torch.randn(100, 16).to(DEVICE))
        optimizer.zero_grad()
        autohalf.backward(out.sin().mean())
        optimizer.step()
    return model.state_dict(), (100, 64) in kept


LEVELS = pytest.mark.parametrize("level", [{"level": "O0"}, {"level": "O2", "dtype": "bf16"}], ids=["O0", "O2"])


@LEVELS
@pytest.mark.parametrize("segment", [usual, reentrant, inside_the_block, through_a_wrapper])
def test_compiled_blocks_are_recomputed(segment, level, monkeypatch):
    with_quick_compiler(monkeypatch)
    expected, _ = train(segment, **level)
    found, keeps_activations = train(segment, compile="blocks", **level)
    torch.testing.assert_close(found, expected, rtol=0.02, atol=2e-3)
    assert events()["graphs compiled"] and not keeps_activations and not notes()


@pytest.mark.parametrize("segment", [usual, through_a_wrapper])
def test_recomputed_compiled_blocks_are_captured(segment, graph_device, monkeypatch):
    with_quick_compiler(monkeypatch)
    expected, _ = train(segment, level="O0")
    torch.testing.assert_close(train(segment, level="O0", compile="blocks", graphs=True)[0], expected)
    assert events()["graphs compiled"] and events()["CUDA graph replays"] and not notes()


@pytest.mark.gpu  # the emulated graphs do not replay the random state that a checkpoint restores
@pytest.mark.parametrize("compile", ["off", "blocks"])
def test_a_replayed_recomputation_drops_what_its_forward_pass_dropped(compile):
    """Without biases the result is linear in each layer's weight, so a true gradient gives the result back."""

    class Dropping(nn.Module):
        def __init__(self):
            super().__init__()
            layers = lambda: nn.Sequential(nn.Dropout(0.5), nn.Linear(16, 16, bias=False))  # noqa: E731
            self.blocks = nn.ModuleList(layers() for _ in range(2))

        def forward(self, x):
            return usual(self.blocks[1], usual(self.blocks[0], x))

    autohalf.configure(level="O0", graphs=True, compile=compile)
    model, x, results = Dropping().cuda(), torch.randn(100, 16).cuda(), set()
    for _ in range(12):
        model.zero_grad()
        with autohalf.autocast():
            total = model(x).sum()
        autohalf.backward(total)
        results.add(total.item())
        for weight in model.parameters():
            torch.testing.assert_close((weight * weight.grad).sum(), total, rtol=1e-3, atol=1e-3)
    assert events()["CUDA graph replays"] and len(results) == 12


@LEVELS
def test_a_segment_that_is_more_than_a_block_runs_eagerly(level, monkeypatch):
    with_quick_compiler(monkeypatch)
    expected, _ = train(through_a_function, **level)
    found, keeps_activations = train(through_a_function, compile="blocks", **level)
    torch.testing.assert_close(found, expected)
    assert not events()["graphs compiled"] and not keeps_activations and "not one block" in notes()


@pytest.mark.parametrize("segment", [usual, reentrant, through_a_function])
def test_switching_it_off_keeps_the_activations_and_the_training(segment):
    expected, kept_before = train(segment, level="O0")
    found, keeps_activations = train(segment, level="O0", checkpointing=False)
    torch.testing.assert_close(found, expected)
    assert keeps_activations and not kept_before and events()["segments run without checkpointing"] == 18


@pytest.mark.parametrize("segment", [usual, inside_the_block])
def test_switching_it_off_reaches_compiled_blocks(segment, monkeypatch):
    with_quick_compiler(monkeypatch)
    found, keeps_activations = train(segment, level="O0", checkpointing=False, compile="blocks")
    assert keeps_activations and events()["graphs compiled"] and not notes()
    torch.testing.assert_close(found, train(segment, level="O0")[0])


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(
    "options", [{"norm": nn.BatchNorm1d}, {"is_stem_frozen": True}], ids=["batch statistics", "no gradients"]
)
def test_it_stays_on_where_it_changes_what_is_learned(options):
    expected, _ = train(reentrant, level="O0", **options)
    torch.testing.assert_close(train(reentrant, level="O0", checkpointing=False, **options)[0], expected)
    assert not events()["segments run without checkpointing"]


class Averaging(nn.LayerNorm):
    """Subtracts a moving average, which `update` keeps."""

    def __init__(self, width, update):
        super().__init__(width)
        self.register_buffer("average", torch.zeros(width))
        self.calls, self.update = 0, update

    def forward(self, x):
        with torch.no_grad():
            self.update(self, x.mean(0))
        return super().forward(x) - self.average


UPDATES = {
    "in place": lambda norm, mean: norm.average.lerp_(mean, 0.1),
    "through data": lambda norm, mean: norm.average.data.add_(0.01),
    "assigned": lambda norm, mean: setattr(norm, "average", 0.9 * norm.average + 0.1 * mean),
    "counted": lambda norm, mean: setattr(norm, "calls", norm.calls + 1),
}
STATEFUL = {name: functools.partial(Averaging, update=update) for name, update in UPDATES.items()}


@pytest.mark.parametrize("recipe", [{"checkpointing": False}, {"compile": "whole"}, {"compile": "blocks"}], ids=str)
@pytest.mark.parametrize("segment", [usual, reentrant, through_a_function])
@pytest.mark.parametrize("norm", [nn.BatchNorm1d, *STATEFUL.values()], ids=["BatchNorm", *STATEFUL])
def test_state_is_updated_by_the_recomputation_too(norm, segment, recipe, monkeypatch):
    with_quick_compiler(monkeypatch)
    expected, _ = train(segment, norm, level="O0")
    torch.testing.assert_close(train(segment, norm, level="O0", **recipe)[0], expected)
    assert "or other state" in notes() and not events()["segments run without checkpointing"]


def test_state_that_a_recomputation_leaves_as_it_is_does_not_keep_it_on():
    norm = functools.partial(Averaging, update=lambda norm, mean: norm.average.copy_(mean))
    expected, _ = train(usual, norm, level="O0")
    found, keeps_activations = train(usual, norm, level="O0", checkpointing=False)
    torch.testing.assert_close(found, expected)
    assert keeps_activations


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("freezes_at", [0, 6])
@pytest.mark.parametrize("how", ["whole", "blocks"])
def test_compiling_trains_no_layer_that_reentrant_checkpointing_leaves_out(how, freezes_at, monkeypatch):
    with_quick_compiler(monkeypatch)
    expected, _ = train(reentrant, level="O0", freezes_at=freezes_at)
    torch.testing.assert_close(train(reentrant, level="O0", freezes_at=freezes_at, compile=how)[0], expected)
    assert "no gradients" in notes() and bool(events()["graphs compiled"]) == bool(freezes_at)
