"""Makes each outermost module that the script calls a region, and runs it."""

import functools
import threading
from typing import Any

import torch
from torch import nn

from ...recipe import Recipe
from ..audit.precision import PrecisionAudit
from ..casting import output_casts
from ..casting.policy import Policy
from ..core import torch_private
from ..core.refusals import FastPath, refuse
from ..core.state import ModelState, runtime
from ..core.thread_state import thread
from ..distributed import grad_sync
from ..executors.compiled import Compiled, CompiledBlocks, repeated_blocks
from ..executors.cuda_graph import CudaGraph, TrainingThreads
from ..executors.microbatch import MicroBatches
from ..fused_ops import output_layer
from ..params import usage_profile
from ..precision import large_biases, model_pass
from ..precision.mode import new_policy
from ..precision.model_pass import run_model, run_traced
from ..regions.call import Call
from ..regions.region import Executor, Region
from ..scaling.scaled_backward import note_fp16_pass

WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


class ParallelCalls(list[nn.Module]):
    """The models that DataParallel is running, in replicas on threads of their own."""


class ExtraExecutors(list[type[Executor]]):
    """Those that stand first in each model's region, such as the tuner's diagnosis."""


class _ModelRegion:
    region: Region | None = None
    is_mostly_cast: bool | None = None


def call_model(module: nn.Module, args: tuple, kwargs: dict, *, keeps_logits: bool) -> Any:
    recipe = runtime.recipe
    if isinstance(module, WRAPPERS):
        return _call_wrapper(module, args, kwargs)
    weight = first_weight(module)
    if recipe is None or weight is None or torch.jit.is_tracing():
        return model_pass.plain_call(module, *args, **kwargs)
    is_replica = torch_private.is_replica(module)
    owner = _original_of(module) if is_replica else module
    model = state_of(owner, recipe, first_weight(owner).device)  # type: ignore[union-attr]
    policy = prepare(model, owner, weight)
    run = functools.partial(run_model, model, policy, module)
    if is_replica:
        result = run(*args, **kwargs)
    else:
        if thread.called_models is not None:
            thread.called_models[module] = None
        call = Call(run, (run_traced, policy, module), args, kwargs, [module], [model], [policy] if policy else [])
        holders = [value for value in (*args, *kwargs.values()) if type(value) in (dict, list)] if policy else ()
        given = call.tensors if holders else ()
        result = _region_of(model, module)(call)
        if holders and policy:
            output_casts.upcast_additions(holders, given, policy)
    if policy is None:
        return result
    logits = output_layer.as_logits(result, policy.low) if keeps_logits else None
    return output_casts.upcast_result(result, policy) if logits is None else logits


def state_of(module: nn.Module, recipe: Recipe, device: torch.device) -> ModelState:
    model = runtime.models.get(module)
    if model is None or model.recipe != recipe or model.device != device:
        model = runtime.models.set(module, ModelState(module, recipe, device, next(runtime.model_numbers)))
        model.policy = new_policy(recipe, device, model)
        if model.policy is not None and not torch_private.in_function_transform() and not _is_capturing(device):
            with torch_private.unobserved(), thread.having(in_bookkeeping=True):
                large_biases.keep_in_fp32(module, model.policy)
    return model


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def prepare(model: ModelState, module: nn.Module, weight: torch.Tensor) -> Policy | None:
    """The policy for the call that is about to be made."""
    model.thread, policy = threading.get_ident(), model.policy
    model.process_group = thread.process_group or model.process_group
    if torch.is_grad_enabled() and model.recipe.graphs:
        runtime.part(TrainingThreads).add(threading.current_thread())
    if torch.is_grad_enabled() and runtime.ranks.size:
        grad_sync.broadcast_parameters(model, module)
    if policy is None:
        return None
    if weight.dtype != torch.float32 or _is_mostly_cast(model, module) or torch.is_autocast_enabled(weight.device.type):
        refuse(FastPath.MIXED_PRECISION, model.name, "it keeps its own precision, as it is not an fp32 model")
        return None
    if policy.lists.names_modules:
        policy.lists.survey(module)
    if policy.low == torch.float16:
        note_fp16_pass(model, module)
    return policy


def _region_of(model: ModelState, module: nn.Module) -> Region:
    own, recipe = model.part(_ModelRegion), model.recipe
    if own.region is None:
        kinds: list[Any] = [*runtime.part(ExtraExecutors), PrecisionAudit]
        kinds += [CudaGraph] if recipe.graphs else []
        kinds += [MicroBatches] if recipe.micro_batches > 1 else []
        if recipe.compile == "blocks" and model.policy is not None and repeated_blocks(module):
            kinds.append(CompiledBlocks)
        elif recipe.compile != "off":
            if recipe.compile == "blocks" and model.policy is not None:  # in fp32, nothing sees the blocks being called
                refuse(
                    FastPath.COMPILE, f"the blocks of {model.name}", "none is repeated, so it is compiled as a whole"
                )
            kinds.append(Compiled)
        own.region = Region(model.name, kinds)
    return own.region


def _is_mostly_cast(model: ModelState, module: nn.Module) -> bool:
    """Hand-made mixed precision often leaves the first layers in fp32. A model is looked at once."""
    own = model.part(_ModelRegion)
    if own.is_mostly_cast is None:
        weights = [w for w in module.parameters() if w.is_floating_point() and not nn.parameter.is_lazy(w)]
        own.is_mostly_cast = sum(w.numel() * (-1 if w.dtype == torch.float32 else 1) for w in weights) > 0
    return own.is_mostly_cast


def first_weight(module: nn.Module) -> torch.Tensor | None:
    if torch_private.is_replica(module):  # its weights are plain attributes
        found = (value for part in module.modules() for value in vars(part).values())
        return next((value for value in found if torch.is_tensor(value) and value.is_floating_point()), None)
    return next((weight for weight in module.parameters() if weight.is_floating_point()), None)


def _original_of(replica: nn.Module) -> nn.Module:
    parts = (part for model in list(runtime.part(ParallelCalls)) for part in model.modules())
    return next((part for part in parts if type(part) is type(replica)), replica)


def _call_wrapper(wrapper: Any, args: tuple, kwargs: dict) -> Any:
    """The model inside is the outermost one: scattering and all-reduce stay as they are."""
    recipe, inner = runtime.recipe, wrapper.module
    if thread.called_models is not None:
        thread.called_models[wrapper] = None
    if recipe and recipe.level == "O3":
        cause = "it runs on several devices, which exchange fp32 weights or gradients, so they are cast at each pass"
        refuse(FastPath.BF16_WEIGHTS, type(inner).__name__, f"{cause}, as at O2")
        for weight in wrapper.parameters():
            usage_profile.note_use(weight, downcast=False)
            runtime.weight(weight).copy = None
    if isinstance(wrapper, nn.parallel.DistributedDataParallel):
        if recipe and recipe.compress_gradients:
            grad_sync.compress(wrapper)
        with thread.having(process_group=wrapper.process_group):
            return model_pass.plain_call(wrapper, *args, **kwargs)
    calls = runtime.part(ParallelCalls)
    calls.append(inner)
    try:
        return model_pass.plain_call(wrapper, *args, **kwargs)
    finally:
        calls.remove(inner)
