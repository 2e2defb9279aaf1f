"""A loop with graphs must compute what the same loop computes without them."""

import itertools
import random
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import autohalf

pytestmark = pytest.mark.usefixtures("graph_device")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Net(nn.Module):
    def __init__(self, middle=lambda self, h: h):
        super().__init__()
        self.middle, self.temperature, self.calls = middle, 1.0, 0
        self.body = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Linear(32, 32), nn.LayerNorm(32))
        self.head, self.spare = nn.Linear(32, 4), nn.Linear(32, 4)

    def forward(self, x):
        h = self.middle(self, self.body(x)) / self.temperature
        return {"logits": self.head(h), "spare": self.spare(h)}


def plain_step(model, x, step):
    with autohalf.autocast():
        out = model(x)["logits"]
    autohalf.backward(out.sin().mean())
    return out


def compare(one_step=plain_step, middle=lambda self, h: h, steps=16, rows=lambda step: 8, **recipe):
    results = []
    for graphs in (False, True):
        autohalf.configure(**{"level": "O2", "dtype": "bf16", "kernels": "autohalf", **recipe}, graphs=graphs)
        torch.manual_seed(0)
        random.seed(0)
        model, kept = Net(middle).to(DEVICE), []
        optimizer = autohalf.fuse(torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5, weight_decay=0.01))
        for step in range(steps):
            kept.append(one_step(model, torch.randn(rows(step), 16).to(DEVICE), step))
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()
        results.append((kept, model.state_dict(), model.calls, torch.rand(3, device=DEVICE)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    return autohalf.report()["events"].get("CUDA graph replays", 0), " ".join(autohalf.report()["notes"])


@pytest.mark.parametrize(
    "recipe", [{}, {"dtype": "fp16"}, {"level": "O1", "black_list": ["head"]}, {"level": "O0"}], ids=str
)
def test_replays_with_accumulation_kept_outputs_and_an_unused_head(recipe):
    assert compare(**recipe) == (11, "")


def test_dropout_draws_the_same_masks():
    assert compare(middle=lambda self, h: F.dropout(h, 0.3, self.training))[0] == 11


def test_constants_that_the_forward_makes():
    assert compare(middle=lambda self, h: h * h.new_tensor(0.5) + torch.tensor(2, device=h.device)) == (11, "")


def test_each_shape_gets_its_own_graphs():
    assert compare(steps=30, rows=lambda step: (8, 5, 12)[step % 3])[0] == 25
    assert autohalf.report()["events"]["CUDA graphs captured"] == 3


@pytest.mark.parametrize("recipe", [{}, {"dtype": "fp16"}], ids=str)
def test_non_reentrant_checkpointing(recipe):
    def in_segments(self, h):
        return checkpoint_sequential(
            self.body[2:], 2, checkpoint(self.body[3], h, use_reentrant=False), use_reentrant=False
        )

    assert compare(middle=in_segments, **recipe) == (11, "")


def test_evaluation_in_between():
    def step_and_evaluate(model, x, step):
        model.eval()
        with torch.no_grad(), autohalf.autocast():
            evaluated = model(x)["logits"]
        model.train()
        return plain_step(model, x, step), evaluated

    assert compare(step_and_evaluate)[0] == 11


def test_two_passes_before_one_backward_with_input_gradients():
    def siamese(model, x, step):
        x.requires_grad_()
        with autohalf.autocast():
            loss = (model(x)["logits"] * model(x.flip(1))["logits"]).mean()
        autohalf.backward(loss)
        return x.grad

    assert compare(siamese)[0] > 5


def test_an_attribute_that_changes_after_capture():
    def anneal(model, x, step):
        model.temperature = 1.0 if step < 9 else 2.0
        return plain_step(model, x, step)

    assert compare(anneal, steps=20)[0] == 14


def test_weights_that_are_replaced_or_frozen_after_capture():
    def meddle(model, x, step):
        if step == 8:
            model.head.weight.data = model.head.weight.data * 2
        if step == 16:
            model.body[0].requires_grad_(False)
        return plain_step(model, x, step)

    assert compare(meddle, steps=24)[0] > 5


@pytest.mark.parametrize("surprise", ["other output", "second backward", "create_graph"])
def test_a_late_surprise_is_recomputed(surprise):
    def step_with_surprise(model, x, step):
        with autohalf.autocast():
            out = model(x)
        loss = out["logits"].sin().mean()
        if step == 9 and surprise == "other output":
            loss = loss + out["spare"].sin().mean()
        elif step == 9 and surprise == "second backward":
            autohalf.backward(out["logits"].mean(), retain_graph=True)
        elif step == 9:
            loss = loss + autohalf.grad(loss, model.head.weight, create_graph=True)[0].square().sum()
        autohalf.backward(loss)
        return loss

    replays, notes = compare(step_with_surprise, middle=lambda self, h: F.dropout(h, 0.3), level="O0")
    assert replays == 5 and "differentiated twice" in notes


def test_a_model_that_writes_into_its_batch_runs_eagerly():
    class Annotating(nn.Linear):
        def forward(self, batch):
            batch["total"] = batch["x"].sum()
            return super().forward(batch["x"])

    autohalf.configure(dtype="bf16", graphs=True)
    model = Annotating(4, 4).to(DEVICE)
    for step in range(9):
        batch = {"x": torch.full((2, 4), float(step)).to(DEVICE)}
        with autohalf.autocast():
            autohalf.backward(model(batch).sum())
        assert batch["total"] == 8 * step
    assert "changes a list, a dict or a dataclass" in autohalf.report()["notes"][0]


def carry_a_mean(self, h):
    self.mean = 0.5 * getattr(self, "mean", 0) + h.detach().float().mean()
    return h + self.mean


def keep_the_one_before(self, h):
    self.earlier, self.latest = getattr(self, "latest", None), h.detach().float()
    return h


def count_calls(self, h):
    self.calls += 1
    return h * (1 + self.calls % 2)


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        (lambda self, h: h if h.mean().item() > 0 else -h, "waits for the GPU"),
        (lambda self, h: h * h[h > 0].mean(), "waits for the GPU"),
        pytest.param(lambda self, h: h + h.cpu().sum(0).cuda(), "copies between", marks=pytest.mark.gpu),
        pytest.param(lambda self, h: (torch.cuda.synchronize(), h)[1], "waits for the GPU", marks=pytest.mark.gpu),
        pytest.param(
            lambda self, h: h + torch.linalg.matrix_exp(h.T @ h / 999).mean(), "no CUDA graphs", marks=pytest.mark.gpu
        ),
        (lambda self, h: h * random.random(), "random numbers on the CPU"),
        (lambda self, h: h * torch.rand(()), "random numbers on the CPU"),
        (lambda self, h, endless=itertools.repeat(2): h * next(endless), "a repeat, whose state cannot be read"),  # noqa: B008
        (lambda self, h: h * (1 + 0 * time.time()), "calls time.time"),
        (lambda self, h: print(end="") or h, "calls print"),
        (lambda self, h: (h.requires_grad and h.register_hook(torch.neg), h)[1], "registers a hook"),
        (carry_a_mean, "carries a tensor from call to call in `Net.mean`"),
        (keep_the_one_before, "carries a tensor from call to call in `Net.latest`"),
        (count_calls, "`Net.calls` keeps changing"),
    ],
)
def test_unsafe_models_run_eagerly_with_a_note(middle, reason):
    replays, notes = compare(middle=middle, steps=24)
    assert replays == 0 and reason in notes


def test_attention_with_dropout_and_a_mask_is_replayed(one_attention_kernel):
    def attend(self, h):
        rows, mask = h.view(1, 2, -1, 16), h.new_zeros(len(h), len(h))
        return F.scaled_dot_product_attention(rows, rows, rows, mask, dropout_p=0.2).reshape(h.shape)

    replays, notes = compare(middle=attend)
    assert replays == 11 and "CUDA graphs" not in notes
