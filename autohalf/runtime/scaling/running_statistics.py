"""A forward pass that overflows in fp16 costs one step. It must not leave NaN in the running statistics for good."""

import contextlib
from collections.abc import Iterator
from typing import TypeGuard

import torch
from torch import Tensor

from ..core import activity, torch_private
from ..core.state import ModelState

LARGEST = 1 << 16  # in elements. A larger buffer is a table or a queue, and too costly to copy at each step


class _Backup:
    def __init__(self) -> None:
        self.places: list[tuple[dict, str]] | None = None
        self.copies: list[Tensor] = []


@torch.no_grad()
def remember(model: ModelState) -> None:
    """After a pass in which nothing overflowed."""
    backup, module = model.part(_Backup), model.module()
    if backup.places is None and module is not None:
        tables = map(torch_private.buffer_table, module.modules())
        backup.places = [(table, name) for table in tables for name, value in table.items() if _is_statistic(value)]
    buffers = [value for table, name in backup.places or () if _is_statistic(value := table.get(name))]
    if [buffer.shape for buffer in buffers] != [copy.shape for copy in backup.copies]:
        backup.copies = list(map(torch.empty_like, buffers))
    torch_private.copy_(backup.copies, buffers)


@torch.no_grad()
def restore(model: ModelState) -> None:
    """Only the numbers that are no longer finite."""
    backup = model.part(_Backup)
    buffers = [value for table, name in backup.places or () if _is_statistic(value := table.get(name))]
    for buffer, copy in zip(buffers, backup.copies, strict=False):
        if buffer.shape == copy.shape and not buffer.isfinite().all():
            torch_private.without_version(buffer).copy_(torch.where(buffer.isfinite(), buffer, copy))


@contextlib.contextmanager
def kept_as_they_are(models: list[ModelState]) -> Iterator[None]:
    """Around extra backward passes, each of which would run a checkpointed segment's updates again."""
    modules = (module for model in models if (module := model.module()) is not None)
    buffers = [buffer for module in modules for buffer in module.buffers() if buffer.layout == torch.strided]
    saved = [(buffer, buffer.clone()) for buffer in buffers] if activity.total(activity.Event.CHECKPOINT) else []
    try:
        yield
    finally:
        for buffer, values in saved:
            torch_private.without_version(buffer).copy_(values.detach())


def _is_statistic(value: object) -> TypeGuard[Tensor]:
    if not isinstance(value, Tensor) or torch.nn.parameter.is_lazy(value):
        return False
    return value.dtype == torch.float32 and value.layout == torch.strided and value.numel() <= LARGEST
