"""Whose precision applies: the recipe's level, or the one that the script asks its framework for."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from ..casting.policy import low_dtype
from ..core.refusals import FastPath, note, refuse
from ..core.state import runtime

FP32 = (None, 32, "32", "32-true", "no")
TAKE_OVER = "Convert with --level, and without --keep-precision, to replace it."


def dtype_on(device: torch.device) -> str | None:
    """The "bf16" or "fp16" that the recipe means there, or None for fp32."""
    low = runtime.recipe and low_dtype(runtime.recipe, device)
    return None if low is None else "bf16" if low == torch.bfloat16 else "fp16"


def replaces(own: Any, device: torch.device, *, is_firm: bool = False) -> bool:
    """Whether the level replaces the precision `own`, and tell the user.

    `own` is None if nothing was asked for. A plain fp32 gives way unless it `is_firm`, since launchers and parsers
    spell it out by default.
    """
    recipe = runtime.recipe
    if recipe is None or recipe.level == "O0" or (own in FP32 and dtype_on(device) is None):
        return False
    if recipe.takeover or (own in FP32 and not is_firm):
        # In place of an autocast, "auto" means that autocast's type.
        dtype = dtype_on(device) if own in FP32 or recipe.dtype != "auto" else "bf16" if "bf16" in str(own) else "fp16"
        note_replaced_precision(own, f"{recipe.level} in {dtype}")
        return True
    keep(f"the script asks for {own}", TAKE_OVER)
    return False


def keep(reason: str, remedy: str = "") -> None:
    if runtime.recipe is not None and runtime.recipe.level != "O0":
        refuse(FastPath.FRAMEWORK_OPTION, "the framework", f"the precision stays as it is: {reason}", remedy)


def note_replaced_precision(own: Any, replacement: str) -> None:
    if own is not None:
        note(f"{replacement} replaces the precision that was given ({own}). AUTOHALF=off keeps that one")


@contextlib.contextmanager
def without_casting() -> Iterator[None]:
    """The models that are called inside keep their precision, and still get the other fast paths."""
    recipe = runtime.recipe
    try:
        runtime.recipe = recipe and dataclasses.replace(recipe, level="O0", black_list=(), white_list=())
        yield
    finally:
        runtime.recipe = recipe
