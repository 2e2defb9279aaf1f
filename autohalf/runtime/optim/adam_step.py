"""One step of torch's Adam or AdamW in a fused kernel, on the optimizer's own state.

With CUDA graphs, the host has a few milliseconds for a whole step. So the tensors are checked and sorted into launches
once, and each later step only makes sure that nothing has moved.
"""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from autohalf_kernels import triton_runs_on

from ...recipe import Recipe
from ..core import torch_private
from ..core.refusals import FastPath, refuse
from ..core.state import WeightState
from ..params import bf16_weights, grad_store
from .adam_plan import Counters, Found, Plan


class AdamStep:
    """Serves one optimizer, and holds no reference to it."""

    def __init__(self) -> None:
        self._counters = Counters(0)
        self._plan: Plan | None = None
        self._state_addresses: list[int] | None = None

    def take(self, optimizer: Optimizer, recipe: Recipe) -> bool:
        """False, with nothing updated, if some parameter or option rules the kernel out."""
        groups, name = optimizer.param_groups, type(optimizer).__name__
        if any(map(_has_other_arithmetic, groups)):
            cause = "it has amsgrad or a tensor for a rate, or is capturable or differentiable"
            refuse(FastPath.FUSED_OPTIMIZER, name, cause, quiet=True)
            return False
        # A GradScaler leaves the unscaling and the skipping to an optimizer that was made with fused=True.
        overflowed, scale = getattr(optimizer, "found_inf", None), getattr(optimizer, "grad_scale", None)
        if overflowed is not None and recipe.level != "O3":
            refuse(
                FastPath.FUSED_OPTIMIZER, name, "torch's own fused step skips an overflow without a wait", quiet=True
            )
            return False
        if overflowed:
            return True
        with torch.no_grad(), torch_private.unobserved():
            listed = grad_store.parameters_of(optimizer)
            numbers = [number for number, group in enumerate(groups) for _ in range(len(group["params"]))]
            has_kernel = recipe.kernels != "torch" and bool(listed) and triton_runs_on(listed[0].device)
            may_have_copies = recipe.level == "O3" and bool(listed) and (has_kernel or listed[0].is_cpu)
            # Only autohalf's kernel, and its reference on a CPU, read bf16 gradients and apply clipping's factor.
            gradients = grad_store.Gradients(listed) if has_kernel or may_have_copies else grad_store.in_fp32(listed)
            if recipe.level == "O3":
                _give_copies(gradients, name, may_have_copies)
            if not gradients.params:
                return True
            if scale is not None:
                gradients.scale_(scale.reciprocal())
            found = Found.of(gradients, numbers)
            if (plan := self._plan_for(optimizer, found, len(listed))) is None:
                if scale is not None:
                    gradients.scale_(scale)
                return False
            plan.run(groups, found, recipe)
        return True

    def _plan_for(self, optimizer: Optimizer, found: Found, room: int) -> Plan | None:
        if self._counters.room < room:
            self._counters, self._plan = Counters(room), None
        has_same_state = self._state_addresses is not None and self._state_addresses == _state_addresses(optimizer)
        if self._plan is None or not has_same_state or not self._plan.holds_for(found):
            self._plan = Plan.of(optimizer, found, self._counters)
            self._state_addresses = _state_addresses(optimizer)
        return self._plan


def _give_copies(gradients: grad_store.Gradients, owner: str, may_have_copies: bool) -> None:
    for weight, state in zip(gradients.params, gradients.states, strict=True):
        if state.copy is None and state.only_in_16_bits:
            if cause := _why_not_o3(weight, state, may_have_copies):
                refuse(
                    FastPath.BF16_WEIGHTS,
                    f"the weights of {owner}",
                    f"{cause}, so they are cast at each pass, as at O2",
                )
            else:
                bf16_weights.give_copy(weight)


def _state_addresses(optimizer: Optimizer) -> list[int] | None:
    try:
        return list(map(Tensor.data_ptr, itertools.chain.from_iterable(map(dict.values, optimizer.state.values()))))
    except (TypeError, RuntimeError):  # the script keeps something of its own there
        return None


def _why_not_o3(weight: Tensor, state: WeightState, has_kernel: bool) -> str | None:
    if state.model is not None and state.model() is not None:
        return "O3 needs bf16, since fp16 cannot hold gradients at their true size"
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return "the ranks exchange fp32 gradients"
    if not has_kernel:
        return "only autohalf's Triton kernel keeps their bf16 copies"
    if not weight.is_contiguous() or weight.dtype != torch.float32:
        return "some are not contiguous fp32 tensors"
    return "another process shares their memory" if weight.is_cpu and weight.is_shared() else None


def _has_other_arithmetic(group: dict[str, Any]) -> bool:
    """`fused` and `foreach` only choose a kernel."""
    return any(map(group.get, ("amsgrad", "capturable", "differentiable"))) or isinstance(group["lr"], Tensor)
