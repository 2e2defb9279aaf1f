"""The sum of squares of many tensors, in one launch: what clipping needs."""

import itertools

import torch
from torch import Tensor

from .support import launching_on, triton_runs_on
from .tables import TensorTable

CHUNK = 8192


def sum_of_squares_reference(tensors: list[Tensor]) -> Tensor:
    return torch.stack([tensor.float().square().sum() for tensor in tensors]).sum()


class SumOfSquares:
    """Keeps its table on the device from step to step."""

    def __init__(self) -> None:
        self._table = TensorTable()

    @staticmethod
    def can_read(tensors: list[Tensor]) -> bool:
        """Whether each fills its memory without gaps. The order does not matter to a sum."""
        scattered = itertools.filterfalse(Tensor.is_contiguous, tensors)
        return all(tensor.is_contiguous(memory_format=torch.channels_last) for tensor in scattered)

    def __call__(self, tensors: list[Tensor], *, may_have_moved: bool = True) -> Tensor:
        """They pass `can_read`, and are on one device, and all fp32 or all bf16."""
        device, table = tensors[0].device, self._table
        if not triton_runs_on(device):
            return sum_of_squares_reference(tensors)
        from .squares_triton import squares_kernel

        if may_have_moved or not len(table.rows):
            table.refresh([list(map(Tensor.data_ptr, tensors))], list(map(Tensor.numel, tensors)), [], CHUNK, device)
        shares = torch.empty(len(table.chunks), dtype=torch.float32, device=device)
        if len(shares):
            with launching_on(device):
                is_bf16 = tensors[0].dtype == torch.bfloat16
                squares_kernel[(len(shares),)](table.chunks, table.rows, shares, CHUNK, table.aligned, is_bf16)
        return shares.sum()
