"""Which shapes of a region are worth a CUDA graph, in time and in memory, and how often capturing may start anew."""

import collections
from collections.abc import Hashable

import torch

from ..python_state.trial_runs import NoTrial
from .graph_pool import KEEP_IN_A_TENSOR, Uncapturable
from .graph_validity import Difference

MAX_RESTARTS, FORGIVING_REPLAYS = 3, 100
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


class Restarts:
    """Each method raises Uncapturable once they are too many. A long run of replays forgives the earlier ones."""

    def __init__(self) -> None:
        self._count = self.replays = 0

    def note_change(self, change: Difference) -> None:
        if change.is_the_scripts:
            self._count, self.replays = 1 if self.replays >= FORGIVING_REPLAYS else self._count + 1, 0
        if self._count > MAX_RESTARTS:
            cause = f"{change.what} keeps changing, and a replay would not follow"
            raise Uncapturable(cause, KEEP_IN_A_TENSOR, change.where)

    def note_failed_trial(self, problem: NoTrial) -> None:
        self._count += 1  # it may print only now and then
        if self._count > MAX_RESTARTS:
            raise Uncapturable(problem.cause, where=problem.where) from None


def has_spare_memory() -> bool:
    free, total = torch.cuda.mem_get_info()
    return free >= SPARE_MEMORY * total
