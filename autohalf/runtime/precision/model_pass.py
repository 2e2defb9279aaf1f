"""One forward pass of a model under its policy: eagerly, or as torch.compile traces it."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..casting import cast_rules, layouts, output_casts
from ..casting.context import CastContext, active, suspended
from ..casting.policy import Policy
from ..core import torch_private
from ..core.refusals import FastPath, refuse
from ..core.state import ModelState
from ..core.tensors import recast
from ..core.thread_state import thread
from ..fused_ops.attention_kernel import learn_whether_results_are_written
from ..fused_ops.causal_masks import MaskOrigins
from ..params.usage_profile import UsageProfile
from ..scaling import overflow, scaled_hooks
from . import shortcuts
from .mode import PrecisionMode, call_in_fp32

plain_call = nn.Module.__call__  # as it was before the runtime's patch, which sets this


def run_model(model: ModelState, policy: Policy | None, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The result is still in 16 bits."""
    trains = (
        torch.is_grad_enabled() and not torch_private.is_replica(module) and not torch_private.in_function_transform()
    )
    profile = model.part(UsageProfile) if trains else None
    learning = profile if profile and not profile.is_complete and not thread.in_trial_run else None
    probe = thread.probe or contextlib.nullcontext()
    if policy is None:
        with suspended(), thread.having(running_model=model), probe:
            result = plain_call(module, *args, **kwargs)
    else:
        groups = profile.groups() if profile and model.may_group_weights else None
        mode = PrecisionMode(policy, groups=groups, profile=learning)
        mode.blocks, mode.mask_origins = thread.block_regions, MaskOrigins() if policy.has_fixed_masks else None
        kind_of_pass = trains, module.training
        mode.gaps_rows &= kind_of_pass in policy.dense_passes
        mode.searches_overflow = overflow.is_searched(model) and not thread.in_trial_run
        if thread.fp32_modules is not None:
            mode.fp32_modules = thread.fp32_modules.get(policy, policy.fp32_modules)
        hooks = scaled_hooks.unscaling_module_hooks(module) if trains and policy.low == torch.float16 else None
        running = thread.having(running_model=model, block_regions=None)
        with hooks or contextlib.nullcontext(), running, mode.autocast_on(), active(mode), probe:
            result = call_inner(mode, module, args, kwargs)
        result = cast_rules.squashed_exactly(mode, result)
        if mode.copied_views or mode.dense_results:
            layouts.check_writes(mode)
        if mode.dense_results:
            policy.dense_passes.add(kind_of_pass)
        if learning:
            learn_whether_results_are_written(mode)
        output_casts.upcast_attributes(mode.called.values(), policy)
    if learning:
        learning.end_pass()
    if thread.probe is not None:
        thread.probe.note_result(result)
    return result


