"""How much of `--time-budget` is left."""

import math
from time import monotonic

LONGEST_WAIT_S = 1e8  # three years; the system's clock calls overflow not far beyond


class OutOfTime(Exception):
    pass


class Budget:
    def __init__(self, seconds: float | None) -> None:
        self._end = math.inf if seconds is None else monotonic() + seconds
        self._most_for_timing: float | None = None
        self._timing_s = self.verifying_s = 0.0

    def reserve(self, timing_s: float, verifying_s: float) -> None:
        """For the end of the study. Timing the finalists again gets at most half of what the first trial finds left."""
        if self._most_for_timing is None:
            self._most_for_timing = max(0.0, self._end - monotonic()) / 2
        self._timing_s, self.verifying_s = min(timing_s, self._most_for_timing), verifying_s

    def left_s(self) -> float:
        return self._end - monotonic() - self._timing_s - self.verifying_s

    def allowance(self, timeout: float) -> float:
        """For a run that is about to start."""
        if (left := self.left_s()) <= 0:
            raise OutOfTime
        return min(timeout, left, LONGEST_WAIT_S)
