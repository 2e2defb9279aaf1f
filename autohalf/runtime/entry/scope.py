"""`with autohalf.autocast():` finds the models that its statements call, and `attach` names one without a block."""

import functools
import importlib
import inspect
import pkgutil
import sys
import threading
from typing import Any, TypeVar

import torch
from torch import nn

from ..casting import layouts
from ..casting.policy import Policy
from ..core import torch_private
from ..core.autocast_state import autocast_dtype
from ..core.patches import Patch, Patcher
from ..core.state import runtime
from ..core.tensors import map_nested, map_operands, recast
from ..core.thread_state import thread
from ..fused_ops import causal_masks
from ..optim import grad_scaler
from ..precision import autograd_functions, model_pass
from ..precision.mode import new_policy
from ..precision.model_pass import call_inner, call_traced, run_traced
from ..python_state import watcher
from ..scaling.scaled_backward import note_fp16_pass
from ..script_code.lifted_calls import unread_by_step
from . import own_autocast
from .models import ParallelCalls, call_model
from .own_precision import Precision, has_own_autocast, low_in_place_of

AnyModule = TypeVar("AnyModule", bound=nn.Module)
_LOW = (torch.bfloat16, torch.float16)


class autocast:
    """Inside this block, each outermost module that has parameters runs under the recipe and returns fp32.

    Everything else in the block, the loss included, computes as it did before. `logits` promises that the script only
    reads the result, which may then stay in 16 bits for a fused cross-entropy.
    """

    def __init__(self, *, logits: bool = False) -> None:
        self._logits = logits

    def __enter__(self) -> None:
        self._armed = runtime.recipe is not None and install()
        if self._armed:
            frame = id(sys._getframe(1)) if self._logits and not torch.compiler.is_compiling() else 0
            self._outer = thread.blocks, thread.logits
            thread.blocks, thread.logits = thread.blocks + 1, frame

    def __exit__(self, *error: object) -> None:
        if self._armed:
            thread.blocks, thread.logits = self._outer


def attach(module: AnyModule) -> AnyModule:
    """From now on, each call of this module is as if it stood in an `autocast` block. Copies of it are not attached."""
    if runtime.recipe is not None and install():
        runtime.attached.set(module, True)
    return module


@torch_private.runs_while_tracing
def install() -> bool:
    runtime.patches.install(Patch.MODULE_CALL, _intercept_module_calls)
    runtime.patches.install(Patch.AUTOGRAD, autograd_functions.install)
    runtime.patches.install(Patch.GRAD_SCALER, grad_scaler.install)
    return True


def _intercept_module_calls(patcher: Patcher) -> None:
    _keep_runtime_from_being_compiled()
    torch.compiler.allow_in_graph(causal_masks.must_be_causal)
    # Inert outside a block. Nothing is left on the user's modules, so they copy and pickle as before.
    if inspect.unwrap(nn.Module.__call__) is not _call_module:  # another library's wrapper can keep ours past a reset
        model_pass.plain_call = nn.Module.__call__
        patcher.replace(nn.Module, "__call__", _call_module)


def _call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    mode = thread.mode
    if mode is not None:
        return (call_traced if torch.compiler.is_dynamo_compiling() else call_inner)(mode, module, args, kwargs)
    if not thread.blocks and not _is_taken_without_a_block(module):
        if not torch.compiler.is_compiling() and thread.block_regions is not None:
            return model_pass.call_uncast(module, args, kwargs)
        if args and type(args[0]) is torch.Tensor and args[0].dtype in _LOW and not torch.compiler.is_compiling():
            args = _upcast_for_a_part(module, args)
        return model_pass.plain_call(module, *args, **kwargs)
    if torch.compiler.is_compiling():
        return _call_outermost_traced(module, args, kwargs)
    if own_autocast.is_fp32_region(module):
        return model_pass.plain_call(module, *args, **kwargs)
    # The promise covers the block's own statements, not a wrapper that calls the model on their behalf.
    keeps_logits = thread.logits == id(sys._getframe(1))
    unread = unread_by_step(module, sys._getframe(1), *thread.unread_results) if thread.unread_results else ()
    place, restore_torch = dict(vars(thread)), torch_private.thread_settings()
    try:
        thread.blocks = thread.blocks or 1
        result = call_model(module, args, kwargs, keeps_logits=keeps_logits, unread=unread)
        if not has_own_autocast(module):
            own_autocast.note_if_overridden(module)
        return result
    except BaseException:
        # Ctrl-C can strike between switching something on and the `finally` that switches it off.
        if place["watcher"] is None and not place["in_trial_run"]:
            watcher.recover()
        restore_torch()
        raise
    finally:
        vars(thread).update(place)


