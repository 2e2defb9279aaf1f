"""Batches of tokens are padded only where that changes nothing."""

import itertools

import hypothesis
import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn

import autohalf
from autohalf.runtime.executors.padded_lengths import bucket_of
from helpers import events, notes

pytestmark = pytest.mark.usefixtures("graph_device")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LENGTHS = [40, 21, 27, 19, 30, 23, 18, 29, 25, 37, 22, 31, 33, 26]


def mean_of_labelled(self, logits, mask, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


class Tagger(nn.Module):
    def __init__(self, loss=mean_of_labelled, is_masked=True, norm=None):
        super().__init__()
        self.loss, self.is_masked, self.norm, self.tokens = loss, is_masked, norm or nn.Identity(), 0
        self.words, self.places, self.head = nn.Embedding(20, 8), nn.Embedding(40, 8), nn.Linear(8, 5)

    def forward(self, input_ids, attention_mask, labels):
        h = self.words(input_ids) + self.places(torch.arange(input_ids.shape[1], device=input_ids.device))
        mask = attention_mask[:, None].bool() if self.is_masked else None
        logits = self.head(self.norm((h + F.scaled_dot_product_attention(h, h, h, mask)).mT).mT)
        return self.loss(self, logits, attention_mask, labels), logits


def forward(model, ids, mask, labels):
    with autohalf.autocast():
        return model(ids, mask, labels=labels)


def train(pad, unlabelled=-100, forward=forward, **options):
    autohalf.reset()
    autohalf.configure(level="O0", graphs=pad, pad_lengths=pad)
    torch.manual_seed(0)
    model, seen = Tagger(**options).to(DEVICE), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for length in LENGTHS:
        ids = torch.randint(1, 20, (3, length)).to(DEVICE)
        mask = (torch.arange(length) < torch.tensor([[length], [9], [12]])).long().to(DEVICE)
        loss, logits = forward(model, ids, mask, (ids % 5).masked_fill(mask == 0, unlabelled))
        optimizer.zero_grad()
        autohalf.backward(loss + 0.01 * logits.view(-1, 5).square().mean())
        optimizer.step()
        seen += [loss.detach(), logits.detach()]
    return seen, model.state_dict(), model.tokens


def compare(**options):
    expected = train(False, **options)
    torch.testing.assert_close(train(True, **options), expected, rtol=1e-3, atol=1e-4)
    return events()


def test_lengths_that_never_repeat_share_a_graph_and_train_the_same():
    counted = compare()
    assert counted["batches padded"] == len(LENGTHS) - 1 and not notes()
    assert counted["CUDA graphs captured"] <= 2 and counted["CUDA graph replays"] >= 6


def test_a_whole_step_leaves_varying_lengths_to_its_model():
    counted = compare(forward=autohalf.whole_step(forward))
    assert counted["batches padded"] >= 8 and counted["CUDA graph replays"] >= 4 and not notes()


def mean_of_all(self, logits, mask, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").mean()


def counting_tokens(self, logits, mask, labels):
    self.tokens += labels.numel()
    return mean_of_labelled(self, logits, mask, labels)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"is_masked": False}, "are not masked"),
        ({"norm": nn.BatchNorm1d(8, affine=False, track_running_stats=False)}, "are not masked"),
        ({"loss": mean_of_all}, "depend on the length"),
        ({"loss": counting_tokens}, "changes its own state"),
    ],
    ids=["unmasked attention", "batch statistics", "a mean over all positions", "a counter"],
)
def test_a_model_that_would_see_the_padding_gets_none(options, cause):
    assert not compare(**options)["batches padded"] and cause in notes()


def test_a_model_that_changes_from_some_length_on_is_caught_before_a_batch_crosses_that():
    def with_threshold(self, logits, mask, labels):
        return mean_of_labelled(self, logits * (1 if labels.shape[1] > 19 else 2), mask, labels)

    assert compare(loss=with_threshold)["batches padded"] == 2 and "depend on the length" in notes()


def test_a_loss_with_another_label_for_padding_is_never_given_ours():
    def ignoring_zero(self, logits, mask, labels):
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=0)

    assert not compare(loss=ignoring_zero, unlabelled=0)["batches padded"] and not notes()


@hypothesis.given(st.integers(1, 1 << 16))
def test_a_bucket_is_close_above_its_lengths(length):
    assert length <= (bucket := bucket_of(length)) < max(length + 16, 1.25 * length) and bucket_of(bucket) == bucket


def test_there_are_few_buckets():
    assert len(list(itertools.groupby(map(bucket_of, range(1, 513))))) == 16
