"""A forward pass that overflows in fp16 costs one step. It must not leave NaN in the running statistics for good."""

import contextlib
import math
import operator
from collections.abc import Iterator
from typing import TypeGuard

import torch
from torch import Tensor

from ..core import activity, torch_private
from ..core.state import ModelState

LARGEST = 1 << 16  # in elements. A larger buffer is a table or a queue, and too costly to copy at each step

_KIND = operator.attrgetter("shape", "device")


class _Backup:
    def __init__(self) -> None:
        self.places: list[tuple[dict, str]] | None = None
        self.copies: list[Tensor] = []
        self.joined: _Joined | None = None


class _Joined:
    """The copies as parts of one tensor, and another like it for the present values."""

    def __init__(self, copies: list[Tensor]) -> None:
        self.earlier = torch.cat([copy.flatten() for copy in copies])
        self.now = torch.empty_like(self.earlier)
        self.earlier_parts, self.parts = (
            [
                part.view(copy.shape)
                for part, copy in zip(whole.split(list(map(Tensor.numel, copies))), copies, strict=True)
            ]
            for whole in (self.earlier, self.now)
        )


def _statistics(model: ModelState) -> list[Tensor]:
    backup, module = model.part(_Backup), model.module()
    if backup.places is None and module is not None:
        tables = map(torch_private.buffer_table, module.modules())
        backup.places = [(table, name) for table in tables for name, value in table.items() if _is_statistic(value)]
    return [value for table, name in backup.places or () if _is_statistic(value := table.get(name))]


@torch.no_grad()
def remember(model: ModelState) -> None:
    """After a pass in which nothing overflowed."""
    backup, buffers = model.part(_Backup), _statistics(model)
    if list(map(_KIND, buffers)) != list(map(_KIND, backup.copies)):
        backup.copies, backup.joined = list(map(torch.empty_like, buffers)), None
    torch_private.copy_(backup.copies, buffers)


def guardable(model: ModelState, device: torch.device) -> list[Tensor] | None:
    """The statistics for `guard`. None if only the host can look after them."""
    buffers = _statistics(model)
    kinds = list(map(_KIND, buffers))
    if kinds != list(map(_KIND, model.part(_Backup).copies)) or any(place != device for _, place in kinds):
        return None
    return buffers if all(map(Tensor.is_contiguous, buffers)) and not any(map(Tensor.is_inference, buffers)) else None


@torch.no_grad()
def guard(model: ModelState, buffers: list[Tensor], is_clean: Tensor) -> None:
    """`remember` or `restore`, as a flag on the GPU says."""
    if not buffers:
        return
    backup = model.part(_Backup)
    joined = backup.joined = backup.joined or _Joined(backup.copies)
    backup.copies = joined.earlier_parts
    torch_private.copy_(joined.parts, buffers)
    torch.where(is_clean, joined.now, joined.earlier, out=joined.earlier)
    torch.where(joined.now.abs() < math.inf, joined.now, joined.earlier, out=joined.now)
    torch_private.copy_(list(map(torch_private.without_version, buffers)), joined.parts)


@torch.no_grad()
def restore(model: ModelState) -> None:
    """Only the numbers that are no longer finite."""
    for buffer, copy in zip(_statistics(model), model.part(_Backup).copies, strict=False):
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
