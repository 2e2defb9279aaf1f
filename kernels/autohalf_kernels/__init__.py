"""Triton kernels, each with a PyTorch reference that takes over wherever the kernel cannot run."""

from .adam import AdamBatch, AdamSettings, MultiTensorAdam
from .norm import normalize, normalize_reference
from .support import triton_runs_on

__all__ = ["AdamBatch", "AdamSettings", "MultiTensorAdam", "normalize", "normalize_reference", "triton_runs_on"]
