"""Puts a recipe in force, and takes it out again."""

import json
import os
from typing import Any

from ...common.after_import import after_import
from ...recipe import Recipe
from .patches import Patch, Patcher
from .state import runtime

_INHERITED = "AUTOHALF_RECIPE"


def configure(**settings: Any) -> None:
    """Set the recipe for this process and the ones that it starts. The keywords are the fields of `Recipe`."""
    chosen = Recipe.from_dict(settings)
    if _is_switched_off():
        runtime.recipe = None
        return
    _adopt(chosen)
    if chosen.ddp:
        from . import ranks

        ranks.join()
    runtime.patches.install(Patch.SETTINGS, lambda patcher: patcher.on_removal(os.environ.pop, _INHERITED, None))
    os.environ[_INHERITED] = json.dumps(chosen.changes())


def reset() -> None:
    """Forget the recipe and all that was learned, and leave torch as it was before `configure`."""
    runtime.reset()


def _is_switched_off() -> bool:
    return os.environ.get("AUTOHALF", "").lower() in ("off", "0", "false", "no")


def _adopt(chosen: Recipe) -> None:
    def fit_to_torch(_: Any) -> None:
        from .torch_private.self_checks import usable_part

        if runtime.recipe is chosen:
            runtime.recipe = usable_part(chosen)

    runtime.recipe = chosen
    after_import(f"{__package__}.torch_private", fit_to_torch)
    if chosen.tf32 or chosen.cudnn_benchmark:
        import torch

        def remember(patcher: Patcher) -> None:
            patcher.on_removal(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            if chosen.tf32:
                patcher.on_removal(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())

        runtime.patches.install(Patch.SETTINGS, remember, target=chosen)
        if chosen.tf32:
            torch.set_float32_matmul_precision("high")
        if chosen.cudnn_benchmark:
            torch.backends.cudnn.benchmark = True


if _INHERITED in os.environ and not _is_switched_off():
    _adopt(Recipe.from_dict(json.loads(os.environ[_INHERITED])))
