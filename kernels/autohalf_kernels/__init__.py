"""Triton kernels, each with a PyTorch reference that takes over wherever the kernel cannot run."""

from .adam import AdamBatch, AdamSettings, MultiTensorAdam
from .aligned_linear import aligned_linear
from .copies import MultiTensorCopy, copy_reference
from .cross_entropy import cross_entropy, cross_entropy_reference
from .halves import join, split
from .linear_cross_entropy import linear_cross_entropy, linear_cross_entropy_reference
from .multi_tensor import elementwise, reduce_each
from .norm import normalize, normalize_reference
from .squares import SumOfSquares
from .support import triton_runs_on
from .tables import pinned_copy

__all__ = [
    "AdamBatch",
    "AdamSettings",
    "MultiTensorAdam",
    "MultiTensorCopy",
    "SumOfSquares",
    "aligned_linear",
    "copy_reference",
    "cross_entropy",
    "cross_entropy_reference",
    "elementwise",
    "join",
    "linear_cross_entropy",
    "linear_cross_entropy_reference",
    "normalize",
    "normalize_reference",
    "pinned_copy",
    "reduce_each",
    "split",
    "triton_runs_on",
]
