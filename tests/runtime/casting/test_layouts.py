import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autohalf
from autohalf.runtime.fused_ops import output_layer
from helpers import notes


class Convolutions(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.body, self.ending = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3)), ending

    def forward(self, x):
        self.features = self.body(x)
        self.was_channels_last = self.features.is_contiguous(memory_format=torch.channels_last)
        return self.ending(self.features)


def results(ending, device, **recipe):
    autohalf.configure(level="O2", dtype="bf16", **recipe)
    torch.manual_seed(0)
    model = Convolutions(ending).to(device)
    for _ in range(3):
        model.zero_grad()
        with autohalf.autocast():
            out = model(torch.randn(2, 3, 9, 9, device=device))
        autohalf.backward(out.view(-1).square().mean())
    assert all(weight.is_contiguous() and weight.grad.is_contiguous() for weight in model.parameters())
    return [out, model.features.view(2, -1), model.body[2].weight.grad], model.was_channels_last


@pytest.mark.parametrize(
    "ending",
    [lambda h: h, torch.sigmoid, lambda h: h.view(2, -1), lambda h: h[:, :4], lambda h: h.view_as(torch.empty(400))],
)
def test_views_work_inside_and_outside_a_channels_last_model(ending, device):
    found, was_channels_last = results(ending, device, channels_last=True)
    assert was_channels_last
    torch.testing.assert_close(found, results(ending, device)[0], rtol=0.02, atol=0.02)


def test_a_write_through_a_view_switches_channels_last_off(device):
    def ending(h):
        h.view(-1).mul_(3)
        return h

    found, was_channels_last = results(ending, device, channels_last=True)
    assert not was_channels_last and "no channels_last" in autohalf.report()["notes"][0]
    torch.testing.assert_close(found, results(ending, device)[0], rtol=0.02, atol=0.02)


def test_a_view_that_fails_in_the_original_too_for_its_size_still_fails(device):
    with pytest.raises(RuntimeError, match="invalid for input of size"):
        results(lambda h: h.view(7, 7), device, channels_last=True)


LOSSES = {
    "flattened": lambda logits, y: F.cross_entropy(logits.view(-1, logits.size(-1)), y.view(-1)),
    "shifted": lambda logits, y: F.cross_entropy(logits[:, :-1].contiguous().view(-1, 101), y[:, 1:].reshape(-1)),
    "transposed": lambda logits, y: F.cross_entropy(logits.transpose(1, 2), y, reduction="none")[:, 1].sum(),
    "smoothed": lambda logits, y: nn.CrossEntropyLoss(ignore_index=3, label_smoothing=0.2)(logits[0], y[0]),
}


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_cross_entropy_reads_16_bit_logits(loss, inside, device, monkeypatch):
    class Head(nn.Linear):
        def forward(self, x, y):
            return loss(super().forward(x), y) if inside else super().forward(x)

    monkeypatch.setattr(output_layer, "MANY_LOGITS", 100)
    monkeypatch.setattr(output_layer, "WIDE_LAYER", 100)
    model, x, y = (
        Head(8, 101).to(device),
        torch.randn(2, 5, 8, device=device),
        torch.arange(10, device=device).view(2, 5),
    )
    found = []
    for fused in (False, True):
        autohalf.configure(dtype="bf16", fuse_loss=fused)
        with autohalf.autocast(logits=True):
            out = model(x, y)
        value = out if inside else loss(out, y)
        read = [] if inside else [out.argmax(-1), out.softmax(-1), torch.max(out, 1)[0], out.dtype == torch.float32]
        found.append([value, *read, *torch.autograd.grad(value, model.parameters())])
        assert ("fused cross-entropy" in autohalf.report()["events"]) == fused
    torch.testing.assert_close(found[1][:-2], found[0][:-2])
    torch.testing.assert_close(found[1][-2:], found[0][-2:], rtol=0.02, atol=0.01)


def test_a_wrapper_that_calls_the_model_gets_fp32_logits_to_write_to(device, monkeypatch):
    def without_first_class(x):
        logits = model(x)
        logits[:, 0] = -1e9
        return logits

    monkeypatch.setattr(output_layer, "MANY_LOGITS", 100)
    model = nn.Linear(8, 101).to(device)
    autohalf.configure(dtype="bf16")
    with autohalf.autocast(logits=True):
        out = without_first_class(torch.randn(4, 8, device=device))
    assert (out[:, 0] == -1e9).all()


@pytest.fixture
def gapped(monkeypatch):
    """Makes every linear layer count as odd and wide, and lists those that ran with gaps."""
    calls, aligned_linear = [], output_layer.kernels.aligned_linear
    monkeypatch.setattr(output_layer, "is_odd_and_wide", lambda x, weight: True)
    monkeypatch.setattr(output_layer.kernels, "aligned_linear", lambda *args: calls.append(1) or aligned_linear(*args))
    autohalf.configure(level="O2", dtype="bf16", audit=False)  # its passes would be listed too
    return calls


def margins(flatten, device, context=torch.enable_grad, starts_at=0):
    """What each of five passes has taken off its first logit, which the model does through a flat view."""

    class Head(nn.Linear):
        def forward(self, x, margin):
            logits = super().forward(x)
            flat = flatten(logits)
            if margin:
                flat[0] -= margin
            return logits

    model, x = Head(8, 101, bias=False).to(device), torch.zeros(4, 8, device=device)
    with context(), autohalf.autocast():
        return [-model(x, 2 * (step >= starts_at))[0, 0].item() for step in range(5)]


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("flatten", [lambda t: t.view(-1), lambda t: t.reshape(-1), torch.flatten])
def test_a_write_through_a_view_reaches_the_result_of_an_odd_layer(flatten, context, device, gapped):
    assert margins(flatten, device, context) == [2] * 5 and not gapped


def test_an_odd_layer_whose_result_is_only_read_gets_gaps_after_one_pass(device, gapped):
    assert margins(lambda t: t.view(-1), device, starts_at=5) == [0] * 5 and len(gapped) == 4 and not notes()


def test_a_write_that_begins_later_is_reported_and_ends_the_gaps(device, gapped):
    assert margins(lambda t: t.view(-1), device, starts_at=2)[3:] == [2, 2] and len(gapped) == 2
    assert "this pass lost that write" in notes()
