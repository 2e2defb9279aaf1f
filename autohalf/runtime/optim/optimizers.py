"""Gives an optimizer a fused step. Its class, groups and state stay exactly what the unconverted script has."""

import collections
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from ...recipe import Recipe
from ..casting.context import suspended
from ..core import torch_private
from ..core.owned import ByObject
from ..core.patches import Patch, Patcher
from ..core.refusals import FastPath, refuse
from ..core.state import runtime
from ..core.thread_state import thread
from ..params import grad_store
from ..scaling import overflow
from .adam_plan import laid_out_alike
from .adam_step import AdamStep
from .traced.step import TracedStep

AnyOptimizer = TypeVar("AnyOptimizer")


class _Fused(ByObject[AdamStep]):
    """The optimizers that were given to `fuse`."""


class _Traced(ByObject[dict[Any, TracedStep]]):
    """Those among them that are not torch's. A class and its base may each have a step."""


def fuse(optimizer: AnyOptimizer) -> AnyOptimizer:
    """Return the same optimizer, which from now on takes its steps in the fastest form that its gradients allow."""
    if runtime.recipe is None or not isinstance(optimizer, Optimizer):
        return optimizer
    kind = type(optimizer)
    if not kind.__module__.startswith("torch.optim."):
        _trace_steps(optimizer)
    elif "foreach" not in optimizer.defaults:
        refuse(FastPath.FUSED_OPTIMIZER, kind.__name__, "torch has no multi-tensor form of it", quiet=True)
    elif optimizer not in runtime.part(_Fused):
        runtime.part(_Fused).set(optimizer, AdamStep())
        wrap = functools.partial(torch_private.wrap_step, kind=kind, wrap=_with_fused_form)
        runtime.patches.install(Patch.FUSED_STEP, wrap, target=kind)
    return optimizer


def _trace_steps(optimizer: Optimizer) -> None:
    kind = type(optimizer)
    if kind.step.__module__.startswith("torch.optim."):
        refuse(FastPath.FUSED_OPTIMIZER, kind.__name__, "it is derived from one of torch's, and takes that one's step")
    elif optimizer not in runtime.part(_Traced):
        runtime.part(_Traced).set(optimizer, collections.defaultdict(TracedStep))
        wrap = functools.partial(torch_private.wrap_step, kind=kind, wrap=_with_traced_form)
        runtime.patches.install(Patch.FUSED_STEP, wrap, target=kind)


def _with_traced_form(plain_step: Callable[..., Any]) -> Callable[..., Any]:
    if hasattr(plain_step, "has_fused_form"):  # a subclass shares its base's
        return plain_step

    @functools.wraps(plain_step)
    def step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or runtime.recipe is None or thread.watcher is not None:
            return plain_step(optimizer, *args, **kwargs)
        traced, name = runtime.part(_Traced).get(optimizer), type(optimizer).__name__
        if traced is None:
            return plain_step(optimizer, *args, **kwargs)
        if any(value is not None for value in (*args, *kwargs.values())):
            refuse(FastPath.FUSED_OPTIMIZER, name, "its step is given a closure or other arguments")
            return plain_step(optimizer, *args, **kwargs)
        with suspended():
            taken = traced[plain_step].take(optimizer, plain_step)
        if taken is None:
            return plain_step(optimizer, *args, **kwargs)
        _note_weights_without_copies(optimizer, runtime.recipe)
        return taken[0]

    step.has_fused_form = True  # type: ignore[attr-defined]
    return step


def _note_weights_without_copies(optimizer: Optimizer, recipe: Recipe) -> None:
    if recipe.level == "O3":
        cause = "only a fused Adam or AdamW keeps their bf16 copies, so they are cast at each pass, as at O2"
        refuse(FastPath.BF16_WEIGHTS, f"the weights of {type(optimizer).__name__}", cause)


