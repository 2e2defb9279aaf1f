"""Passes the recipe to Lightning, the Hugging Face Trainer and Accelerate, as their own options."""

import functools
from collections.abc import Callable
from typing import Any

from ..core.state import runtime
from . import accelerate, lightning, transformers
from .construction import library_base
from .request import Request

__all__ = ["framework"]


def framework(build: Callable[..., Any], *, fp16: bool = True) -> Callable[..., Any]:
    """`build` makes a Trainer, a Fabric, a LightningCLI or an Accelerator. A precision other than fp32 stays."""
    if runtime.recipe is None:
        return build
    request = Request(runtime.recipe, allows_fp16=fp16)
    if base := library_base(build, transformers.PACKAGES, "Trainer"):
        return functools.partial(transformers.make, request, build, base)
    if base := library_base(build, accelerate.PACKAGES, "Accelerator"):
        return functools.partial(accelerate.make, request, build, base)
    return functools.partial(lightning.make, request, build)
