"""Whether the rounding of a region's results shows in the loss.

A result can be as exact as 16 bits allow and still too coarse, as when the loss takes differences of results or the
targets lie close to one large number. Only the loss can tell, so the verdict waits for the backward pass.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core.thread_state import thread
from . import distance
from .probe import differentiable_outputs, sample

# As shares of the loss. For a result with many numbers the estimate is linear, which doubles a squared error's.
OF_A_NUMBER, OF_MANY = 0.15, 0.08
# Sound gradients do not follow the rounding errors. These bound the correlation, and its standard score.
CORRELATION, SIGNIFICANCE = 0.2, 4.0
CONFIRMATIONS, MISSES_IN_A_ROW = 3, 4  # a loss near zero is moved far by anything, but not time after time
MAX_WAITING = 8


class LossEffect:
    """One region's evidence so far."""

    def __init__(self) -> None:
        self._hits = self._misses = 0
        self._is_signed = False  # a loss that can be negative, such as a policy's, has no size to compare with

    @property
    def is_suspected(self) -> bool:
        return self._hits > 0

    @property
    def is_confirmed(self) -> bool:
        return self._hits >= CONFIRMATIONS

    def watch(self, result: Any, in_16_bits: distance.Samples, in_fp32: distance.Samples) -> None:
        """`result` is the real call's, and the samples are of an audit of that call."""
        gradients: dict[Any, Tensor | None] = {}
        outputs = {place: out for place, out in differentiable_outputs(result).items() if place in in_fp32}
        for place, output in outputs.items():
            output.register_hook(functools.partial(_keep, gradients, place))
        real = {place: picked for place, output in outputs.items() if (picked := sample(output)) is not None}
        sizes: dict[Any, int] = {place: output.numel() for place, output in outputs.items()}

        def conclude(loss: float) -> None:
            self._is_signed |= loss <= 0
            if self._is_signed:
                self._hits = 0
                return
            found = distance.on_host({place: picked for place, picked in gradients.items() if picked is not None})
            errors = _errors(distance.on_host(real), in_16_bits, in_fp32)
            self._record(any(_shows(found[at], errors[at], sizes[at], loss) for at in found.keys() & errors.keys()))

        thread.loss_checks[:] = [*thread.loss_checks[-MAX_WAITING:], conclude]

    def _record(self, shows: bool) -> None:
        if shows:
            self._hits, self._misses = self._hits + 1, 0
        elif not self.is_confirmed:
            self._misses += 1
            self._hits *= self._misses < MISSES_IN_A_ROW


def judge(losses: list[Any]) -> None:
    """After a backward pass."""
    checks: list[Callable[[float], None]] = thread.loss_checks
    if checks:
        thread.loss_checks = []
        total = sum(float(loss.detach().sum()) for loss in losses if isinstance(loss, Tensor))
        for conclude in checks:
            conclude(total)


def _keep(gradients: dict[int, Tensor | None], place: int, gradient: Tensor | None) -> None:
    gradients[place] = sample(gradient)


def _errors(real: distance.Samples, in_16_bits: distance.Samples, in_fp32: distance.Samples) -> dict[Any, Tensor]:
    """Compiled code rounds otherwise than the audit's pass. With dropout, the real result is no use."""
    errors = {}
    for place, expected in in_fp32.items():
        if place in real and place in in_16_bits and real[place].shape == in_16_bits[place].shape == expected.shape:
            own, audited = real[place] - expected, in_16_bits[place] - expected
            errors[place] = (own if len(own) > 1 and own.norm() <= 3 * audited.norm() else audited).nan_to_num(0, 0, 0)
    return errors


def _shows(gradient: Tensor, error: Tensor, elements: int, loss: float) -> bool:
    """Whether rounding has raised the loss by much, and not by chance."""
    gradient, error = gradient.double(), error.double()
    share = float(gradient @ error) * elements / len(error) / loss
    if elements == 1:
        return share > OF_A_NUMBER
    gradient, error = gradient - gradient.mean(), error - error.mean()
    terms = gradient * error
    follows = terms.sum() > torch.maximum(CORRELATION * gradient.norm() * error.norm(), SIGNIFICANCE * terms.norm())
    return bool(follows) and share > OF_MANY
