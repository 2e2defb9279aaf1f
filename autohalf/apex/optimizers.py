"""apex's fused optimizers as torch's own, with apex's defaults and arithmetic. They load apex's checkpoints."""

import functools
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import required

from ..runtime.optim.optimizers import fuse
from .fallback import from_apex
from .fp16_utils import FP16_Optimizer
from .fp32_moments import Fp32Moments, new_state
from .step_hooks import before_update, with_gradients

__all__ = ["FP16_Optimizer", "FusedAdam", "FusedSGD"]
__getattr__ = from_apex(__name__)

# After this many steps, both of Adam's bias corrections are exactly 1.
_ENDLESS = 2.0**30


class _StandsFor(type):
    """The fused step is for torch's own classes, so calling one of these gives an instance of torch's."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls.__module__ != __name__:
            raise TypeError(f"{cls.__name__} derives from an apex optimizer; derive it from torch.optim's instead")
        optimizer = fuse(cls.build(*args, **kwargs))  # type: ignore[attr-defined]
        optimizer.stands_for = cls
        return optimizer

    def __instancecheck__(cls, instance: Any) -> bool:
        return getattr(instance, "stands_for", None) is cls


class FusedAdam(metaclass=_StandsFor):
    @staticmethod
    def build(
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        *,
        max_grad_norm: float = 0.0,  # of the first FusedAdam
    ) -> Optimizer:
        if amsgrad:
            raise RuntimeError("FusedAdam does not support the AMSGrad variant.")
        kind = torch.optim.AdamW if adam_w_mode else torch.optim.Adam
        optimizer = kind(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        if not all(group.get("bias_correction", bias_correction) for group in optimizer.param_groups):
            before_update(optimizer, functools.partial(_start_uncorrected, bias_correction))
        if max_grad_norm > 0:
            before_update(optimizer, functools.partial(_clip_each_group, max_grad_norm))
        optimizer.register_state_dict_post_hook(functools.partial(_add_apex_keys, bias_correction))
        Fp32Moments(keeps_masters=master_weights, is_decoupled=adam_w_mode).attach(optimizer, capturable=capturable)
        options = {"adam_w_mode": int(adam_w_mode), "capturable": capturable, "master_weights": master_weights}
        return _like_apex(optimizer, set_grad_none=set_grad_none, **options)


class FusedSGD(metaclass=_StandsFor):
    @staticmethod
    def build(
        params: Any,
        lr: float | None = None,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
    ) -> Optimizer:
        params = list(params) if lr is None else params
        if lr is None and not all(isinstance(group, dict) and "lr" in group for group in params):
            raise ValueError("parameter group didn't specify a value of required optimization parameter lr")
        optimizer = torch.optim.SGD(params, 0.0 if lr is None else lr, momentum, dampening, weight_decay, nesterov)
        if lr is None:
            optimizer.defaults["lr"] = required  # so that a group which is added later has to bring its own
        if wd_after_momentum:
            before_update(optimizer, _decay_directly)
            optimizer.register_step_post_hook(_restore_decay)
        return _like_apex(optimizer, set_grad_none=set_grad_none, wd_after_momentum=wd_after_momentum)


def _like_apex(optimizer: Optimizer, **attributes: Any) -> Optimizer:
    """`set_grad_none=False` changes nothing: apex then calls torch's `zero_grad`, which sets None too."""
    optimizer.register_load_state_dict_pre_hook(_from_apex_checkpoint)
    vars(optimizer).update(attributes)
    return optimizer


def _start_uncorrected(default: bool, optimizer: Optimizer) -> None:
    for group in (group for group in optimizer.param_groups if not group.get("bias_correction", default)):
        for weight in (weight for weight in with_gradients(group) if not optimizer.state.get(weight)):
            optimizer.state[weight] = new_state(weight, step=_ENDLESS)


def _clip_each_group(limit: float, optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        torch.nn.utils.clip_grad_norm_(group["params"], limit)


@torch.no_grad()
def _decay_directly(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        group["held_decay"], group["weight_decay"] = group["weight_decay"], 0.0
        for weight in with_gradients(group):
            weight.mul_(1 - group["lr"] * group["held_decay"])


def _restore_decay(optimizer: Optimizer, *call: Any) -> None:
    for group in optimizer.param_groups:
        group["weight_decay"] = group.pop("held_decay")


def _add_apex_keys(bias_correction: bool, optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """apex counts steps by group."""
    for group in saved["param_groups"]:
        steps = [int(saved["state"][index]["step"]) for index in group["params"] if saved["state"].get(index)]
        group.setdefault("bias_correction", bias_correction)
        group["step"] = max(steps, default=0)


def _from_apex_checkpoint(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    state = {index: dict(entries) for index, entries in saved["state"].items()}
    for group in saved["param_groups"]:
        for entries in (state[index] for index in group["params"] if "exp_avg" in state.get(index, ())):
            step = entries.get("step", group.get("step", 0)) if group.get("bias_correction", True) else _ENDLESS
            entries["step"] = torch.tensor(float(step))
    # With `capturable`, apex saves the rate as a tensor.
    groups = [optimizer.defaults | group | {"lr": float(group["lr"])} for group in saved["param_groups"]]
    return {**saved, "state": state, "param_groups": groups}
