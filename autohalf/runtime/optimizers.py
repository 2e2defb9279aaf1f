"""Gives an optimizer a fused step. Its class, groups and state stay exactly what the unconverted script has."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from autohalf_kernels import AdamBatch, AdamSettings, MultiTensorAdam, triton_runs_on

from . import activity, settings, torch_private
from .policy import suspended

AnyOptimizer = TypeVar("AnyOptimizer")

# The fused optimizers, each with its kernel's tables by device.
_fused: weakref.WeakKeyDictionary[Optimizer, dict[torch.device, MultiTensorAdam]] = weakref.WeakKeyDictionary()


def fuse(optimizer: AnyOptimizer) -> AnyOptimizer:
    """Return the same optimizer, which from now on takes its steps in the fastest form that its gradients allow."""
    if settings.recipe is None or not isinstance(optimizer, Optimizer):
        return optimizer
    name = type(optimizer).__name__
    if not type(optimizer).__module__.startswith("torch.optim."):
        activity.note(f"{name} is not fused: it has arithmetic of its own")
    elif "foreach" in optimizer.defaults:
        _fused.setdefault(optimizer, {})
        if not hasattr(type(optimizer).step, "has_fused_form"):
            torch_private.wrap_step(type(optimizer), _with_fused_form)
    return optimizer


def _with_fused_form(plain_step: Callable[..., Any]) -> Callable[..., Any]:
    """Goes on the class: a method on the instance would be a cycle, and keep a discarded optimizer's memory alive."""

    @functools.wraps(plain_step)
    def step(optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        if torch.compiler.is_compiling() or settings.recipe is None or optimizer not in _fused:
            return plain_step(optimizer, closure)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with suspended():
            if type(optimizer) not in (Adam, AdamW) or not _adam_step(optimizer):
                _multi_tensor_step(optimizer, plain_step)
        return loss

    step.has_fused_form = True  # type: ignore[attr-defined]
    return step


def _made_own_choice(group: dict[str, Any]) -> bool:
    flags = group.get("capturable"), group.get("differentiable")
    return any(flags) or group.get("fused") is not None or group.get("foreach") is not None


def _laid_out_alike(param: Tensor, *others: Tensor) -> bool:
    """Fused kernels walk memory in order, and are silently wrong when strides differ."""
    if type(param) not in (nn.Parameter, Tensor) or param.dtype != torch.float32 or param.layout != torch.strided:
        return False
    for other in others:
        if other.layout != torch.strided or other.dtype != torch.float32:
            return False
    if param.is_contiguous():
        return all(map(Tensor.is_contiguous, others))
    dense = param.permute(sorted(range(param.dim()), key=param.stride, reverse=True)).is_contiguous()
    return dense and all(other.stride() == param.stride() for other in others)


@torch.no_grad()
def _adam_step(optimizer: Optimizer) -> bool:
    """Update in one launch. False, with nothing updated, if some parameter or option rules that out."""
    members = []
    for number, group in enumerate(optimizer.param_groups):
        if _made_own_choice(group) or group["amsgrad"] or isinstance(group["lr"], Tensor):
            return False
        for param in group["params"]:
            if (gradient := param.grad) is None:
                continue
            state = optimizer.state[param]
            if not state and _laid_out_alike(param, gradient):
                state["step"] = torch.tensor(0.0, dtype=torch.float32, device="cpu")
                state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(param), torch.zeros_like(param)
            if not state or not _laid_out_alike(param, gradient, state["exp_avg"], state["exp_avg_sq"]):
                activity.note("Adam is not fused: a gradient is sparse, not fp32, or laid out unlike its parameter")
                return False
            if param.device != state["exp_avg"].device or not (param.is_cuda or param.is_cpu):
                return False
            members.append((number, param, gradient, state))
    if len({id(member[1]) for member in members}) < len(members):
        return False  # a parameter that is listed twice is updated twice, one after the other
    if not members:
        return True

    counters = [state["step"] for *_, state in members]
    if not all(counter.is_cpu for counter in counters):  # scripts move a resumed state to the GPU wholesale
        counters = [counter.cpu() for counter in counters]
        for (*_, state), counter in zip(members, counters, strict=True):
            state["step"] = counter
    torch_private.add_one_(counters)
    batches: dict[tuple, AdamBatch] = {}
    for (number, param, gradient, state), step in zip(members, torch.stack(counters).tolist(), strict=True):
        if (key := (param.device, number, step)) not in batches:
            batches[key] = AdamBatch(_adam_settings(optimizer.param_groups[number], step))
        batch = batches[key]
        batch.params.append(param)
        batch.grads.append(gradient)
        batch.exp_avgs.append(state["exp_avg"])
        batch.exp_avg_sqs.append(state["exp_avg_sq"])
    for device in {key[0] for key in batches}:
        _launch(optimizer, device, [batch for key, batch in batches.items() if key[0] == device])
    return True


def _adam_settings(group: dict[str, Any], step: float) -> AdamSettings:
    numbers = map(float, (step, group["lr"], *group["betas"], group["eps"], group["weight_decay"]))
    return AdamSettings._make((*numbers, group["decoupled_weight_decay"], group["maximize"]))


def _launch(optimizer: Optimizer, device: torch.device, batches: list[AdamBatch]) -> None:
    if settings.recipe and settings.recipe.kernels != "torch" and triton_runs_on(device):
        _fused[optimizer].setdefault(device, MultiTensorAdam()).step(batches)
        activity.events["Adam steps in autohalf's kernel"] += 1
    else:
        for batch in batches:
            torch_private.fused_adam_(batch)
        activity.events["Adam steps in torch's fused kernel"] += 1


def _multi_tensor_step(optimizer: Optimizer, plain_step: Callable[..., Any]) -> None:
    """The flag is set for this step alone, so that it does not travel in checkpoints."""
    flags = [(group, flag) for group in optimizer.param_groups if (flag := _fastest_form(optimizer, group))]
    try:
        for group, flag in flags:
            group[flag] = True
        plain_step(optimizer)
    finally:
        for group, flag in flags:
            group[flag] = None


def _fastest_form(optimizer: Optimizer, group: dict[str, Any]) -> str | None:
    params = [param for param in group["params"] if param.grad is not None]
    if _made_own_choice(group) or isinstance(group["lr"], Tensor) or len(set(map(id, params))) < len(params):
        return None
    if not all((param.is_cuda or param.is_cpu) and _laid_out_alike(param, param.grad) for param in params):
        return None
    if type(optimizer) is SGD and "fused" in group:
        momenta = [optimizer.state.get(param, {}).get("momentum_buffer") for param in params]
        pairs = list(zip(params, momenta, strict=True))
        if all(m is None for m in momenta) or all(m is not None and _laid_out_alike(p, m) for p, m in pairs):
            return "fused"
    return "foreach"
