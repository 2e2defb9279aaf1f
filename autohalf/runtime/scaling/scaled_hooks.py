"""Keeps the loss scale out of sight of the script's hooks and retained gradients."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..core import activity, torch_private
from ..core.tensors import map_nested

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


def wrap_module_hooks(model: nn.Module) -> None:
    """Before a pass, which takes its backward hooks along. K-FAC and Grad-CAM read gradients through them."""
    for hooks in (hooks for part in model.modules() for hooks in torch_private.backward_hooks(part)):
        for key, hook in hooks.items():
            if not hasattr(hook, "sees_true_gradients"):
                hooks[key] = _TrueSizedModuleHook(hook)


class _TrueSizedModuleHook:
    """A class, so that a model with hooks can still be copied and pickled."""

    sees_true_gradients = True

    def __init__(self, hook: Callable[..., Any]) -> None:
        self.hook = hook

    def __call__(self, module: nn.Module, *gradients: tuple) -> Any:
        if (scale := current_scale) is None:
            return self.hook(module, *gradients)
        replaced = self.hook(module, *map_nested(lambda gradient: gradient.float() / scale, gradients))
        pairs = zip(replaced or (), gradients[0], strict=False)
        return replaced and tuple(new if new is None else (new * scale).to(old.dtype) for new, old in pairs)
