"""The Hugging Face Trainer and those built on it, such as TRL's. They train through an Accelerator of their own.

The script's TrainingArguments are never built again: that would run a subclass's `__init__` and `__post_init__` on
values that have been through them already.
"""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..core import torch_private
from ..core.refusals import FastPath, refuse
from ..core.thread_state import thread
from ..data import loading
from ..optim.optimizers import fuse
from . import accelerate, batch_copies, logged_loss, training_mode
from .construction import Call, construct
from .overrides import collect_predecessors, is_overridden, override, override_inherited
from .stock_precision import StockPrecision
from .training_calls import in_block

PACKAGES = ("transformers",)
_LIBRARIES = ("transformers", "trl")
_LOADER_METHODS = ("get_train_dataloader", "get_eval_dataloader", "get_test_dataloader", "_get_dataloader")
_PRECISION_FLAGS = ("--bf16", "--fp16", "--no_bf16", "--no-bf16")


def make(stock: StockPrecision, kind: Any, base: type, /, *args: Any, **kwargs: Any) -> Any:
    def adjust(call: Call) -> None:
        given = (*call.args, *call.kwargs.values())
        options = next((one for one in given if isinstance(one, sys.modules["transformers"].TrainingArguments)), None)
        if options is not None and (options.deepspeed or getattr(options, "deepspeed_plugin", None)):
            stock.keep(accelerate.DEEPSPEED_DECIDES)
        elif options is not None and (options.fsdp or accelerate.is_launched_sharded()):
            _set_stock_precision(stock, options, next((one for one in given if isinstance(one, nn.Module)), None))
        if call.instance is not None:  # TRL's constructors prepare and run their reference models
            override(call.instance, "create_accelerator_and_postprocess", _create_accelerator, stock, call.instance)

    trainer = construct(kind, base, adjust, args, kwargs)
    collect_predecessors(trainer)
    if not hasattr(trainer, "accelerator"):
        return trainer
    if not is_overridden(trainer, "create_accelerator_and_postprocess"):
        override(trainer, "create_accelerator_and_postprocess", _create_accelerator, stock, trainer)
        _connect(stock, trainer)
    if stock.recipe.workers and not trainer.args.dataloader_num_workers and _suits_workers(trainer):
        vars(trainer.args)["dataloader_num_workers"] = stock.recipe.workers
    return trainer


def _create_accelerator(stock: StockPrecision, trainer: Any, create: Callable[[], None]) -> None:
    """A search for hyperparameters makes one for each trial."""
    create()
    _connect(stock, trainer)


def _connect(stock: StockPrecision, trainer: Any) -> None:
    accelerator = trainer.accelerator
    if accelerate.connect(stock, accelerator, _asked_fp32(trainer.args)):
        # For the models that it does not prepare: DataParallel, and a teacher that a subclass calls.
        override(trainer, "compute_loss_context_manager", in_block, contextlib.nullcontext)
    if is_overridden(accelerator, "backward"):
        override(accelerator, "prepare_optimizer", _start_training, stock, trainer)
        if stock.recipe.graphs:  # the host can then run ahead of the GPU, and has little time to spare
            training_mode.skip_idle_switches()
            override(accelerator, "prepare_data_loader", batch_copies.prepare_trainers_loader, accelerator)


def _compute_loss(
    trainer: Any, compute: Callable[..., Any], /, model: Any, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    """Tells the runtime that no logits are read, where that is so."""
    own_losses = trainer.label_smoother, getattr(trainer, "compute_loss_func", None)
    reads_more = args or kwargs.get("return_outputs") or any(own_losses) or getattr(trainer.args, "past_index", -1) >= 0
    with thread.having(reads_only_loss=None if reads_more else trainer.model):
        return compute(model, inputs, *args, **kwargs)


def _asked_fp32(options: Any) -> str | None:
    """Its own default is fp32 too, which nobody has asked for. TRL's is bf16."""
    is_launched = accelerate.precision_from_launch() or any(a.partition("=")[0] in _PRECISION_FLAGS for a in sys.argv)
    return "no" if is_launched or type(options).bf16 is not False else None


def _count_operations(counts: dict[tuple, int], trainer: Any, count: Callable[[Any], Any], inputs: Any) -> Any:
    """The Trainer asks the model for its number of parameters at each step, which is slow beside a replay."""
    model = trainer.model
    if not hasattr(model, "num_parameters") or "num_parameters" in vars(model):
        return count(inputs)
    # A callback may add a layer or an adapter.
    weights, count_parameters = hash(tuple(map(id, torch_private.listed(model.parameters())))), model.num_parameters

    def remembered(*args: Any, **kwargs: Any) -> int:
        if (key := (weights, args, *kwargs.items())) not in counts:
            counts[key] = count_parameters(*args, **kwargs)
        return counts[key]

    vars(model)["num_parameters"] = remembered
    try:
        return count(inputs)
    finally:
        del vars(model)["num_parameters"]


def _start_training(
    stock: StockPrecision, trainer: Any, prepare: Callable[..., Any], /, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    """Until now, a script that saves and patches the methods of a step has found the Trainer's own."""
    if stock.recipe.rewrites_graph:
        override_inherited(PACKAGES, trainer, "compute_loss", _compute_loss, trainer)
    override_inherited(_LIBRARIES, trainer, "floating_point_ops", _count_operations, {}, trainer)
    if stock.recipe.graphs:
        override(trainer, "training_step", logged_loss.without_a_wait, trainer)
    is_prepared = type(optimizer).__module__.startswith("accelerate.")
    return prepare(optimizer if is_prepared else fuse(optimizer), *args, **kwargs)


def _set_stock_precision(stock: StockPrecision, options: Any, model: nn.Module | None) -> None:
    own = "bf16" if options.bf16 else "fp16" if options.fp16 else accelerate.precision_from_launch()
    weight, on_cpu = model and next(model.parameters(), None), options.device.type == "cpu"
    if isinstance(weight, torch.Tensor) and weight.dtype != torch.float32:
        stock.keep(f"the script keeps its model in {weight.dtype}")
    elif dtype := accelerate.stock_dtype(stock, own, on_cpu=on_cpu):
        # Without `use_cpu`, a copy that the script makes of the arguments would refuse bf16 on a CPU.
        vars(options).update({dtype: True, "use_cpu": True} if on_cpu else {dtype: True})
        if hasattr(options, "mixed_precision"):
            vars(options)["mixed_precision"] = dtype
        else:
            os.environ["ACCELERATE_MIXED_PRECISION"] = dtype  # how transformers 4 hands it to Accelerate


def _suits_workers(trainer: Any) -> bool:
    """One option sets the workers of training and of evaluation."""
    own = [kind for kind in type(trainer).__mro__ if kind.__module__.partition(".")[0] not in _LIBRARIES]
    if any(name in vars(kind) for kind in own for name in _LOADER_METHODS):
        refuse(FastPath.LOADER_WORKERS, type(trainer).__name__, "it builds loaders of its own")
        return False
    held_out = trainer.eval_dataset.values() if isinstance(trainer.eval_dataset, dict) else [trainer.eval_dataset]
    datasets = [dataset for dataset in (trainer.train_dataset, *held_out) if dataset is not None]
    return bool(datasets) and all(loading.suits_workers(dataset, trainer.data_collator) for dataset in datasets)
