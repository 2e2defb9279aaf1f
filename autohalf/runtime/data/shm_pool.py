"""Lets a worker collate into the same shared memory again and again.

PyTorch maps new memory for every batch. For pictures, faulting its pages in takes two fifths of a worker's time.
"""

import os
import shutil
import sys
import threading
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate, get_worker_info

from autohalf_kernels import pinned_copy

from ..core.state import runtime
from .by_value import SMALL_BYTES

SMALLEST_BYTES, LARGEST_BYTES = 1 << 20, 1 << 28
MAX_BUFFERS = 8  # of one worker
SPARE_SHARED_MEMORY = 4  # times a batch of every worker
HEADER_BYTES = 64  # the first says whether the buffer is in use

_pinning_thread = threading.local()


class _Buffers(list[Tensor]):
    """Those of one worker."""


@dataclass
class PooledBatch:
    """Stands for a stacked tensor until the loader's pinning thread has copied it."""

    buffer: Tensor
    dtype: torch.dtype
    shape: torch.Size

    def tensor(self) -> Tensor:
        return self.buffer[HEADER_BYTES:].view(self.dtype)[: self.shape.numel()].view(self.shape)

    def pin_memory(self) -> Tensor:
        # While the thread holds the buffer, it stays mapped here too. The thread ends with the workers.
        vars(_pinning_thread)[str(self.buffer.data_ptr())] = self.buffer
        copy = pinned_copy(self.tensor())
        self.buffer[0] = 0
        return copy


def collate_into_pool(samples: Any) -> Any:
    """`default_collate`, for the workers of a loader that pins its batches."""
    first = samples[0]
    if type(first) in (tuple, list) and all(len(sample) == len(first) for sample in samples):
        return [collate_into_pool(column) for column in zip(*samples, strict=True)]
    if type(first) is dict:
        return {key: collate_into_pool([sample[key] for sample in samples]) for key in first}
    if "numpy" in sys.modules and type(first) is sys.modules["numpy"].ndarray and first.dtype.kind in "biuf":
        samples = [torch.as_tensor(sample) for sample in samples]
    if not all(_is_like(sample, samples[0]) for sample in samples):
        return default_collate(samples)
    shape, size = torch.Size([len(samples), *samples[0].shape]), len(samples) * samples[0].nbytes
    if size <= SMALL_BYTES:  # it travels by value, unless it lies in shared memory
        return torch.stack(list(samples), out=samples[0].new_empty(shape))
    if (buffer := _free_buffer(size)) is None:
        return default_collate(samples)
    buffer[0] = 1
    pooled = PooledBatch(buffer, samples[0].dtype, shape)
    torch.stack(list(samples), out=pooled.tensor())
    return pooled


def _is_like(sample: Any, first: Tensor) -> bool:
    if type(sample) is not Tensor or not sample.is_cpu or sample.layout != torch.strided:
        return False
    is_special = sample.requires_grad or sample.is_nested or sample.is_quantized
    return not is_special and (sample.dtype, sample.shape) == (first.dtype, first.shape)


def _free_buffer(size: int) -> Tensor | None:
    if (worker := get_worker_info()) is None or not SMALLEST_BYTES <= size <= LARGEST_BYTES:
        return None
    buffers = runtime.part(_Buffers)
    if fitting := [buffer for buffer in buffers if len(buffer) >= HEADER_BYTES + size and not buffer[0]]:
        return min(fitting, key=len)
    if len(buffers) == MAX_BUFFERS or _free_shared_memory() < SPARE_SHARED_MEMORY * worker.num_workers * size:
        return None
    whole_elements = size + -size % HEADER_BYTES
    buffers.append(torch.empty(HEADER_BYTES + whole_elements, dtype=torch.uint8, device="cpu").share_memory_())
    return buffers[-1]


def _free_shared_memory() -> int:
    return shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
