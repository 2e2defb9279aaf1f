"""Compiled or captured, a loop computes what it computes eagerly."""

import gc
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import autohalf
from autohalf.runtime.casting import output_casts
from autohalf.runtime.core.state import runtime
from autohalf.runtime.fused_ops import output_layer
from helpers import events, in_place_of_inductor, notes


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(16), nn.Dropout(dropout)
        self.qkv = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))
        self.register_buffer("future", torch.ones(12, 12, dtype=torch.bool).triu(1))
        self.extra = lambda self, h: h

    def forward(self, h):
        normal = self.norm(h)
        q, k, v = (layer(normal) for layer in self.qkv)
        scores = autohalf.attention_query(q, fixed_mask=True) @ k.transpose(1, 2) / 4
        scores = scores.masked_fill(self.future[: h.size(1), : h.size(1)], float("-inf"))
        return self.extra(self, h + torch.matmul(self.drop(F.softmax(scores, -1)), v))


class Net(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.table, self.head = nn.Embedding(101, 16), nn.Linear(16, 101)
        self.blocks = nn.Sequential(Block(dropout), Block(dropout))

    def forward(self, tokens):
        return self.head(self.blocks(self.table(tokens)))


@pytest.fixture(autouse=True)
def quick_compiler(monkeypatch, device, request):
    """Generating C++ takes a minute a graph on a CPU. Tracing and AOT autograd still run."""
    if request.node.name != "test_one_graph_is_compiled_and_checkpoint_keys_stay[whole-O3]":
        request.getfixturevalue("reference_kernels")
    monkeypatch.setattr(output_layer, "MANY_LOGITS", 100)
    monkeypatch.setattr(output_layer, "WIDE_LAYER", 100)
    monkeypatch.setattr(
        "autohalf.runtime.casting.sdpa_backend.LARGE_QUERIES", 0
    )  # one kernel, and so one dropout mask, for both
    if device == "cpu":
        in_place_of_inductor(monkeypatch, torch._dynamo.lookup_backend("aot_eager"))
    yield
    torch.compiler.reset()


def train(device, steps, *, dropout=0.0, rows=lambda step: 4, meddle=lambda *_: None, **recipe):
    """With a schedule, clipping, accumulation, evaluation, and results that the script keeps."""
    autohalf.configure(**{"level": "O3", "dtype": "bf16", "kernels": "autohalf", **recipe})
    runtime.log.events.clear()
    torch.manual_seed(0)
    model, options, kept = Net(dropout).to(device), types.SimpleNamespace(weight=1.0), []
    optimizer = autohalf.fuse(torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3))
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)
    for step in range(steps):
        meddle(model, options, step)
        tokens = autohalf.async_copy(torch.randint(101, (rows(step), 9))).to(device)

        @autohalf.whole_step
        def compute_loss(model, tokens, options):
            with autohalf.autocast(logits=True):
                logits = model(tokens[:, :-1])
            return logits, options.weight * F.cross_entropy(logits.view(-1, 101), tokens[:, 1:].flatten())

        logits, loss = compute_loss(model, tokens, options)
        autohalf.backward(loss)
        kept.append((loss, logits.softmax(-1)))
        if step % 3 != 1:
            kept.append(autohalf.clip_grad_norm_(model.parameters(), 0.3))
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        if step % 7 == 6:
            with torch.no_grad(), autohalf.autocast():
                kept.append(model.eval()(tokens).softmax(-1))
            model.train()
    return kept, model.state_dict()


def compare(device, changes, steps=6, tolerance=5e-3, **options):
    expected = train(device, steps, **options)
    torch.testing.assert_close(train(device, steps, **options, **changes), expected, rtol=tolerance, atol=tolerance)
    return events(), notes()


@pytest.mark.slow
@pytest.mark.parametrize(("how", "level"), [("blocks", "O3"), ("whole", "O3"), ("blocks", "O1"), ("whole", "O0")])
def test_one_graph_is_compiled_and_checkpoint_keys_stay(device, how, level):
    events, notes = compare(device, {"compile": how}, level=level)
    assert (events["graphs compiled"], notes) == (1, "")


def test_a_short_batch_is_not_compiled_for_but_varying_shapes_are(device):
    assert compare(device, {"compile": "blocks"}, rows=lambda step: 4 - (step == 4))[0]["graphs compiled"] == 1
    assert compare(device, {"compile": "blocks"}, 7, rows=lambda step: 2 + step)[0]["graphs compiled"] == 1


def test_a_short_batch_that_comes_again_does_not_compile_the_model_inside_a_compiled_step(device):
    assert compare(device, {"compile": "whole"}, 8, rows=lambda step: 4 - (step > 4))[0]["graphs compiled"] == 1


def test_checkpointed_blocks_with_fused_attention_are_compiled_and_audited(device):
    def checkpoint_blocks(model, options, step):
        first, second = model.blocks
        model.blocks.forward = lambda h: checkpoint(
            second, checkpoint(first, h, use_reentrant=False), use_reentrant=True
        )

    events, notes = compare(device, {"compile": "blocks"}, meddle=checkpoint_blocks)
    assert events["graphs compiled"] and events["audits"] and not notes, notes


