"""Fetching one batch, here or in a worker, and getting it to the script."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from autohalf_kernels import pinned_copy

from ..core import torch_private
from ..core.tensors import tensors_in
from .by_value import ByValue
from .dataset_state import DatasetState
from .opened_files import OpenedFiles, Stamps
from .shm_pool import LARGEST_BYTES, PooledBatch, collate_into_pool


def fetch(dataset: Any, collate: Callable[[Any], Any], indices: Any) -> Any:
    return collate(samples_of(dataset, indices))


def samples_of(dataset: Any, indices: Any) -> Any:
    return dataset.__getitems__(indices) if getattr(dataset, "__getitems__", None) else [dataset[i] for i in indices]


def storages_in(value: Any) -> set[int]:
    return set(map(torch_private.storage_key, tensors_in(value)))


def as_delivered(delivery: Any) -> Any:
    return delivery


@dataclass
class Delivery:
    batch: Any = None
    problem: str | None = None
    rows: int = 0  # a digest of the batch's entries in the dataset, as the worker saw them
    files: Stamps = field(default_factory=dict)

    def pin_memory(self) -> "Delivery":
        return Delivery(pinned(self.batch), self.problem, self.rows, self.files)


class InWorker(torch.utils.data.Dataset):
    def __init__(self, dataset: Any, collate: Callable[[Any], Any], expected_digest: int | None, pins: bool) -> None:
        self.dataset, self.collate, self.expected_digest = dataset, collate, expected_digest
        self.uses_pool = pins and collate is torch.utils.data.default_collate

    @functools.cached_property
    def state(self) -> DatasetState:
        return DatasetState(self.dataset, self.collate)

    @functools.cached_property
    def files(self) -> OpenedFiles:
        return OpenedFiles()

    def __getitem__(self, indices: Any) -> Delivery:
        state, files = self.state, self.files
        if self.expected_digest is not None and state.digest() != self.expected_digest:
            return Delivery(problem="a spawned worker sees other globals than the main process")
        rows = state.digest_of_rows(indices)
        batch = fetch(self.dataset, collate_into_pool if self.uses_pool else self.collate, indices)
        if torch.cuda.is_initialized():
            return Delivery(problem="the dataset uses the GPU")
        if not state.unchanged() or rows != state.digest_of_rows(indices):
            return Delivery(problem="the dataset's state changes while it is read")
        try:
            # Pickled here, because the queue's own thread would only print the error and leave the script waiting.
            return Delivery(ByValue(batch).packed(), rows=rows, files=files.take())
        except Exception as error:
            return Delivery(problem=f"a batch cannot be sent between processes ({error})")


def pinned(batch: Any) -> Any:
    """Unlike torch's own pinning, this keeps a tuple a tuple and passes over what cannot be pinned."""
    tensors = tensors_in(batch) if type(batch) in (list, tuple, dict) else ()
    shares_memory = len(set(map(torch_private.storage_key, tensors))) < len(tensors)  # which copies would not
    return batch if shares_memory else _pinned(batch)


def _pinned(batch: Any) -> Any:
    if type(batch) is torch.Tensor:
        plain = batch.is_cpu and batch.layout == torch.strided and not batch.requires_grad
        return pinned_copy(batch) if plain and batch.is_contiguous() and batch.nbytes < LARGEST_BYTES else batch
    if type(batch) is PooledBatch:
        return batch.pin_memory()
    if type(batch) in (list, tuple):
        return type(batch)(map(_pinned, batch))
    if type(batch) is dict:
        return {key: _pinned(value) for key, value in batch.items()}
    return batch
