"""What scripts read from `amp._amp_state`, mostly to log the loss scale or to see whether a step was skipped."""

import types
from typing import Any

_GROWTH_INTERVAL = 2000


class LossScaler:
    def __init__(self) -> None:
        self._loss_scale, self._unskipped = 65536.0, 0  # for the unconverted script, through a checkpoint
        self._has_overflow = False

    def loss_scale(self) -> float:
        """The factor on the loss and the gradients that the script sees."""
        return 1.0

    def count_step(self) -> None:
        """Scripts take a count of 0 for an overflow."""
        self._unskipped = self._unskipped % (_GROWTH_INTERVAL - 1) + 1

    def clear_overflow_state(self) -> None:
        self._has_overflow = False


class AmpState:
    def __init__(self) -> None:
        self.hard_override = self.allow_incoming_model_not_fp32 = False
        self.verbosity = 1
        self.loss_scalers: list[LossScaler] = []

    def start(self, num_losses: int, verbosity: int, **properties: Any) -> None:
        """As in apex, `opt_properties` exists only after this, and scripts test for it."""
        self.verbosity, self.opt_properties = verbosity, types.SimpleNamespace(**properties, options=properties)
        self.have_scalers(num_losses)

    def have_scalers(self, count: int) -> None:
        self.loss_scalers += [LossScaler() for _ in range(count - len(self.loss_scalers))]
