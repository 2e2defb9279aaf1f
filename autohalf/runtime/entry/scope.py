"""`with autohalf.autocast():` finds the models that its statements call, and runs them under the recipe."""

import contextlib
import functools
import inspect
import sys
import weakref
from typing import Any

import torch
from torch import nn

from ...recipe import Recipe
from ..casting import layouts
from ..casting.output_casts import (
    note_own_16_bit_attributes,
    own_16_bit,
    widen_attributes,
    widen_for_hooks,
    widen_result,
)
from ..core import activity, ranks, settings, torch_private
from ..core.tensors import map_nested, recast
from ..core.thread_state import thread
from ..distributed import grad_sync
from ..executors import compiled, cuda_graph, microbatch
from ..fused_ops import output_layer
from ..fused_ops.attention_kernel import learn_whether_results_are_written
from ..params import bf16_weights, usage_profile
from ..precision import autograd_functions, shortcuts
from ..precision.policy import Policy, PrecisionMode, active, call_in_fp32, policy_for, suspended
from ..scaling import overflow, scaled_hooks

_plain_call = nn.Module.__call__
_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_mostly_cast: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
_parallel_calls: list[nn.Module] = []  # DataParallel calls made from a block and still running


class autocast:
    """Inside this block, each outermost module that has parameters runs under the recipe and returns fp32.

    Everything else in the block, the loss included, computes as it did before. `logits` promises that the script only
    reads the result, which may then stay in 16 bits for a fused cross-entropy.
    """

    def __init__(self, *, logits: bool = False) -> None:
        self._logits = logits

    def __enter__(self) -> None:
        self._armed = settings.recipe is not None
        if self._armed:
            thread.blocks += 1
            frame = id(sys._getframe(1)) if self._logits and not torch.compiler.is_compiling() else 0
            self._outer_logits, thread.logits = thread.logits, frame

    def __exit__(self, *error: object) -> None:
        if self._armed:
            thread.blocks -= 1
            thread.logits = self._outer_logits


def _call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    mode = thread.mode
    if mode is None:
        if thread.blocks or (_parallel_calls and torch_private.is_replica(module)):
            return _call_outermost(module, args, kwargs)
        return _plain_call(module, *args, **kwargs)
    if torch.compiler.is_dynamo_compiling():
        if mode.policy.lists.names_modules:
            return _call_listed(mode, module, args, kwargs)
        return _plain_call(module, *args, **kwargs)
    return _call_inner(mode, module, args, kwargs)


def _call_outermost(module: nn.Module, args: tuple, kwargs: dict) -> Any:
    recipe = settings.recipe
    if torch.compiler.is_compiling():
        return _call_outermost_in_compiler(module, args, kwargs)
    if isinstance(module, _WRAPPERS):
        return _call_wrapper(module, args, kwargs)
    weight = first_weight(module)
    if recipe is None or weight is None or torch.jit.is_tracing():
        return _plain_call(module, *args, **kwargs)
    if ranks.size and torch.is_grad_enabled():
        grad_sync.enrol(module)
    policy = _prepare(recipe, module, weight)

    def run(*args: Any, **kwargs: Any) -> Any:
        return run_model(recipe, policy, module, args, kwargs)

    if thread.step is not None:
        thread.step[module] = None
    if recipe.graphs and thread.step is None and weight.is_cuda and not overflow.searching:
        result = cuda_graph.call(module, run, args, kwargs)
    elif recipe.micro_batches > 1 and not torch_private.is_replica(module):
        with microbatch.in_parts([module], recipe.micro_batches):
            result = run(*args, **kwargs)
    else:
        result = run(*args, **kwargs)
    if policy is None:
        return result
    # The promise covers the block's own statements, not a wrapper that calls the model on their behalf.
    logits = output_layer.as_logits(result, policy.low) if thread.logits == id(sys._getframe(2)) else None
    return widen_result(result, policy.low) if logits is None else logits


@torch.compiler.disable
def _prepare(recipe: Recipe, module: nn.Module, weight: torch.Tensor) -> Policy | None:
    policy = policy_for(recipe, weight.device)
    if policy and (
        not _is_fp32(weight, policy) or _is_mostly_cast(module) or torch.is_autocast_enabled(weight.device.type)
    ):
        activity.note(f"{type(module).__name__} keeps its own precision: it is not an fp32 model")
        policy = None
    if policy and policy.lists.names_modules:
        policy.lists.survey(module)
    if policy and policy.low == torch.float16:
        overflow.fp16_has_run = True
        overflow.models.add(module)
        scaled_hooks.install()
        scaled_hooks.wrap_module_hooks(module)
        overflow.watch_steps()
    return policy


