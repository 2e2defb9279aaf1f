"""Judges a difference against how far rounding moves the same values. No fixed threshold would do: an untrained
ResNet's results move by tens of percent under any rounding, and a pixel coordinate is ruined at a fifth of a percent.
"""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

Samples = Mapping[Any, Tensor]

FEW = 16  # the noise in fewer numbers says too little, so they also have to differ visibly
VISIBLE = 0.03
ROUNDING_OF_FP32 = 1e-5  # relative to the values, a difference that sums in another order give too
MAX_DRAWS = 8
_QUANTILES = (0.5, 0.9)


class Excess(NamedTuple):
    ratio: float  # of the difference to the noise
    error: float  # relative to the values
    key: Any = None


def on_host(samples: Samples) -> dict[Hashable, Tensor]:
    """In one copy."""
    if not samples:
        return {}
    tensors = list(samples.values())
    joined = torch.cat([tensor.to(tensors[0].device) for tensor in tensors]).cpu()
    return dict(zip(samples, joined.split(list(map(len, tensors))), strict=True))


def relative_errors(found: Samples, expected: Samples) -> dict[Hashable, float]:
    errors = {}
    for key, ours, theirs in _pairs(found, expected):
        difference, size = _finite(ours, theirs)
        errors[key] = float(difference.square().mean().sqrt()) / size if size and len(difference) else 0.0
    return errors


class Yardstick:
    """How far the expected values move when the weights are disturbed as by rounding.

    An untrained classifier gives all samples nearly the same few logits, which one draw may happen to leave in place.
    So a difference counts only if it stands out against several.
    """

    def __init__(self, expected: Samples, disturbed_run: Callable[[int], Samples]) -> None:
        """`disturbed_run` is given a seed, from 1 up."""
        self._expected, self._disturbed_run, self._draws = expected, disturbed_run, list[Samples]()

    def excess(self, found: Samples, limit: float, least_error: float = 0.0) -> Excess:
        """It draws no more than it takes to come under the limit."""
        while True:
            excess = _worst_excess(found, self._expected, self._draws, least_error) if self._draws else None
            if excess and (not limit < excess.ratio < math.inf or len(self._draws) == MAX_DRAWS):
                return excess
            self._draws.append(on_host(self._disturbed_run(len(self._draws) + 1)))


def _worst_excess(found: Samples, expected: Samples, draws: list[Samples], least_error: float) -> Excess:
    """Quantiles, since a router that sends a few samples elsewhere has a few large errors, and does no harm."""
    worst = Excess(0.0, 0.0)
    for key, ours, theirs in _pairs(found, expected):
        difference, size = _finite(ours, theirs)
        if not difference.isfinite().all():
            return Excess(math.inf, math.inf, key)
        disturbed = [draw[key] for draw in draws if key in draw and draw[key].shape == theirs.shape]
        if not disturbed or not size:
            continue
        errors = _quantiles(difference) / size
        usual = torch.stack([_quantiles(_finite(draw, theirs)[0].nan_to_num(math.inf)) for draw in disturbed]).amax(0)
        counts = errors > max(least_error, VISIBLE if len(difference) < FEW else ROUNDING_OF_FP32)
        ratios = counts * errors / (usual / size).clamp_min(ROUNDING_OF_FP32 / 10)
        worst = max(worst, Excess(float(ratios.max()), float(errors[ratios.argmax()]), key), key=lambda e: e.ratio)
    return worst


def _quantiles(values: Tensor) -> Tensor:
    return values.quantile(torch.tensor(_QUANTILES, device="cpu", dtype=torch.float32), interpolation="higher")


def _pairs(found: Samples, expected: Samples) -> list[tuple[Hashable, Tensor, Tensor]]:
    return [
        (key, found[key], theirs)
        for key, theirs in expected.items()
        if key in found and found[key].shape == theirs.shape
    ]


def _finite(ours: Tensor, theirs: Tensor) -> tuple[Tensor, float]:
    """The differences, and the size of the values. Masks hold infinities, and huge numbers that stand for them."""
    counted = theirs.isfinite() & (theirs > -1e4)
    values = theirs[counted].double()
    return (ours[counted] - theirs[counted]).abs(), float(values.square().mean().sqrt()) if len(values) else 0.0
