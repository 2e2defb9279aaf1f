"""FusedAdam's update of 16-bit weights. torch's Adam would keep their moments in 16 bits, where squares underflow."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adam import adam

from ..runtime.core import torch_private
from .step_hooks import before_update

_16_BITS = (torch.float16, torch.bfloat16)
_MASTER = "master_weight"


class Fp32Moments:
    """Updates those weights itself, and hides their gradients from torch's step."""

    def __init__(self, *, keeps_masters: bool, is_decoupled: bool) -> None:
        self._keeps_masters, self._is_decoupled = keeps_masters, is_decoupled
        self._hidden: list[tuple[Tensor, Tensor]] = []
        self._loading: dict[Tensor, dict[str, Any]] = {}

    def attach(self, optimizer: Optimizer, *, capturable: bool) -> None:
        before_update(optimizer, self._update)
        optimizer.register_step_post_hook(self._show_gradients)
        optimizer.register_load_state_dict_pre_hook(self._remember_saved_state)
        optimizer.register_load_state_dict_post_hook(self._restore_saved_state)
        if capturable and any(w.dtype in _16_BITS for group in optimizer.param_groups for w in group["params"]):
            # GradScaler refuses to unscale fp16 gradients, and with this flag it leaves that to the step.
            torch_private.let_step_unscale(optimizer)

    @torch.no_grad()
    def _update(self, optimizer: Optimizer) -> None:
        scale, found_inf = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
        if is_scaled := found_inf is not None:
            vars(optimizer).update(grad_scale=None, found_inf=None)
        for group in optimizer.param_groups:
            chosen = [weight for weight in group["params"] if is_scaled or weight.dtype in _16_BITS]
            pairs = [(weight, weight.grad) for weight in chosen if weight.grad is not None]
            if pairs and not found_inf:
                self._update_group(optimizer, group, pairs, scale)
            for weight, _ in pairs:
                weight.grad = None
            self._hidden += pairs

    def _update_group(
        self, optimizer: Optimizer, group: dict[str, Any], pairs: list[tuple[Tensor, Tensor]], scale: Tensor | None
    ) -> None:
        states = [self._state_of(optimizer, weight) for weight, _ in pairs]
        wide = [s[_MASTER] if _MASTER in s else weight.float() for s, (weight, _) in zip(states, pairs, strict=True)]
        adam(
            wide,
            [gradient.float() if scale is None else gradient.float() / scale for _, gradient in pairs],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            foreach=True,
            decoupled_weight_decay=self._is_decoupled,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=float(group["lr"]),
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )
        for (weight, _), updated in zip(pairs, wide, strict=True):
            weight.copy_(updated)

    def _state_of(self, optimizer: Optimizer, weight: Tensor) -> dict[str, Any]:
        state = optimizer.state[weight]
        if not state:
            state |= new_state(weight, step=0.0)
        if self._keeps_masters and weight.dtype in _16_BITS and _MASTER not in state:
            state[_MASTER] = weight.float()
        return state

    def _show_gradients(self, optimizer: Optimizer, *call: Any) -> None:
        while self._hidden:
            weight, gradient = self._hidden.pop()
            weight.grad = gradient

    def _remember_saved_state(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        """torch is about to round it to the dtype of each weight."""
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        indices = (index for group in saved["param_groups"] for index in group["params"])
        pairs = zip(weights, indices, strict=False)  # torch reports a mismatch
        self._loading = {weight: saved["state"][index] for weight, index in pairs if index in saved["state"]}

    def _restore_saved_state(self, optimizer: Optimizer) -> None:
        for weight, saved in self._loading.items():
            state = optimizer.state[weight]
            if weight.dtype not in _16_BITS or not self._keeps_masters:
                state.pop(_MASTER, None)
            for name in state.keys() & {"exp_avg", "exp_avg_sq", _MASTER} if weight.dtype in _16_BITS else ():
                state[name] = saved[name].to(weight.device, torch.float32, copy=True)
        self._loading = {}


def new_state(weight: Tensor, *, step: float) -> dict[str, Tensor]:
    dtype = torch.float32 if weight.dtype in _16_BITS else weight.dtype
    moments = {name: torch.zeros_like(weight, dtype=dtype) for name in ("exp_avg", "exp_avg_sq")}
    return {"step": torch.tensor(step, device="cpu"), **moments}
