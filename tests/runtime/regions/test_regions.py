"""Blocks, models and whole updates are regions, each with its own executors, refusals and state."""

import copy
import gc
import inspect
import weakref

import pytest
import torch
from torch import nn

import autohalf
from autohalf.runtime.core.refusals import FastPath
from autohalf.runtime.core.state import runtime
from autohalf.runtime.entry.models import ExtraExecutors
from autohalf.runtime.executors.graph_capture import CapturedPass
from autohalf.runtime.regions.region import Executor
from helpers import ProductCounter, events, notes, with_quick_compiler

STEPS, REPLAYS = 10, 5


class Net(nn.Module):
    def __init__(self, middle=torch.tanh):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(8, 16), middle, nn.Linear(16, 4)

    def forward(self, x):
        return self.last(self.middle(self.first(x)))


def in_a_block(model, x):
    with autohalf.autocast():
        return model(x).square().mean()


def update_with(compute_loss):
    def update(model, optimizer, x):
        autohalf.backward(loss := compute_loss(model, x))
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return update


def train(device, update=None, make=Net, **recipe):
    autohalf.reset()
    autohalf.configure(**{"level": "O2", "dtype": "bf16", "kernels": "autohalf", **recipe})
    torch.manual_seed(0)
    model, update = make().to(device), update or update_with(in_a_block)
    optimizer = autohalf.fuse(torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3))
    losses = [update(model, optimizer, torch.randn(16, 8).to(device)).item() for _ in range(STEPS)]
    return losses, model.state_dict()


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def refusals(path):
    return [refusal for refusal in autohalf.report()["refusals"] if refusal["path"] == path and not refusal["quiet"]]


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(number for number, line in enumerate(lines) if text in line)


@pytest.mark.parametrize("recipe", [{"level": "O3"}, {"dtype": "fp16"}], ids=str)
def test_an_attached_model_trains_as_in_a_block(recipe, graph_device):
    expected = train(graph_device, **recipe)
    without_a_block = update_with(lambda model, x: model(x).square().mean())
    assert_same(train(graph_device, without_a_block, lambda: autohalf.attach(Net()), graphs=True, **recipe), expected)
    assert (events()["CUDA graph replays"], notes()) == (REPLAYS, "")


def test_only_the_attached_module_is_cast(device):
    autohalf.configure(level="O2", dtype="bf16")
    model, x = Net().to(device), torch.randn(2, 8, device=device)
    autohalf.attach(model.first)
    for module, products in (model, {torch.bfloat16: 1, torch.float32: 1}), (copy.deepcopy(model), {torch.float32: 2}):
        with ProductCounter() as counter:
            assert module(x).dtype == torch.float32
        assert counter.counts == products


def loss_that_waits(model, x):
    with autohalf.autocast():
        loss = model(x).square().mean()
    return loss if loss.item() < 100 else loss.sqrt()


def test_a_refused_step_offers_its_model(graph_device):
    expected = train(graph_device, update_with(loss_that_waits))
    assert_same(train(graph_device, update_with(autohalf.whole_step(loss_that_waits)), graphs=True), expected)
    (refusal,) = refusals("cuda_graphs")
    assert (refusal["region"], refusal["cause"]) == ("loss_that_waits", "it waits for the GPU")
    assert (refusal["file"], refusal["line"]) == (__file__, line_of(loss_that_waits, ".item()"))
    assert events()["CUDA graph replays"] == REPLAYS


def test_a_step_that_cannot_be_compiled_offers_its_model(device, monkeypatch):
    with_quick_compiler(monkeypatch)
    expected = train(device, update_with(loss_that_waits), level="O0")
    found = train(device, update_with(autohalf.whole_step(loss_that_waits)), level="O0", compile="whole")
    torch.compiler.reset()
    assert_same(found, expected)
    assert [refusal["region"] for refusal in refusals("compile")] == ["loss_that_waits"]
    assert events()["graphs compiled"] == 1


