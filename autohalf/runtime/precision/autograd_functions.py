"""Code that autograd runs later, outside the block: hand-written backwards and checkpoint recomputation."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from ..core import activity, torch_private
from ..core.thread_state import thread
from .policy import PrecisionMode, active, call_in_fp32


def install() -> None:
    torch_private.intercept_recomputation(_as_first_computed)
    if not torch_private.intercept_custom_functions(_apply):
        _guard_forwards_below(torch.autograd.Function)


def _is_users(cls: type) -> bool:
    return not cls.__module__.startswith(("torch.", "autohalf"))


def _apply(cls: type, apply: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    """A hand-written backward runs outside autocast and assumes fp32, so its forward gets fp32 too."""
    if cls is CheckpointFunction:
        return apply(_as_first_computed(args[0]), *args[1:], **kwargs)
    if thread.mode is None or not _is_users(cls):
        return apply(*args, **kwargs)
    activity.events[f"{cls.__name__} ran in fp32"] += 1
    return call_in_fp32(thread.mode.low, apply, args, kwargs)


def _guard_forwards_below(base: Any) -> None:
    """For `name = Function.apply` statements that ran before `install`, and so hold torch's own `apply`."""
    for cls in base.__subclasses__():
        _guard_forwards_below(cls)
        for name in ("forward", "setup_context"):
            if _is_users(cls) and name in vars(cls):
                setattr(cls, name, staticmethod(_in_fp32(getattr(cls, name))))


def _in_fp32(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or thread.mode is None:
            return method(*args, **kwargs)
        return call_in_fp32(thread.mode.low, method, args, kwargs)

    return call


def _as_first_computed(function: Callable[..., Any]) -> Callable[..., Any]:
    """Activation checkpointing restores autocast when it recomputes; this restores the rest."""
    blocks, mode = thread.blocks, thread.mode
    if not blocks and mode is None:
        return function
    if mode is not None and mode.compiled:
        activity.note("checkpointed blocks are not compiled: their recomputation would not match")
        mode.compiled = {}
    policy, white, survey = (mode.policy, mode.white, mode.survey) if mode else (None, False, None)

    def recompute(*args: Any, **kwargs: Any) -> Any:
        before, thread.blocks = thread.blocks, blocks
        try:
            with active(PrecisionMode(policy, white=white, survey=survey)) if policy else contextlib.nullcontext():
                return function(*args, **kwargs)
        finally:
            thread.blocks = before

    return recompute
