"""Moves a DataLoader's work to worker processes, for as long as the script would see the same samples."""

import collections
import copy
import itertools
import os
import time
import zlib
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from ...common.cores import available_cores
from ..core import activity
from ..core.refusals import FastPath, refuse
from ..core.state import runtime
from . import opened_files, worker_safety
from .batches import Delivery, InWorker, as_delivered, pinned, samples_of, storages_in
from .by_value import CollateByValue
from .dataset_state import DatasetState
from .shm_pool import collate_into_pool
from .whole_batches import at_once

AnyLoader = TypeVar("AnyLoader")


class LoaderOptions:
    # While true, no workers start. The tuner compares losses on the original's own random stream.
    held_back = False


_ITERABLE = "each worker would deliver the whole iterable dataset"
MAX_WORKERS = 12
WORTHWHILE_BATCH_S, WORTHWHILE_EPOCH_S = 0.002, 1.0  # starting workers costs a few tenths of a second an epoch


def loader(given: AnyLoader) -> AnyLoader:
    """Return the same loader, with workers, prefetching and pinned memory where they change no sample."""
    if runtime.recipe is None or not isinstance(given, DataLoader) or isinstance(given, WatchfulLoader):
        return given
    if type(given) is not DataLoader:
        refuse(FastPath.LOADER_WORKERS, type(given).__name__, "it may load in a way of its own")
    else:
        given.__class__ = WatchfulLoader  # type: ignore[assignment]
    return given


def suits_workers(dataset: Any, collate: Any) -> bool:
    """For a loader that cannot be watched as it runs. A trial worker fetches a batch, so that nothing changes here."""
    trial_collate = _TrialCollate(collate)
    state, problem = DatasetState(dataset, trial_collate), None
    if isinstance(dataset, IterableDataset):
        problem = _ITERABLE
    elif not (problem := worker_safety.dataset_hazard(state) or worker_safety.process_hazard(DataLoader(dataset))):
        method = worker_safety.start_method(DataLoader(dataset))
        trial = InWorker(dataset, trial_collate, None if method == "fork" else state.digest(), False)
        options: dict[str, Any] = {"batch_size": None, "collate_fn": as_delivered, "generator": torch.Generator()}
        try:
            loaded = DataLoader(trial, sampler=[[0]], num_workers=1, multiprocessing_context=method, **options)
            problem = next(iter(loaded)).problem
        except Exception as error:
            problem = f"a worker failed ({type(error).__name__}: {' '.join(str(error).strip().splitlines()[-1:])})"
    if problem:
        _note_no_workers(dataset, problem)
    return not problem


class _TrialCollate:
    """Takes the script's collate function to the trial worker, which has to unpickle it if it is not forked."""

    def __init__(self, collate: Any) -> None:
        self.collate = collate

    def __call__(self, samples: Any) -> None:
        """Only a change in the second call counts as state: a tokenizer notes in the first that it has warned."""
        try:
            (collate := copy.deepcopy(self.collate))(samples)
            state = DatasetState(None, collate)
            collate(samples)
        except Exception as error:  # it may need a whole batch, or one from which the framework has dropped columns
            if "CUDA" in str(error):
                raise
        else:
            if not state.unchanged():
                raise RuntimeError("the collate function's state changes as it is called")


def _note_no_workers(dataset: Any, reason: str, *, quiet: bool = False) -> None:
    refuse(FastPath.LOADER_WORKERS, f"the loader of {type(dataset).__name__}", reason, quiet=quiet)


