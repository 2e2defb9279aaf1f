"""Which shapes of a region are worth a CUDA graph of their own, in time and in memory."""

import collections
from collections.abc import Hashable

import torch

MAX_GRAPHS = 512
AT_FIRST_SIGHT, FREE_SHAPES, FURTHER_SHAPES = 16, 32, 3
# In eager calls: what the trial run and the capture for a shape cost, what a replay saves, and what may be risked.
COST, SAVING, STAKE = 16.0, 0.5, 0.05
MAX_REMEMBERED = 4096
SPARE_MEMORY = 0.3  # of the GPU, left for the shapes and the evaluation that run eagerly
MEMORY_FACTOR, MEMORY_ALLOWANCE = 2, 1 << 30  # what may be reserved, against the most that was ever in use


class GraphBudget:
    """The first shapes are taken on trust. Replays pay for later ones, so endless new lengths cost a twentieth."""

    def __init__(self, *, is_further: bool = False) -> None:
        """`is_further`: it serves a model's second or later call before one backward pass."""
        self._at_first_sight, self._free = (FURTHER_SHAPES,) * 2 if is_further else (AT_FIRST_SIGHT, FREE_SHAPES)
        self._sightings: collections.Counter[Hashable] = collections.Counter()
        self._admitted: set[Hashable] = set()
        self._credit, self._peak = 0.0, 0

    def note_replay(self) -> None:
        self._credit += SAVING

    def admits(self, shapes: Hashable) -> bool:
        """For a call that has no graph."""
        if shapes in self._admitted:
            return True
        if len(self._sightings) >= MAX_REMEMBERED:
            self._sightings.clear()
        self._sightings[shapes] += 1
        self._credit += STAKE
        if len(self._admitted) >= self._free:
            if self._credit < COST or self._sightings[shapes] < 3:
                return False
            self._credit -= COST
        elif len(self._admitted) >= self._at_first_sight and self._sightings[shapes] < 2:
            return False
        self._admitted.add(shapes)
        return True

    def has_room_for_more(self, graphs: int) -> bool:
        self._peak = max(self._peak, torch.cuda.max_memory_allocated())  # the script may reset torch's figure
        is_hoarding = torch.cuda.memory_reserved() > MEMORY_FACTOR * self._peak + MEMORY_ALLOWANCE
        return graphs < MAX_GRAPHS and has_spare_memory() and not (is_hoarding and graphs >= AT_FIRST_SIGHT)


def has_spare_memory() -> bool:
    free, total = torch.cuda.mem_get_info()
    return free >= SPARE_MEMORY * total
