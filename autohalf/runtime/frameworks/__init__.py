"""Passes the recipe to Lightning, the Hugging Face Trainer and Accelerate, as their own options."""

import dataclasses
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from ...recipe import Recipe
from ..core import activity, settings
from ..data import loading
from ..precision.policy import low_dtype

_FP32 = (None, 32, "32", "32-true", "no")


def framework(build: Callable[..., Any], *, fp16: bool = True) -> Callable[..., Any]:
    """`build` makes a Trainer, a Fabric, a LightningCLI or an Accelerator. A precision other than fp32 stays."""
    if settings.recipe is None:
        return build
    owner = getattr(build, "__self__", build)
    packages = {kind.__module__.partition(".")[0] for kind in getattr(owner, "__mro__", ())}
    adjust = _transformers if "transformers" in packages else _accelerate if "accelerate" in packages else _lightning
    return functools.partial(adjust, build, settings.recipe, fp16)


def _dtype(recipe: Recipe, allows_fp16: bool, *, on_cpu: bool) -> str | None:
    device = torch.device("cuda" if torch.cuda.is_available() and not on_cpu else "cpu")
    low = low_dtype(recipe, device)
    if low == torch.float16 and (device.type == "cpu" or not allows_fp16):
        why = "the framework scales losses only on a GPU" if allows_fp16 else "the model has numbers that fp16 lacks"
        activity.note(f"training stays in fp32: {why}. bf16 would work")
        return None
    return {torch.bfloat16: "bf16", torch.float16: "fp16", None: None}[low]


def _is_open(given: Any) -> bool:
    if given not in _FP32:
        activity.note(f"the script's own precision, {given}, stays")
    return given in _FP32


def _lightning(build: Any, recipe: Recipe, fp16: bool, /, *args: Any, **kwargs: Any) -> Any:
    options, given = kwargs, dict(kwargs)
    if any(kind.__name__ == "LightningCLI" for kind in getattr(build, "__mro__", ())):
        options = given = kwargs["trainer_defaults"] = dict(kwargs.get("trainer_defaults") or {})
    elif not isinstance(build, type):  # from_argparse_args, or Hydra's instantiate
        parsed = kwargs.get("config", args[0] if args else None)
        found = {name: _setting(parsed, name) for name in ("precision", "accelerator")}
        given = found | given
    if _is_open(given.get("precision")) and (dtype := _dtype(recipe, fp16, on_cpu=given.get("accelerator") == "cpu")):
        package = sys.modules.get("lightning") or sys.modules.get("pytorch_lightning")
        is_first_version = getattr(package, "__version__", "2").startswith("1.")
        options["precision"] = (
            {"bf16": "bf16", "fp16": 16}[dtype] if is_first_version else f"{dtype.removeprefix('fp')}-mixed"
        )
    made = build(*args, **kwargs)
    if recipe.compile != "off" and isinstance(getattr(made, "callbacks", None), list):
        made.callbacks.append(_compiling_callback(made))
    return made


def _setting(parsed: Any, name: str) -> Any:
    return parsed.get(name) if hasattr(parsed, "keys") else getattr(parsed, name, None)


def _compiling_callback(trainer: Any) -> Any:
    name = next(kind.__module__ for kind in type(trainer).__mro__ if kind.__module__.endswith(".trainer.trainer"))

    def on_fit_start(self: Any, trainer: Any, model: torch.nn.Module) -> None:
        for part in model.children():  # in place, so that checkpoint keys stay
            if next(part.parameters(), None) is not None:
                part.compile()

    return type(
        "Compiling", (sys.modules[name.removesuffix(".trainer.trainer")].Callback,), {"on_fit_start": on_fit_start}
    )()


def _accelerate(build: Any, recipe: Recipe, fp16: bool, /, *args: Any, **kwargs: Any) -> Any:
    given = args[2] if len(args) > 2 else kwargs.get("mixed_precision") or os.environ.get("ACCELERATE_MIXED_PRECISION")
    if len(args) <= 2 and _is_open(given) and (dtype := _dtype(recipe, fp16, on_cpu=bool(kwargs.get("cpu")))):
        kwargs["mixed_precision"] = dtype
    if recipe.compile != "off" and not {"dynamo_backend", "dynamo_plugin"} & kwargs.keys():
        kwargs["dynamo_backend"] = "inductor"
    loading.loaders_are_rebuilt = True
    return build(*args, **kwargs)


def _transformers(build: Any, recipe: Recipe, fp16: bool, /, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(("model", "args", "data_collator", "train_dataset"), args, strict=False)) | kwargs
    options = given.get("args") or sys.modules["transformers"].TrainingArguments("tmp_trainer")
    weight = next(given["model"].parameters(), None) if given.get("model") is not None else None
    own = "bf16" if options.bf16 else "fp16" if options.fp16 else os.environ.get("ACCELERATE_MIXED_PRECISION")
    changes: dict[str, Any] = {}
    if options.deepspeed:
        activity.note('DeepSpeed sets the precision: put "bf16": {"enabled": true} in its configuration')
    elif _is_open(weight.dtype if weight is not None and weight.dtype != torch.float32 else own):
        changes |= {dtype: True} if (dtype := _dtype(recipe, fp16, on_cpu=options.device.type == "cpu")) else {}
        changes |= {"use_cpu": True} if changes and options.device.type == "cpu" else {}
    if options.optim == "adamw_torch" and options.device.type in ("cpu", "cuda"):
        changes["optim"] = "adamw_torch_fused"
    if recipe.compile != "off":
        changes["torch_compile"] = True
    wants_workers = recipe.workers and not options.dataloader_num_workers and given.get("train_dataset") is not None
    if wants_workers and loading.suits_workers(given["train_dataset"], given.get("data_collator")):
        changes["dataloader_num_workers"] = recipe.workers
    if changes:  # in place, as the script goes on reading the same object
        vars(options).update(vars(dataclasses.replace(options, **changes)))
    return build(*args, **kwargs) if given.get("args") else build(*args, **kwargs | {"args": options})
