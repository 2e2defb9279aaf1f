"""Gives every run of a script the same random streams, also one that seeds itself from the clock or not at all."""

import operator
import os
import random
from typing import Any

from ...common.after_import import after_import, patch
from ..measurement import own_rank


class Seeds:
    """The n-th seeding of a run gets what the original's n-th had, and a fixed number if that had none."""

    def __init__(self, replayed: list[int | None], chosen: list[int | None], seat: int = 0) -> None:
        self._replayed, self._chosen, self._process = replayed, chosen, os.getpid()
        self._first = self._latest = 1000 * (own_rank() + seat)
        self.is_open = True
        random.seed(self._first)
        patch(random, "seed", self._seed)
        after_import("numpy.random", self._on_numpy)
        after_import("torch", self._on_torch)

    def go_on_in_child(self, seat: int, *, replays: bool) -> None:
        """Each child draws numbers of its own, and the same in every run."""
        self._process, self._replayed = os.getpid(), self._replayed if replays else []
        self._latest += 1000 * seat
        random.seed()  # Python has seeded it anew in a fork

    def _on_numpy(self, module: Any) -> None:
        module.seed(self._first)
        patch(module, "seed", self._seed)
        patch(module, "default_rng", self._seed)

    def _on_torch(self, torch: Any) -> None:
        torch.manual_seed(self._first)
        self._seed_torch = torch.manual_seed
        patch(torch, "manual_seed", self._seed)
        patch(torch, "seed", lambda _: self._seed(self._seed_torch).initial_seed())

    def _seed(self, seed_with: Any, *args: Any, **kwargs: Any) -> Any:
        given = args[0] if args else next(iter(kwargs.values()), None)
        if os.getpid() != self._process or len(args) + len(kwargs) > 1:
            return seed_with(*args, **kwargs)
        if given is None:
            self._latest += 1
            return seed_with(self._latest)
        # Once training runs, how often the script seeds may depend on the recipe.
        if self.is_open:
            number = len(self._chosen)
            self._chosen.append(operator.index(given) if isinstance(given, int) else None)
            if self._chosen[-1] is not None and number < len(self._replayed) and self._replayed[number] is not None:
                given = self._chosen[-1] = self._replayed[number]
        return seed_with(given)
