"""Accelerate: `mixed_precision`, and workers and compiling for what the Accelerator prepares."""

import copy
import functools
import os
import sys
from typing import Any

from torch import nn

from ..core import torch_private
from ..core.refusals import FastPath, refuse
from ..data import loading, worker_safety
from .construction import Call, construct
from .request import Request, note_replaced_precision

PACKAGES = ("accelerate",)
DEEPSPEED_DECIDES = 'DeepSpeed sets it. Put "bf16": {"enabled": true} in its configuration'
_SHARDING = ("DEEPSPEED", "FSDP", "MEGATRON_LM")


def make(request: Request, kind: Any, base: type, /, *args: Any, **kwargs: Any) -> Any:
    has_own_compiler = False

    def adjust(call: Call) -> None:
        nonlocal has_own_compiler
        has_own_compiler = call.get("dynamo_backend") is not None or call.get("dynamo_plugin") is not None
        if call.accepts("mixed_precision", "deepspeed_plugin"):
            _set_precision(request, call)
        else:
            request.keep_precision(f"{kind.__name__} takes no mixed_precision, and calls its base in a way of its own")

    accelerator = construct(kind, base, adjust, args, kwargs)
    if request.compiles and not has_own_compiler:
        compile_prepared_models(accelerator)
    if request.recipe.workers:
        accelerator.prepare_data_loader = functools.partial(_prepare_with_workers, accelerator, request.recipe.workers)
    return accelerator


def _set_precision(request: Request, call: Call) -> None:
    own = call.get("mixed_precision") or call.default("mixed_precision") or os.environ.get("ACCELERATE_MIXED_PRECISION")
    on_cpu = bool(call.get("cpu")) or _is_set("ACCELERATE_USE_CPU")
    if call.get("deepspeed_plugin") or call.get("deepspeed_plugins") or _is_set("ACCELERATE_USE_DEEPSPEED"):
        request.keep_precision(DEEPSPEED_DECIDES)
    elif (dtype := request.dtype(own, on_cpu=on_cpu)) and process_allows(request, dtype):
        note_replaced_precision(own, dtype)
        call.set("mixed_precision", dtype)


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes")


def process_precision() -> str | None:
    """All Accelerators of a process share the precision of the first, and raise if they are given another."""
    state = sys.modules.get("accelerate.state")
    return state.AcceleratorState().mixed_precision if state and state.is_initialized() else None


def process_allows(request: Request, dtype: str) -> bool:
    if process_precision() not in (None, dtype):
        request.keep_precision("an earlier Accelerator has fixed it for this process")
        return False
    return True


def compile_prepared_models(accelerator: Any) -> None:
    """In place. Accelerate's own option wraps the model, which puts `_orig_mod.` in the names of its parameters."""
    if accelerator.state.dynamo_plugin.backend != "NO":
        return
    if accelerator.distributed_type in _SHARDING:
        refuse(FastPath.COMPILE, "the model", "a sharded model is compiled by the framework's own option")
    else:
        accelerator.prepare_model = functools.partial(_prepare_compiled, accelerator)


def _prepare_compiled(accelerator: Any, /, *args: Any, **kwargs: Any) -> nn.Module:
    model = type(accelerator).prepare_model(accelerator, *args, **kwargs)
    if isinstance(model, nn.Module) and not torch_private.is_compiled(model):
        model.compile()
    return model


def _prepare_with_workers(accelerator: Any, count: int, /, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
    """Accelerate builds a loader of its own from the options of this one, so it cannot be watched as it runs."""
    is_offered = isinstance(data_loader, loading.WatchfulLoader) and not data_loader.num_workers
    if is_offered and loading.suits_workers(data_loader.dataset, data_loader.collate_fn):
        data_loader = copy.copy(data_loader)
        data_loader.num_workers, data_loader.prefetch_factor = count, 2
        data_loader.multiprocessing_context = worker_safety.start_method(data_loader)  # as in the trial
        data_loader.worker_init_fn = None  # without workers, the script never ran it
    return type(accelerator).prepare_data_loader(accelerator, data_loader, *args, **kwargs)
