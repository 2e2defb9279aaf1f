import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from autohalf_kernels import linear_cross_entropy, linear_cross_entropy_reference
from autohalf_kernels.linear_cross_entropy import rows_per_chunk

pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Two steps of the type, for the logits' gradient and for the result: Triton's interpreter truncates where a GPU rounds.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2.0**-9, torch.bfloat16: 2.0**-6}
LAYOUTS = {
    "dense": lambda x: x,
    "offset": lambda x: torch.cat([x[..., :1], x], -1)[..., 1:],
    "column-major": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "every other": lambda x: x.repeat_interleave(2, -1)[..., ::2],
}


@pytest.fixture(params=["triton", "torch"])
def either_form(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr("autohalf_kernels.support._launch_succeeds", lambda device: False)


def problem(rows, width, classes, dtype=torch.float32, trained=(True, True, True), layout="dense"):
    """Multiples of a quarter, whose logits every dtype holds exactly. There is no bias where `trained` has None."""
    torch.manual_seed(0)
    tensors = [
        torch.randint(-3, 4, shape, device=DEVICE) / 4 for shape in ((rows, width), (classes, width), (classes,))
    ]
    inputs = [
        None if trains is None else LAYOUTS[layout](tensor.to(dtype)).detach().requires_grad_(trains)
        for tensor, trains in zip(tensors, trained, strict=True)
    ]
    return inputs, LAYOUTS[layout](torch.randint(classes, (rows,), device=DEVICE))


def trained_of(inputs):
    return [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]


def in_float64(inputs, target, upstream, **options):
    wide = [None if t is None else t.detach().double().requires_grad_(t.requires_grad) for t in inputs]
    loss = F.cross_entropy(F.linear(*wide), target, **options)
    return loss, torch.autograd.grad(loss * upstream, trained_of(wide))


def relative_error(found, expected):
    return ((found.double() - expected).norm() / expected.norm().clamp(min=1e-3)).item()


def check(inputs, target, chunk_rows, upstream=0.3, **options):
    dtype = inputs[0].dtype
    loss = linear_cross_entropy(*inputs, target, chunk_bytes=chunk_rows * len(inputs[1]) * dtype.itemsize, **options)
    assert type(loss.grad_fn).__name__ == "_LinearCrossEntropyBackward" and loss.dtype == torch.float32
    expected, expected_grads = in_float64(inputs, target, upstream, **options)
    torch.testing.assert_close(loss.double(), expected, rtol=1e-5, atol=1e-5, equal_nan=True)
    for found, wanted in zip(torch.autograd.grad(loss * upstream, trained_of(inputs)), expected_grads, strict=True):
        assert found.dtype == dtype and relative_error(found, wanted) < TOLERANCE[dtype]


@settings(max_examples=25)
@given(
    rows=st.integers(1, 5),
    width=st.sampled_from([3, 8, 17]),
    classes=st.sampled_from([2, 77, 128, 9001]),
    dtype=st.sampled_from(list(TOLERANCE)),
    trained=st.sampled_from([(True, True, True), (True, True, None), (True, False, False), (False, False, True)]),
    layout=st.sampled_from(list(LAYOUTS)),
    chunk_rows=st.sampled_from([0, 2, 5]),
    smoothing=st.sampled_from([0.0, 0.1]),
    ignored=st.sampled_from([-100, 0]),
    reduction=st.sampled_from(["mean", "sum"]),
)
def test_it_matches_float64(rows, width, classes, dtype, trained, layout, chunk_rows, smoothing, ignored, reduction):
    inputs, target = problem(rows, width, classes, dtype, trained, layout)
    target[1::3] = ignored
    check(inputs, target, chunk_rows, ignore_index=ignored, label_smoothing=smoothing, reduction=reduction)


@pytest.mark.parametrize("dtype", list(TOLERANCE))
def test_targets_at_both_ends_of_an_odd_row(either_form, dtype):
    inputs, _ = problem(5, 8, 77, dtype)
    check(inputs, torch.tensor([0, 71, -100, 72, 76], device=DEVICE), 2, label_smoothing=0.2)


def test_with_every_row_ignored_the_mean_is_nan_and_the_gradients_zero(either_form):
    inputs, target = problem(3, 8, 77)
    check(inputs, target.fill_(-100), 2, label_smoothing=0.1)


def test_small_fp16_gradients_last_until_the_loss_scale_arrives(either_form):
    (x, weight, bias), target = problem(2, 8, 77, torch.float16)
    bias.data[1:] -= 16  # probabilities near 1e-7
    loss = linear_cross_entropy(x, weight, bias, target.fill_(0))
    (found,) = torch.autograd.grad(loss * 2.0**17, weight)
    _, (_, expected, _) = in_float64([x, weight, bias], target, 2.0**17)
    assert relative_error(found[1:], expected[1:]) < TOLERANCE[torch.float16]


def test_an_fp16_sum_over_rows_does_not_overflow_before_it_is_a_mean(either_form):
    (x, weight, _), target = problem(4, 8, 77, torch.float16)
    x.data.fill_(30000), weight.data.zero_()
    check([x, weight, None], target.fill_(3), 4)


def test_many_chunks_lose_no_more_than_one_product(monkeypatch):
    monkeypatch.setattr("autohalf_kernels.support._launch_succeeds", lambda device: False)
    inputs, target = problem(512, 8, 77, torch.bfloat16, (False, True, True))
    chunked = torch.autograd.grad(linear_cross_entropy(*inputs, target, chunk_bytes=8 * 77 * 2), inputs[1:])
    whole = torch.autograd.grad(linear_cross_entropy_reference(*inputs, target), inputs[1:])
    for ours, theirs, expected in zip(chunked, whole, in_float64(inputs, target, 1)[1], strict=True):
        assert relative_error(ours, expected) < 1.1 * relative_error(theirs, expected)


def test_backward_runs_several_times(either_form):
    inputs, target = problem(3, 8, 77)
    loss = linear_cross_entropy(*inputs, target)
    first = [grad.mul_(2) for grad in torch.autograd.grad(loss * 4, inputs, retain_graph=True)]
    torch.testing.assert_close(torch.autograd.grad(loss * 8, inputs), first, rtol=0, atol=0)


def test_second_derivatives_with_tied_weights():
    def curvature(function):
        (_, weight, bias), target = problem(3, 8, 77, trained=(False, True, False))
        (slope,) = torch.autograd.grad(function(weight[:3].tanh(), weight, bias, target), weight, create_graph=True)
        return slope, torch.autograd.grad(slope.square().sum(), weight)

    torch.testing.assert_close(curvature(linear_cross_entropy), curvature(linear_cross_entropy_reference))


@pytest.mark.parametrize(("grad_enabled", "trains_head", "products"), [(False, True, 1), (True, False, 2)])
def test_only_the_gradients_that_are_needed_are_formed(grad_enabled, trains_head, products):
    inputs, target = problem(3, 8, 77, trained=(True, trains_head, None))
    with torch.set_grad_enabled(grad_enabled), FlopCounterMode(display=False) as counter:
        loss = linear_cross_entropy(*inputs, target)
    assert counter.get_total_flops() == products * 2 * 3 * 8 * 77
    torch.testing.assert_close(loss, linear_cross_entropy_reference(*inputs, target))


@given(rows=st.integers(1, 20000), most=st.integers(1, 5000))
def test_chunks_fit_and_are_whole_tiles(rows, most):
    chunk_rows = rows_per_chunk(rows, 100, 100 * most)
    assert chunk_rows <= min(rows, most) and (chunk_rows == rows or most < 128 or chunk_rows % 128 == 0)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", list(TOLERANCE))
@pytest.mark.parametrize(("classes", "chunk_rows"), [(50257, 128), (50257, 300), (151936, 128)])
def test_real_vocabularies(dtype, classes, chunk_rows):
    inputs, target = problem(300, 16, classes, dtype)
    target[::7] = -100
    check(inputs, target, chunk_rows, upstream=1024)


@pytest.mark.gpu
def test_it_is_captured_in_a_graph_and_holds_one_chunk():
    inputs, target = problem(2048, 16, 50257, torch.bfloat16)

    def step():
        return torch.autograd.grad(linear_cross_entropy(*inputs, target, chunk_bytes=32 << 20), inputs)

    step()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    assert torch.cuda.max_memory_allocated() - before < 48 << 20
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    target[::3] = -100
    graph.replay()
    torch.testing.assert_close(replayed, step())


@settings(max_examples=20)
@given(classes=st.integers(1, 100), gap=st.integers(0, 9), dtype=st.sampled_from([torch.float32, torch.float16]))
def test_the_one_pass_kernel_writes_each_row_and_no_gap_wherever_it_starts(classes, gap, dtype):
    from autohalf_kernels import cross_entropy_triton

    torch.manual_seed(0)
    whole = torch.randn(4, classes + gap, device=DEVICE).to(dtype)
    wide, losses = whole.double().requires_grad_(), torch.empty(4, device=DEVICE)
    target = torch.tensor([classes // 2, 0, -100, classes - 1], device=DEVICE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cross_entropy_triton, "ONE_PASS", [(1000, cross_entropy_triton.Launch(32, 1))])
        cross_entropy_triton.row_losses(whole[:, :classes], target, -100, 0.1, losses, scale=losses.new_ones(()))
    expected = F.cross_entropy(wide[:, :classes], target, reduction="none", label_smoothing=0.1)
    (grad,) = torch.autograd.grad(expected.sum(), wide)
    torch.testing.assert_close(losses, expected.float())
    torch.testing.assert_close(whole, torch.cat([grad[:, :classes], wide[:, classes:]], 1).to(dtype))
