"""Accelerate: the models that it prepares are attached, and its backward pass and clipping go through the runtime."""

import contextlib
import copy
import os
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from ...recipe import Recipe
from ..data import loading, worker_safety
from ..entry.scope import attach
from ..optim.clipping import clip_grad_norm_
from . import batch_copies, levels
from .construction import Call, construct
from .overrides import collect_predecessors, override, override_inherited
from .stock_precision import StockPrecision
from .training_calls import expect_call, in_block, routed_backward

PACKAGES = ("accelerate",)
DEEPSPEED_DECIDES = 'DeepSpeed sets it. Put "bf16": {"enabled": true} in its configuration'
SHARDED = "the framework shards it, or runs it on XLA"
_SHARDING = ("DEEPSPEED", "FSDP", "MEGATRON_LM", "XLA")
_SHARDING_ARGUMENTS = ("fsdp_plugin", "megatron_lm_plugin", "parallelism_config")
_SHARDING_VARIABLES = ("FSDP", "MEGATRON_LM", "PARALLELISM_CONFIG")


def make(stock: StockPrecision, kind: Any, base: type, /, *args: Any, **kwargs: Any) -> Any:
    asked = None

    def adjust(call: Call) -> None:
        nonlocal asked
        asked = call.get("mixed_precision") or call.default("mixed_precision") or precision_from_launch()
        if call.get("deepspeed_plugin") or call.get("deepspeed_plugins") or _is_set("ACCELERATE_USE_DEEPSPEED"):
            stock.keep(DEEPSPEED_DECIDES)
        elif any(map(call.get, _SHARDING_ARGUMENTS)) or is_launched_sharded():
            _set_stock_precision(stock, call, asked)

    accelerator = construct(kind, base, adjust, args, kwargs)
    collect_predecessors(accelerator)
    connect(stock, accelerator, asked)
    if stock.recipe.workers or stock.recipe.overlap:
        override(accelerator, "prepare_data_loader", _prepare_loader, stock.recipe, accelerator)
    return accelerator


def connect(stock: StockPrecision, accelerator: Any, asked: Any) -> bool:
    """Returns whether the recipe's level applies. `asked` is the precision that was spelled out, if any."""
    if accelerator.distributed_type in _SHARDING or getattr(accelerator, "parallelism_config", None):
        stock.refuse_fast_paths(SHARDED)
        return False
    own = accelerator.mixed_precision
    if own == "fp8":
        levels.keep("the script asks for fp8")
        stock.refuse_fast_paths("the framework runs it in fp8")
        return False
    is_mixed = accelerator.native_amp  # on a CPU, Accelerate ignores fp16
    at_our_level = levels.replaces(own if is_mixed else asked and "no", accelerator.device)
    override(accelerator, "prepare_model", _prepare_model, at_our_level)
    override(accelerator, "backward", routed_backward)
    if at_our_level:
        override(accelerator, "autocast", _autocast)
    override_inherited(PACKAGES, accelerator, "clip_grad_norm_", _clip, accelerator)
    return at_our_level


def _prepare_model(at_our_level: bool, prepare: Callable[..., Any], /, model: Any, *args: Any, **kwargs: Any) -> Any:
    prepared = prepare(model, *args, **kwargs)
    if isinstance(prepared, nn.Module):
        attach(prepared)
        attach(model)  # evaluation often goes round DistributedDataParallel
        if at_our_level:
            expect_call(model)
    return prepared


def _autocast(autocast: Callable[..., Any], /, autocast_handler: Any = None) -> Any:
    if autocast_handler is not None and not autocast_handler.enabled:
        return autocast(autocast_handler)
    return in_block(contextlib.nullcontext, autocast, autocast_handler)


def _clip(accelerator: Any, _: Any, /, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
    accelerator.unscale_gradients()
    return clip_grad_norm_(parameters, max_norm, norm_type)


def _prepare_loader(
    recipe: Recipe, accelerator: Any, prepare: Callable[..., Any], /, data_loader: Any, *args: Any, **kwargs: Any
) -> Any:
    data_loader = _with_workers(data_loader, recipe.workers)
    if recipe.overlap:
        return batch_copies.prepare_loader(accelerator, prepare, data_loader, *args, **kwargs)
    return prepare(data_loader, *args, **kwargs)


def _with_workers(data_loader: Any, count: int | None) -> Any:
    """Accelerate builds a loader of its own from the options of this one, so it cannot be watched as it runs."""
    is_offered = isinstance(data_loader, loading.WatchfulLoader) and not data_loader.num_workers
    if count and is_offered and loading.suits_workers(data_loader.dataset, data_loader.collate_fn):
        data_loader = copy.copy(data_loader)
        data_loader.num_workers, data_loader.prefetch_factor = count, 2
        data_loader.multiprocessing_context = worker_safety.start_method(data_loader)  # as in the trial
        data_loader.worker_init_fn = None  # without workers, the script never ran it
    return data_loader


def precision_from_launch() -> str | None:
    return os.environ.get("ACCELERATE_MIXED_PRECISION")


def is_launched_sharded() -> bool:
    return any(_is_set(f"ACCELERATE_USE_{name}") for name in _SHARDING_VARIABLES)


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes")


def _set_stock_precision(stock: StockPrecision, call: Call, asked: Any) -> None:
    if not call.accepts("mixed_precision", "deepspeed_plugin"):
        stock.keep("the Accelerator's subclass takes no mixed_precision, and calls its base in a way of its own")
    elif dtype := stock_dtype(stock, asked, on_cpu=bool(call.get("cpu")) or _is_set("ACCELERATE_USE_CPU")):
        call.set("mixed_precision", dtype)


def stock_dtype(stock: StockPrecision, asked: Any, *, on_cpu: bool) -> str | None:
    """All Accelerators of a process share the precision of the first, and raise if they are given another."""
    state = sys.modules.get("accelerate.state")
    if state and state.is_initialized() and state.AcceleratorState().mixed_precision == "no":
        stock.keep("an earlier Accelerator has fixed it for this process")
        return None
    if state and state.is_initialized():
        return state.AcceleratorState().mixed_precision if asked in levels.FP32 else None
    return stock.dtype(asked, on_cpu=on_cpu)
