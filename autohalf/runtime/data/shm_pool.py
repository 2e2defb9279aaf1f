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

SMALLEST_BYTES, LARGEST_BYTES = 1 << 20, 1 << 28
MOST_SLABS = 8  # of one worker
SPARE_SHARED_MEMORY = 4  # times a batch of every worker
HEADER_BYTES = 64  # the first says whether the slab is lent out

_slabs: list[Tensor] = []  # in a worker
_pinning_thread = threading.local()


@dataclass
class Loan:
    """Stands for a stacked tensor until the loader's pinning thread has copied it."""

    slab: Tensor
    dtype: torch.dtype
    shape: torch.Size

    def tensor(self) -> Tensor:
        return self.slab[HEADER_BYTES:].view(self.dtype)[: self.shape.numel()].view(self.shape)

    def pin_memory(self) -> Tensor:
        # While the thread holds the slab, it stays mapped here too. The thread ends with the workers.
        vars(_pinning_thread)[str(self.slab.data_ptr())] = self.slab
        copy = pinned_copy(self.tensor())
        self.slab[0] = 0
        return copy


def collate_on_loan(samples: Any) -> Any:
    """`default_collate`, for the workers of a loader that pins its batches."""
    first = samples[0]
    if type(first) in (tuple, list) and all(len(sample) == len(first) for sample in samples):
        return [collate_on_loan(column) for column in zip(*samples, strict=True)]
    if type(first) is dict:
        return {key: collate_on_loan([sample[key] for sample in samples]) for key in first}
    if "numpy" in sys.modules and type(first) is sys.modules["numpy"].ndarray and first.dtype.kind in "biuf":
        samples = [torch.as_tensor(sample) for sample in samples]
    if not all(_is_like(sample, samples[0]) for sample in samples):
        return default_collate(samples)
    if (slab := _free_slab(len(samples) * samples[0].nbytes)) is None:
        return default_collate(samples)
    slab[0] = 1
    loan = Loan(slab, samples[0].dtype, torch.Size([len(samples), *samples[0].shape]))
    torch.stack(list(samples), out=loan.tensor())
    return loan


def _is_like(sample: Any, first: Tensor) -> bool:
    if type(sample) is not Tensor or not sample.is_cpu or sample.layout != torch.strided:
        return False
    is_special = sample.requires_grad or sample.is_nested or sample.is_quantized
    return not is_special and (sample.dtype, sample.shape) == (first.dtype, first.shape)


def _free_slab(size: int) -> Tensor | None:
    if (worker := get_worker_info()) is None or not SMALLEST_BYTES <= size <= LARGEST_BYTES:
        return None
    if fitting := [slab for slab in _slabs if len(slab) >= HEADER_BYTES + size and not slab[0]]:
        return min(fitting, key=len)
    if len(_slabs) == MOST_SLABS or _free_shared_memory() < SPARE_SHARED_MEMORY * worker.num_workers * size:
        return None
    whole_elements = size + -size % HEADER_BYTES
    _slabs.append(torch.empty(HEADER_BYTES + whole_elements, dtype=torch.uint8, device="cpu").share_memory_())
    return _slabs[-1]


def _free_shared_memory() -> int:
    return shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
