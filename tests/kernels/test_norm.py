import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from autohalf_kernels import normalize, normalize_reference, triton_runs_on
from kernel_checks import DEVICE, LAYOUTS, TOLERANCE, relative_error

pytest.importorskip("triton")


def in_float64(x, weight, bias, eps, centre):
    x = x - x.mean(-1, keepdim=True) if centre else x
    out = x / (x.square().mean(-1, keepdim=True) + eps).sqrt()
    return out * (1 if weight is None else weight) + (0 if bias is None else bias)


def check(shape, dtype, out_dtype, centre, affine, layout="dense", offset=0.5):
    torch.manual_seed(0)
    x = LAYOUTS[layout]((torch.randn(shape, device=DEVICE) + offset).to(dtype)).detach().requires_grad_()
    vectors = [torch.randn(shape[-1], device=DEVICE, requires_grad=True) if wanted else None for wanted in affine]
    upstream = LAYOUTS[layout](torch.randn(shape, device=DEVICE).to(out_dtype))
    out = normalize(x, *vectors, 1e-3, centre=centre, out_dtype=out_dtype)
    assert type(out.grad_fn).__name__ == "_NormalizeBackward" and out.dtype == out_dtype
    out.backward(upstream)

    wide = [None if t is None else t.detach().double().requires_grad_() for t in (x, *vectors)]
    expected = in_float64(*wide, 1e-3, centre)
    expected.backward(upstream.double())
    assert relative_error(out, expected) < TOLERANCE[out_dtype]
    for ours, theirs in zip((x, *vectors), wide, strict=True):
        assert ours is None or relative_error(ours.grad, theirs.grad) < TOLERANCE[ours.dtype]


def test_triton_is_really_used():
    assert triton_runs_on(torch.device(DEVICE))


@pytest.mark.parametrize("centre", [True, False])
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("shape", [(7,), (3, 5, 33), (130, 96), (9, 768), (5, 1000), (4, 4099)])
def test_odd_shapes(shape, dtype, centre):
    check(shape, dtype, dtype, centre, (True, centre))


@settings(max_examples=25)
@given(
    rows=st.lists(st.integers(1, 9), min_size=1, max_size=2),
    width=st.integers(4, 300),
    dtypes=st.tuples(st.sampled_from(list(TOLERANCE)), st.sampled_from(list(TOLERANCE))),
    centre=st.booleans(),
    affine=st.tuples(st.booleans(), st.booleans()),
    layout=st.sampled_from(list(LAYOUTS)),
)
def test_any_shape_stride_and_type(rows, width, dtypes, centre, affine, layout):
    check((*rows, width), *dtypes, centre, affine, layout)


def test_rows_whose_squares_overflow_fp16():
    check((4, 64), torch.float16, torch.float16, False, (True, False), offset=3000.0)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(40001, 768), (2049, 8192), (300, 16384)])
def test_more_rows_than_resident_programs(shape):
    check(shape, torch.bfloat16, torch.bfloat16, True, (True, True))


def test_second_derivatives():
    def curvature(function):
        torch.manual_seed(0)
        x, weight = (torch.randn(size, device=DEVICE, requires_grad=True) for size in ((5, 12), 12))
        (slope,) = torch.autograd.grad(function(x, weight, None, 1e-5).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), (x, weight))

    torch.testing.assert_close(curvature(normalize), curvature(normalize_reference), rtol=1e-4, atol=1e-4)


def test_result_can_be_changed_in_place():
    x = torch.randn(2, 3, 8, device=DEVICE, requires_grad=True)
    (ours,) = torch.autograd.grad(normalize(x, None, None, 1e-5).relu_().sum(), x)
    (theirs,) = torch.autograd.grad(normalize_reference(x, None, None, 1e-5).relu().sum(), x)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("x", [torch.randn(0, 8), torch.randn(2, 20000), torch.randn(2, 8).double()])
def test_torch_takes_over_where_the_kernel_does_not_fit(x):
    x = x.to(DEVICE)
    torch.testing.assert_close(normalize(x, None, None, 1e-5), torch.nn.functional.layer_norm(x, x.shape[-1:]))
