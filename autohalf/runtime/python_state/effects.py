"""What a call leaves behind, such as a loss on its module or a penalty in a list, so that a replay can leave it too."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from ..core import torch_private
from . import snapshot
from .places import ABSENT, SCALARS, Attributes, Change, Place


def is_plain(leaf: Any) -> bool:
    return leaf is ABSENT or isinstance(leaf, (Tensor, *SCALARS))


def first_unrepeatable(changes: list[Change], known_objects: dict[int, Any]) -> Change | None:
    for change in changes:
        is_shared = id(change.new) in known_objects and not isinstance(change.new, Tensor | tuple)
        if not change.place.is_repeatable or is_shared or not all(map(is_plain, torch_private.tree_leaves(change.new))):
            return change
    return None


class Effects:
    """The slots that one call wrote. The values come with each replay."""

    def __init__(self, changes: list[Change]) -> None:
        self._slots = [(change.place, change.key) for change in changes]
        self.slots = {change.slot for change in changes}

    def current_values(self) -> list[Any]:
        return [place.get(key) for place, key in self._slots]

    def detached_values(self) -> list[Any]:
        """To keep without the autograd graphs of earlier steps."""
        values = self.current_values()
        return values and torch_private.tree_map(
            lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, values
        )

    def apply(self, values: list[Any]) -> None:
        if self._slots:
            snapshot.write((place, key, value) for (place, key), value in zip(self._slots, values, strict=True))


class OutputSlots:
    """The slots that a region overwrites.

    They hold something new after each call, so they cannot be guarded by identity. Instead, what Python could have
    seen of their old values picks the graph. A graph that reads an old tensor's values is refused for that.
    """

    def __init__(self) -> None:
        self.slots: dict[tuple[int, Any], tuple[Place, Any]] = {}

    def add(self, changes: list[Change]) -> bool:
        """Whether any is new."""
        rebound = [c for c in changes if c.old is not ABSENT and c.new is not ABSENT and c.slot not in self.slots]
        self.slots.update({change.slot: (change.place, change.key) for change in rebound})
        return bool(rebound)

    def values(self) -> list[Any]:
        return [place.get(key) for place, key in self.slots.values()]

    def signature(self, loaded_names: set[str]) -> Hashable:
        found = []
        for place, key in self.slots.values():
            leaves, structure = torch_private.tree_flatten(place.get(key))
            is_seen = key in loaded_names or not isinstance(place, Attributes)
            found.append((structure, *(_describe(leaf, is_seen) for leaf in leaves)))
        return tuple(found)


def _describe(leaf: Any, is_seen: bool) -> Hashable:
    if isinstance(leaf, Tensor):
        return (leaf.shape, leaf.dtype, leaf.requires_grad) if is_seen else Tensor
    return (type(leaf), leaf) if is_plain(leaf) else object()  # an object is not followed here, so it equals no other
