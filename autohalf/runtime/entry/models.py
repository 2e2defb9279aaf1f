"""Makes each outermost module that the script calls a region, and runs it."""

import contextlib
import functools
import threading
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from ...recipe import Recipe
from ..audit.precision import PrecisionAudit
from ..casting import output_casts
from ..casting.policy import Policy
from ..core import torch_private
from ..core.autocast_state import autocast_dtype, autocast_in
from ..core.owned import ByObject
from ..core.refusals import FastPath, refuse
from ..core.state import ModelState, runtime
from ..core.tensors import without
from ..core.thread_state import thread
from ..distributed import batch_norm, buckets, own_collectives, replicas
from ..distributed.exchange import Exchange
from ..distributed.loss_means import Means
from ..executors.adaptive import Adaptive
from ..executors.compiled_blocks import CompiledModel, repeated_blocks
from ..executors.cuda_graph import CudaGraph, TrainingThreads
from ..executors.forward_graph import ForwardGraph
from ..executors.microbatch import MicroBatches
from ..executors.padded_lengths import PaddedLengths
from ..fused_ops import output_layer
from ..params import usage_profile
from ..precision import model_pass
from ..precision.model_pass import run_model, run_traced
from ..regions.call import Call
from ..regions.region import Executor, ModelRegion, Region
from ..scaling.scaled_backward import note_fp16_pass
from ..unpadding.executors import TokenCounts, Unpadded
from . import own_precision

WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


class ParallelCalls(list[nn.Module]):
    """The models that DataParallel is running, in replicas on threads of their own."""


class ExtraExecutors(list[type[Executor]]):
    """Those that stand first in each model's region, such as the tuner's diagnosis."""


class Shells(ByObject[bool]):
    """Modules that only hold models, as most LightningModules do. The models in them count as outermost."""


def call_model(
    module: nn.Module, args: tuple, kwargs: dict, *, keeps_logits: bool, unread: Collection[int] = ()
) -> Any:
    """The items of its result at `unread` positions need no upcast."""
    if isinstance(module, WRAPPERS):
        return _call_wrapper(module, args, kwargs)
    if runtime.ranks.size < 2:
        return _call_model(module, args, kwargs, keeps_logits, unread)
    wrapper = runtime.part(Exchange).wrapper
    if wrapper is not None and thread.called_models is not None and runtime.part(Means).stay_out_of_steps:
        thread.called_models[wrapper, None] = None  # a step that calls a wrapper is left to its models
    with batch_norm.around_call(module):
        return _call_model(module, args, kwargs, keeps_logits, unread)


def _call_model(module: nn.Module, args: tuple, kwargs: dict, keeps_logits: bool, unread: Collection[int]) -> Any:
    recipe = runtime.recipe
    weight = first_weight(module) if thread.parts is None or thread.parts.includes(module) else None
    if recipe is None or weight is None or torch.jit.is_tracing() or _is_redirected(module):
        return model_pass.plain_call(module, *args, **kwargs)
    is_replica = torch_private.is_replica(module)
    owner = _original_of(module) if is_replica else module
    model = state_of(owner, recipe, first_weight(owner).device)  # type: ignore[union-attr]
    model.is_called_by_script |= thread.parts is None
    own_precision.look_for_inner_autocast(model, module, args, kwargs)
    policy = prepare(model, owner, weight, around := autocast_dtype(model.device.type))
    run = functools.partial(run_model, model, policy, module)
    if is_replica:
        result = run(*args, **kwargs)
    else:
        if thread.called_models is not None:
            thread.called_models[module, around] = None
        traceable: tuple = run_traced, policy, module
        if thread.reads_only_loss is module:
            run, traceable = functools.partial(_only_loss, run), (_only_loss, *traceable)
        call = Call(run, traceable, args, kwargs, [module], [model], [policy] if policy else [])
        holders = output_casts.Holders((*args, *kwargs.values()) if policy else ())
        if policy and around and any(tensor.dtype == around != policy.low for tensor in call.tensors):
            call = call.with_tensors([tensor.float() if tensor.dtype == around else tensor for tensor in call.tensors])
        with autocast_in(policy.device_type, None) if policy and around else contextlib.nullcontext():
            result = call.run() if model.is_sharded else _region_of(model)(call)
        if policy:
            holders.upcast_additions(policy)
    if policy is None:
        return result
    logits = output_layer.as_logits(result, policy.low) if keeps_logits else None
    return output_casts.upcast_result(without(result, unread), policy) if logits is None else logits


