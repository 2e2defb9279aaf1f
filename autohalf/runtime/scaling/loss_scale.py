"""The loss scale of one loss."""

import math
from collections.abc import Callable

LARGEST, SMALLEST = 2.0**32, 2.0**-24
HEADROOM = 16.0
CALIBRATIONS = 4
GROWTH_INTERVAL = 500
JUMP = 1024.0


class LossScale:
    """A power of two, so that scaling and unscaling round nothing."""

    def __init__(self, fixed: float | None) -> None:
        self.fixed = fixed is not None
        self.value = float(fixed or 0.0)  # 0: not chosen yet
        self.calibrations_left = 0 if self.fixed else CALIBRATIONS
        self.overflows_in_a_row = 0
        self._clean_in_a_row = 0
        self._usual_loss, self._was_small = 0.0, False

    def calibrate(self, overflows_at: Callable[[float], bool]) -> bool:
        """Find the scale by trial runs, so that the first steps, which often have the highest rate, are not lost.

        False if no scale helps this batch, which then says nothing about the scale.
        """
        self.calibrations_left = max(0, self.calibrations_left - 1)
        trial = self.value * HEADROOM or LARGEST
        while overflows_at(trial):
            trial /= HEADROOM
            if trial < SMALLEST:
                return False
        self.value = trial / HEADROOM
        return True

    def guess(self, gradient_size: float) -> None:
        """For a graph that can be run only once. A weight's gradient sums over all that enters the model."""
        if not self.value:
            size = gradient_size if 0 < gradient_size < math.inf else 1.0
            self.value = min(2.0 ** math.floor(math.log2(1024 / size)), LARGEST)

    def follow(self, loss: float) -> None:
        """After a pass. A loss that has changed its size altogether, as at a new stage, has its scale chosen anew."""
        if self.fixed or not 0 < loss < math.inf:
            return
        is_small, was_small = loss * JUMP < self._usual_loss, self._was_small
        self._was_small = is_small
        if (is_small and was_small) or (self.overflows_in_a_row and loss > JUMP * self._usual_loss > 0):
            self.value, self.calibrations_left, self._usual_loss = 0.0, 1, loss
        elif not is_small:
            self._usual_loss = 0.9 * self._usual_loss + 0.1 * loss if self._usual_loss else loss

    def record(self, *, overflowed: bool, loss_was_finite: bool = True) -> None:
        self.overflows_in_a_row = self.overflows_in_a_row + 1 if overflowed else 0
        self._clean_in_a_row = 0 if overflowed else self._clean_in_a_row + 1
        if self.fixed:
            return
        if overflowed and loss_was_finite:
            self.value = max(self.value / 4 ** min(self.overflows_in_a_row, 4), SMALLEST)
            self.calibrations_left = max(self.calibrations_left, 1)
        elif self._clean_in_a_row >= GROWTH_INTERVAL:
            self.value, self._clean_in_a_row = min(self.value * 2, LARGEST), 0
