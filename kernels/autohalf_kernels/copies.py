"""Copies many tensors in one launch, between fp32 and bf16: what filling a bucket of gradients needs."""

import torch
from torch import Tensor

from .multi_tensor import elementwise
from .support import launching_on, triton_runs_on
from .tables import TensorTable

CHUNK = 4096
_DTYPES = (torch.float32, torch.bfloat16)


def copy_reference(targets: list[Tensor], sources: list[Tensor]) -> None:
    for dtype in {source.dtype for source in sources}:  # torch makes a launch for each tensor of a mixed list
        places = [place for place, source in enumerate(sources) if source.dtype == dtype]
        elementwise("copy_", [list(map(among.__getitem__, places)) for among in (targets, sources)], {})


class MultiTensorCopy:
    """Into the same targets at every step. They have one dtype and one device, and no gaps in their memory."""

    def __init__(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        """Later sources have the dtypes, shapes, strides and device of these."""
        self._targets, self._table = targets, TensorTable()
        self._addresses, self._sizes = list(map(Tensor.data_ptr, targets)), list(map(Tensor.numel, targets))
        self._are_bf16 = [int(source.dtype == torch.bfloat16) for source in sources]
        self._suits_the_kernel = all(map(_can_copy, targets, sources))

    def __call__(self, sources: list[Tensor]) -> None:
        device, table = self._targets[0].device, self._table
        if not self._suits_the_kernel or not triton_runs_on(device):
            return copy_reference(self._targets, sources)
        from .copies_triton import copy_kernel

        addresses = [list(map(Tensor.data_ptr, sources)), self._addresses]
        table.refresh(addresses, self._sizes, [self._are_bf16], CHUNK, device)
        if programs := len(table.chunks):
            with launching_on(device):
                to_bf16 = self._targets[0].dtype == torch.bfloat16
                copy_kernel[(programs,)](table.chunks, table.rows, CHUNK, table.aligned, to_bf16)
        return None


def _can_copy(target: Tensor, source: Tensor) -> bool:
    """The kernel walks both in the order of their memory."""
    is_alike = target.shape == source.shape and target.stride() == source.stride() and target.device == source.device
    return is_alike and target.dtype in _DTYPES and source.dtype in _DTYPES