def _only_loss(run: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Logits that are returned count as read."""
    result = run(*args, **kwargs)
    return {"loss": result["loss"]} if isinstance(result, dict) and "loss" in result else result


def _is_redirected(module: nn.Module) -> bool:
    """Under DDP, Lightning puts a whole `training_step` in the place of `forward`, for one call. Its models count."""
    forward = getattr(vars(module).get("forward"), "__qualname__", "")
    return forward.startswith(("_ForwardRedirection", "_FabricModule")) or module in runtime.part(Shells)


def state_of(module: nn.Module, recipe: Recipe, device: torch.device) -> ModelState:
    model = runtime.models.get(module)
    if model is None or model.recipe != recipe or model.device != device:
        model = runtime.models.set(module, ModelState(module, recipe, device, next(runtime.model_numbers)))
    return model


def prepare(model: ModelState, module: nn.Module, weight: torch.Tensor, around: torch.dtype | None) -> Policy | None:
    """The policy for the call that is about to be made. `around` is the dtype of the script's autocast around it."""
    model.thread = threading.get_ident()
    model.process_group = thread.process_group or model.process_group
    if torch.is_grad_enabled() and model.recipe.graphs:
        runtime.part(TrainingThreads).add(threading.current_thread())
    if runtime.ranks.size and not model.recipe.own_group:
        _prepare_among_ranks(model, module)
    if (policy := own_precision.policy_for(model, module, weight, around)) is None:
        return None
    if policy.lists.names_modules:
        policy.lists.survey(module)
    if policy.low == torch.float16:
        note_fp16_pass(model, module)
    return policy


def _prepare_among_ranks(model: ModelState, module: nn.Module) -> None:
    if model.recipe.fsdp and torch.is_grad_enabled() and model.process_group is None and thread.in_own_call:
        from ..distributed.fsdp.models import shard  # importing torch's FSDP takes a second

        shard(model, module, repeated_blocks(module))
    if torch.is_grad_enabled() and replicas.adopt_model(model, module):
        runtime.part(Exchange).let_go()
    if runtime.ranks.size > 1:
        batch_norm.keep_eager(model, module)


def _region_of(model: ModelState) -> Region:
    own, recipe = model.part(ModelRegion), model.recipe
    if own.region is None:
        is_eager = recipe.compile == "off" and not recipe.rewrites_graph
        kinds: list[Any] = [*runtime.part(ExtraExecutors), PrecisionAudit]
        kinds += [Adaptive] if recipe.adapt and is_eager and recipe.micro_batches == 1 else []
        kinds += [PaddedLengths] if recipe.pad_lengths else []
        kinds += [TokenCounts] if recipe.rewrites_graph else []
        kinds += [CudaGraph, ForwardGraph] if recipe.graphs else []
        kinds += [Unpadded] if recipe.rewrites_graph else []
        kinds += [MicroBatches] if recipe.micro_batches > 1 else []
        kinds += [CompiledModel] if recipe.compile != "off" else []
        own.region = Region(model.name, kinds)
    return own.region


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
        thread.called_models[wrapper, None] = None
    if recipe and recipe.own_group and _is_sharded(wrapper, recipe):
        return model_pass.plain_call(wrapper, *args, **kwargs)
    if recipe and recipe.level == "O3" and isinstance(wrapper, nn.parallel.DistributedDataParallel):
        own_collectives.watch()
    elif recipe and recipe.level == "O3":
        cause = "it runs on several devices, which exchange fp32 weights, so they are cast at each pass"
        refuse(FastPath.BF16_WEIGHTS, type(inner).__name__, f"{cause}, as at O2")
        for weight in wrapper.parameters():
            usage_profile.note_use(weight, downcast=False)
            runtime.weight(weight).copy = None
    if isinstance(wrapper, nn.parallel.DistributedDataParallel):
        if recipe and recipe.compress_gradients:
            buckets.compress(wrapper)
        with thread.having(process_group=wrapper.process_group):
            return model_pass.plain_call(wrapper, *args, **kwargs)
    calls = runtime.part(ParallelCalls)
    calls.append(inner)
    try:
        return model_pass.plain_call(wrapper, *args, **kwargs)
    finally:
        calls.remove(inner)


def _is_sharded(wrapper: Any, recipe: Recipe) -> bool:
    """It shards the model in a script's own DistributedDataParallel when that first trains."""
    if not isinstance(wrapper, nn.parallel.DistributedDataParallel) or (weight := first_weight(wrapper)) is None:
        return False
    model = state_of(wrapper.module, recipe, weight.device)
    if torch.is_grad_enabled() and thread.in_own_call:
        from ..distributed.fsdp.own_ddp import take_over

        take_over(wrapper, model, repeated_blocks)
    return model.is_sharded


def whole_model(forward: Any) -> Any:
    """For `model.forward(x)`, which would show the runtime only the model's parts. Hooks would tell a call from it."""
    module = getattr(forward, "__self__", None)
    if runtime.recipe is None or not isinstance(module, nn.Module) or torch.compiler.is_compiling():
        return forward
    has_hooks = torch_private.has_own_hooks(module) or any(torch_private.global_hooks())
    is_plain = type(module).__call__ is nn.Module.__call__ and not torch_private.is_compiled(module)
    return module if is_plain and not has_hooks and forward == module.forward else forward
