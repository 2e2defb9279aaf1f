"""An fp32 number as two 16-bit halves: the nearest bf16, and what is missing from it. Nothing is lost."""

import torch
from torch import Tensor

QUIET_NAN = 0x7FC00000  # rounding CUDA's own NaN, which has every bit set, would carry into the sign and give zero


def split(full: Tensor) -> tuple[Tensor, Tensor]:
    """The bf16 half, and the int16 distance from it to `full` in steps of fp32."""
    bits = full.view(torch.int32).masked_fill(full.isnan(), QUIET_NAN)
    low = bits.to(torch.int16)
    return bits.add_(0x8000).bitwise_right_shift_(16).to(torch.int16).view(torch.bfloat16), low


def join(high: Tensor, low: Tensor) -> Tensor:
    return high.view(torch.int16).int().bitwise_left_shift_(16).add_(low).view(torch.float32)
