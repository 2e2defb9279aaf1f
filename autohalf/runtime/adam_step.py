"""One step of torch's Adam or AdamW in a fused kernel, on the optimizer's own state."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autohalf_kernels import AdamBatch, AdamSettings, MultiTensorAdam, triton_runs_on

from ..recipe import Recipe
from . import activity, overflow, storage, torch_private, weight_use
from .storage import Halves, StoredParameter


class _Member(NamedTuple):
    group: int
    param: Tensor
    grad: Tensor
    state: dict[str, Tensor]
    stored: Halves | None


class AdamStep:
    """Serves one optimizer, and holds no reference to it."""

    def __init__(self) -> None:
        self._kernels: dict[tuple, MultiTensorAdam] = {}
        self._checked: dict[int, tuple[int, int, int]] = {}  # addresses whose layout was found right

    def take(self, optimizer: Optimizer, recipe: Recipe) -> bool:
        """False, with nothing updated, if some parameter or option rules the kernel out."""
        with torch.no_grad(), torch_private.unobserved():
            members = self._members(optimizer)
            if members:
                self._update(optimizer, members, recipe)
            if members and recipe.level == "O3":
                _store_weights(members, recipe)
        return members is not None

    def _members(self, optimizer: Optimizer) -> list[_Member] | None:
        members = []
        for number, group in enumerate(optimizer.param_groups):
            if made_own_choice(group) or group["amsgrad"] or isinstance(group["lr"], Tensor):
                return None
            for param in group["params"]:
                stored = storage.halves[id(param)] if type(param) is StoredParameter else None
                grad = storage.torchs_grad(param) if stored is None or stored.grad is None else stored.grad
                if grad is not None:
                    members.append(member := _Member(number, param, grad, optimizer.state[param], stored))
                    if not self._fits(member):
                        activity.note(
                            "Adam is not fused: a gradient is sparse, not fp32, or laid out unlike its parameter"
                        )
                        return None
        # A parameter that is listed twice is updated twice, one after the other.
        return members if len({id(member.param) for member in members}) == len(members) else None

    def _fits(self, member: _Member) -> bool:
        _, param, grad, state, stored = member
        if grad.layout != torch.strided or type(param) not in (nn.Parameter, StoredParameter, Tensor):
            return False
        if stored is None and grad.dtype != torch.float32:
            return False
        weight = param if stored is None else stored.high
        if not state:
            state["step"] = torch.tensor(0.0, dtype=torch.float32, device="cpu")
            state["exp_avg"], state["exp_avg_sq"] = (torch.zeros_like(weight, dtype=param.dtype) for _ in range(2))
        moments = state["exp_avg"], state["exp_avg_sq"]
        addresses = weight.data_ptr(), moments[0].data_ptr(), moments[1].data_ptr()
        if self._checked.get(id(param)) == addresses and grad.is_contiguous():
            return True
        if not (param.is_cuda or param.is_cpu) or any(moment.device != param.device for moment in moments):
            return False
        if stored is not None:
            fits = grad.is_contiguous() and moments[0].is_contiguous() and laid_out_alike(*moments)
        else:
            fits = laid_out_alike(param, grad, *moments)
        if fits and weight.is_contiguous():
            self._checked[id(param)] = addresses
        return fits

    def _update(self, optimizer: Optimizer, members: list[_Member], recipe: Recipe) -> None:
        launches: dict[tuple, dict[tuple, AdamBatch]] = {}
        factors: dict[int, Tensor | None] = {}
        for (number, param, grad, state, stored), step in zip(members, _count_step(members), strict=True):
            factor = stored.grad_factor if stored is not None and stored.grad is not None else None
            kind = param.device, stored is not None, grad.dtype
            factors[id(factor)] = factor
            batches = launches.setdefault((kind, id(factor)), {})
            if (batch := batches.get((number, step))) is None:
                batch = batches[number, step] = AdamBatch(_settings(optimizer.param_groups[number], step))
            batch.params.append(param if stored is None else stored.high)
            batch.grads.append(grad)
            batch.exp_avgs.append(state["exp_avg"])
            batch.exp_avg_sqs.append(state["exp_avg_sq"])
            if stored is not None and stored.low is not None:
                batch.lows.append(stored.low)
                stored.steps_stored += 1
        kernels_used = set()
        for (kind, factor_key), batches in launches.items():
            if kind[1] or (recipe.kernels != "torch" and triton_runs_on(kind[0])):
                kernel = self._kernels.get(kind) or self._kernels.setdefault(kind, MultiTensorAdam())
                kernel.step(list(batches.values()), factors[factor_key])
                kernels_used.add("Adam steps in autohalf's kernel")
            else:
                for batch in batches.values():
                    torch_private.fused_adam_(batch)
                kernels_used.add("Adam steps in torch's fused kernel")
        activity.events.update(kernels_used)


def _count_step(members: list[_Member]) -> list[float]:
    counters = [member.state["step"] for member in members]
    if not all(counter.is_cpu for counter in counters):  # scripts move a resumed state to the GPU wholesale
        counters = [counter.cpu() for counter in counters]
        for member, counter in zip(members, counters, strict=True):
            member.state["step"] = counter
    torch_private.add_one_(counters)
    return list(map(Tensor.item, counters))


def _settings(group: dict[str, Any], step: float) -> AdamSettings:
    numbers = map(float, (step, group["lr"], *group["betas"], group["eps"], group["weight_decay"]))
    return AdamSettings._make((*numbers, group["decoupled_weight_decay"], group["maximize"]))


def _store_weights(members: list[_Member], recipe: Recipe) -> None:
    for _, param, _, _, stored in members:
        if stored is None and weight_use.only_in_16_bits.get(id(param)):
            if reason := _why_not_o3(param.device, recipe):
                storage.step_down(reason)
            elif not storage.store(param):
                weight_use.note_use(param, narrowed=False)


def _why_not_o3(device: torch.device, recipe: Recipe) -> str | None:
    if overflow.fp16_has_run:
        return "fp16 cannot hold gradients at their true size; O3 needs bf16"
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return "the ranks exchange fp32 gradients"
    if device.type == "cuda" and (recipe.kernels == "torch" or not triton_runs_on(device)):
        return "only autohalf's Triton kernel can update them in 16 bits"
    return None


def made_own_choice(group: dict[str, Any]) -> bool:
    flags = group.get("capturable"), group.get("differentiable")
    return any(flags) or group.get("fused") is not None or group.get("foreach") is not None


def laid_out_alike(param: Tensor, *others: Tensor) -> bool:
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
