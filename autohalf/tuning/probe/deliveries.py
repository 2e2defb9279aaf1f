"""What DataLoaders hand to the script, and how long it waits for them."""

import collections
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ...common.after_import import patch
from ...runtime.data.batches import InWorker
from ...runtime.data.loading import WatchfulLoader
from ..measurement import Measurement

RECENT_BATCHES, PICKS, MOST_TENSORS = 16, 32, 4


class Deliveries:
    def __init__(self, found: Measurement, is_comparing: Callable[[], bool]) -> None:
        self._found, self._is_comparing = found, is_comparing
        self.waited_s, self.checksum = 0.0, 0.0
        self.lead = 0  # the batches that the script's own workers can load ahead
        self._watched: set[type] = set()
        self._epochs: dict[int, _Epoch] = {}
        self._later: list[_Epoch] = []
        self._lengths: dict[int, int] = {}  # of each loader's first batch of tokens
        patch(DataLoader, "__iter__", self._on_iter)
        patch(WatchfulLoader, "__iter__", self._on_iter)

    def _on_iter(self, original: Callable[..., Any], loader: DataLoader) -> Any:
        if isinstance(loader.dataset, InWorker):  # the runtime's own, behind the loader that the script reads
            self._epochs.pop(id(iterator := original(loader)), None)
            return iterator
        if loader.batch_size:
            self._found.loader_batch_sizes = sorted({*self._found.loader_batch_sizes, loader.batch_size})
        self._found.has_loader_workers |= loader.num_workers > 0
        self.lead = max(self.lead, loader.num_workers * (loader.prefetch_factor or 0))
        iterator = original(loader)
        if type(iterator) not in self._watched:
            self._watched.add(type(iterator))
            patch(type(iterator), "__next__", self._on_next)
        self._epochs[id(iterator)] = _Epoch(id(loader))
        return iterator

    def _on_next(self, original: Callable[..., Any], iterator: Any) -> Any:
        if (epoch := self._epochs.get(id(iterator))) is None:
            return original(iterator)
        started = time.perf_counter()
        try:
            batch = original(iterator)
        except StopIteration:
            self._found.epoch_sizes = sorted({*self._found.epoch_sizes, epoch.size})
            del self._epochs[id(iterator)]
            raise
        finally:
            self.waited_s += time.perf_counter() - started
        tensors = [tensor for tensor in _tensors(batch) if tensor.dim() and tensor.numel()][:MOST_TENSORS]
        epoch.size += len(tensors[0]) if tensors else 1
        if self._is_comparing():
            if tokens := [t for t in tensors if t.dim() == 2 and not t.is_floating_point()]:
                self._found.lengths_vary |= (
                    self._lengths.setdefault(epoch.loader, tokens[0].shape[1]) != tokens[0].shape[1]
                )
            self.checksum += sum(float(t.double().nan_to_num(0, 0, 0).abs().sum()) for t in tensors)
        elif tensors and len(epoch.picks) < RECENT_BATCHES:
            self._later += [] if epoch.picks else [epoch]
            epoch.picks.append([_picks(tensor) for tensor in tensors if len(tensor) == len(tensors[0])])
        return batch

    def repeated_share(self) -> float:
        """Of the samples within an epoch, after workers may have taken over."""
        total = distinct = 0
        for epoch in self._later:
            rows = (row for picks in epoch.picks for row in torch.cat([p.double().cpu() for p in picks], 1).tolist())
            counts = collections.Counter(map(tuple, rows))
            total, distinct = total + counts.total(), distinct + len(counts)
        return 1 - distinct / total if total else 0.0


class _Epoch:
    def __init__(self, loader: int) -> None:
        self.loader, self.size = loader, 0
        self.picks: list[list[Tensor]] = []


def _tensors(batch: Any) -> Iterator[Tensor]:
    if type(batch) is Tensor and batch.layout == torch.strided and not batch.is_complex():
        yield batch.detach()
    elif isinstance(batch, Mapping | list | tuple):
        for item in list(batch.values() if isinstance(batch, Mapping) else batch)[: 2 * MOST_TENSORS]:
            yield from _tensors(item)


def _picks(tensor: Tensor) -> Tensor:
    rows = tensor.reshape(len(tensor), -1)
    return rows[:, :: max(1, rows.shape[1] // PICKS) | 1].clone()
