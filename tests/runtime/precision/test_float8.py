"""Large linear layers in float8. Without a GPU, torch's float8 product for the CPU stands in for the card's."""

import copy
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import autohalf
from autohalf.runtime.fused_ops import float8
from helpers import events, notes, with_quick_compiler

WIDTH, HIDDEN, CLASSES, TOKENS = 32, 96, 48, 64


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, HIDDEN, bias=False), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return x + self.down(F.silu(self.up(self.norm(x)), inplace=True))


class Net(nn.Module):
    def __init__(self, checkpoints=False):
        super().__init__()
        self.head, self.checkpoints = nn.Linear(WIDTH, CLASSES), checkpoints
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x)
        return self.head(x)


@pytest.fixture
def small_layers(monkeypatch):
    for name, value in {"NARROWEST": 32, "FEW_INPUTS": 16, "FEW_OUTPUTS": 16, "FEWEST_ROWS": 32}.items():
        monkeypatch.setattr(float8, name, value)


@pytest.fixture
def traced(monkeypatch, device, small_layers):
    """The shapes of the weights that have reached torchao."""
    pytest.importorskip("torchao")
    if device == "cpu":
        monkeypatch.setattr(float8, "obstacle_of", lambda device: None)
    elif cause := float8.obstacle_of(torch.device(device)):
        pytest.skip(cause)
    with_quick_compiler(monkeypatch)
    assert float8.load_torchao() is None
    shapes, product = set(), float8._torchao()
    monkeypatch.setattr(float8, "_torchao", lambda: lambda x, w: shapes.add(tuple(w.shape)) or product(x, w))
    return shapes


def configure(**settings):
    autohalf.configure(**{"level": "O2", "dtype": "bf16", "compile": "blocks", "float8": True} | settings)


