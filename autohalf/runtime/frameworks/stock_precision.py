"""The runtime cannot run a model that FSDP or DeepSpeed has sharded. It gets the framework's own mixed precision."""

from dataclasses import dataclass
from typing import Any

import torch

from ...recipe import Recipe
from ..core.refusals import FastPath, note, refuse
from .levels import FP32, dtype_on, note_replaced_precision


@dataclass(frozen=True)
class StockPrecision:
    recipe: Recipe
    allows_fp16: bool
    is_safe: bool

    def dtype(self, own: Any, *, on_cpu: bool) -> str | None:
        """The "bf16" or "fp16" that replaces the precision `own`, or None if that stays."""
        device = torch.device("cuda" if torch.cuda.is_available() and not on_cpu else "cpu")
        if (name := dtype_on(device)) is None:
            return None
        if own not in FP32:
            self.keep(f"the script asks for {own}")
        elif not self.is_safe:
            self.keep("the model is sharded, and the framework's own autocast would break some of its code")
        elif name == "fp16" and (device.type == "cpu" or not self.allows_fp16):
            self.keep("the model is sharded, and the framework's own fp16 is not safe here; bf16 would work")
        else:
            note(f"the sharded model runs in the framework's own {name} mixed precision, whose ops are not counted")
            note_replaced_precision(own, name)
            return name
        return None

    def keep(self, reason: str) -> None:
        if self.recipe.level != "O0":
            refuse(FastPath.FRAMEWORK_OPTION, "the framework", f"the precision stays as it is: {reason}")

    def refuse_fast_paths(self, cause: str) -> None:
        recipe = self.recipe
        wanted = {
            FastPath.BF16_WEIGHTS: recipe.level == "O3",
            FastPath.CUDA_GRAPHS: recipe.graphs,
            FastPath.COMPILE: recipe.compile != "off",
            FastPath.MICRO_BATCHES: recipe.micro_batches > 1,
            FastPath.CHANNELS_LAST: recipe.channels_last,
        }
        for path in (path for path, is_wanted in wanted.items() if is_wanted):
            refuse(path, "the model", cause)
        if recipe.black_list or recipe.white_list:
            note(f"the black and white lists have no effect: {cause}")
