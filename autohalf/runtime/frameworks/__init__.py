"""Runs what Lightning, Fabric, the Hugging Face Trainer and Accelerate train under the recipe."""

import functools
from collections.abc import Callable
from typing import Any

from ..core.state import runtime
from ..entry.own_autocast import NotedElsewhere
from . import accelerate, lightning, transformers
from .construction import library_base
from .stock_precision import StockPrecision

__all__ = ["framework"]


def framework(build: Callable[..., Any], *, fp16: bool = True, stock_autocast: bool = True) -> Callable[..., Any]:
    """`build` makes a Trainer, a Fabric, a LightningCLI or an Accelerator.

    The keywords matter only for a sharded model, which gets the framework's own mixed precision. They say whether the
    script's code is fit for that, and for fp16 in particular.
    """
    if runtime.recipe is None:
        return build
    runtime.part(NotedElsewhere).add("a framework")
    stock = StockPrecision(runtime.recipe, allows_fp16=fp16, is_safe=stock_autocast)
    if base := library_base(build, transformers.PACKAGES, "Trainer"):
        return functools.partial(transformers.make, stock, build, base)
    if base := library_base(build, accelerate.PACKAGES, "Accelerator"):
        return functools.partial(accelerate.make, stock, build, base)
    return functools.partial(lightning.make, stock, build)