def train(model, steps, *, tokens=TOKENS, own_autocast=None, whole_step=False):
    """Returns how far the last step's logits and gradient are from fp32's."""
    device = next(model.parameters()).device
    optimizer = autohalf.fuse(torch.optim.AdamW(model.parameters(), 1e-3))

    def forward(model, x, y):
        with torch.autocast(device.type, own_autocast, enabled=bool(own_autocast)), autohalf.autocast():
            logits = model(x)
        return logits, F.cross_entropy(logits.flatten(0, 1), y.flatten())

    for step in range(steps):
        x, y = (
            torch.randn(2, tokens // 2, WIDTH, device=device),
            torch.randint(CLASSES, (2, tokens // 2), device=device),
        )
        optimizer.zero_grad()
        logits, loss = (autohalf.whole_step(forward) if whole_step else forward)(model, x, y)
        autohalf.backward(loss)
        if step < steps - 1:
            optimizer.step()
    original = copy.deepcopy(model)
    original.zero_grad()
    F.cross_entropy((expected := original(x)).flatten(0, 1), y.flatten()).backward()
    weights = [next(w for name, w in net.named_parameters() if "up." in name) for net in (model, original)]
    return distance(logits, expected), distance(weights[0].grad, weights[1].grad)


def distance(found, expected):
    return float((found.detach() - expected.detach()).norm() / expected.detach().norm())


def assert_in_float8(errors):
    """bf16 alone leaves the gradient under 1% off."""
    assert errors[0] < 0.04 and 0.03 < errors[1] < 0.15
    assert events()["models in float8"] == 1 and "Net trains with float8" in notes()
    assert not [refusal for refusal in autohalf.report()["refusals"] if not refusal["quiet"]]


def test_o3_under_graphs_trains_in_float8_and_evaluates_and_saves_as_before(traced, graph_device, reference_kernels):
    configure(level="O3", graphs=True)
    model = Net().to(graph_device)
    before = {name: value.dtype for name, value in model.state_dict().items()}
    assert_in_float8(train(model, 10))
    assert traced == {(HIDDEN, WIDTH), (WIDTH, HIDDEN)}
    assert events()["CUDA graph replays"] and events()["weights stored in 16 bits"] and events()["audits"] >= 4
    assert events()["graphs compiled"] == 1
    assert {name: value.dtype for name, value in model.state_dict().items()} == before
    assert b"torchao" not in pickle.dumps(model) and b"autohalf" not in pickle.dumps(model)
    x = torch.randn(2, TOKENS // 2, WIDTH, device=graph_device)
    with torch.no_grad(), autohalf.autocast():
        evaluated = model.eval()(x)
    assert distance(evaluated, model(x)) < 0.007


@pytest.mark.slow
def test_an_evaluation_that_forgets_no_grad_stays_in_bf16(traced, device):
    configure()
    assert_in_float8(train(model := Net().to(device), 4))
    assert train(model.eval(), 1)[1] < 0.015


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "options", "checkpoints"),
    [
        ({"level": "O1", "dtype": "auto", "takeover": True}, {"own_autocast": torch.bfloat16}, False),
        ({}, {}, True),
        ({"compile": "whole", "whole_step": True, "graphs": True}, {"whole_step": True}, False),
    ],
    ids=["own autocast at O1", "checkpointed blocks", "whole step"],
)
def test_other_recipes_train_in_float8(settings, options, checkpoints, traced, graph_device):
    configure(**settings)
    assert_in_float8(train(Net(checkpoints).to(graph_device), 10, **options))
    assert traced == {(HIDDEN, WIDTH), (WIDTH, HIDDEN)}


@pytest.mark.slow
def test_the_audit_finds_a_fault_beside_float8s_rounding(traced, device, monkeypatch):
    product = float8._torchao()
    monkeypatch.setattr(float8, "_torchao", lambda: lambda x, w: product(x, w * 0.5 + w.detach() * 0.5))
    configure()
    assert train(Net().to(device), 5)[1] < 0.015
    assert "more than float8 should cost" in notes() and not events()["models in float8"]


@pytest.mark.slow
def test_unaligned_tokens_stay_in_bf16(traced, device):
    configure()
    assert train(Net().to(device), 13, tokens=72)[1] < 0.015
    assert not traced and "a multiple of 16 and at least 32" in notes()


def test_a_frozen_teacher_stays_in_bf16(traced, device):
    configure()
    teacher, x = Net().to(device).requires_grad_(False), torch.randn(TOKENS, WIDTH, device=device)
    for _ in range(4):
        with autohalf.autocast():
            found = teacher(x)
    assert not traced and distance(found, teacher(x)) < 0.007 and "none of its weights is trained" in notes()


class Routed(Block):
    def forward(self, x):
        chosen, out = x[..., 0] > 0, x.clone()
        out[chosen] = super().forward(x[chosen])
        return out


@pytest.mark.slow
def test_an_expert_whose_tokens_depend_on_the_data_leaves_the_rest_in_float8(traced, device):
    configure(compile="whole")
    (model := Net()).blocks.append(Routed())
    train(model.to(device), 5)
    assert events()["models in float8"] == events()["graphs compiled"] == 1, notes()
    assert "no torch.compile" not in notes()


@pytest.mark.slow
def test_code_that_the_script_compiles_stays_in_bf16(traced, device):
    configure()
    assert train(torch.compile(Net().to(device), backend="aot_eager"), 4)[1] < 0.015
    assert not traced and "no float8 for code that the script compiles itself" in notes()
    assert "large enough" not in notes()


@pytest.mark.parametrize(
    ("shapes", "chosen"),
    [
        ([(2048, 2048), (8192, 2048), (2048, 8192)] * 2 + [(32000, 2048)], {(2048, 2048), (8192, 2048), (2048, 8192)}),
        ([(1024, 4096), (1024, 8192), (4096, 16), (3072, 768), (2056, 2048)] * 2 + [(1, 8)], {(1024, 8192)}),
        ([(2048, 2048)] * 2 + [(32000, 2048), (1, 2048)], {(2048, 2048)}),
        ([(8192, 2048), (2048, 8192)] * 2, {(8192, 2048)}),
    ],
    ids=["llama", "small or odd", "two heads", "ends with a block"],
)
def test_which_layers_are_chosen(shapes, chosen):
    layers = float8.Layers()
    for number, layers.last in enumerate(shapes):
        layers.weights.setdefault(layers.last, set()).add(number)
    layers.choose()
    assert set(layers.chosen) == chosen


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dtype": "fp16"}, "it runs in fp16"),
        ({"level": "O0"}, "it runs in its own precision"),
        ({"compile": "off"}, "uncompiled float8 is slower"),
        ({}, "torchao is not installed"),
    ],
)
def test_a_script_that_cannot_have_float8_runs_and_says_why(settings, message, monkeypatch):
    monkeypatch.setattr(float8, "obstacle_of", lambda device: None)
    monkeypatch.setattr(float8, "_torchao", float8._torchao.__wrapped__)
    monkeypatch.setattr(sys, "path", [])
    for name in [name for name in sys.modules if name.partition(".")[0] == "torchao"]:
        monkeypatch.delitem(sys.modules, name)
    configure(**settings)
    with autohalf.autocast():
        Net()(torch.randn(TOKENS, WIDTH))
    assert "no float8 for Net: " in notes() and message in notes()


def test_a_cpu_and_an_older_card_are_named(monkeypatch):
    configure()
    assert train(Net(), 2)[1] < 0.015
    assert "no float8 for Net: it does not run on an NVIDIA GPU" in notes()
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    assert "A100 has compute capability 8.0, and float8 needs 8.9" in float8.obstacle_of(torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 9))
    assert float8.obstacle_of(torch.device("cuda")) is None


def test_a_small_model_is_told_so(monkeypatch):
    monkeypatch.setattr(float8, "obstacle_of", lambda device: None)
    monkeypatch.setattr(float8, "load_torchao", lambda: None)
    configure()
    train(Net(), 2)
    assert "none of its repeated linear layers is large enough" in notes()
