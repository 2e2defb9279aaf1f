"""Divides each of a loader's batches among the ranks. Together they see what one process would."""

import collections
import copy
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from ..core import ranks
from ..core.owned import ByObject
from ..core.state import runtime
from . import batch_norm, loss_means, replicas


class _Twins(ByObject["_ShardedLoader"]):
    """Kept for the sake of persistent workers."""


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
        self._batches: Iterator[list] = iter(())

    def __len__(self) -> int:
        return len(self.whole)

    def set_epoch(self, epoch: int) -> None:
        """Every rank shuffles as rank 0 does. torch's samplers draw all that they need for their first batch."""
        self.epoch = epoch
        ranks.share_random_state()
        start = torch.get_rng_state()
        torch.empty((), dtype=torch.int64).random_()  # a loader draws its workers' seed first
        batches = iter(self.whole)
        self._batches = itertools.chain(list(itertools.islice(batches, 1)), batches)
        self.after_shuffle = torch.get_rng_state()
        torch.set_rng_state(start)
        self.shares.clear()

    def __iter__(self) -> Iterator[list]:
        for batch in self._batches:
            start, end = (
                -(-len(batch) * rank // runtime.ranks.size) for rank in (runtime.ranks.rank, runtime.ranks.rank + 1)
            )
            self.shares.append(((end - start) * runtime.ranks.size / len(batch), len(batch) < runtime.ranks.size))
            yield batch[start:end] or batch[:1]  # a rank without samples still has to take part, at a weight of 0


class _ShardedLoader:
    def __init__(self, loader: DataLoader, sampler: ShardSampler) -> None:
        self._loader, self._sampler = loader, sampler

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        runtime.ranks.is_training = True
        batch_norm.restore_agreement()
        replicas.check_weights_agree()
        self._sampler.set_epoch(self._sampler.epoch + 1)
        if runtime.ranks.rank:
            _draw_apart()  # for workers' augmentation
        batches = iter(self._loader)
        torch.set_rng_state(self._sampler.after_shuffle)
        if runtime.ranks.rank:
            _draw_apart()  # for dropout and noise
        for batch in batches:
            runtime.ranks.share, runtime.ranks.has_idle_ones = self._sampler.shares.popleft()
            yield batch
        runtime.ranks.share, runtime.ranks.has_idle_ones = 1.0, False
        batch_norm.restore_agreement()
        ranks.share_random_state()


def _draw_apart() -> None:
    torch.manual_seed(int(torch.randint(1 << 48, ())) + runtime.ranks.rank)
