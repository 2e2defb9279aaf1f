"""Sends a batch's small tensors from a worker as bytes.

PyTorch gives each tensor shared memory of its own, and passes its handle over a new connection. For a batch of tokens,
lengths and labels, that takes the main process longer than a replayed step does.
"""

import ctypes
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

SMALL_BYTES = 1 << 17  # twice what a pipe holds


class _Pickler(ForkingPickler):
    def reducer_override(self, value: Any) -> Any:
        """Tensors that share a storage still do afterwards. One that other processes see already stays shared."""
        is_own = type(value) is torch.UntypedStorage and value.device.type == "cpu" and not value.is_shared()
        if not is_own or not 0 < value.nbytes() <= SMALL_BYTES:
            return NotImplemented
        return _storage_of, (ctypes.string_at(value.data_ptr(), value.nbytes()),)


def _storage_of(content: bytes) -> torch.UntypedStorage:
    return torch.UntypedStorage.from_buffer(content, dtype=torch.uint8)


@dataclass
class ByValue:
    """Turns back into the batch when it is unpickled."""

    batch: Any
    payload: bytes | None = None

    def packed(self) -> "ByValue":
        """Otherwise the queue's own thread packs it."""
        return ByValue(None, bytes(_Pickler.dumps(self.batch)))

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.payload or self.packed().payload,)


@dataclass
class CollateByValue:
    """For the workers that a script starts itself."""

    collate: Callable[[Any], Any]

    def __call__(self, samples: Any) -> ByValue:
        return ByValue(self.collate(samples))
