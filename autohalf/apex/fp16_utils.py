"""apex's older interface, for a model that the script itself keeps in fp16."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.core.batch_statistics import is_batch_norm
from ..runtime.scaling import scaled_backward
from .fallback import from_apex

__all__ = [
    "BN_convert_float", "FP16_Optimizer", "master_params_to_model_params", "model_grads_to_master_grads",
    "network_to_half", "prep_param_lists", "to_python_float", "tofp16",
]  # fmt: skip
__getattr__ = from_apex(__name__)


class FP16_Optimizer:
    """Steps fp32 copies of the fp16 weights, with a scaled loss."""

    def __init__(
        self,
        init_optimizer: Any,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: dict[str, float] | None = None,
        verbose: bool = True,
    ) -> None:
        options = dynamic_loss_args or {}
        self.optimizer, self.dynamic_loss_scale, self.overflow = init_optimizer, dynamic_loss_scale, False
        self.loss_scale = options.get("init_scale", 2.0**16) if dynamic_loss_scale else static_loss_scale
        self._factor, self._window, self._good_steps = (
            options.get("scale_factor", 2.0),
            options.get("scale_window", 1000),
            0,
        )
        self._groups: list[list[tuple[Tensor, Tensor]]] = []  # the model's weights, each with its master
        for group in init_optimizer.param_groups:
            pairs = [(w, nn.Parameter(w.detach().float()) if w.dtype == torch.float16 else w) for w in group["params"]]
            group["params"] = [master for _, master in pairs]
            self._groups.append(pairs)
        self._pairs = [pair for group in self._groups for pair in group]
        self._is_scaled = any(weight is not master for weight, master in self._pairs)

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer":
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    @property
    def cur_scale(self) -> float:
        return self.loss_scale

    def zero_grad(self, set_grads_to_None: bool = True) -> None:
        for weight, master in self._pairs:
            weight.grad = master.grad = None

    def backward(self, loss: Tensor, update_master_grads: bool = True, retain_graph: bool = False) -> None:
        scale = self.loss_scale if self._is_scaled else 1.0
        for weight, master in self._pairs if scale != 1 else ():
            if weight is master and weight.grad is not None:
                weight.grad.mul_(scale)
        scaled_backward.backward(loss.float() * scale, retain_graph=retain_graph)
        for weight, master in self._pairs if scale != 1 else ():
            if weight is master and weight.grad is not None:
                weight.grad.div_(scale)
        if update_master_grads:
            self.update_master_grads()

    def update_master_grads(self) -> None:
        for weight, master in self._pairs:
            if weight is not master and weight.grad is not None:
                master.grad = weight.grad.float() / self.loss_scale
        finite = [master.grad.isfinite().all() for _, master in self._pairs if master.grad is not None]
        self.overflow = self._is_scaled and bool(finite) and not torch.stack(finite).all().item()

    def clip_master_grads(self, max_norm: float, norm_type: float = 2) -> Any:
        masters = [master for _, master in self._pairs]
        return -1 if self.overflow else nn.utils.clip_grad_norm_(masters, max_norm, norm_type)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        self._good_steps = 0 if self.overflow else self._good_steps + 1
        if self.dynamic_loss_scale and self._good_steps % self._window == 0:
            self.loss_scale = max(1.0, self.loss_scale * self._factor ** (-1 if self.overflow else 1))
        if not self.overflow:
            self.optimizer.step()
            self._copy_to_model()
        return loss

    def _copy_to_model(self) -> None:
        for weight, master in self._pairs:
            if weight is not master:
                weight.data.copy_(master.data)

    def _masters(self) -> list[list[Tensor]]:
        return [[master for weight, master in group if weight is not master] for group in self._groups]

    def state_dict(self) -> dict[str, Any]:
        state = {"optimizer_state_dict": self.optimizer.state_dict(), "fp32_from_fp16": self._masters()}
        return state | {"cur_scale": self.loss_scale, "dynamic_loss_scale": self.dynamic_loss_scale}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict["optimizer_state_dict"])
        self.loss_scale = state_dict.get("cur_scale", self.loss_scale)
        for masters, saved in zip(self._masters(), state_dict["fp32_from_fp16"], strict=True):
            for master, values in zip(masters, saved, strict=True):
                master.data.copy_(values.data)


class tofp16(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return input.half()


def BN_convert_float(module: nn.Module) -> nn.Module:
    for part in module.modules():
        if is_batch_norm(part) and getattr(part, "affine", False):
            part.float()
    return module


def network_to_half(network: nn.Module) -> nn.Module:
    return nn.Sequential(tofp16(), BN_convert_float(network.half()))


def prep_param_lists(model: nn.Module) -> tuple[list[Tensor], list[Tensor]]:
    weights: list[Tensor] = [weight for weight in model.parameters() if weight.requires_grad]
    return weights, [weight.detach().clone().float().requires_grad_() for weight in weights]


def model_grads_to_master_grads(model_params: Iterable[Tensor], master_params: Iterable[Tensor]) -> None:
    for weight, master in zip(model_params, master_params, strict=True):
        master.grad = None if weight.grad is None else weight.grad.detach().to(torch.float32, copy=True)


def master_params_to_model_params(model_params: Iterable[Tensor], master_params: Iterable[Tensor]) -> None:
    for weight, master in zip(model_params, master_params, strict=True):
        weight.data.copy_(master.data)


def to_python_float(value: Any) -> float:
    return value.item() if hasattr(value, "item") else value[0]
