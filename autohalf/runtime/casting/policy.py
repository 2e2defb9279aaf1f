"""What a recipe means for one model, with all that has been learned about that model's precision."""

from typing import Any

import torch
from torch import nn

from ...recipe import Recipe
from ..core.owned import ByObject
from ..core.state import ModelState
from .lists import Lists


def low_dtype(recipe: Recipe, device: torch.device) -> torch.dtype | None:
    """The 16-bit type that the recipe means on this device, or None for fp32."""
    if recipe.level == "O0" or device.type not in ("cuda", "cpu"):
        return None
    if recipe.dtype != "auto":
        return torch.bfloat16 if recipe.dtype == "bf16" else torch.float16
    if device.type == "cpu":
        return None
    return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16


class Fp32Modules:
    """The modules whose own ops run in fp32. Unlike on the black list, their children may stay in 16 bits.

    A module with children stands for its class, which spares torch.compile a copy of each block.
    """

    def __init__(self) -> None:
        self.everything, self.is_empty = False, True
        self._classes: dict[type, bool] = {}  # True: all of its instances
        self._layers: ByObject[bool] = ByObject()

    def plus(self, modules: list[nn.Module] | None) -> "Fp32Modules":
        """A copy with these as well. None stands for all modules."""
        more = Fp32Modules()
        more.everything, more.is_empty = self.everything or modules is None, self.is_empty and modules is not None
        more._classes, more._layers.by_id = dict(self._classes), dict(self._layers.by_id)
        more.add(modules or [])
        return more

    def add(self, modules: list[nn.Module]) -> None:
        for module in modules:
            self.is_empty = False
            if next(module.children(), None) is None:
                self._classes.setdefault(type(module), False)
                self._layers.set(module, True)
            else:
                self._classes[type(module)] = True

    def hold(self, module: nn.Module) -> bool:
        if self.everything or type(module) not in self._classes:
            return self.everything
        return self._classes[type(module)] or id(module) in self._layers.by_id


class Policy:
    def __init__(
        self, recipe: Recipe, lists: Lists, device_type: str, low: torch.dtype, model: ModelState | None
    ) -> None:
        """`model` is None for the models that only the script's own torch.compile has seen."""
        self.recipe, self.lists, self.device_type, self.low, self.model = recipe, lists, device_type, low, model
        self.name = model.name if model else "the model"
        self.handlers: dict[str, Any] = {}
        self.white_handlers: dict[str, Any] = {}
        self.fp32_modules = Fp32Modules()
        self.fp32_weights: ByObject[bool] = ByObject()  # those whose input would not survive 16 bits
        self.channels_last = recipe.channels_last
        self.may_gap_rows = True  # in the results of odd, wide layers
        self.dense_passes: set[tuple[bool, bool]] = set()  # the kinds of pass that have shown what writes to those
        self.only_reads_attention: bool | None = None  # None until a pass has shown it
        self.attention_shapes: set[tuple] = set()
        self.has_fixed_masks = self.has_absorbing_masks = False
        self.causal_verdicts: dict[Any, bool] = {}

    def note_change(self) -> None:
        if self.model is not None:
            self.model.revision += 1
