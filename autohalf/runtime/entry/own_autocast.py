"""What a script means when it calls a model with its own autocast switched off."""

import torch
from torch import nn

from ..core import torch_private
from ..core.refusals import FastPath, note, refuse
from ..core.state import runtime

CALLS_BEFORE_THE_FIRST_BLOCK = 2  # a step may begin with an encoder that is meant to be outside


class NotedElsewhere(set[str]):
    """The frameworks that are running. Each knows what precision it was asked for, and gives its own note."""


class _Launch:
    trains_under_autocast = False
    calls_with_it_off = 0  # those with gradients


def note_autocast_on() -> None:
    if torch.is_grad_enabled():
        runtime.part(_Launch).trains_under_autocast = True


def is_off_on_purpose() -> bool:
    """A script that trains under its autocast has chosen fp32 for the calls that it makes outside."""
    return runtime.part(_Launch).trains_under_autocast and not runtime.part(NotedElsewhere)


def is_fp32_region(module: nn.Module) -> bool:
    """An outer autocast that is off follows a flag of the script's. An inner one protects the code in it."""
    if _is_on() or torch_private.autocast_depth() < 2:
        return False
    if next(module.parameters(), None) is not None:
        refuse(FastPath.MIXED_PRECISION, "modules under autocast(enabled=False)", "they stay in fp32", quiet=True)
    return True


def note_if_overridden(module: nn.Module) -> None:
    """After a call. A launch that leaves the script's mixed precision off would otherwise train in fp32."""
    model = runtime.models.get(module)
    if model is None or not model.recipe.takeover or runtime.part(NotedElsewhere):
        return
    if not model.policy or not torch.is_grad_enabled() or _is_on() or is_off_on_purpose():
        return
    launch = runtime.part(_Launch)
    launch.calls_with_it_off += 1
    if launch.calls_with_it_off > CALLS_BEFORE_THE_FIRST_BLOCK:
        note(
            f"{model.name} is called with the script's own autocast off, and runs at {model.recipe.level} all the "
            "same. For fp32, set AUTOHALF=off, or convert with --keep-precision."
        )


def _is_on() -> bool:
    return torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")
