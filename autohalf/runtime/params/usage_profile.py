"""Learns from a model's first passes which weights it only ever uses in 16 bits, and in what order."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..core.state import runtime
from ..core.tensors import METADATA, operands
from ..core.thread_state import thread

PROFILED_PASSES = 2
GROUP_ELEMENTS = 1 << 25  # the gradients of a group are all held until the last of them is ready
BUCKET_ELEMENTS = 25 << 18  # of DistributedDataParallel, whose all-reduce waits for them


class UsageProfile:
    """One model's weights that products downcast, in the order of their use."""

    def __init__(self) -> None:
        self.passes = 0
        self._downcast: dict[Any, weakref.ref[Tensor]] = {}
        self._groups: list[list[weakref.ref[Tensor]]] = []

    @property
    def is_complete(self) -> bool:
        return self.passes >= PROFILED_PASSES

    def note(self, op: Any, args: tuple, kwargs: dict, *, downcast: bool) -> None:
        for weight in operands(args, kwargs) if op not in METADATA else ():
            if type(weight) is nn.Parameter:
                note_use(weight, downcast=downcast and weight.dtype == torch.float32)
                if downcast and weight.dtype == torch.float32:
                    self._downcast[runtime.weight(weight)] = weakref.ref(weight)

    def end_pass(self) -> None:
        self.passes += 1
        limit = BUCKET_ELEMENTS if runtime.ranks.size > 1 else GROUP_ELEMENTS
        self._groups, size = [], limit
        for reference in self._downcast.values():
            if (weight := reference()) is not None:
                if size + weight.numel() > limit:
                    self._groups.append([])
                    size = 0
                self._groups[-1].append(reference)
                size += weight.numel()

    def keep_only(self, weights: Iterable[Tensor]) -> None:
        """A weight that the script has taken out of the model would still be downcast with its group."""
        present = set(map(id, weights))
        self._groups = [[reference for reference in group if id(reference()) in present] for group in self._groups]

    def groups(self) -> dict[int, list[Tensor]]:
        """By the id of each weight, those that are downcast together with it."""
        found: dict[int, list[Tensor]] = {}
        for references in self._groups:
            group = [weight for reference in references if (weight := reference()) is not None]
            group = group if thread.stand_ins is None else list(map(thread.stand_ins.of, group))
            found.update(dict.fromkeys(map(id, group), group))
        return found


def note_use(weight: Tensor, *, downcast: bool) -> None:
    state = runtime.weight(weight)
    state.only_in_16_bits = downcast and state.only_in_16_bits is not False
