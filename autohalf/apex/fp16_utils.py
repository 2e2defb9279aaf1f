"""apex's older interface, for a model that the script itself keeps in fp16."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.core.batch_statistics import is_batch_norm
from ..runtime.entry.backward import backward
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
            group["params"][:] = [master for _, master in pairs]  # in place, as LBFGS holds on to the list
            self._groups.append(pairs)
        self._pairs = [pair for group in self._groups for pair in group]
        self._is_scaled = any(weight is not master for weight, master in self._pairs)
        trained = [[(weight, master) for weight, master in group if weight.requires_grad] for group in self._groups]
        self.fp16_groups = [[weight for weight, master in group if weight is not master] for group in trained]
        self.fp32_from_fp16_groups = [[master for weight, master in group if weight is not master] for group in trained]
        self.fp32_from_fp32_groups = [[master for weight, master in group if weight is master] for group in trained]
        if self._is_scaled and init_optimizer.state:
            self._move_state_to_masters()

    def _move_state_to_masters(self) -> None:
        state = self.optimizer.state
        state.update({master: state.pop(weight) for weight, master in self._pairs if weight in state})
        self.optimizer.load_state_dict(self.optimizer.state_dict())  # which widens it to their dtype

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer":
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    @property
    def cur_scale(self) -> float:
        return self.loss_scale

    def zero_grad(self, set_grads_to_None: bool = False) -> None:
        """With zeros, momentum and decay go on moving a weight that a step does not use."""
        for tensor in {tensor for pair in self._pairs for tensor in pair if tensor.grad is not None}:
            tensor.grad = None if set_grads_to_None else tensor.grad.detach().zero_()  # type: ignore[union-attr]

    def backward(self, loss: Tensor, update_master_grads: bool = True, retain_graph: bool = False) -> None:
        scale = self.loss_scale if self._is_scaled else 1.0
        for weight, master in self._pairs if scale != 1 else ():
            if weight is master and weight.grad is not None:
                weight.grad.mul_(scale)
        backward(loss.float() * scale, retain_graph=retain_graph)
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

    def inspect_master_grad_data(self) -> list[list[Tensor | None]] | None:
        return None if self.overflow else [[master.grad for _, master in group] for group in self._groups]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            loss = self.optimizer.step(functools.partial(self._evaluate, closure))
        elif self._update_scale():
            self.optimizer.step()
        else:
            return None
        self._copy_to_model()
        return loss

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        """The optimizer may call it several times in one step, each time with other masters."""
        self._copy_to_model()
        loss = closure()
        while self.overflow and self.dynamic_loss_scale and self.loss_scale > 1:
            self._update_scale()
            loss = closure()
        if not self._update_scale():
            self.zero_grad(set_grads_to_None=True)  # so that nothing moves
        return loss

    def _update_scale(self) -> bool:
        """Whether the gradients can be used."""
        self._good_steps = 0 if self.overflow else self._good_steps + 1
        if self.dynamic_loss_scale and self._good_steps % self._window == 0:
            self.loss_scale = max(1.0, self.loss_scale * self._factor ** (-1 if self.overflow else 1))
        return not self.overflow

    def _copy_to_model(self) -> None:
        for weight, master in self._pairs:
            if weight is not master:
                weight.data.copy_(master.data)

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer_state_dict": self.optimizer.state_dict(),
            "fp32_from_fp16": self.fp32_from_fp16_groups,
            "cur_scale": self.loss_scale,
            "dynamic_loss_scale": self.dynamic_loss_scale,
            "overflow": self.overflow,
            "first_closure_call_this_step": True,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict["optimizer_state_dict"])
        self.loss_scale = state_dict.get("cur_scale", self.loss_scale)
        groups = zip(self._groups, self.fp32_from_fp16_groups, state_dict["fp32_from_fp16"], strict=True)
        for group, masters, saved in groups:
            if len(saved) != len(masters):  # earlier releases saved the masters of frozen weights too
                masters = [master for weight, master in group if weight is not master]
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


def prep_param_lists(model: nn.Module, flat_master: bool = False) -> tuple[list[Tensor], list[Tensor]]:
    weights: list[Tensor] = [weight for weight in model.parameters() if weight.requires_grad]
    if not flat_master:
        return weights, [weight.detach().clone().float().requires_grad_() for weight in weights]
    master = nn.Parameter(_flattened(weights))
    master.grad = torch.zeros_like(master)
    return weights, [master]


def _flattened(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1).float() for tensor in tensors])


def model_grads_to_master_grads(
    model_params: Iterable[Tensor], master_params: Iterable[Tensor], flat_master: bool = False
) -> None:
    if flat_master:
        (master,) = master_params
        master.grad = _flattened(torch.zeros_like(w) if w.grad is None else w.grad for w in model_params)
        return
    for weight, master in zip(model_params, master_params, strict=True):
        master.grad = None if weight.grad is None else weight.grad.detach().to(torch.float32, copy=True)


def master_params_to_model_params(
    model_params: Iterable[Tensor], master_params: Iterable[Tensor], flat_master: bool = False
) -> None:
    weights, masters = list(model_params), [master.data for master in master_params]
    pieces = masters[0].split([weight.numel() for weight in weights]) if flat_master else masters
    for weight, values in zip(weights, pieces, strict=True):
        weight.data.copy_(values.view_as(weight))


def to_python_float(value: Any) -> float:
    return value.item() if hasattr(value, "item") else value[0]
