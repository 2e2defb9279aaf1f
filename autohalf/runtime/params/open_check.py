"""An overflow check whose result is still on the GPU. Clipping and Adam use it there, and the host reads it late."""

import math
import operator
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ..core.state import WeightState

_HAS_OPTIMIZER = operator.attrgetter("has_optimizer")


class OpenCheck:
    """Of the gradients that one backward pass has left in place. `conclude` gets the verdict and the loss."""

    def __init__(
        self, states: list[WeightState], squares: Tensor, loss: Tensor, conclude: Callable[[bool, float], None]
    ) -> None:
        self._members = set(map(id, states))  # the states would keep a discarded model's gradients alive
        self.size, self.squares, self._conclude = len(states), squares, conclude  # `squares` is still scaled
        self.is_clean = squares < math.inf
        self._keeps_the_scripts_nans = all(map(_HAS_OPTIMIZER, states))
        self._numbers = torch.stack([squares, loss.detach().reshape(()).float()])
        self._on_host = self._numbers.to("cpu", non_blocking=True, copy=True)
        self._arrived = torch.cuda.current_stream(squares.device).record_event() if squares.is_cuda else None
        self._overflowed = False
        self._corrections: list[Callable[[], None]] = []

    def is_about(self, states: Iterable[WeightState]) -> bool:
        return not self._members.isdisjoint(map(id, states))

    def as_if_settled(self, squares: Tensor) -> Tensor:
        """A sum over some of these gradients, which an overflow would have emptied."""
        if not self._keeps_the_scripts_nans:
            return torch.where(self.is_clean, squares, 0.0)
        return squares.masked_fill((self._numbers[1].abs() < math.inf) > self.is_clean, 0.0)

    def correct_after_overflow(self, correction: Callable[[], None]) -> None:
        if self._overflowed:  # another thread has looked at a gradient meanwhile
            correction()
        else:
            self._corrections.append(correction)

    def settle(self) -> None:
        if self._arrived:
            self._arrived.synchronize()
        squares, loss = self._on_host.tolist()
        self._overflowed = not math.isfinite(squares)
        self._conclude(self._overflowed, loss)
        while self._overflowed and self._corrections:
            self._corrections.pop()()
