"""Keeps the loss scale out of sight of the script's hooks and retained gradients."""

import contextlib
import functools
import inspect
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..core import torch_private
from ..core.autograd_graph import original_edge
from ..core.library_kernels import runs_in_16_bits
from ..core.origins import Origin, origin_of_class
from ..core.patches import Patcher
from ..core.refusals import FastPath, refuse
from ..core.state import runtime
from ..core.tensors import map_nested
from ..core.thread_state import thread

_RETAINED = "autohalf retained"  # a key in the metadata of a node


class Retained(WeakIdKeyDictionary):
    """The intermediate tensors whose `.grad` the script asked for, each with its thread."""


class OwnScaler:
    has_scaled_a_loss = False


def note_if_unscaled(gradients: Any) -> None:
    if thread.loss_scale is None and not runtime.part(OwnScaler).has_scaled_a_loss:
        cause = "it was not converted, and runs through an fp16 model without loss scaling, so small gradients are lost"
        refuse(FastPath.LOSS_SCALING, "a backward call", cause, "Write it as autohalf.backward(loss), or use bf16.")


def _true_sized(hook: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    @functools.wraps(hook)
    def call(gradient: Tensor) -> Any:
        scale = thread.loss_scale
        if thread.is_calibrating:
            return None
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
        hook = hook if hasattr(hook, "sees_true_gradients") else _true_sized(hook)
        if torch.compiler.is_compiling() or (edge := original_edge(self)) is self:
            return register_hook(self, hook)
        return edge.node.register_prehook(functools.partial(_at_the_source, hook, edge.output_nr))

    @functools.wraps(retain_grad)
    def retain_true_sized(self: Tensor) -> None:
        runtime.part(Retained)[self] = threading.get_ident()
        if (edge := original_edge(self)) is self:
            retain_grad(self)
        elif _RETAINED not in self.grad_fn.metadata:  # type: ignore[union-attr,operator]
            keep = functools.partial(_at_the_source, functools.partial(_retain, weakref.ref(self)), edge.output_nr)
            self.grad_fn.metadata[_RETAINED] = edge.node.register_prehook(keep)  # type: ignore[union-attr,index]

    patcher.replace(Tensor, "register_hook", register_true_sized)
    patcher.replace(Tensor, "retain_grad", retain_true_sized)


def _at_the_source(hook: Callable[[Tensor], Any], place: int, gradients: tuple) -> tuple | None:
    """A model's fp32 result is a copy, which lacks the gradient that comes through the model's other results."""
    if gradients[place] is None:
        return None
    replaced = hook(wide := gradients[place].float().contiguous())
    return (
        *gradients[:place],
        (wide if replaced is None else replaced).to(gradients[place].dtype),
        *gradients[place + 1 :],
    )


def grad_of(tensor: Tensor) -> Tensor | None:
    """Without the warning that a tensor is no leaf."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return tensor.grad


def _retain(reference: "weakref.ref[Tensor]", gradient: Tensor) -> None:
    if (tensor := reference()) is not None:
        earlier = grad_of(tensor)
        tensor.grad = gradient.clone() if earlier is None else earlier + gradient


@contextlib.contextmanager
def unscaling_functions(nodes: Iterable[Any]) -> Iterator[None]:
    """Around a backward pass. A hand-written backward may clip the gradient or add noise to it."""
    with contextlib.ExitStack() as stack:
        for node in nodes:
            function = torch_private.function_of(node)
            # In fp16, true gradients would underflow.
            if function and _sees_true_gradients(function) and not runs_in_16_bits(function, runtime.recipe):
                stack.enter_context(node.register_prehook(lambda gradients: _times(gradients, -1)))
                stack.enter_context(node.register_hook(lambda gradients, _: _times(gradients, 1)))
        yield


@functools.cache
def _sees_true_gradients(function: Any) -> bool:
    """Not one that runs a backward pass itself, whose weights have to get scaled gradients like all others."""
    code = getattr(inspect.unwrap(function.backward), "__code__", None)
    if code is None or origin_of_class(function) not in (Origin.USER, Origin.LIBRARY):
        return False
    differentiates = "grad" in code.co_names and ("autograd" in code.co_names or "nn" not in code.co_names)
    return not differentiates and not any("backward" in name or name == "enable_grad" for name in code.co_names)


def _times(gradients: tuple, power: int) -> tuple | None:
    if (scale := thread.loss_scale) is None:
        return None
    return tuple(gradient if gradient is None else gradient * scale**power for gradient in gradients)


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
        if thread.is_calibrating:
            return None
        if (scale := thread.loss_scale) is None:
            return self.hook(module, *gradients)
        replaced = self.hook(module, *map_nested(lambda gradient: gradient.float() / scale, gradients))
        pairs = zip(replaced or (), gradients[0], strict=False)
        return replaced and tuple(new if new is None else (new * scale).to(old.dtype) for new, old in pairs)