def run_traced(policy: Policy | None, module: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`module` may also be a method that a block checkpoints."""
    if policy is None:
        return plain_call(module, *args, **kwargs) if isinstance(module, nn.Module) else module(*args, **kwargs)
    mode = PrecisionMode(policy)
    thread.mode = mode
    with mode.autocast_on(), mode:
        result = call_traced(mode, module, args, kwargs) if isinstance(module, nn.Module) else module(*args, **kwargs)
    thread.mode = None
    return cast_rules.squashed_exactly(mode, result)


def call_uncast(module: nn.Module, args: tuple, kwargs: dict) -> Any:
    """A part of a model that keeps its own precision, while that model's blocks are offered."""
    if (offer := thread.block_regions.get(module)) is None:
        return plain_call(module, *args, **kwargs)
    return offer(module, functools.partial(plain_call, module), args, kwargs)


def call_traced(mode: CastContext, module: nn.Module, args: tuple, kwargs: dict) -> Any:
    if not mode.fp32_modules.is_empty:
        return _call_moved(_call_listed, mode, module, args, kwargs)
    return _call_listed(mode, module, args, kwargs)


def call_inner(mode: CastContext, module: nn.Module, args: tuple, kwargs: dict) -> Any:
    mode.reclaim_autocast()
    if (result := shortcuts.call(mode, module, args, kwargs)) is not None:
        return result
    if thread.probe is not None:
        thread.probe.note_module(mode.policy, module)
    if not mode.fp32_modules.is_empty:
        return _call_moved(_call_block_or_layer, mode, module, args, kwargs)
    return _call_block_or_layer(mode, module, args, kwargs)


def _call_moved(call: Callable[..., Any], mode: CastContext, module: nn.Module, args: tuple, kwargs: dict) -> Any:
    """Where an audit has moved some modules' own ops to fp32."""
    is_moved, was_moved = mode.fp32_modules.hold(module), mode.in_fp32_module
    if is_moved == was_moved:
        return call(mode, module, args, kwargs)
    if is_moved:  # first, since any op that runs once the flag is set switches autocast off
        args, kwargs = recast((args, kwargs), mode.low, torch.float32)
    mode.in_fp32_module = is_moved
    try:
        if is_moved:
            with mode.autocast_off():
                return call(mode, module, args, kwargs)
        with mode.autocast_on():
            return recast(call(mode, module, args, kwargs), mode.low, torch.float32)
    finally:
        mode.in_fp32_module = was_moved


def _call_block_or_layer(mode: CastContext, module: nn.Module, args: tuple, kwargs: dict) -> Any:
    if mode.blocks is not None and (offer := mode.blocks.get(module)) is not None:
        return offer(module, functools.partial(_call_eagerly, mode, module), args, kwargs)
    return _call_eagerly(mode, module, *args, **kwargs)


def _call_eagerly(mode: CastContext, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(module, nn.TransformerEncoder) and _may_zero_padding(module, args, kwargs):
        cause = "in evaluation it zeroes padded positions, by a path that torch only takes in fp32"
        refuse(FastPath.MIXED_PRECISION, type(module).__name__, cause, quiet=True)
        return call_in_fp32(mode.low, functools.partial(_call_unobserved, module), args, kwargs)
    if not type(module).__module__.startswith("torch.nn.") or "forward" in vars(module):
        if isinstance(module, torch.jit.ScriptModule):
            refuse(FastPath.MIXED_PRECISION, "TorchScript modules", "the cast rules cannot see their ops")
            return call_in_fp32(mode.low, functools.partial(plain_call, module), args, kwargs)
        mode.called[id(module)] = module
        output_casts.watch_attributes(module)
    if torch_private.has_input_hooks(module) and not getattr(module, "inplace", False):
        args = tuple([mode.upcast(arg) if isinstance(arg, torch.Tensor) else arg for arg in args])
    if torch_private.has_output_hooks(module):
        with output_casts.upcast_for_hooks(module, mode.policy):
            result = _call_listed(mode, module, args, kwargs)
    else:
        result = _call_listed(mode, module, args, kwargs)
    if mode.searches_overflow:
        overflow.inspect(mode.policy.model, module, result)
    return result


def _may_zero_padding(encoder: nn.TransformerEncoder, args: tuple, kwargs: dict) -> bool:
    padding = args[2] if len(args) > 2 else kwargs.get("src_key_padding_mask")
    if encoder.training or padding is None or not getattr(encoder, "use_nested_tensor", False):
        return False
    return not torch.is_grad_enabled() or not any(weight.requires_grad for weight in encoder.parameters())


def _call_unobserved(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    with torch_private.unobserved():
        return plain_call(module, *args, **kwargs)


def _call_listed(mode: CastContext, module: nn.Module, args: tuple, kwargs: dict) -> Any:
    lists = mode.policy.lists
    colour = lists.colours.by_id.get(id(module)) if lists.names_modules else None
    if colour == "black":
        args, kwargs = recast((args, kwargs), mode.low, torch.float32)
        if torch.compiler.is_compiling() and not mode.policy.recipe.takeover:
            with (
                mode.autocast_off()
            ):  # the flag cannot be set inside a compiled checkpoint, and only a takeover needs it
                return plain_call(module, *args, **kwargs)
        was_listed, mode.is_black_listed = mode.is_black_listed, True
        try:
            with mode.autocast_off():
                return plain_call(module, *args, **kwargs)
        finally:
            mode.is_black_listed = was_listed
    if colour == "white" and not mode.in_fp32_module and not (mode.white and mode.casting()):
        white = PrecisionMode(mode.policy, white=True)
        white.called, white.mask_origins, white.fp32_modules = mode.called, mode.mask_origins, mode.fp32_modules
        args = tuple([white.downcast(arg) if isinstance(arg, torch.Tensor) else arg for arg in args])
        with white.autocast_on(), active(white):
            return plain_call(module, *args, **kwargs)
    return plain_call(module, *args, **kwargs)