def test_what_cannot_be_compiled_runs_eagerly_with_a_note(device):
    def branch(model, options, step):
        model.blocks[0].extra = model.blocks[1].extra = lambda self, h: h if h.sum() > 0 else 2 * h

    events, notes = compare(device, {"compile": "blocks"}, meddle=branch)
    assert not events["graphs compiled"] and "no torch.compile for Block" in notes


@pytest.mark.parametrize(("how", "is_listed"), [("whole", True), ("blocks", False)])
def test_a_model_that_cannot_be_compiled_whole_has_its_parts_compiled(graph_device, how, is_listed):
    def augment(model, options, step):
        if not step and not is_listed:
            model.first, model.second = model._modules.pop("blocks")
            model.blocks = lambda h: model.second(model.first(h))
        if not step:
            model.table.forward = torch.compiler.disable(model.table.forward)

    events, notes = compare(graph_device, {"compile": how, "graphs": True}, 9, meddle=augment)
    assert "no torch.compile for Net" in notes and "the parts of Net are compiled" in notes and "Block" not in notes
    assert events["graphs compiled"] == 1 and events["CUDA graph replays"]


@pytest.mark.parametrize("use", ["none", "after", "inside", "mapped"])
def test_logits_that_nothing_reads_are_not_upcast(device, monkeypatch, use):
    class WithLoss(Net):
        def forward(self, tokens):
            logits = super().forward(tokens)
            return logits, F.cross_entropy(logits.flatten(0, 1), tokens.flatten())

    autohalf.configure(level="O2", dtype="bf16")
    model, tokens, upcast = WithLoss(0.0).to(device), torch.randint(101, (4, 9), device=device), []
    plain = output_casts.upcast_result
    monkeypatch.setattr(output_casts, "upcast_result", lambda r, *a, **k: plain(upcast.append(r) or r, *a, **k))
    lines = {
        "inside": "logits, loss = model(tokens); loss = loss + logits.mean()",
        "mapped": "logits, loss = list(map(model, [tokens, tokens]))",
    }
    script = f"""def step(model, tokens):
    @autohalf.whole_step
    def compute_loss(model, tokens):
        with autohalf.autocast():
            {lines.get(use, "logits, loss = model(tokens)")}
        return logits, loss
    logits, loss = compute_loss(model, tokens)
    return {"logits" if use == "after" else "loss"}"""
    exec(script, names := {"autohalf": autohalf})
    result = names["step"](model, tokens)
    assert all(tensor.dtype == torch.float32 for tensor in (result if use == "mapped" else [result]))
    assert {logits is None for logits, _ in upcast} == {use == "none"}


def test_a_weight_that_is_later_written_in_the_forward_is_not_lost_in_its_copy(device):
    def shrink(self, h):
        with torch.no_grad():
            self.qkv[0].bias.mul_(0.5)
        return h

    def late_write(model, options, step):
        if step == 4:
            model.blocks[0].extra = shrink

    assert compare(device, {"compile": "blocks"}, meddle=late_write)[0]["graphs compiled"] == 2


@pytest.mark.parametrize(
    "recipe",
    [{}, {"level": "O2"}, {"level": "O2", "dtype": "fp16"}, {"compile": "blocks"}, {"compile": "whole"}],
    ids=str,
)
def test_the_step_is_replayed_with_dropout_and_a_short_batch(recipe, graph_device):
    def freeze_table(model, options, step):
        """A compiled table sums its gradients with atomics, in another order each time."""
        if not step and recipe.get("compile") == "whole":
            model.table.requires_grad_(False)

    events, notes = compare(
        graph_device,
        {"graphs": True},
        30,
        1e-4,
        dropout=0.2,
        meddle=freeze_table,
        rows=lambda step: 3 if step % 10 == 9 else 4,
        **recipe,
    )
    assert (events["CUDA graphs captured"], events["CUDA graph replays"], notes) == (2, 24, "")


def test_a_setting_that_changes_after_capture_is_followed(graph_device):
    def anneal(model, options, step):
        options.weight = 1.0 if step < 10 else 0.5

    assert compare(graph_device, {"graphs": True}, 20, 1e-4, meddle=anneal)[0]["CUDA graphs captured"] == 2


def test_a_setting_that_always_changes_leaves_the_model_its_own_graphs(graph_device):
    def anneal(model, options, step):
        options.weight = 1 / (1 + step)

    events, notes = compare(graph_device, {"graphs": True}, 30, 1e-3, meddle=anneal)
    assert (
        events["CUDA graph replays"] > 10
        and "no CUDA graphs for compute_loss: `SimpleNamespace.weight` keeps changing" in notes
    )


def test_the_cache_of_shapes_is_bounded(monkeypatch, graph_device):
    monkeypatch.setattr("autohalf.runtime.executors.graph_budget.MAX_GRAPHS", 3)
    assert (
        compare(graph_device, {"graphs": True}, 40, 1e-4, rows=lambda step: 1 + step % 6)[0]["CUDA graphs captured"]
        == 3
    )


def test_a_discarded_model_is_freed(graph_device):
    references = []
    train(graph_device, 8, graphs=True, meddle=lambda model, *_: references.append(weakref.ref(model.head.weight)))
    assert events()["CUDA graph replays"]
    gc.collect()
    gc.collect()
    assert references[0]() is None