def usable_cores() -> int:
    return max(1, available_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


class WatchfulLoader(DataLoader):
    has_used_workers = False
    declined = False

    def __iter__(self) -> Any:
        recipe = runtime.recipe
        if recipe is None:
            return super().__iter__()
        if isinstance(self.dataset, IterableDataset):
            if recipe.workers and not self.num_workers:
                self.decline(_ITERABLE)
        elif self.num_workers:
            self._add_workers(recipe.workers or 0)
        elif self.batch_sampler is not None:
            return _Epoch(self, recipe.workers)
        return self._with_own_workers() if self.num_workers else super().__iter__()

    def _with_own_workers(self) -> Any:
        if self.collate_fn is default_collate:
            return self._with_default_collate()
        if self.persistent_workers:  # what the script writes to a batch may be meant for their datasets' own tensors
            return super().__iter__()
        stand_in = copy.copy(self)  # a worker_init_fn may look for the collator on the script's loader
        stand_in.collate_fn = CollateByValue(self.collate_fn)
        return super(WatchfulLoader, stand_in).__iter__()

    def _with_default_collate(self) -> Any:
        self.pin_memory = self.pin_memory or torch.cuda.is_initialized()
        uses_pool = torch.cuda.is_initialized() and self.batch_sampler is not None
        self.collate_fn = CollateByValue(collate_into_pool if uses_pool else default_collate)
        try:
            return super().__iter__()
        finally:
            self.collate_fn = default_collate

    def _add_workers(self, wanted: int) -> None:
        """More workers deliver the same samples, unless each has state or set-up of its own."""
        if wanted <= self.num_workers or runtime.part(LoaderOptions).held_back:
            return
        own_set_up = self.worker_init_fn and "each runs a worker_init_fn"
        if hazard := own_set_up or worker_safety.dataset_hazard(DatasetState(self.dataset, self.collate_fn)):
            _note_no_workers(self.dataset, f"it keeps its {self.num_workers} workers, since {hazard}")
        else:
            self.num_workers = wanted

    def decline(self, reason: str) -> None:
        self.declined = True
        _note_no_workers(self.dataset, reason)


class _Epoch:
    """Starts in the main process, hands over to workers, and takes back the moment that they could differ."""

    def __init__(self, owner: WatchfulLoader, workers: int | None) -> None:
        self._owner, self._workers = owner, workers
        self._indices: Iterator[Any] = iter(owner.batch_sampler)  # type: ignore[arg-type]
        # DataLoader draws this seed at every epoch. Drawing it too keeps shuffling and dropout as they were.
        self._seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=owner.generator))
        self._sent: collections.deque[Any] = collections.deque()
        self._from_workers: Iterator[Delivery] | None = None
        self._state: DatasetState | None = None
        self._seconds: list[float] = []
        self._is_datasets_own: bool | None = None
        self._considering = workers != 0 and not owner.declined

    def __iter__(self) -> "_Epoch":
        return self

    def __len__(self) -> int:
        return len(self._owner)

    def __next__(self) -> Any:
        if self._considering and not runtime.part(LoaderOptions).held_back:
            self._consider_workers()
        if self._from_workers is not None and (delivery := self._receive()) is not None:
            return delivery.batch
        indices = next(self._indices)
        started = time.perf_counter()
        samples, batch = self._fetch(indices)
        if self._considering:
            self._seconds.append(time.perf_counter() - started)
        if self._is_datasets_own is None:
            self._is_datasets_own = self._hands_out_own_tensors(samples, batch)
        return pinned(batch) if torch.cuda.is_initialized() and not self._is_datasets_own else batch

    def _fetch(self, indices: Any) -> tuple[Any, Any]:
        """The single samples, if there are any, and the batch."""
        owner = self._owner
        if owner.collate_fn is default_collate and (batch := at_once(owner.dataset, indices)) is not None:
            activity.count(activity.Event.BATCH_AT_ONCE)
            return None, batch
        samples = samples_of(owner.dataset, indices)
        return samples, owner.collate_fn(samples)

    def _hands_out_own_tensors(self, samples: Any, batch: Any) -> bool:
        """The script may then write to them, which a pinned copy or a worker's would not hand on."""
        owner = self._owner
        if owner.collate_fn is default_collate or storages_in(samples).isdisjoint(storages_in(batch)):
            return False
        if is_own := bool(DatasetState(owner.dataset, None).tensors):
            self._considering = False
            _note_no_workers(owner.dataset, "its batches are the dataset's own tensors", quiet=not self._workers)
        return is_own

    def _consider_workers(self) -> None:
        owner = self._owner
        if not self._seconds or (self._state is None and not self._worker_count()):
            self._considering = not self._seconds
            return
        if self._state is None:
            self._state = DatasetState(owner.dataset, owner.collate_fn)
            if not owner.has_used_workers:
                return  # watch one more batch being fetched here
        self._considering = False
        hazard = (
            worker_safety.dataset_hazard(self._state)
            or (None if self._state.unchanged() else "the dataset's state changes while it is read")
            or worker_safety.sampler_hazard(owner)
            or worker_safety.process_hazard(owner)
        )
        if hazard:
            owner.decline(hazard)
        elif count := self._worker_count():
            self._start_workers(count, self._state)

    def _worker_count(self) -> int:
        if self._workers is not None:
            return self._workers
        try:
            remaining = len(self) - len(self._seconds)
        except TypeError:
            remaining = 1 << 20
        seconds = min(self._seconds)
        if seconds < WORTHWHILE_BATCH_S or seconds * remaining < WORTHWHILE_EPOCH_S:
            _note_no_workers(self._owner.dataset, "its batches load faster than workers would start", quiet=True)
            return 0
        return min(usable_cores() - 1, MAX_WORKERS, remaining)

    def _start_workers(self, count: int, state: DatasetState) -> None:
        owner = self._owner
        method, pins = worker_safety.start_method(owner), torch.cuda.is_initialized()
        stream = zlib.crc32(bytes(torch.get_rng_state()[:64].tolist()), self._seed & 0xFFFFFFFF)
        try:
            self._from_workers = iter(
                DataLoader(
                    InWorker(owner.dataset, owner.collate_fn, None if method == "fork" else state.digest(), pins),
                    sampler=_recorded(self._indices, self._sent),
                    batch_size=None,
                    collate_fn=as_delivered,
                    num_workers=count,
                    pin_memory=pins,
                    multiprocessing_context=method,
                    generator=torch.Generator().manual_seed(stream),
                )
            )
        except Exception as error:
            self._take_back(f"they could not start ({type(error).__name__}: {error})")
        else:
            owner.has_used_workers = True
            activity.count(activity.Event.EPOCH_IN_WORKERS)

    def _receive(self) -> Delivery | None:
        assert self._from_workers is not None and self._state is not None
        if not self._state.unchanged():
            return self._take_back("the script changes the dataset in the middle of an epoch")
        try:
            delivery = next(self._from_workers)
        except StopIteration:
            self._from_workers = None
            raise
        except Exception as error:  # if the fault is the dataset's own, the main process is about to raise it too
            return self._take_back(f"a worker failed ({str(error).strip().splitlines()[-1:] or error!r})")
        if delivery.problem:
            return self._take_back(delivery.problem)
        if delivery.rows != self._state.digest_of_rows(self._sent[0]):
            return self._take_back("the script changes the dataset in the middle of an epoch")
        if path := opened_files.first_changed(delivery.files):
            return self._take_back(f"{os.path.basename(path)} changes in the middle of an epoch")
        self._sent.popleft()
        return delivery

    def _take_back(self, reason: str) -> Any:
        self._from_workers = None
        self._indices = itertools.chain(list(self._sent), self._indices)
        self._owner.decline(reason)


def _recorded(indices: Iterator[Any], sent: collections.deque[Any]) -> Iterator[Any]:
    for batch in indices:
        sent.append(batch)
        yield batch
