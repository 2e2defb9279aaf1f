"""What the recipe asks of a framework, and what the user is told where it cannot be had."""

from dataclasses import dataclass
from typing import Any

import torch

from ...recipe import Recipe
from ..casting.policy import low_dtype
from ..core import activity
from ..core.refusals import FastPath, refuse

_FP32 = (None, 32, "32", "32-true", "no")


@dataclass(frozen=True)
class Request:
    recipe: Recipe
    allows_fp16: bool

    @property
    def compiles(self) -> bool:
        return self.recipe.compile != "off"

    def dtype(self, own: Any, *, on_cpu: bool) -> str | None:
        """The "bf16" or "fp16" that replaces the precision `own`, or None if that stays."""
        device = torch.device("cuda" if torch.cuda.is_available() and not on_cpu else "cpu")
        if (low := low_dtype(self.recipe, device)) is None:
            return None
        name = "bf16" if low == torch.bfloat16 else "fp16"
        if own not in _FP32:
            if own != name:
                refuse(FastPath.FRAMEWORK_OPTION, "the framework", f"the script's own precision, {own}, stays")
            return None
        if name == "fp16" and (device.type == "cpu" or not self.allows_fp16):
            on_gpu_only = "the framework scales losses only on a GPU"
            why = on_gpu_only if self.allows_fp16 else "the model has numbers that fp16 lacks"
            refuse(
                FastPath.MIXED_PRECISION, "the framework", f"training stays in fp32, since {why}", "bf16 would work."
            )
            return None
        return name

    def keep_precision(self, reason: str) -> None:
        if self.recipe.level != "O0":
            refuse(FastPath.FRAMEWORK_OPTION, "the framework", f"the precision stays as it is: {reason}")


def note_replaced_precision(own: Any, dtype: str) -> None:
    if own is not None:
        activity.note(f"{dtype} replaces the precision that was given ({own}). AUTOHALF=off keeps that one")
