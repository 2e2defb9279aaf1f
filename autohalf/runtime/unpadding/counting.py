"""Counts a batch's live tokens from a CUDA graph, since the host would take longer to launch those kernels."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core import torch_private
from ..small_graphs import SmallGraph

MAX_SHAPES = 4
LARGEST_BYTES = 1 << 24  # of the inputs, which are copied at each step

Inputs = dict[int, Any]  # by their places in a traced graph


class ReplayedCounts:
    def __init__(self, count: Callable[[Inputs], Any]) -> None:
        self._count = count
        self._by_shapes: dict[tuple, tuple[dict[int, Tensor], SmallGraph]] = {}

    def __call__(self, inputs: Inputs) -> Any:
        tensors = {at: value for at, value in inputs.items() if isinstance(value, Tensor)}
        key = tuple(value.shape if at in tensors else value for at, value in inputs.items())
        if key not in self._by_shapes:
            if len(self._by_shapes) >= MAX_SHAPES or not _can_be_copied(list(tensors.values())):
                return self._count(inputs)
            self._by_shapes[key] = {at: torch.empty_like(tensor) for at, tensor in tensors.items()}, SmallGraph()
        copies, graph = self._by_shapes[key]
        torch_private.copy_(list(copies.values()), list(tensors.values()))
        return graph.run(functools.partial(self._count, inputs | copies), next(iter(copies.values())))


def _can_be_copied(tensors: list[Tensor]) -> bool:
    are_on_one_gpu = len({tensor.device for tensor in tensors}) == 1 and all(tensor.is_cuda for tensor in tensors)
    return are_on_one_gpu and sum(tensor.nbytes for tensor in tensors) <= LARGEST_BYTES
