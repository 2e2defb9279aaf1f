"""One step of torch's Adam or AdamW in a fused kernel, on the optimizer's own state.

With CUDA graphs, the host has a few milliseconds for a whole step. So the tensors are checked and sorted into launches
once, and each later step only makes sure that nothing has moved.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from autohalf_kernels import triton_runs_on

from ...recipe import Recipe
from ..core import activity, torch_private
from ..core.patches import Patch
from ..core.refusals import FastPath, refuse
from ..core.state import WeightState, runtime
from ..params import bf16_weights, grad_store
from ..params.open_check import OpenCheck
from ..scaling import overflow
from .adam_plan import Counters, Found, Plan


class AdamStep:
    """Serves one optimizer, and holds no reference to it."""

    def __init__(self) -> None:
        self._counters = Counters(0)
        self._plan: Plan | None = None
        self._state_addresses: list[int] | None = None
        self._counted_on: OpenCheck | None = None

    def settle_counts(self) -> None:
        """The last step was counted before the host knew whether the GPU would skip it."""
        check, self._counted_on = self._counted_on, None
        if check is not None:
            grad_store.settle(only=check)

    def take_unchecked(self, optimizer: Optimizer, recipe: Recipe) -> bool:
        """A step like the last one, on gradients with an open overflow check. If False, nothing was updated."""
        self.settle_counts()
        groups, plan = optimizer.param_groups, self._plan
        if plan is None or any(map(_has_other_arithmetic, groups)) or hasattr(optimizer, "found_inf"):
            return False
        with torch.no_grad(), torch_private.unobserved():
            gradients = grad_store.Gradients(grad_store.parameters_of(optimizer))
            if (check := grad_store.open_check(gradients.states)) is None:
                return False
            found = Found.of(gradients, _group_numbers(groups))
            if not plan.suits_a_skip(check.is_clean.device) or not self._has_plan_for(optimizer, found):
                return False
            plan.run(groups, found, recipe, go_ahead=check.is_clean.float())
        check.correct_after_overflow(functools.partial(_note_skip, plan.uncounting(), gradients.weakly()))
        self._counted_on = check
        activity.count(activity.Event.UNCHECKED_STEP)
        return True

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
            on_cpu = bool(listed) and listed[0].is_cpu
            has_kernel = recipe.kernels != "torch" and bool(listed) and triton_runs_on(listed[0].device)
            may_have_copies = recipe.level == "O3" and (has_kernel or on_cpu)
            # Only autohalf's kernel, and its reference on a CPU, read bf16 gradients and apply clipping's factor.
            reads_in_place = has_kernel or may_have_copies or (on_cpu and recipe.graphs)
            gradients = grad_store.Gradients(listed) if reads_in_place else grad_store.in_fp32(listed)
            if recipe.level == "O3":
                _give_copies(gradients, name, may_have_copies)
            if not gradients.params:
                return True
            if scale is not None:
                gradients.scale_(scale.reciprocal())
            found = Found.of(gradients, _group_numbers(groups))
            if (plan := self._plan_for(optimizer, found, len(listed))) is None:
                if scale is not None:
                    gradients.scale_(scale)
                return False
            plan.run(groups, found, recipe)
        return True

    def _plan_for(self, optimizer: Optimizer, found: Found, room: int) -> Plan | None:
        if self._counters.room < room:
            self._counters, self._plan = Counters(room), None
        if not self._has_plan_for(optimizer, found):
            self._plan = Plan.of(optimizer, found, self._counters)
            self._state_addresses = _state_addresses(optimizer)
        return self._plan

    def _has_plan_for(self, optimizer: Optimizer, found: Found) -> bool:
        has_same_state = self._state_addresses is not None and self._state_addresses == _state_addresses(optimizer)
        return self._plan is not None and has_same_state and self._plan.holds_for(found)


def _group_numbers(groups: list[dict[str, Any]]) -> list[int]:
    return list(itertools.chain.from_iterable([number] * len(group["params"]) for number, group in enumerate(groups)))


def _note_skip(uncount: Callable[[], Any], weights: Callable[[], list[Tensor]]) -> None:
    uncount()
    overflow.forget_marks(runtime.weight_states(weights()))
    activity.count(activity.Event.SKIPPED_STEP)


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
    are_watched = runtime.ranks.size or Patch.WRITING_COLLECTIVES in runtime.patches.installed
    if not are_watched and torch.distributed.is_available() and torch.distributed.is_initialized():
        return "a collective of the script's own could write to them without a trace"
    if not has_kernel:
        return "only autohalf's Triton kernel keeps their bf16 copies"
    if not weight.is_contiguous() or weight.dtype != torch.float32:
        return "some are not contiguous fp32 tensors"
    return "another process shares their memory" if weight.is_cpu and weight.is_shared() else None


def _has_other_arithmetic(group: dict[str, Any]) -> bool:
    """`fused` and `foreach` only choose a kernel."""
    return any(map(group.get, ("amsgrad", "capturable", "differentiable"))) or isinstance(group["lr"], Tensor)
