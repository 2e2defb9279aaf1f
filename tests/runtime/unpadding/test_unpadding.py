"""Rows are skipped only where nothing reads them, and the script then sees what it saw before."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autohalf
from helpers import events, notes, with_quick_compiler
from padded_models import (
    DEVICE,
    IGNORED,
    WIDTH,
    WORDS,
    Encoder,
    Translator,
    additive_mask,
    asserting,
    batches,
    causal_mask,
    distance_mask,
    emulate_varlen_attention,
    first_token,
    next_token,
    tagging,
    train,
)

UNPADDED, CHUNKED = "batches unpadded", "losses in chunks"


def compare(make, data=None, **settings):
    data = list(batches() if data is None else data)
    expected = train(make, data)
    torch.testing.assert_close(train(make, data, **settings or {"unpad": True}), expected, rtol=1e-4, atol=1e-5)
    return events()


def in_turns(names, *always):
    """Tracing takes a second a model, so a plain run has only some of them."""
    return [pytest.param(name, marks=() if name in always else pytest.mark.slow) for name in names]


def masked_mean(model, x, real, labels):
    return model.head((x * real[..., None]).sum(1) / real.sum(1, keepdim=True)).square().mean()


def masked_maximum(model, x, real, labels):
    return model.head(x.masked_fill(~real[..., None], -1e9).amax(1)).square().mean()


def last_token(model, x, real, labels):
    return model.head(x[torch.arange(len(x), device=x.device), real.sum(1) - 1]).square().mean()


def weighted_by_mask(model, x, real, labels):
    losses = F.cross_entropy(model.head(x).transpose(1, 2), labels.clamp_min(0), reduction="none")
    return (losses * real).sum() / real.sum()


def each_loss(model, x, real, labels):
    losses = F.cross_entropy(model.head(x).transpose(1, 2), labels, reduction="none")
    return losses.mean(), losses


def gathered_by_hand(model, x, real, labels):
    chosen = model.head(x).log_softmax(-1)[:, :-1].gather(-1, labels[:, 1:, None].clamp_min(0)).squeeze(-1)
    return -torch.where(real[:, 1:], chosen, 0.0).sum(1).mean()


def with_accuracy(model, x, real, labels):
    logits = model.head(x)
    weights = torch.linspace(0.5, 2, WORDS, device=x.device)
    with torch.no_grad():
        right = ((logits.argmax(-1) == labels) & real).sum()
    return F.nll_loss(logits.log_softmax(-1).flatten(0, 1), labels.flatten(), weights), right


def unused_second_head(model, x, real, labels):
    """Weight decay must not reach it."""
    return tagging(model, x, real, labels), model.other_head(x[:, 0])


def with_constant_teacher(model, x, real, labels):
    with torch.no_grad():
        wanted = model.head(x).tanh()
    return ((model.head(x) - wanted).square().sum(-1) * real).sum() / real.sum()


def with_teacher_in_inference_mode(model, x, real, labels):
    with torch.inference_mode():
        wanted = (2 * model.head(x)).softmax(-1)
    losses = F.kl_div(model.head(x).log_softmax(-1), wanted.clone(), reduction="none").sum(-1)
    return (losses * real).sum() / real.sum()


def with_constants_and_noise(model, x, real, labels):
    """A cache of keys begins as an empty vector."""
    cached = torch.cat([torch.tensor([], device=x.device), x], -2)
    scaled = cached * torch.tensor([0.5, 2.0] * (WIDTH // 2), device=x.device) + 0 * torch.randn_like(x)
    F.dropout(scaled, 0.0).mul_(0.5)
    near = F.mse_loss(scaled, x.detach(), reduction="none").mean(-1) - F.cosine_similarity(scaled, x, dim=-1)
    return (near * real).mean()


QUALIFYING = {
    "first token": functools.partial(Encoder, first_token, additive_mask, depth=2),
    "tagging": functools.partial(Encoder, tagging),
    "causal mask, rotary": functools.partial(Encoder, next_token, causal_mask, is_rotary=True),
    "causal without a mask": functools.partial(Encoder, next_token, None, is_causal=True, depth=2),
    "a bias by distance": functools.partial(Encoder, tagging, distance_mask),
    "encoder-decoder": functools.partial(Translator, batch_first=True),
    "encoder-decoder, sequence first": functools.partial(Translator, batch_first=False, norm_first=True),
    **{
        read.__name__: functools.partial(Encoder, read)
        for read in (
            masked_mean, masked_maximum, last_token, weighted_by_mask, each_loss, gathered_by_hand, with_accuracy,
            unused_second_head, with_constant_teacher, with_teacher_in_inference_mode, with_constants_and_noise,
        )
    },
}  # fmt: skip


@pytest.mark.parametrize("name", in_turns(QUALIFYING, "causal mask, rotary"))
def test_padding_that_nothing_reads_is_skipped(name):
    assert compare(QUALIFYING[name], batches(5)).get(UNPADDED, 0) >= 2, notes()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["causal mask, rotary", "encoder-decoder"])
def test_lengths_that_vary_share_one_trace(name):
    assert compare(QUALIFYING[name], batches(10, (12, 15, 10, 17, 13))).get(UNPADDED, 0) >= 5, notes()


def over_all_positions(model, x, real, labels):
    return F.cross_entropy(model.other_head(x).squeeze(-1), real.sum(1) - 1)


def unmasked_mean(model, x, real, labels):
    return model.head(x.mean(1)).square().mean()


def returned_logits(model, x, real, labels):
    logits = model.head(x)
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits


def logged_size(model, x, real, labels):
    return tagging(model, x, real, labels), x.detach().norm()


class Statistics(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.mT).mT


class Smoothed(nn.Module):
    def forward(self, x):
        return x + x.roll(-1, 1)


TRAPS = {
    "a softmax over all positions": (functools.partial(Encoder, over_all_positions), "cross_entropy_loss"),
    "unmasked pooling": (functools.partial(Encoder, unmasked_mean), "`mean`"),
    "logits that the script gets": (functools.partial(Encoder, returned_logits), "a result that the script reads"),
    "a logged statistic": (functools.partial(Encoder, logged_size), "could be skipped"),
    "batch statistics": (lambda: Encoder(tagging, between=Statistics(WIDTH)), "running statistics"),
    "an assertion": (functools.partial(Encoder, asserting), "asserts"),
    "neighbours": (lambda: Encoder(first_token, between=Smoothed(), depth=2), "`roll`"),
}


@pytest.mark.parametrize("name", in_turns(TRAPS, "logits that the script gets"))
def test_padding_that_is_read_is_computed(name):
    make, cause = TRAPS[name]
    assert UNPADDED not in compare(make, batches(5))
    assert cause in notes()


def test_a_refusal_inside_a_block_leaves_that_block():
    def read(model, x, real, labels):
        with torch.autocast(DEVICE, enabled=False):
            return tagging(model, F.instance_norm(x), real, labels)

    assert UNPADDED not in compare(functools.partial(Encoder, read), batches(4))
    layer = nn.Linear(1, 1, bias=False, device=DEVICE)
    for value in (1.0, 2.0):  # the casts of weights are cached until the outermost block ends
        nn.init.constant_(layer.weight, value)
        with torch.autocast(DEVICE):
            assert layer(torch.ones(1, device=DEVICE)) == value


@pytest.mark.slow
def test_a_batch_without_labels_gives_finite_gradients():
    def read(model, x, real, labels):
        logits = model.head(x / x.norm(dim=-1, keepdim=True)).flatten(0, 1)
        return 0.1 * F.cross_entropy(logits, labels.flatten(), reduction="sum") + masked_mean(model, x, real, labels)

    data = batches(5, edit=lambda step, ids, labels: (ids, labels.fill_(IGNORED) if step == 4 else labels))
    assert compare(functools.partial(Encoder, read), data)[UNPADDED] == 2


@pytest.mark.slow
def test_results_keep_their_strides():
    def read(model, x, real, labels):
        by_position = model.head(x.transpose(0, 1).contiguous()) * real.t().contiguous()[..., None]
        return by_position.square().mean(), by_position

    seen, _ = train(functools.partial(Encoder, read), batches(4), unpad=True)
    assert events()[UNPADDED] and seen[-1][1].is_contiguous()


@pytest.mark.slow
def test_attention_without_a_mask_reads_the_padding():
    compare(functools.partial(Encoder, tagging, None), batches(6))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: -gradient)


@torch.compiler.allow_in_graph
def reversed_gradient(x):
    return Reversed.apply(x) * 1


@pytest.mark.slow
@pytest.mark.parametrize("function", [Reversed.apply, reversed_gradient])
def test_a_backward_of_the_scripts_own_is_kept(function):
    def read(model, x, real, labels):
        return tagging(model, function(x), real, labels)

    assert UNPADDED not in compare(functools.partial(Encoder, read), batches(5))


def label_on_padding(step, ids, labels):
    if step >= 8:
        labels[0, -1] = 3
    return ids, labels


def no_padding_or_no_labels(step, ids, labels):
    if step % 4 == 3:
        labels[1:] = IGNORED
    return (ids.clamp_min(1), labels) if step % 4 == 2 and step > 4 else (ids, labels)


def with_a_hole(step, ids, labels):
    ids[1, 1] *= step < 8
    return ids, labels


@pytest.mark.usefixtures("graph_device")
@pytest.mark.parametrize("edit", in_turns([label_on_padding, no_padding_or_no_labels, with_a_hole], label_on_padding))
def test_each_batch_decides_its_own_rows_under_graphs(edit):
    found = compare(QUALIFYING["tagging"], batches(20, edit=edit), unpad=True, graphs=True, audit=True)
    assert found[UNPADDED] >= 15 and found["CUDA graph replays"] >= 6, notes()
    assert found["token counts and gradient norms replayed"] >= 6 or torch.__version__ < "2.11"


@pytest.mark.slow
def test_a_query_without_any_key_runs_padded():
    def empty_sequence(step, ids, labels):
        ids[2] *= step != 6
        return ids, labels

    found = compare(QUALIFYING["first token"], batches(8, edit=empty_sequence))
    assert found[UNPADDED] >= 3
    assert any("can attend to no other" in refusal["cause"] for refusal in autohalf.report()["refusals"])


def classes_second(model, x, real, labels):
    return F.cross_entropy(model.head(x).float().permute(0, 2, 1)[..., :-1], labels[:, 1:], reduction="sum") / 20


@pytest.mark.slow
@pytest.mark.usefixtures("reference_kernels")
@pytest.mark.parametrize(("read", "unpad"), [(tagging, False), (next_token, True), (classes_second, True)])
def test_a_wide_output_layer_runs_in_chunks(read, unpad):
    found = compare(
        functools.partial(Encoder, read, causal_mask, classes=2051), batches(6), chunk_loss=True, unpad=unpad
    )
    assert found[CHUNKED] >= 2 and (UNPADDED in found) == unpad


@pytest.mark.slow
def test_logits_that_are_read_exist_whole():
    assert CHUNKED not in compare(
        functools.partial(Encoder, returned_logits, classes=2051), batches(5), chunk_loss=True
    )
    assert "no loss in chunks" in notes()


@pytest.fixture
def varlen_kernel(monkeypatch):
    if DEVICE == "cpu":
        emulate_varlen_attention(monkeypatch)


def in_bf16(make, data, **settings):
    """Against the same recipe with padding, and in units of how far that is from fp32."""
    data, recipe = list(data), {"level": "O2", "dtype": "bf16"}
    exact, padded, found = (train(make, data, **own)[1] for own in ({}, recipe, recipe | {"unpad": True} | settings))
    errors = [torch.cat([(own[name] - exact[name]).flatten() for name in exact]).norm() for own in (found, padded)]
    return errors[0] / errors[1]


@pytest.mark.slow
@pytest.mark.usefixtures("varlen_kernel")
@pytest.mark.parametrize(
    ("name", "has_kernel"),
    [
        ("first token", True), ("causal mask, rotary", True), ("causal without a mask", True),
        ("encoder-decoder", True), ("a bias by distance", False),
    ],
)  # fmt: skip
def test_variable_length_attention_runs_where_the_mask_allows(name, has_kernel):
    assert in_bf16(QUALIFYING[name], batches(8)) < 2
    assert events()[UNPADDED] >= 4 and ("batches with variable-length attention" in events()) == has_kernel, notes()


@pytest.mark.slow
@pytest.mark.usefixtures("varlen_kernel")
@pytest.mark.parametrize(
    ("name", "lengths"),
    [("first token", (24,)), pytest.param("encoder-decoder", (24, 30, 20, 27), marks=pytest.mark.gpu)],  # 45 s
)
def test_pieces_are_compiled_once_for_any_number_of_rows(monkeypatch, name, lengths):
    if DEVICE == "cpu":
        with_quick_compiler(monkeypatch)
    data, make = list(batches(24, lengths, size=6)), functools.partial(QUALIFYING[name], depth=2)
    assert in_bf16(make, data, compile="blocks", graphs=DEVICE == "cuda", audit=True) < 2
    assert events()[UNPADDED] >= 18 and not notes()
    assert 0 < events()["graphs compiled"] <= (3 if len(lengths) == 1 else 9) + 2  # and the masks, twice
