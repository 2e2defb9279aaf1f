"""Learns from a model's first passes which weights it only ever uses in 16 bits."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..core import torch_private
from ..core.tensors import operands
from .bf16_weights import METADATA, StoredParameter

SURVEYED_PASSES = 2
GROUP_ELEMENTS = 1 << 25  # the gradients of a group are all held until the last of them is ready

WEIGHT_TYPES = (nn.Parameter, StoredParameter)

only_in_16_bits: dict[int, bool] = {}  # by the id of the weight
_stand_ins: dict[int, Tensor] = {}


class Survey:
    """One model's weights that products narrow, in the order of their use."""

    def __init__(self) -> None:
        self.passes = 0
        self._narrowed: dict[int, weakref.ref[Tensor]] = {}
        self._groups: list[list[weakref.ref[Tensor]]] = []

    @property
    def is_complete(self) -> bool:
        return self.passes >= SURVEYED_PASSES

    def note(self, op: Any, args: tuple, kwargs: dict, *, narrowed: bool) -> None:
        for weight in operands(args, kwargs) if op not in METADATA else ():
            if type(weight) in WEIGHT_TYPES:
                note_use(weight, narrowed=narrowed and weight.dtype == torch.float32)
                if narrowed and weight.dtype == torch.float32:
                    self._narrowed[id(weight)] = weakref.ref(weight)

    def end_pass(self) -> None:
        self.passes += 1
        self._groups, size = [], GROUP_ELEMENTS
        for reference in self._narrowed.values():
            if (weight := reference()) is not None:
                if size + weight.numel() > GROUP_ELEMENTS:
                    self._groups.append([])
                    size = 0
                self._groups[-1].append(reference)
                size += weight.numel()

    def groups(self) -> dict[int, list[Tensor]]:
        """By the id of each weight, those that are narrowed together with it."""
        found: dict[int, list[Tensor]] = {}
        for references in self._groups:
            group = [weight for reference in references if (weight := reference()) is not None]
            group = [_stand_ins.get(id(weight), weight) for weight in group] if _stand_ins else group
            found.update(dict.fromkeys(map(id, group), group))
        return found


surveys: weakref.WeakKeyDictionary[nn.Module, Survey] = weakref.WeakKeyDictionary()


def note_use(weight: Tensor, *, narrowed: bool) -> None:
    if id(weight) not in only_in_16_bits:
        weakref.finalize(weight, only_in_16_bits.pop, id(weight), None)
    only_in_16_bits[id(weight)] = narrowed and only_in_16_bits.get(id(weight), True)


@contextlib.contextmanager
def substituted(parts: Iterable[nn.Module], replacements: dict[int, Tensor]) -> Iterator[None]:
    """Let the modules use other tensors in place of the weights with these ids."""
    slots = [
        (table, name, weight)
        for table in map(torch_private.parameter_table, parts)
        for name, weight in table.items()
        if id(weight) in replacements
    ]
    for table, name, weight in slots:
        table[name] = replacements[id(weight)]
    try:
        yield
    finally:
        for table, name, weight in slots:
            table[name] = weight


@contextlib.contextmanager
def standing_in(parts: list[nn.Module], stand_ins: dict[int, Tensor]) -> Iterator[None]:
    """Like `substituted`, and what is known of each weight holds for its stand-in."""
    for key, stand_in in stand_ins.items():
        if key in only_in_16_bits and type(stand_in) is nn.Parameter:
            note_use(stand_in, narrowed=only_in_16_bits[key])
    _stand_ins.update(stand_ins)
    try:
        with substituted(parts, stand_ins), contextlib.ExitStack() as stack:
            for layer in (part for part in parts if isinstance(part, nn.RNNBase)):
                stack.enter_context(torch_private.following_its_weights(layer))
            yield
    finally:
        _stand_ins.clear()
