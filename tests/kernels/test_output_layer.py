import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from autohalf_kernels import aligned_linear, cross_entropy, cross_entropy_reference

pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# One step of the type: Triton's interpreter truncates where a GPU rounds.
GRADIENT_TOLERANCE = {torch.float32: 1e-5, torch.float16: 2.0**-10, torch.bfloat16: 2.0**-7}


def check_loss(logits, target, **options):
    wide = logits.detach().double().requires_grad_()
    ours, expected = cross_entropy(logits.requires_grad_(), target, **options), F.cross_entropy(wide, target, **options)
    torch.testing.assert_close(ours.double(), expected, rtol=1e-5, atol=1e-5, equal_nan=True)
    upstream = torch.rand_like(ours)
    found, wanted = torch.autograd.grad(ours, logits, upstream)[0], torch.autograd.grad(expected, wide, upstream)[0]
    assert found.dtype == logits.dtype
    torch.testing.assert_close(found.double(), wanted, rtol=GRADIENT_TOLERANCE[logits.dtype], atol=1e-6)


@settings(max_examples=25)
@given(
    rows=st.integers(1, 5),
    classes=st.sampled_from([1, 2, 77, 128, 4096, 4097, 9001]),
    gap=st.integers(0, 3),
    dtype=st.sampled_from(list(GRADIENT_TOLERANCE)),
    smoothing=st.sampled_from([0.0, 0.1]),
    ignored=st.sampled_from([-100, 0]),
    reduction=st.sampled_from(["mean", "sum", "none"]),
)
def test_loss_matches_float64(rows, classes, gap, dtype, smoothing, ignored, reduction):
    torch.manual_seed(0)
    logits = (5 * torch.randn(rows, classes + gap, device=DEVICE)).to(dtype)[:, :classes]
    target = torch.randint(classes, (2 * rows,), device=DEVICE)[::2]
    target[1::2] = ignored
    check_loss(logits, target, ignore_index=ignored, label_smoothing=smoothing, reduction=reduction)


def test_classes_that_are_masked_out():
    logits = torch.randn(3, 5000, device=DEVICE)
    logits[:, :4500] = -torch.inf
    check_loss(logits, torch.tensor([4500, 4999, 4700], device=DEVICE))


def test_a_target_that_is_no_class_gives_nan():
    losses = cross_entropy(torch.randn(3, 9, device=DEVICE), torch.tensor([9, 2, -1], device=DEVICE), reduction="none")
    assert losses.isnan().tolist() == [True, False, True]


def test_second_derivatives_of_the_loss():
    def curvature(function):
        torch.manual_seed(0)
        logits = torch.randn(4, 9, device=DEVICE, requires_grad=True)
        (slope,) = torch.autograd.grad(function(logits, torch.arange(4, device=DEVICE)), logits, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), logits)

    torch.testing.assert_close(curvature(cross_entropy), curvature(cross_entropy_reference))


@pytest.mark.gpu
def test_gpt2s_loss_holds_no_fp32_logits():
    logits = torch.randn(1024, 50257, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    target = torch.randint(50257, (1024,), device=DEVICE)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.autograd.grad(cross_entropy(logits, target), logits)
    assert torch.cuda.max_memory_allocated() - before < 1.1 * logits.nbytes
    check_loss(logits, target, label_smoothing=0.1)


@settings(max_examples=20)
@given(
    leading=st.lists(st.integers(1, 4), min_size=1, max_size=2),
    width=st.sampled_from([5, 64, 65, 201]),
    has_bias=st.booleans(),
    loss=st.sampled_from([torch.sum, lambda out: out.mul_(2).sin().sum(), lambda out: out[..., 1:].square().sum()]),
)
def test_aligned_linear_is_linear(leading, width, has_bias, loss):
    torch.manual_seed(0)
    shapes = [(*leading, 8), (width, 8), (width,)][: 2 + has_bias]
    inputs = [torch.randn(shape, device=DEVICE, dtype=torch.float64, requires_grad=True) for shape in shapes]
    ours, expected = aligned_linear(*inputs), F.linear(*inputs)
    torch.testing.assert_close(ours, expected)
    assert ours.stride(-2) % 8 == 0
    torch.testing.assert_close(torch.autograd.grad(loss(ours), inputs), torch.autograd.grad(loss(expected), inputs))


@pytest.mark.parametrize("width", [37, 101])
def test_what_was_in_the_gap_after_an_odd_row_does_not_reach_the_gradients(width):
    x = torch.randn(32, 16, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    weight = torch.randn(width, 16, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    for _ in range(5):
        leftovers = [torch.full((32, gapped), torch.nan).to(x) for gapped in (64, 128) * 4]
        del leftovers  # the allocator hands their memory out again
        grads = torch.autograd.grad(aligned_linear(x, weight).square().sum(), (x, weight))
        assert all(grad.isfinite().all() for grad in grads)
