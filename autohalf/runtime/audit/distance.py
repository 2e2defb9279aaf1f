"""Judges a difference against how far rounding moves the same values. No fixed threshold would do: an untrained
ResNet's results move by tens of percent under any rounding, and a pixel coordinate is ruined at a fifth of a percent.
"""

import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

Samples = Mapping[Any, Tensor]

FEW = 16  # the noise in fewer numbers says too little, so they also have to differ visibly
VISIBLE = 0.03
ROUNDING_OF_FP32 = 1e-5  # relative to the values, a difference that sums in another order give too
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


def worst_excess(found: Samples, expected: Samples, disturbed: Samples, least_error: float = 0.0) -> Excess:
    """Quantiles, since a router that sends a few samples elsewhere has a few large errors, and does no harm."""
    worst = Excess(0.0, 0.0)
    for key, ours, theirs in _pairs(found, expected):
        difference, size = _finite(ours, theirs)
        if not difference.isfinite().all():
            return Excess(math.inf, math.inf, key)
        if key not in disturbed or disturbed[key].shape != theirs.shape or not size:
            continue
        noise = _finite(disturbed[key], theirs)[0].nan_to_num(math.inf)
        levels = torch.tensor(_QUANTILES, device="cpu", dtype=torch.float32)
        errors, usual = (values.quantile(levels, interpolation="higher") / size for values in (difference, noise))
        counts = errors > max(least_error, VISIBLE if len(difference) < FEW else ROUNDING_OF_FP32)
        ratios = counts * errors / usual.clamp_min(ROUNDING_OF_FP32 / 10)
        worst = max(worst, Excess(float(ratios.max()), float(errors[ratios.argmax()]), key), key=lambda e: e.ratio)
    return worst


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