@pytest.mark.parametrize("recipe", [{"level": "O3"}, {"dtype": "fp16"}], ids=str)
@pytest.mark.parametrize("order", ["zeroed last", "zeroed first", "stepped first"])
def test_a_whole_update_trains_the_same(order, recipe, graph_device):
    def update(model, optimizer, x):
        if order == "stepped first":
            optimizer.step()
        if order != "zeroed last":
            optimizer.zero_grad()
        autohalf.backward(loss := in_a_block(model, x))
        autohalf.clip_grad_norm_(model.parameters(), 0.1)
        if order != "stepped first":
            optimizer.step()
        if order == "zeroed last":
            optimizer.zero_grad()
        return loss

    expected = train(graph_device, update, **recipe)
    assert_same(train(graph_device, autohalf.whole_step(update), graphs=True, **recipe), expected)
    assert events()["CUDA graph replays"] and not autohalf.report()["audit"]


class Doubling(Executor):
    """Takes batches of two rows, and gives up at the first of three."""

    path = FastPath.MICRO_BATCHES

    def run(self, call, rest):
        (x,) = call.tensors
        if len(x) == 2:
            return 2 * rest(call)
        if len(x) == 1:
            return self.skip("it has one row", call, rest)
        self.give_up("it has three rows", "Use two.")
        return rest(call)


def test_a_new_executor_plugs_in(device):
    autohalf.configure(level="O0")
    runtime.part(ExtraExecutors).append(Doubling)
    model, other, factors = Net().to(device), Net().to(device), []
    for module, rows in (model, 2), (model, 1), (model, 2), (model, 3), (model, 2), (other, 2):
        x = torch.randn(rows, 8, device=device)
        with autohalf.autocast():
            result = module(x)
        factors.append((result / module(x)).mean().item())
    assert factors == [2, 1, 2, 1, 1, 2]
    assert [(r["region"], r["cause"], r["remedy"], r["quiet"]) for r in autohalf.report()["refusals"]] == [
        ("Net", "it has one row", "", True),
        ("Net", "it has three rows", "Use two.", False),
    ]


def test_a_new_executor_stands_before_the_graphs(graph_device):
    seen = []

    class Counting(Executor):
        def run(self, call, rest):
            seen.append((self.region.name, self.region.training_calls))
            return rest(call)

    def make():
        runtime.part(ExtraExecutors).append(Counting)
        return Net()

    train(graph_device, make=make, graphs=True)
    assert seen == [("Net", step) for step in range(STEPS)] and events()["CUDA graph replays"] == REPLAYS


def printing(h):
    h = h.tanh()
    print(end="")
    return h


def test_each_refusal_has_a_region_a_place_and_a_cause(graph_device, capsys):
    autohalf.configure(level="O3", dtype="bf16", graphs=True, audit=False)
    model, double = Net(printing).to(graph_device), nn.Linear(8, 4).to(graph_device, torch.float64)
    optimizer = autohalf.fuse(torch.optim.SGD(model.parameters(), lr=0.1))
    for _ in range(STEPS):
        update_with(in_a_block)(model, optimizer, x := torch.randn(2, 8, device=graph_device))
    with torch.no_grad():
        in_a_block(double, x.double())
    found = autohalf.report()["refusals"]
    assert {(refusal["path"], refusal["region"], refusal["line"], refusal["quiet"]) for refusal in found} == {
        ("cuda_graphs", "Net", line_of(printing, "print(end"), False),
        ("bf16_weights", "the weights of SGD", line_of(update_with, "optimizer.step()"), False),
        ("mixed_precision", "Linear", line_of(in_a_block, "model(x)"), False),
        ("cuda_graphs", "Linear", line_of(in_a_block, "model(x)"), True),
    }
    for refusal in found:
        assert refusal["file"] == __file__ and refusal["cause"]
        assert f"{refusal['region']}: {refusal['cause']} (test_regions.py:{refusal['line']})" in refusal["message"]
    printed = [f"autohalf: {refusal['message']}" for refusal in found if not refusal["quiet"]]
    assert capsys.readouterr().err.splitlines() == printed