def _with_fused_form(plain_step: Callable[..., Any]) -> Callable[..., Any]:
    """Goes on the class: a method on the instance would be a cycle, and keep a discarded optimizer's memory alive."""
    if hasattr(plain_step, "has_fused_form"):  # AdamW may share Adam's
        return plain_step

    @functools.wraps(plain_step)
    def step(optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        if torch.compiler.is_compiling() or (recipe := runtime.recipe) is None:
            return plain_step(optimizer, closure)
        if (adam := runtime.part(_Fused).get(optimizer)) is None:
            return plain_step(optimizer, closure)
        if recipe.fsdp and grad_store.has_shards(grad_store.parameters_of(optimizer)):
            refuse(FastPath.FUSED_OPTIMIZER, type(optimizer).__name__, "its weights are sharded", quiet=True)
            return plain_step(optimizer, closure)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with suspended():
            is_adam = type(optimizer) in (Adam, AdamW)
            if is_adam and closure is None and _steps_without_a_wait(optimizer, adam, recipe):
                return None
            if not is_adam or not adam.take(optimizer, recipe):
                _note_weights_without_copies(optimizer, recipe)
                grad_store.in_fp32(grad_store.parameters_of(optimizer))
                _put_counters_where_torch_wants_them(optimizer)
                _multi_tensor_step(optimizer, plain_step)
        return loss

    step.has_fused_form = True  # type: ignore[attr-defined]
    return step


def _steps_without_a_wait(optimizer: Optimizer, adam: AdamStep, recipe: Recipe) -> bool:
    """In fp16. Where it cannot, the gradients of a step that has to be skipped are hidden instead."""
    if Patch.SKIPPED_STEPS not in runtime.patches.installed or not recipe.graphs:
        return False
    if optimizer not in runtime.part(overflow.SkipsByItself):
        runtime.part(overflow.SkipsByItself).set(optimizer, True)
    if not adam.take_unchecked(optimizer, recipe):
        overflow.skip_after_overflow(optimizer, waits=True)
        return False
    runtime.patches.install(Patch.SKIPPED_STEPS, _intercept_state, target=Adam)
    return True


def _intercept_state(patcher: Patcher) -> None:
    """Checkpoints, copies and pickles all read `state`."""
    fused = runtime.part(_Fused)

    def look(optimizer: Optimizer) -> Any:
        if not torch.compiler.is_compiling() and (adam := fused.get(optimizer)) is not None:
            adam.settle_counts()
        if "state" not in optimizer.__dict__:
            raise AttributeError("state")
        return optimizer.__dict__["state"]

    def assign(optimizer: Optimizer, state: Any) -> None:
        optimizer.__dict__["state"] = state

    for kind in (Adam, AdamW):
        patcher.replace(kind, "state", property(look, assign, lambda optimizer: optimizer.__dict__.pop("state")))


def _put_counters_where_torch_wants_them(optimizer: Optimizer) -> None:
    """With fused=True that is on the weight's device, and autohalf's step keeps them on the host."""
    for param in (param for group in optimizer.param_groups if group.get("fused") for param in group["params"]):
        if isinstance(step := optimizer.state.get(param, {}).get("step"), Tensor) and step.device != param.device:
            optimizer.state[param]["step"] = step.to(param.device)


def _multi_tensor_step(optimizer: Optimizer, plain_step: Callable[..., Any]) -> None:
    """The flag is set for this step alone, so that it does not travel in checkpoints."""
    flags = [(group, flag) for group in optimizer.param_groups if (flag := _fastest_form(optimizer, group))]
    try:
        for group, flag in flags:
            group[flag] = True
        plain_step(optimizer)
        for group in (
            group for group, flag in flags if flag == "fused"
        ):  # unlike the others, it does not count its writes
            torch.autograd.graph.increment_version([param for param in group["params"] if param.grad is not None])
    finally:
        for group, flag in flags:
            group[flag] = None


def _fastest_form(optimizer: Optimizer, group: dict[str, Any]) -> str | None:
    params = [param for param in group["params"] if param.grad is not None]
    if _made_own_choice(group) or isinstance(group["lr"], Tensor) or len(set(map(id, params))) < len(params):
        return None
    if not all((param.is_cuda or param.is_cpu) and laid_out_alike(param, param.grad) for param in params):
        return None
    if type(optimizer) is SGD and "fused" in group:
        momenta = [optimizer.state.get(param, {}).get("momentum_buffer") for param in params]
        pairs = list(zip(params, momenta, strict=True))
        if all(m is None for m in momenta) or all(m is not None and laid_out_alike(p, m) for p, m in pairs):
            return "fused"
    return "foreach"


def _made_own_choice(group: dict[str, Any]) -> bool:
    flags = group.get("capturable"), group.get("differentiable")
    return any(flags) or group.get("fused") is not None or group.get("foreach") is not None
