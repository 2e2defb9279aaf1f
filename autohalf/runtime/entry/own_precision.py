"""Decides whose precision a call of a model runs in: the recipe's, or the one that the script has chosen for it."""

import contextlib
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...recipe import Recipe
from ..casting.context import suspended
from ..casting.policy import Policy, low_dtype
from ..core import torch_private
from ..core.autocast_state import autocast_dtype
from ..core.origins import Origin, origin_of_namespace
from ..core.refusals import FastPath, note, refuse
from ..core.state import ModelState, runtime
from ..core.thread_state import thread
from ..precision import large_biases, model_pass
from ..precision.mode import new_policy
from ..python_state.code_names import names_in
from ..python_state.trial_runs import NoTrial, TrialRuns, without_saved_tensors
from ..regions.call import Call
from . import own_autocast

NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


class Precision:
    """What is known of one model's."""

    def __init__(self) -> None:
        self.by_autocast: dict[torch.dtype | None, Policy | None] = {}  # by the dtype of the autocast around a call
        self.by_low: dict[torch.dtype, Policy | None] = {}
        self.is_mostly_cast: bool | None = None
        self.was_looked_into = False
        self.inner_dtype: torch.dtype | None = None  # of an autocast block in a forward
        self.has_own_autocast = False  # in its forward, or as a decorator of that


def low_in_place_of(scripts: torch.dtype | None, recipe: Recipe, device: torch.device) -> torch.dtype | None:
    """The 16-bit type for an fp32 model, given the dtype of the script's autocast. None leaves the call as it is."""
    if scripts is None:
        return None if own_autocast.is_off_on_purpose() else low_dtype(recipe, device)
    if not recipe.takeover or recipe.level == "O0" or device.type not in ("cuda", "cpu"):
        return None
    own_autocast.note_autocast_on()
    if recipe.dtype == "auto":
        return None if scripts == torch.float32 else scripts
    low = low_dtype(recipe, device)
    if low != scripts:
        note(f"the script's autocast asks for {NAMES[scripts]}, but `configure` for {recipe.dtype}, which is used.")
    return low


def policy_for(model: ModelState, module: nn.Module, weight: Tensor, around: torch.dtype | None) -> Policy | None:
    """`around` is the dtype of the script's autocast around the call."""
    own, recipe = model.part(Precision), model.recipe
    if recipe.level == "O0":
        return own.by_autocast.setdefault(around, None)
    forward = torch_private.before_compiling(module).forward
    decorating = torch_private.autocast_around(forward, model.device.type)
    scripts, own.has_own_autocast = decorating or around or own.inner_dtype, bool(decorating or own.inner_dtype)
    if weight.dtype != torch.float32 or _is_mostly_cast(own, module):
        if low_dtype(recipe, model.device) or (scripts and recipe.takeover):
            refuse(FastPath.MIXED_PRECISION, model.name, "it keeps its own precision, as it is not an fp32 model")
        policy = None
    elif low := low_in_place_of(scripts, recipe, model.device):
        policy = model.policy = own.by_low.get(low) or own.by_low.setdefault(low, _new_policy(model, module, low))
    else:
        if scripts:
            cause = f"it keeps its own precision, as it runs under the script's autocast in {NAMES[scripts]}"
            remedy = "" if recipe.takeover else "With takeover=True, the level replaces that."
            refuse(FastPath.MIXED_PRECISION, model.name, cause, remedy)
        elif own_autocast.is_off_on_purpose():
            refuse(FastPath.MIXED_PRECISION, model.name, "calls outside the script's autocast stay in fp32", quiet=True)
        policy = None
    own.by_autocast[around] = policy
    return policy


def has_own_autocast(module: nn.Module) -> bool:
    """As of its latest call."""
    return (model := runtime.models.get(module)) is not None and model.part(Precision).has_own_autocast


def _new_policy(model: ModelState, module: nn.Module, low: torch.dtype) -> Policy | None:
    policy = new_policy(model.recipe, model.device, model, low)
    if policy is not None and not _is_unsuited_to_checks(model.device):
        with torch_private.unobserved(), thread.having(in_bookkeeping=True):
            large_biases.keep_in_fp32(module, policy)
    return policy


def _is_unsuited_to_checks(device: torch.device) -> bool:
    is_capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    return is_capturing or torch_private.in_function_transform()


def _is_mostly_cast(own: Precision, module: nn.Module) -> bool:
    """Hand-made mixed precision often leaves the first layers in fp32. A model is looked at once."""
    if own.is_mostly_cast is None:
        weights = [w for w in module.parameters() if w.is_floating_point() and not nn.parameter.is_lazy(w)]
        own.is_mostly_cast = sum(w.numel() * (-1 if w.dtype == torch.float32 else 1) for w in weights) > 0
    return own.is_mostly_cast


def look_for_inner_autocast(model: ModelState, module: nn.Module, args: tuple, kwargs: dict) -> None:
    """Before a model's first call. Only a run shows whether a block in a forward is enabled, and with which dtype."""
    own = model.part(Precision)
    if own.was_looked_into or model.recipe.level == "O0" or thread.in_trial_run or _is_unsuited_to_checks(model.device):
        return
    own.was_looked_into = True
    if autocast_dtype(model.device.type) or not any(map(_names_autocast, {type(part) for part in module.modules()})):
        return
    call, seen = Call(model_pass.plain_call, (), (module, *args), kwargs, [module], [], []), _AutocastSeen(model.device)

    def run() -> None:
        with suspended(), seen:
            call.for_trial().run()

    with contextlib.suppress(NoTrial):
        without_saved_tensors(TrialRuns(call.roots), run)
    own.inner_dtype = seen.dtype


def _names_autocast(kind: Any) -> bool:
    methods = (value for base in kind.__mro__ for value in vars(base).values() if inspect.isfunction(value))
    own = (m for m in map(inspect.unwrap, methods) if origin_of_namespace(getattr(m, "__globals__", {})) is Origin.USER)
    return any("autocast" in names_in(method.__code__).loaded for method in own if inspect.isfunction(method))


class _AutocastSeen(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device_type = device.type
        self.dtype: torch.dtype | None = None

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if (dtype := autocast_dtype(self._device_type)) != torch.float32:
            self.dtype = self.dtype or dtype
        return func(*args, **(kwargs or {}))
