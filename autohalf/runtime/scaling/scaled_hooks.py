"""Keeps the loss scale out of sight of the script's hooks and retained gradients."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..core import torch_private
from ..core.patches import Patcher
from ..core.refusals import FastPath, refuse
from ..core.state import runtime
from ..core.tensors import map_nested
from ..core.thread_state import thread


class Retained(WeakIdKeyDictionary):
    """The intermediate tensors whose `.grad` the script asked for, each with its thread."""


def note_if_unscaled(gradients: Any) -> None:
    if thread.loss_scale is None:
        cause = "it was not converted, and runs through an fp16 model without loss scaling, so small gradients are lost"
        refuse(FastPath.LOSS_SCALING, "a backward call", cause, "Write it as autohalf.backward(loss), or use bf16.")


def _true_sized(hook: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    @functools.wraps(hook)
    def call(gradient: Tensor) -> Any:
        scale = thread.loss_scale
        if scale is None or gradient is None:
            return hook(gradient)
        true = gradient.to(torch.promote_types(gradient.dtype, torch.float32)) / scale
        replaced = hook(true)
        return ((true if replaced is None else replaced) * scale).to(gradient.dtype)

    call.sees_true_gradients = True  # type: ignore[attr-defined]
    return call


def install(patcher: Patcher) -> None:
    register_hook, retain_grad = Tensor.register_hook, Tensor.retain_grad

    @functools.wraps(register_hook)
    def register_true_sized(self: Tensor, hook: Callable[[Tensor], Any]) -> Any:
        return register_hook(self, hook if hasattr(hook, "sees_true_gradients") else _true_sized(hook))

    @functools.wraps(retain_grad)
    def retain_true_sized(self: Tensor) -> None:
        runtime.part(Retained)[self] = threading.get_ident()
        retain_grad(self)

    patcher.replace(Tensor, "register_hook", register_true_sized)
    patcher.replace(Tensor, "retain_grad", retain_true_sized)


def retained_tensors() -> list[Tensor]:
    found = list(runtime.part(Retained).items())
    return [tensor for tensor, owner in found if owner == threading.get_ident() and not tensor.is_leaf]


def wrap_existing(leaves: list[Tensor]) -> None:
    """Hooks on parameters are usually registered before the first fp16 pass."""
    for leaf in leaves:
        hooks = torch_private.tensor_hooks(leaf)
        for key, hook in hooks.items():
            if not hasattr(hook, "sees_true_gradients"):
                hooks[key] = _true_sized(hook)


@contextlib.contextmanager
def unscaling_module_hooks(model: nn.Module) -> Iterator[None]:
    """Around a pass, which takes its backward hooks along. K-FAC and Grad-CAM read gradients through them."""
    tables = [hooks for part in model.modules() for hooks in torch_private.backward_hooks(part) if hooks]
    plain = [(hooks, key, hook) for hooks in tables for key, hook in hooks.items()]
    plain = [entry for entry in plain if not hasattr(entry[2], "sees_true_gradients")]
    try:
        for hooks, key, hook in plain:
            hooks[key] = _TrueSizedModuleHook(hook)
        yield
    finally:
        for hooks, key, hook in plain:
            if key in hooks:
                hooks[key] = hook


class _TrueSizedModuleHook:
    """Models that earlier releases pickled name this class."""

    sees_true_gradients = True

    def __init__(self, hook: Callable[..., Any]) -> None:
        self.hook = hook

    def __call__(self, module: nn.Module, *gradients: tuple) -> Any:
        if (scale := thread.loss_scale) is None:
            return self.hook(module, *gradients)
        replaced = self.hook(module, *map_nested(lambda gradient: gradient.float() / scale, gradients))
        pairs = zip(replaced or (), gradients[0], strict=False)
        return replaced and tuple(new if new is None else (new * scale).to(old.dtype) for new, old in pairs)
