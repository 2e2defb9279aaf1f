"""Divides each of a loader's batches among the ranks. Together they see what one process would."""

import collections
import copy
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from ..core import activity, meetings
from ..core.meetings import Business
from ..core.origins import Origin, origin_of_namespace
from ..core.owned import ByObject
from ..core.state import runtime
from . import batch_norm, loss_means, random_streams, replicas, same_data

# A loss has one weight for each rank, and so cannot make up for uneven parts of two batches.
_UNDIVIDED = "the script reads several loaders together, so each rank takes all of a batch that does not divide evenly"


class _Twins(ByObject["_ShardedLoader"]):
    """Kept for the sake of persistent workers."""


class _Loaders:
    latest: "ShardSampler | None" = None  # of the loader that has last begun an epoch
    are_read_together = False  # as by `zip`


def sharded(loader: Any, trains: object = True) -> Any:
    """A twin of the loader, with a distributed sampler that moves on to the next epoch by itself."""
    if not runtime.ranks.size or not trains:
        return loader
    if (
        not isinstance(loader, DataLoader)
        or isinstance(loader.dataset, IterableDataset)
        or loader.batch_sampler is None
    ):
        raise ValueError(f"autohalf: the batches of this {type(loader).__name__} cannot be divided among ranks")
    if runtime.ranks.size > 1:
        loss_means.note_counts()
        batch_norm.install()
    if loader not in (twins := runtime.part(_Twins)):
        twin, sampler = copy.copy(loader), ShardSampler(loader.batch_sampler)
        vars(twin)["batch_sampler"] = sampler  # DataLoader refuses the plain assignment
        twins.set(loader, _ShardedLoader(twin, sampler))
    return twins.get(loader)


class ShardSampler:
    def __init__(self, whole: Any) -> None:
        self.whole, self.epoch = whole, 0
        self.shares: collections.deque[tuple[float, bool]] = collections.deque()  # of the batches on their way
        self._shuffled: Iterator[list] | None = None

    def __len__(self) -> int:
        return len(self.whole)

    def set_epoch(self, epoch: int) -> None:
        self.epoch, self.shares, self._shuffled = epoch, collections.deque(), None

    def shuffle(self) -> Iterator[list]:
        """Every rank shuffles as rank 0 does. torch's samplers draw all that they need for their first batch."""
        if self._shuffled is None:
            meetings.meet_for_certain(Business.EPOCH)  # a rank may have done something alone since `iter`
            random_streams.join()
            batches = iter(self.whole)
            same_data.check_order(first := list(itertools.islice(batches, 1)))
            self._shuffled = itertools.chain(first, batches)
            random_streams.part(self.shares)  # for dropout and noise
        return self._shuffled

    def __iter__(self) -> Iterator[list]:
        return self._parts(self.shares)

    def _parts(self, shares: collections.deque[tuple[float, bool]]) -> Iterator[list]:
        """It shuffles when the first batch is asked for, as the script's sampler would."""
        batches, self._shuffled = self.shuffle(), None
        rank, size = runtime.ranks.rank, runtime.ranks.size
        for batch in batches:
            if len(batch) % size and runtime.part(_Loaders).are_read_together:
                activity.note(_UNDIVIDED)
                shares.append((1.0, False))
                yield batch
                continue
            start, end = (-(-len(batch) * place // size) for place in (rank, rank + 1))
            shares.append(((end - start) * size / len(batch), len(batch) < size))
            yield batch[start:end] or batch[:1]  # a rank without samples still has to take part, at a weight of 0


class _ShardedLoader:
    def __init__(self, loader: DataLoader, sampler: ShardSampler) -> None:
        self._loader, self._sampler = loader, sampler

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        loader, sampler = self._loader, self._sampler
        runtime.ranks.is_training, runtime.part(_Loaders).latest = True, sampler
        batch_norm.restore_agreement()
        replicas.check_weights_agree()
        if not sampler.epoch and runtime.ranks.size > 1:
            same_data.check_dataset(loader)
        sampler.set_epoch(sampler.epoch + 1)
        random_streams.part(sampler.shares)  # for workers' augmentation
        if origin_of_namespace(getattr(type(loader).__iter__, "__globals__", {})) in (Origin.TORCH, Origin.OURS):
            return self._batches(iter(loader), sampler.shares)
        # A subclass may read its sampler in another thread, where the ranks cannot meet.
        torch.empty((), dtype=torch.int64).random_()  # a loader draws its workers' seed first
        sampler.shuffle()
        with torch.random.fork_rng(devices=()):
            return self._batches(iter(loader), sampler.shares)

    def _batches(self, batches: Iterator[Any], shares: collections.deque[tuple[float, bool]]) -> Iterator[Any]:
        loaders, ranks = runtime.part(_Loaders), runtime.ranks
        loaders.are_read_together |= loaders.latest is not self._sampler
        try:
            for batch in batches:
                ranks.share, ranks.has_idle_ones = shares.popleft()
                ranks.is_between_epochs = False
                yield batch
                loaders.are_read_together |= loaders.latest is not self._sampler
        except GeneratorExit:  # the script has left its loop
            random_streams.join_in_silence(shares)
            raise
        ranks.share, ranks.has_idle_ones, ranks.is_between_epochs = 1.0, False, True
        batch_norm.restore_agreement()
        replicas.check_weights_agree()
        replicas.check_buffers_agree()
        random_streams.join()
