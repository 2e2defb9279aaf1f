import math

import pytest
import torch

from autohalf_kernels import MultiTensorCopy, copies

pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = (torch.float32, torch.bfloat16)
SPECIAL = [math.nan, math.inf, -math.inf, -0.0, 3.4e38, 1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8]


def assert_copied(targets, sources):
    expected = [source.to(target.dtype) for target, source in zip(targets, sources, strict=True)]
    torch.testing.assert_close(targets, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("shift", [0, 1])  # off the 16-byte boundaries
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_kernel_copies_as_torch_does_and_writes_nowhere_else(dtype, shift, monkeypatch):
    monkeypatch.delattr(copies, "copy_reference")
    sizes, room = [0, 1, copies.CHUNK - 1, copies.CHUNK, 2 * copies.CHUNK + 5], 3 * copies.CHUNK

    def new_sources():
        values = [*(torch.randn(size) for size in sizes), torch.tensor(SPECIAL), torch.randn(3, 5).t()]
        return [value.to(DEVICE, kind, copy=True) for value in values for kind in DTYPES]

    first, second = new_sources(), new_sources()
    bucket = torch.full((len(first) * room,), 7.0, dtype=dtype, device=DEVICE)
    targets = [bucket.as_strided(s.shape, s.stride(), at * room + shift) for at, s in enumerate(first)]
    copy = MultiTensorCopy(targets, first)
    for sources in (first, second):
        copy(sources)
        assert_copied(targets, sources)
    for target in targets:
        target.fill_(7.0)
    assert (bucket == 7).all()


@pytest.mark.parametrize("change", [torch.Tensor.half, torch.Tensor.t, lambda source: source[:, ::2]])
def test_other_dtypes_and_layouts_are_left_to_torch(change):
    sources = [torch.randn(4, device=DEVICE), change(torch.randn(4, 6, device=DEVICE))]
    targets = [torch.zeros(source.shape, device=DEVICE) for source in sources]
    MultiTensorCopy(targets, sources)(sources)
    assert_copied(targets, sources)
