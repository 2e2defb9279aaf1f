"""How many rows packed tensors get room for. A CUDA graph fits one choice, so a few have to serve all batches."""

from collections.abc import Hashable, Sequence

TILE, SMALL_TILE, MANY_TOKENS = 64, 4, 1024
# The room that a new choice leaves, and the spare work up to which an old one serves. Where the padded shapes vary,
# each has graphs of its own, so it should get by with one choice.
HEADROOM, TOLERATED = 0.04, 0.12
VARYING_HEADROOM, VARYING_TOLERATED = 0.12, 0.35
MAX_SHAPES = 4096


class Capacities:
    def __init__(self, work: Sequence[float], *, shapes_vary: bool) -> None:
        """`work` is what a token costs in each set of rows."""
        self._work = [max(each, 1.0) for each in work]
        self._headroom, self._tolerated = (
            (VARYING_HEADROOM, VARYING_TOLERATED) if shapes_vary else (HEADROOM, TOLERATED)
        )
        self._chosen: dict[Hashable, list[tuple[int, ...]]] = {}

    def choose(self, counts: Sequence[int], totals: Sequence[int]) -> tuple[int, ...]:
        """For these numbers of live tokens, and of all tokens, in each set."""
        if len(self._chosen) >= MAX_SHAPES:
            self._chosen.clear()
        chosen = self._chosen.setdefault(tuple(totals), [])
        fresh = tuple(self._room_for(count, total) for count, total in zip(counts, totals, strict=True))
        fitting = [old for old in chosen if all(room >= count for room, count in zip(old, counts, strict=True))]
        best = min(fitting, key=self._cost, default=None)
        if best is not None and self._cost(best) <= max(self._cost(fresh), (1 + self._tolerated) * self._cost(counts)):
            return best
        chosen.append(fresh)
        return fresh

    def _room_for(self, count: int, total: int) -> int:
        tile = TILE if total >= MANY_TOKENS else SMALL_TILE
        return min(total, (int(count * (1 + self._headroom)) // tile + 1) * tile)

    def _cost(self, rows: Sequence[int]) -> float:
        return sum(work * count for work, count in zip(self._work, rows, strict=True))
