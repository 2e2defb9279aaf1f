"""Code that autograd runs later, outside the block: hand-written backward passes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from ..casting.context import CastContext, suspended
from ..core import activity, torch_private
from ..core.library_kernels import is_flash_attention, runs_in_16_bits
from ..core.origins import Origin, origin_of_class
from ..core.patches import Patcher
from ..core.tensors import map_nested
from ..core.thread_state import thread
from .checkpointing import as_first_computed, run_segment
from .mode import call_in_fp32


def install(patcher: Patcher) -> None:
    torch_private.intercept_recomputation(patcher, as_first_computed)
    torch_private.intercept_checkpoints(patcher, run_segment)
    if not torch_private.intercept_custom_functions(patcher, _apply):
        _guard_forwards_below(patcher, torch.autograd.Function)


def _apply(cls: type, apply: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    """A hand-written backward runs outside autocast and assumes fp32, so its forward gets fp32 too."""
    if cls is CheckpointFunction:
        return apply(as_first_computed(args[0]), *args[1:], **kwargs)
    if thread.mode is None or cls.__module__.startswith(("torch.", "autohalf")):
        return apply(*args, **kwargs)
    mode = thread.mode
    is_kernel = mode.casting() and runs_in_16_bits(cls, mode.policy.recipe)
    if not torch.compiler.is_compiling():
        event = activity.Event.FUNCTION_IN_16_BITS if is_kernel else activity.Event.FUNCTION_IN_FP32
        activity.count(event, cls.__name__)
    if is_kernel:
        return _call_kernel(mode, cls, apply, args, kwargs)
    return call_in_fp32(mode.low, apply, args, kwargs)


def _call_kernel(mode: CastContext, cls: type, apply: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    """Under torch's own autocast, which is what such a Function was written for."""
    with suspended(), mode.autocast_on():
        if is_flash_attention(cls.__module__):  # it has no fp32 kernel, yet its ALiBi slopes have to be fp32
            args, kwargs = map_nested(lambda item: mode.downcast(item) if item.dim() > 2 else item, (args, kwargs))
        return apply(*args, **kwargs)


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
