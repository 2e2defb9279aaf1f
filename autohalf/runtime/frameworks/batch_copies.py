"""Accelerate's copy of a batch to the GPU waits for the step before. It need not, where each batch is pinned anew."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from ..data.batches import pinned
from ..data.loading import WatchfulLoader

MAX_DEPTH = 8


def prepare_loader(
    accelerator: Any, prepare: Callable[..., Any], /, data_loader: Any, *args: Any, **kwargs: Any
) -> Any:
    config = accelerator.dataloader_config
    is_offered = type(data_loader) is WatchfulLoader and not data_loader.pin_memory
    if is_offered and data_loader.collate_fn is default_collate and _uploads(accelerator):
        data_loader = copy.copy(data_loader)
        if data_loader.num_workers:
            data_loader.pin_memory = True
        else:
            data_loader.collate_fn = _collate_pinned
    collate = getattr(data_loader, "collate_fn", None)
    is_fresh = getattr(data_loader, "num_workers", 0) or collate is default_collate or type(collate) is _Unpinning
    if collate is _collate_pinned or (is_fresh and data_loader.pin_memory):
        accelerator.dataloader_config = dataclasses.replace(config, non_blocking=True)
    try:
        return prepare(data_loader, *args, **kwargs)
    finally:
        accelerator.dataloader_config = config


def prepare_trainers_loader(
    accelerator: Any, prepare: Callable[..., Any], /, data_loader: Any, *args: Any, **kwargs: Any
) -> Any:
    """It always has a collator of its own."""
    is_plain = type(data_loader) is DataLoader and data_loader.pin_memory and not data_loader.num_workers
    if is_plain and data_loader.collate_fn is not default_collate and _uploads(accelerator):
        data_loader = copy.copy(data_loader)
        data_loader.collate_fn = _Unpinning(data_loader.collate_fn)
    return prepare_loader(accelerator, prepare, data_loader, *args, **kwargs)


def _collate_pinned(samples: Any) -> Any:
    """The dataset may lie on the GPU already, and torch's own pinning would then raise."""
    return pinned(default_collate(samples))


def _uploads(accelerator: Any) -> bool:
    return accelerator.device_placement and accelerator.device.type == "cuda"


class _Unpinning:
    """A collator may fill one pinned buffer again and again, while the GPU has yet to read the batch before."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        vars(self)["__wrapped__"] = collate

    def __call__(self, samples: Any) -> Any:
        batch = self.__wrapped__(samples)
        return copy.deepcopy(batch) if _has_pinned_memory(batch, MAX_DEPTH) else batch

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # or a copy would be one of the collator alone
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)


def _has_pinned_memory(item: Any, depth: int) -> bool:
    """As far as Accelerate's copy reaches: into mappings, lists, tuples and whatever has a `to`."""
    if isinstance(item, Tensor):
        return item.is_cpu and item.is_pinned()
    if isinstance(item, Mapping | list | tuple):
        inside = item.values() if isinstance(item, Mapping) else item
    else:
        inside = getattr(item, "__dict__", {}).values() if hasattr(item, "to") else ()
    return depth > 0 and any(_has_pinned_memory(value, depth - 1) for value in inside)
