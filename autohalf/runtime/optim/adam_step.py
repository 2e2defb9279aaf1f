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
from ..core import activity, torch_private
from ..params import bf16_weights, usage_profile
from ..params.grad_store import Split
from ..scaling import overflow
from .adam_plan import Counters, Found, Plan


class AdamStep:
    """Serves one optimizer, and holds no reference to it."""

    def __init__(self) -> None:
        self._split, self._steps, self._storage_changes = Split(), 0, 0
        self._counters = Counters(0)
        self._plans: dict[str, Plan] = {}
        self._state_addresses: list[int] | None = None
        self._bundled: tuple[list[int], list[int], Found] | None = None

    def take(self, optimizer: Optimizer, recipe: Recipe) -> bool:
        """False, with nothing updated, if some parameter or option rules the kernel out."""
        groups = optimizer.param_groups
        if any(made_own_choice(group) or group["amsgrad"] or isinstance(group["lr"], Tensor) for group in groups):
            return False
        with torch.no_grad(), torch_private.unobserved():
            listed = list(itertools.chain.from_iterable(group["params"] for group in groups))
            numbers = [number for number, group in enumerate(groups) for _ in range(len(group["params"]))]
            if self._counters.room < len(listed):
                self._counters, self._state_addresses = Counters(len(listed)), None
            if self._storage_changes != bf16_weights.changes:
                self._storage_changes, self._state_addresses = bf16_weights.changes, None
            if self._state_addresses is None or self._state_addresses != _state_addresses(optimizer):
                self._plans.clear()
            counted = self._counters.tensor
            parts = {name: found for name, found in self._find(listed, numbers).items() if found.params}
            for name, found in parts.items():
                if name not in self._plans or not self._plans[name].holds_for(found):
                    if (plan := Plan.of(optimizer, found, self._counters)) is None:
                        self._plans.clear()
                        return False
                    self._plans[name], self._state_addresses = plan, _state_addresses(optimizer)
            if counted is not self._counters.tensor:  # they started again, and other plans count on the old ones
                self._plans.clear()
                return self.take(optimizer, recipe)
            activity.events.update(
                {k for name, found in parts.items() for k in self._plans[name].run(groups, found, recipe)}
            )
            self._steps += 1
            if recipe.level == "O3" and (single := parts.get("all") or parts.get("others")):
                self._store_weights(single, recipe)
        return True

    def _find(self, listed: list[Tensor], numbers: list[int]) -> dict[str, Found]:
        split = self._split
        if (bundle := split.of(listed)) is None:
            self._bundled = None
            return {"all": Found.among(listed, numbers)}
        if self._bundled is None or self._bundled[0] is not split.inside or self._bundled[1] != numbers:
            self._bundled = split.inside, numbers, Found.bundled(bundle, [numbers[place] for place in split.inside])
        self._bundled[2].factors = [bundle.factor] * len(bundle.weights)
        others = Found.among([listed[place] for place in split.others], [numbers[place] for place in split.others])
        return {"bundle": self._bundled[2], "others": others}

    def _store_weights(self, found: Found, recipe: Recipe) -> None:
        for param, record in zip(found.params, found.records, strict=True):
            if (
                record is None
                and usage_profile.only_in_16_bits.get(id(param))
                and id(param) not in bf16_weights.given_up
            ):
                if reason := _why_not_o3(param.device, recipe):
                    bf16_weights.step_down(reason)
                else:
                    bf16_weights.store(param, self._steps)


def _state_addresses(optimizer: Optimizer) -> list[int] | None:
    try:
        return list(map(Tensor.data_ptr, itertools.chain.from_iterable(map(dict.values, optimizer.state.values()))))
    except (TypeError, RuntimeError):  # the script keeps something of its own there
        return None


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