def _is_mostly_cast(module: nn.Module) -> bool:
    """Hand-made mixed precision often leaves the first layers in fp32. A model is looked at once."""
    if thread.substituted or torch_private.is_replica(module):
        return False
    if module not in _mostly_cast:
        weights = [w for w in module.parameters() if w.is_floating_point() and not nn.parameter.is_lazy(w)]
        _mostly_cast[module] = sum(w.numel() * (-1 if w.dtype == torch.float32 else 1) for w in weights) > 0
    return _mostly_cast[module]


def _is_fp32(weight: torch.Tensor, policy: Policy) -> bool:
    stands_in = thread.substituted and weight.dtype == policy.low and not isinstance(weight, nn.Parameter)
    return weight.dtype == torch.float32 or stands_in


def first_weight(module: nn.Module) -> torch.Tensor | None:
    if torch_private.is_replica(module):  # its weights are plain attributes
        found = (value for part in module.modules() for value in vars(part).values())
        return next((value for value in found if torch.is_tensor(value) and value.is_floating_point()), None)
    return next((weight for weight in module.parameters() if weight.is_floating_point()), None)


def _call_wrapper(module: nn.Module, args: tuple, kwargs: dict) -> Any:
    """The model inside is the outermost one: scattering and gradient exchange stay as they are."""
    if thread.step is not None:
        thread.step[module] = None
    bf16_weights.restore_all(module)
    for weight in module.parameters() if settings.recipe and settings.recipe.level == "O3" else ():
        usage_profile.note_use(weight, narrowed=False)
        bf16_weights.step_down("the model runs on several devices, which exchange fp32 weights or gradients")
    if isinstance(module, nn.parallel.DistributedDataParallel):
        overflow.process_group = module.process_group
        if settings.recipe and settings.recipe.compress_gradients:
            grad_sync.compress(module)
        return _plain_call(module, *args, **kwargs)
    _parallel_calls.append(module)
    try:
        return _plain_call(module, *args, **kwargs)
    finally:
        _parallel_calls.remove(module)


def _call_outermost_in_compiler(module: nn.Module, args: tuple, kwargs: dict) -> Any:
    weights = list(module.parameters())
    policy = _prepare_for_compiler(weights[0].device) if weights else None
    if policy is None or not _is_fp32(weights[0], policy) or torch.is_autocast_enabled(policy.device_type):
        return _plain_call(module, *args, **kwargs)
    result = recast(_run_in_compiler(policy, module, args, kwargs), policy.low, torch.float32)
    return map_nested(layouts.row_major, result) if policy.channels_last else result


def _run_in_compiler(policy: Policy | None, module: nn.Module, args: tuple, kwargs: dict) -> Any:
    if policy is None:
        return _plain_call(module, *args, **kwargs)
    mode = PrecisionMode(policy)
    thread.mode = mode
    with mode.autocast_on(), mode:
        result = _call_module(module, *args, **kwargs)
    thread.mode = None
    return result


def _prepare_for_compiler(device: torch.device) -> Policy | None:
    key = _register_policy(device)  # first: the compiler remembers a dict as it was when it first saw it
    return _compiled_policies[key]


_compiled_policies: dict[str, Policy | None] = {}


@torch.compiler.assume_constant_result
def _register_policy(device: torch.device) -> str:
    """Runs for real while the compiler traces, which cannot follow the building of a policy."""
    policy = policy_for(settings.recipe, device) if settings.recipe else None
    if policy and policy.lists.names_modules:
        policy.lists.survey_all_models()
    if policy and policy.low == torch.float16:
        overflow.fp16_has_run = True
    _compiled_policies[str(device)] = policy
    return str(device)


def run_model(recipe: Recipe, policy: Policy | None, module: nn.Module, args: tuple, kwargs: dict) -> Any:
    survey = _survey_of(module)
    compiles = survey and survey.is_complete and recipe.compile != "off"
    compiles = compiles and not overflow.searching and not thread.has_rare_shape
    if policy is None:
        if survey:
            survey.end_pass()
        with suspended():
            return _run_in_fp32(module, args, kwargs) if compiles else _plain_call(module, *args, **kwargs)
    # DistributedDataParallel finds unused weights by walking the graph, where a group would hide them.
    groups = survey.groups() if survey and (ranks.size or not overflow.process_group) else None
    mode = PrecisionMode(policy, groups=groups, survey=survey if survey and not survey.is_complete else None)
    if compiles:
        mode.compiled = compiled.units_of(module, recipe.compile, _run_in_compiler)
    with mode.autocast_on(), active(mode):
        result = _call_inner(mode, module, args, kwargs)
    if mode.survey:
        mode.survey.end_pass()
        layouts.check_copied_views(mode)
        learn_whether_results_are_written(mode)
    widen_attributes(mode.called.values(), policy.low)
    return result


