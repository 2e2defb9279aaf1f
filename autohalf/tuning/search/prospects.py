"""How much slower than the leader each other value of a setting is likely to be.

Two trials that differ in one setting measure that. For the rest, the leader's profile and its refusals tell which
changes cannot gain: faster kernels do not help a step that waits for data, nor do workers help a GPU that is busy.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..candidates.space import NO_ENTRY, UNCOMPILED, Space, Values
from ..candidates.trials import Trial

NO_GAIN, LOSS = math.log(1.1), math.log(2.0)
MOSTLY, NEARLY_ALL = 0.5, 0.9  # shares of a step
MOST_CHANGES = 4
_FEED_THE_GPU = ("workers", "overlap")
_SAVE_THE_HOST = ("graphs", "whole_step", "pad_lengths", "accumulation", "level", "takeover", "checkpointing")
_PRODUCTS = ("matmul", "linear")


class Result(NamedTuple):
    values: Values
    score: float  # the logarithm of its time
    trial: Trial


class Prospects:
    """A handicap is the logarithm of an expected slow-down."""

    def __init__(self, space: Space, results: list[Result], leader: Values) -> None:
        self._results, self._leader = results, leader
        sound = [result for result in results if result.trial.status == "ok"]
        self._best = min(sound, key=lambda result: result.score).trial if sound else None
        # Compiling is tried as a follow-up, once a change has gained without it.
        self._handicaps = {
            name: {value: self._handicap(name, value) for value in ([leader[name]] if name in UNCOMPILED else options)}
            for name, options in space.choices.items()
        }

    def handicap(self, values: Values) -> float:
        return sum(self._handicaps[name][value] for name, value in values.items())

    def choices(self, tolerance: float) -> dict[str, list[Any]]:
        return {
            name: [value for value, handicap in options.items() if handicap <= tolerance]
            for name, options in self._handicaps.items()
        }

    def neighbours(self, tolerance: float) -> Iterator[Values]:
        """The leader with ever more changes, the most promising of each number first."""
        choices = self.choices(tolerance)
        changes = [(name, value) for name in choices for value in choices[name] if value != self._leader[name]]
        for count in range(MOST_CHANGES + 1):
            found = (dict(chosen) for chosen in itertools.combinations(changes, count))
            ranked = sorted((change for change in found if len(change) == count), key=self.handicap)
            yield from (self._leader | change for change in ranked if self.handicap(change) <= tolerance)

    def _handicap(self, name: str, value: Any) -> float:
        if value == self._leader[name]:
            return 0.0
        measured = [
            other.score - one.score
            for one in self._results
            if one.values[name] == self._leader[name]
            for other in self._results
            if other.values == one.values | {name: value}
        ]
        return max(0.0, min(measured)) if measured else self._reasoned(name, value)

    def _reasoned(self, name: str, value: Any) -> float:
        if name == "black" and value != NO_ENTRY:  # more fp32 is never faster, but may mend a recipe that diverged
            has_diverged = any(r.trial.status == "diverged" and not r.trial.faults for r in self._results)
            return LOSS if value in _PRODUCTS else 0.0 if has_diverged else NO_GAIN
        asked = [result.trial for result in self._results if result.values[name] == value and result.trial.step_ms]
        if asked and all(name in trial.idle for trial in asked):
            return NO_GAIN  # it was refused wherever it was tried
        if name in ("micro_batches", "adapt") and value > self._leader[name]:  # each is proposed where it is needed
            return LOSS
        return self._by_profile(name)

    def _by_profile(self, name: str) -> float:
        if self._best is None or not (split := self._best.time_split) or not self._best.step_ms:
            return 0.0
        share = {place: ms / self._best.step_ms for place, ms in split.items()}
        if share["data"] > MOSTLY:
            return 0.0 if name in _FEED_THE_GPU else NO_GAIN
        if not self._best.measurement.on_cuda:
            return 0.0
        if name == "graphs" and self._leader[name] and name not in self._best.idle:
            return LOSS
        if share["gpu"] > NEARLY_ALL:
            return NO_GAIN if name in (*_FEED_THE_GPU, "whole_step") else 0.0
        return NO_GAIN if share["host"] > MOSTLY and name not in (*_SAVE_THE_HOST, *_FEED_THE_GPU) else 0.0
