"""Code that autograd runs later, outside the block: hand-written backwards and checkpoint recomputation."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from ..casting.context import CastContext, active
from ..core import activity, torch_private
from ..core.origins import Origin, origin_of_class
from ..core.patches import Patcher
from ..core.refusals import FastPath, refuse
from ..core.thread_state import thread
from .mode import PrecisionMode, call_in_fp32


def install(patcher: Patcher) -> None:
    torch_private.intercept_recomputation(patcher, _as_first_computed)
    torch_private.intercept_checkpoints(patcher, _checkpoint)
    if not torch_private.intercept_custom_functions(patcher, _apply):
        _guard_forwards_below(patcher, torch.autograd.Function)


def _checkpoint(checkpoint: Callable[..., Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A recomputation opens autocast blocks of its own, which must not pass for an fp32 region of the script's."""
    if not thread.blocks or thread.mode is not None:
        return checkpoint(function, *args, **kwargs)
    return checkpoint(torch_private.at_autocast_depth(torch_private.autocast_depth())(function), *args, **kwargs)


def _apply(cls: type, apply: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    """A hand-written backward runs outside autocast and assumes fp32, so its forward gets fp32 too."""
    if cls is CheckpointFunction:
        return apply(_as_first_computed(args[0]), *args[1:], **kwargs)
    if thread.mode is None or cls.__module__.startswith(("torch.", "autohalf")):
        return apply(*args, **kwargs)
    if not torch.compiler.is_compiling():
        activity.count(activity.Event.FUNCTION_IN_FP32, cls.__name__)
    return call_in_fp32(thread.mode.low, apply, args, kwargs)


def _guard_forwards_below(patcher: Patcher, base: Any) -> None:
    """For the script's own `name = Function.apply` statements, which may hold torch's `apply` from before the patch."""
    for cls in base.__subclasses__():
        _guard_forwards_below(patcher, cls)
        for name in ("forward", "setup_context"):
            if origin_of_class(cls) is Origin.USER and name in vars(cls):
                patcher.replace(cls, name, staticmethod(_in_fp32(getattr(cls, name))))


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
    if mode is not None and mode.blocks is not None:
        cause = "checkpointed blocks would not be recomputed as they first ran"
        refuse(FastPath.COMPILE, mode.policy.name, cause)
        mode.blocks = None
    new_mode = _forgetting(mode) if mode else None
    first = {"blocks": blocks, "stand_ins": thread.stand_ins, "in_trial_run": thread.in_trial_run, "eager_only": True}

    def recompute(*args: Any, **kwargs: Any) -> Any:
        with (
            thread.having(has_graph_owner=True, has_auditor=True, **first),
            active(new_mode()) if new_mode else contextlib.nullcontext(),
        ):
            return function(*args, **kwargs)

    return recompute


def _forgetting(mode: CastContext) -> Callable[[], PrecisionMode]:
    """Empties the pass's caches. Returns what makes a mode that is like it, and holds none of its tensors.

    With a cache that only one of them has, the first run and the recomputation would save different tensors.
    """
    mode.last_input = mode.last_squashed = None
    mode.applied_weights.clear()
    mode.biases.clear()
    policy, white, profile, moved, origins = (
        mode.policy,
        mode.white,
        mode.profile,
        mode.in_fp32_module,
        mode.mask_origins,
    )
    fp32_modules, is_black_listed = mode.fp32_modules, mode.is_black_listed

    def new_mode() -> PrecisionMode:
        made = PrecisionMode(policy, white=white, profile=profile)
        made.fp32_modules, made.in_fp32_module, made.mask_origins = fp32_modules, moved, origins
        made.is_black_listed = is_black_listed
        return made

    return new_mode