def _upcast_for_a_part(module: nn.Module, args: tuple) -> tuple:
    """A forward may hand its activations to another thread, where its parts run as they did in the original."""
    for model in runtime.models.values():
        whole, low = model.module(), model.policy and model.policy.low
        is_elsewhere = low == args[0].dtype and model.thread != threading.get_ident() and whole is not None
        if is_elsewhere and any(part is module for part in whole.modules()):  # type: ignore[union-attr]
            return recast(args, low, torch.float32)
    return args


def _is_taken_without_a_block(module: nn.Module) -> bool:
    if thread.is_suspended or torch.compiler.is_compiling():
        return False
    return module in runtime.attached or (torch_private.is_replica(module) and bool(runtime.part(ParallelCalls)))


def _call_outermost_traced(module: nn.Module, args: tuple, kwargs: dict) -> Any:
    weights = list(module.parameters())
    if not weights or weights[0].dtype != torch.float32:
        return model_pass.plain_call(module, *args, **kwargs)
    around = autocast_dtype(weights[0].device.type)
    policy = _policy_of(module, weights[0].device, around)
    if policy is None:
        return model_pass.plain_call(module, *args, **kwargs)
    if around is not None and around != policy.low:
        args, kwargs = map_operands(lambda tensor: tensor.float() if tensor.dtype == around else tensor, args, kwargs)
    to_be_filled = [value for value in (*args, *kwargs.values()) if type(value) in (dict, list) and len(value) == 0]
    result = recast(run_traced(policy, module, *args, **kwargs), policy.low, torch.float32)
    recast(to_be_filled, policy.low, torch.float32)
    return map_nested(layouts.row_major, result) if policy.channels_last else result


def _policy_of(module: nn.Module, device: torch.device, around: torch.dtype | None) -> Policy | None:
    if thread.compiled_models is not None and id(module) in thread.compiled_models:  # the runtime compiles this step
        return thread.compiled_models[id(module)].part(Precision).by_autocast[around]
    key = _register_policy(device, around)  # first: the compiler remembers a dict as it was when it first saw it
    return runtime.traced_policies[key]


@torch_private.runs_while_tracing
def _register_policy(device: torch.device, around: torch.dtype | None) -> str:
    """The compiler cannot follow the building of a policy."""
    recipe, key = runtime.recipe, f"{device} {around}"
    policy = runtime.traced_policies.get(key)
    if not policy or policy.recipe != recipe:
        low = recipe and low_in_place_of(around, recipe, device)
        policy = new_policy(recipe, device, None, low) if recipe and low else None
    if policy and policy.lists.names_modules:
        policy.lists.survey_all_models()
    if policy and policy.low == torch.float16:
        note_fp16_pass(None, None)
    runtime.traced_policies[key] = policy
    return key


@functools.cache
def _keep_runtime_from_being_compiled() -> None:
    """Every model shares these frames, so compiling them as entry points would exhaust the recompile limit."""
    package = importlib.import_module("autohalf.runtime")
    for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        own = [
            v
            for v in vars(importlib.import_module(found.name)).values()
            if getattr(v, "__module__", None) == found.name
        ]
        members = [
            getattr(member, "__func__", member)
            for value in own
            if isinstance(value, type)
            for member in vars(value).values()
        ]
        for function in filter(inspect.isfunction, map(inspect.unwrap, filter(callable, own + members))):
            torch_private.never_compile_on_its_own(function.__code__)
