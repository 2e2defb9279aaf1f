"""The fused backward kernels against autograd in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from autohalf_kernels import fused_backward
from autohalf_kernels.gelu import gelu as quick_gelu
from kernel_checks import DEVICE, LAYOUTS, TOLERANCE, relative_error

pytest.importorskip("triton")

KEPT = 0.8
DTYPES = st.sampled_from(list(TOLERANCE))
SHAPES = st.tuples(st.lists(st.integers(1, 9), min_size=1, max_size=2), st.integers(4, 300)).map(
    lambda s: (*s[0], s[1])
)


def drawn(shape, dtype, layout="dense", spread=1.0):
    return LAYOUTS[layout]((spread * torch.randn(shape, device=DEVICE)).to(dtype))


def wide(tensor):
    return tensor.double().requires_grad_()


def total_of(shares):
    return fused_backward.add_shares([shares], torch.float32)[0]


def check_bias(shape, dtype, parts=1, drops=False, gelu=None, layout="dense"):
    torch.manual_seed(0)
    upstreams, x = [drawn(shape, dtype, layout) for _ in range(parts)], drawn(shape, dtype, layout, spread=3.0)
    mask = LAYOUTS[layout](torch.rand(shape, device=DEVICE) < KEPT) if drops else None
    grad, shares = fused_backward.bias_backward(upstreams, mask, 1 / KEPT, x if gelu else None, gelu == "tanh")

    before, bias = wide(torch.cat([x] * parts, -1)), wide(x.new_zeros(parts * shape[-1]))
    result = F.gelu(before + bias, approximate=gelu) if gelu else before + bias
    (result * mask / KEPT if drops else result).backward(torch.cat(upstreams, -1).double())
    assert grad.dtype == dtype and grad.is_contiguous()
    assert relative_error(grad, before.grad) < TOLERANCE[dtype]
    assert relative_error(total_of(shares), bias.grad) < TOLERANCE[torch.float32]


def check_norm(shape, dtypes, centre, skip, drops, layout="dense"):
    """`dtypes` are of the residual stream and of the branch. `skip` says where the skip connection starts."""
    torch.manual_seed(0)
    (dtype, branch_dtype), width = dtypes, shape[-1]
    x, upstream, residual = drawn(shape, dtype, layout), drawn(shape, branch_dtype, layout), drawn(shape, dtype, layout)
    weight, mask = drawn(width, dtype), LAYOUTS[layout](torch.rand(shape, device=DEVICE) < KEPT) if drops else None
    mean = x.float().mean(-1, keepdim=True) if centre else None
    scale = ((x.float() - mean if centre else x.float()).square().mean(-1, keepdim=True) + 1e-3).rsqrt()
    x_grad, branch_grad, shares = fused_backward.norm_backward(
        upstream,
        x,
        weight,
        mean,
        scale,
        residual if skip else None,
        skip == "after",
        dtype,
        mask,
        1 / KEPT,
        branch_dtype,
    )

    stream, branch, gain = wide(x), wide(torch.zeros_like(x)), wide(weight)
    shift, bias = (wide(torch.zeros_like(weight)) for _ in range(2))
    total = stream + ((branch + bias) * mask / KEPT if drops else branch + bias)
    result = (F.layer_norm if centre else F.rms_norm)(total, (width,), gain, eps=1e-3) + shift
    skipped = {"before": total, "after": result, None: 0 * total}[skip]
    torch.autograd.backward([result, skipped], [upstream.double(), residual.double()])
    assert (x_grad.dtype, branch_grad.dtype) == dtypes
    assert relative_error(x_grad, stream.grad) < TOLERANCE[dtype]
    assert relative_error(branch_grad, branch.grad) < TOLERANCE[branch_dtype]
    totals = fused_backward.add_shares(list(shares.unbind(1)), torch.float32)
    for total, vector in zip(totals, (gain, shift, bias), strict=True):
        assert relative_error(total, vector.grad) < TOLERANCE[torch.float32]


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("shape", [(1, 7), (3, 5, 33), (130, 96), (5, 1000)])
def test_odd_shapes(shape, dtype):
    check_bias(shape, dtype, drops=True, gelu="none")
    check_bias(shape, dtype, gelu="tanh")
    check_bias(shape, dtype, parts=3)
    check_norm(shape, (dtype, dtype), True, "after", True)
    check_norm(shape, (dtype, dtype), False, "before", False)


@settings(max_examples=20)
@given(SHAPES, DTYPES, st.booleans(), st.sampled_from([None, "none", "tanh"]), st.sampled_from(list(LAYOUTS)))
def test_a_bias_of_any_shape_stride_and_type(shape, dtype, drops, gelu, layout):
    check_bias(shape, dtype, 1, drops, gelu, layout)


@settings(max_examples=10)
@given(SHAPES, DTYPES, st.integers(1, 4), st.sampled_from(list(LAYOUTS)))
def test_any_parts_are_concatenated(shape, dtype, parts, layout):
    check_bias(shape, dtype, parts, layout=layout)


@settings(max_examples=20)
@given(
    SHAPES,
    st.tuples(DTYPES, DTYPES),
    st.booleans(),
    st.sampled_from([None, "before", "after"]),
    st.booleans(),
    st.sampled_from(list(LAYOUTS)),
)
def test_a_norm_of_any_shape_stride_and_type(shape, dtypes, centre, skip, drops, layout):
    check_norm(shape, dtypes, centre, skip, drops, layout)


@pytest.mark.parametrize("gelu", ["none", "tanh"])
def test_gelu_and_its_slope_are_right_in_the_tails_too(gelu):
    x = torch.cat([torch.linspace(-12, 12, 2000), torch.tensor([-6e4, -200, 0, 200, 6e4])]).to(DEVICE)[None]
    found, _ = fused_backward.bias_backward([torch.ones_like(x)], None, 1.0, x, gelu == "tanh")
    (expected,) = torch.autograd.grad(F.gelu(exact := wide(x), approximate=gelu).sum(), exact)
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=3e-6)
    torch.testing.assert_close(quick_gelu(x, gelu).double(), F.gelu(exact, approximate=gelu), rtol=2e-7, atol=5e-7)


def test_an_overflow_reaches_the_loss_scale_through_a_dropped_element():
    upstream = torch.full((2, 8), torch.inf, dtype=torch.float16, device=DEVICE)
    grad, shares = fused_backward.bias_backward([upstream], torch.zeros_like(upstream).bool(), 2.0, None, False)
    assert grad.isnan().all() and total_of(shares).isnan().all()


def test_no_rows_give_sums_of_zero():
    x, scale = torch.empty(0, 8, device=DEVICE), torch.empty(0, device=DEVICE)
    assert not total_of(fused_backward.bias_backward([x], None, 1.0, x, False)[1]).any()
    given = x, x, torch.ones(8, device=DEVICE), scale, scale, None, False, x.dtype, None, 1.0, None
    assert not fused_backward.norm_backward(*given)[2].any()


def test_shares_of_different_sizes_are_added_in_one_launch():
    shares = [drawn(shape, torch.float32, "padded rows") for shape in ((1, 5), (33, 700), (300, 9))]
    for found, each in zip(fused_backward.add_shares(shares, torch.float16), shares, strict=True):
        assert found.dtype == torch.float16 and relative_error(found, each.double().sum(0)) < TOLERANCE[found.dtype]


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(40001, 768), (2049, 4096), (9001, 257)])
def test_more_rows_than_resident_programs(shape):
    check_bias(shape, torch.bfloat16, drops=True, gelu="none")
    check_bias(shape, torch.bfloat16, parts=3)
    check_norm(shape, (torch.float32, torch.bfloat16), True, "before", True)
