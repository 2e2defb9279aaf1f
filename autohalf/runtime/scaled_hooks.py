"""Keeps the loss scale out of sight of the script's tensor hooks and retained gradients."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from . import activity, torch_private

current_scale: float | None = None  # of the backward pass that is running, if the runtime started it
retained = WeakIdKeyDictionary()  # intermediate tensors whose `.grad` the script asked for


def note_if_unscaled(gradients: Any) -> None:
    if current_scale is None:
        activity.note(
            "a backward call that was not converted runs through an fp16 model without loss scaling, so small "
            "gradients are lost. Write it as autohalf.backward(loss), or use bf16"
        )


def _true_sized(hook: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    @functools.wraps(hook)
    def call(gradient: Tensor) -> Any:
        scale = current_scale
        if scale is None or gradient is None:
            return hook(gradient)
        true = gradient.to(torch.promote_types(gradient.dtype, torch.float32)) / scale
        replaced = hook(true)
        return ((true if replaced is None else replaced) * scale).to(gradient.dtype)

    call.sees_true_gradients = True  # type: ignore[attr-defined]
    return call


@functools.cache
def install() -> None:
    register_hook, retain_grad = Tensor.register_hook, Tensor.retain_grad

    @functools.wraps(register_hook)
    def register_true_sized(self: Tensor, hook: Callable[[Tensor], Any]) -> Any:
        return register_hook(self, hook if hasattr(hook, "sees_true_gradients") else _true_sized(hook))

    @functools.wraps(retain_grad)
    def retain_true_sized(self: Tensor) -> None:
        retained[self] = True
        retain_grad(self)

    Tensor.register_hook, Tensor.retain_grad = register_true_sized, retain_true_sized  # type: ignore[method-assign,assignment]


def wrap_existing(leaves: list[Tensor]) -> None:
    """Hooks on parameters are usually registered before the first fp16 pass."""
    for leaf in leaves:
        hooks = torch_private.tensor_hooks(leaf)
        for key, hook in hooks.items():
            if not hasattr(hook, "sees_true_gradients"):
                hooks[key] = _true_sized(hook)
