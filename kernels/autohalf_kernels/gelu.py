"""GELU from one exponential and one division. The device library's erf and tanh take longer than the memory does."""

import math

import torch
from torch import Tensor

# With t = 1 / (1 + STRETCH * |x|), the normal distribution's tail is its density times a polynomial in t, to within
# 1e-7. This is formula 26.2.17 of Abramowitz and Stegun, with the highest power first.
STRETCH, TAIL = 0.2316419, (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530)
LOG_PEAK, LOG_BELL = -0.5 * math.log2(2 * math.pi), -0.5 * math.log2(math.e)  # log2 of that density is a + b * x^2
# The tanh approximation is x * sigmoid(LINEAR * x + CUBIC * x^3).
LINEAR = 2 * math.sqrt(2 / math.pi)
CUBIC = 0.044715 * LINEAR


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """`F.gelu` in fp32, in ops that a compiler fuses into one kernel."""
    wide = x.float()
    if approximate == "tanh":
        return (wide * torch.sigmoid(wide * (LINEAR + CUBIC * wide * wide))).to(x.dtype)
    t = torch.reciprocal(1 + STRETCH * wide.abs())
    tail = TAIL[0] * t
    for coefficient in TAIL[1:]:
        tail = (tail + coefficient) * t
    tail = tail * torch.exp2(LOG_PEAK + LOG_BELL * wide * wide)
    return (wide * torch.where(wide < 0, tail, 1 - tail)).to(x.dtype)
