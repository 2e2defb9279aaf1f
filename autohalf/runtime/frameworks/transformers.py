"""The Hugging Face Trainer and those built on it, such as TRL's: single fields of their TrainingArguments.

The arguments are changed in place, since the script goes on reading them. They are never built again: that would run
a subclass's `__init__` and `__post_init__` on values that have been through them already.
"""

import os
import sys
from typing import Any

import torch
from torch import nn

from ..core.refusals import FastPath, refuse
from ..data import loading
from . import accelerate
from .construction import Call, construct
from .request import Request

PACKAGES = ("transformers",)
_LOADER_METHODS = ("get_train_dataloader", "get_eval_dataloader", "get_test_dataloader", "_get_dataloader")


def make(request: Request, kind: Any, base: type, /, *args: Any, **kwargs: Any) -> Any:
    def adjust(call: Call) -> None:
        if (options := _options_of(call)) is None:
            request.keep_precision(f"{kind.__name__} gets no TrainingArguments, and calls its base in a way of its own")
        else:
            model = next((given for given in (call.get("model"), *call.args) if isinstance(given, nn.Module)), None)
            _set_precision(request, options, model)

    trainer = construct(kind, base, adjust, args, kwargs)
    if hasattr(trainer, "accelerator"):
        _fuse_optimizer(trainer)
        if request.compiles:
            _compile(trainer)
        if request.recipe.workers and not trainer.args.dataloader_num_workers and _suits_workers(trainer):
            vars(trainer.args)["dataloader_num_workers"] = request.recipe.workers
    return trainer


def _options_of(call: Call) -> Any:
    options_class = sys.modules["transformers"].TrainingArguments
    if call.instance is not None and call.get("args") is None:
        call.set("args", options_class("tmp_trainer"))  # as the Trainer would
    return next((given for given in (*call.args, *call.kwargs.values()) if isinstance(given, options_class)), None)


def _set_precision(request: Request, options: Any, model: nn.Module | None) -> None:
    if options.deepspeed or getattr(options, "deepspeed_plugin", None):
        request.keep_precision(accelerate.DEEPSPEED_DECIDES)
        return
    from_launch = getattr(options, "mixed_precision", os.environ.get("ACCELERATE_MIXED_PRECISION"))
    own = "bf16" if options.bf16 else "fp16" if options.fp16 else from_launch
    on_cpu = options.device.type == "cpu"
    if not (dtype := request.dtype(own, on_cpu=on_cpu)) or not accelerate.process_allows(request, dtype):
        return
    weight = None if model is None else next(model.parameters(), None)
    if weight is not None and weight.dtype != torch.float32 and accelerate.process_precision() is None:
        refuse(FastPath.FRAMEWORK_OPTION, "the Trainer", f"the script's own precision, {weight.dtype}, stays")
        return
    # Without `use_cpu`, a copy that the script makes of the arguments would refuse bf16 on a CPU.
    vars(options).update({dtype: True, "use_cpu": True} if on_cpu else {dtype: True})
    if hasattr(options, "mixed_precision"):
        vars(options)["mixed_precision"] = dtype
    else:
        os.environ["ACCELERATE_MIXED_PRECISION"] = dtype  # how transformers 4 hands it to Accelerate


def _fuse_optimizer(trainer: Any) -> None:
    options = trainer.args
    if options.optim != "adamw_torch" or options.device.type not in ("cpu", "cuda"):
        return
    if any(weight.is_complex() for weight in trainer.model.parameters()):
        refuse(FastPath.FUSED_OPTIMIZER, "AdamW", "a weight is complex")
    elif trainer.accelerator.scaler is not None:
        refuse(
            FastPath.FUSED_OPTIMIZER, "AdamW", "fp16's GradScaler fails on one that has loaded an unfused checkpoint"
        )
    else:
        vars(options)["optim"] = type(options.optim)("adamw_torch_fused")


def _compile(trainer: Any) -> None:
    if trainer.args.n_gpu > 1:
        refuse(FastPath.COMPILE, "the model", "DataParallel's replicas would all run the first GPU's model")
    else:
        accelerate.compile_prepared_models(trainer.accelerator)


def _suits_workers(trainer: Any) -> bool:
    """One option sets the workers of training and of evaluation."""
    own = [kind for kind in type(trainer).__mro__ if kind.__module__.partition(".")[0] not in ("transformers", "trl")]
    if any(name in vars(kind) for kind in own for name in _LOADER_METHODS):
        refuse(FastPath.LOADER_WORKERS, type(trainer).__name__, "it builds loaders of its own")
        return False
    held_out = trainer.eval_dataset.values() if isinstance(trainer.eval_dataset, dict) else [trainer.eval_dataset]
    datasets = [dataset for dataset in (trainer.train_dataset, *held_out) if dataset is not None]
    return bool(datasets) and all(loading.suits_workers(dataset, trainer.data_collator) for dataset in datasets)