@pytest.mark.parametrize("graphs", [False, True])
def test_one_models_overflows_and_loss_scale_leave_another_model_alone(graphs, graph_device):
    """Both go through the same lines, and their losses are twelve orders of magnitude apart."""
    alone = train(graph_device, dtype="fp16", graphs=graphs)
    neighbour = Net().to(graph_device)
    its_optimizer, steps = torch.optim.SGD(neighbour.parameters(), lr=0.1), iter(range(STEPS))

    def beside_the_neighbour(model, optimizer, x):
        weight = torch.inf if next(steps) in (2, 7) else 1e-12
        autohalf.backward(weight * in_a_block(neighbour, x))
        loss = update_with(in_a_block)(model, optimizer, x)
        its_optimizer.step()
        its_optimizer.zero_grad()
        return loss

    torch.testing.assert_close(
        train(graph_device, beside_the_neighbour, dtype="fp16", graphs=graphs), alone, rtol=0, atol=0
    )
    assert events()["skipped steps"] == 2 and events()["CUDA graph replays"] == 2 * REPLAYS * graphs


def test_a_model_that_never_ran_in_fp16_is_not_scaled(device):
    train(device, dtype="fp16")
    plain, seen = Net().to(device), []
    loss = plain(torch.randn(2, 8, device=device)).sum()
    loss.grad_fn.register_prehook(lambda gradients: seen.append(gradients[0].item()))
    autohalf.backward(loss)
    assert seen == [1]


@pytest.mark.parametrize("recipe", [{"level": "O3"}, {"dtype": "fp16"}], ids=str)
@pytest.mark.parametrize("compute_loss", [in_a_block, autohalf.whole_step(in_a_block)], ids=["model", "whole_step"])
def test_a_discarded_model_frees_its_state_and_graphs(compute_loss, recipe, graph_device, monkeypatch):
    graphs, replay = weakref.WeakSet(), CapturedPass.replay
    monkeypatch.setattr(CapturedPass, "replay", lambda self, *args: graphs.add(self) or replay(self, *args))
    train(graph_device, update_with(compute_loss), graphs=True, **recipe)
    assert events()["CUDA graph replays"] == REPLAYS
    gc.collect()  # the first frees the model, whose callbacks let go of the rest
    gc.collect()
    assert not graphs and not runtime.models.by_id and not runtime.weights.by_id


@pytest.fixture(scope="module")
def transformers():
    """Its models are imported before the emulation of graphs replaces the classes that their annotations name."""
    package = pytest.importorskip("transformers")
    assert package.BertForSequenceClassification and package.GPT2LMHeadModel
    return package


def bert(transformers):
    config = transformers.BertConfig(
        vocab_size=50, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32
    )
    # During a capture it passes a mask where it otherwise has none, and that kernel draws its dropout in another way.
    config.attention_probs_dropout_prob = 0.0
    return transformers.BertForSequenceClassification(config), lambda tokens: tokens[:, 0] % 2


def gpt2(transformers):
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2, use_cache=False)
    return transformers.GPT2LMHeadModel(config), lambda tokens: tokens


@pytest.mark.parametrize(
    ("make", "is_padded"),
    [(bert, False), (bert, True), (gpt2, False), (gpt2, True)],
)
def test_hugging_face_models_are_replayed(make, is_padded, transformers, graph_device, one_attention_kernel):
    results = []
    for graphs in (False, True):
        autohalf.configure(level="O2", dtype="bf16", graphs=graphs)
        torch.manual_seed(0)
        model, labels_of = make(transformers)
        optimizer, losses = torch.optim.SGD(model.to(graph_device).parameters(), lr=0.05), []
        for step in range(STEPS):
            tokens = torch.randint(1, 50, (4, 8)).to(graph_device)
            mask = (torch.arange(8) < torch.tensor([[8], [7], [5], [2 + step % 3]])).long().to(graph_device)
            with autohalf.autocast():
                loss = model(tokens, attention_mask=mask if is_padded else None, labels=labels_of(tokens)).loss
            autohalf.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        results.append(losses)
    assert (events()["CUDA graph replays"], notes()) == (REPLAYS, "")
    assert results[1] == pytest.approx(results[0], rel=1e-3)
