"""The recipe in force in this process."""

import json
import os
from typing import Any

from ...recipe import Recipe

_INHERITED = "AUTOHALF_RECIPE"


def _switched_off() -> bool:
    return os.environ.get("AUTOHALF", "").lower() in ("off", "0", "false", "no")


def _adopt(chosen: Recipe) -> Recipe:
    if chosen.tf32:
        import torch

        torch.set_float32_matmul_precision("high")
    if chosen.cudnn_benchmark:
        import torch

        torch.backends.cudnn.benchmark = True
    return chosen


# None means off. That includes a converted helper file imported by a script that was never converted.
recipe: Recipe | None = None
if _INHERITED in os.environ and not _switched_off():
    recipe = _adopt(Recipe.from_dict(json.loads(os.environ[_INHERITED])))


def configure(**settings: Any) -> None:
    """Set the recipe for this process and the ones that it starts. The keywords are the fields of `Recipe`."""
    global recipe
    chosen = Recipe.from_dict(settings)
    if _switched_off():
        recipe = None
        return
    recipe = _adopt(chosen)
    if chosen.ddp:
        from . import ranks

        ranks.join()
    os.environ[_INHERITED] = json.dumps(chosen.changes())