@torch.compiler.disable
def _survey_of(module: nn.Module) -> usage_profile.Survey | None:
    """None unless this is a training pass."""
    if not torch.is_grad_enabled() or torch_private.is_replica(module) or torch_private.in_function_transform():
        return None
    return usage_profile.surveys.get(module) or usage_profile.surveys.setdefault(module, usage_profile.Survey())


def _run_in_fp32(module: nn.Module, args: tuple, kwargs: dict) -> Any:
    """Without a mode, nothing sees the blocks being called, so the model is compiled whole."""
    with contextlib.suppress(compiled.NotCompiled):
        unit = compiled.units_of(module, "whole", _run_in_compiler)[id(module)]
        return unit.call(list(module.modules()), None, None, module, args, kwargs)
    return _plain_call(module, *args, **kwargs)


def _call_compiled(mode: PrecisionMode, module: nn.Module, args: tuple, kwargs: dict) -> Any:
    if thread.mode is not mode or not mode.casting() or torch_private.innermost_mode() is not mode:
        raise compiled.NotCompiled
    with torch_private.without_innermost_mode():
        parts = list(module.modules())
        result = mode.compiled[id(module)].call(parts, mode.copies, mode.policy, module, args, kwargs)
    mode.called.update({id(part): part for part in parts if id(part) in own_16_bit})
    return result


def _call_inner(mode: PrecisionMode, module: nn.Module, args: tuple, kwargs: dict) -> Any:
    if (result := shortcuts.call(mode, module, args, kwargs)) is not None:
        return result
    if mode.compiled and id(module) in mode.compiled:
        with contextlib.suppress(compiled.NotCompiled):
            return _call_compiled(mode, module, args, kwargs)
    if not type(module).__module__.startswith("torch.nn."):
        if isinstance(module, torch.jit.ScriptModule):
            activity.note("TorchScript modules stay in fp32: the guards cannot see their ops")
            return call_in_fp32(mode.low, functools.partial(_plain_call, module), args, kwargs)
        mode.called[id(module)] = module
        if id(module) not in own_16_bit:
            note_own_16_bit_attributes(module)
    if torch_private.has_output_hooks(module):
        with widen_for_hooks(module, mode.low):
            result = _call_listed(mode, module, args, kwargs)
    elif mode.policy.lists.names_modules:
        result = _call_listed(mode, module, args, kwargs)
    else:
        result = _plain_call(module, *args, **kwargs)
    if overflow.searching:
        overflow.inspect(module, result)
    return result


def _call_listed(mode: PrecisionMode, module: nn.Module, args: tuple, kwargs: dict) -> Any:
    colour = mode.policy.lists.colours.get(id(module))
    if colour == "black":
        args, kwargs = recast((args, kwargs), mode.low, torch.float32)
        with mode.autocast_off():
            return _plain_call(module, *args, **kwargs)
    if colour == "white" and not (mode.white and mode.casting()):
        white = PrecisionMode(mode.policy, white=True)
        white.called = mode.called
        args = tuple([white.narrow(arg) if isinstance(arg, torch.Tensor) else arg for arg in args])
        with white.autocast_on(), active(white):
            return _plain_call(module, *args, **kwargs)
    return _plain_call(module, *args, **kwargs)


def _keep_runtime_from_being_compiled() -> None:
    """Every model shares these frames, so compiling them as entry points would exhaust the recompile limit."""
    for name, module in list(sys.modules.items()):
        if name.startswith("autohalf.runtime."):
            own = [value for value in vars(module).values() if getattr(value, "__module__", None) == name]
            members = [member for value in own if isinstance(value, type) for member in vars(value).values()]
            for function in filter(inspect.isfunction, map(inspect.unwrap, filter(callable, own + members))):
                torch_private.never_compile_on_its_own(function.__code__)


_keep_runtime_from_being_compiled()
# Installed once, and inert outside a block. Nothing is left on the user's modules, so they copy and pickle as before.
nn.Module.__call__ = _call_module  # type: ignore[assignment,method-assign]
autograd_functions.install()
