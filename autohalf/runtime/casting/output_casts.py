"""Whatever leaves a model is fp32 again: its result, what it stores on itself, and what hooks receive."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.utils.hooks import RemovableHandle

from ..core import settings, torch_private
from ..core.tensors import map_nested
from ..core.thread_state import thread
from ..scaling import scaled_hooks
from .layouts import row_major

_WIDENED = "autohalf widened"

own_16_bit: dict[int, set[str]] = {}  # by the id of each module that is watched


def widen_result(result: Any, low: torch.dtype) -> Any:
    def widen(tensor: Tensor) -> Tensor:
        if isinstance(tensor, nn.Parameter):
            return tensor
        if settings.recipe and settings.recipe.channels_last and tensor.layout == torch.strided:
            tensor = row_major(tensor)
        if tensor.dtype != low:
            return tensor
        wide = tensor.float()
        if wide.grad_fn is not None:
            wide.grad_fn.metadata[_WIDENED] = True  # type: ignore[index]
            if low == torch.float16 and not thread.substituted:  # a capture's backward pass is not the script's
                wide.grad_fn.register_prehook(scaled_hooks.note_if_unscaled)
        return wide

    return map_nested(widen, result)


def is_widening(node: Any) -> bool:
    """Whether this autograd node is where a model's 16-bit result became fp32."""
    return _WIDENED in node.metadata


def original_edge(tensor: Any) -> Any:
    """The model computed on with the 16-bit tensor, so a gradient with respect to its copy is taken there."""
    node = tensor.grad_fn if isinstance(tensor, Tensor) else None
    if node is None or not is_widening(node):
        return tensor
    source, index = node.next_functions[0]
    return GradientEdge(source, index)  # type: ignore[arg-type]


@torch.compiler.disable
def note_own_16_bit_attributes(module: nn.Module) -> None:
    """What is 16-bit before the module first runs, such as a memory bank, is so by the script's choice."""
    stores = torch_private.attribute_stores(module)
    own_16_bit[id(module)] = {n for store, n in stores if isinstance(store[n], Tensor) and store[n].element_size() == 2}
    weakref.finalize(module, own_16_bit.pop, id(module), None)


@torch.compiler.disable
def widen_attributes(modules: Iterable[nn.Module], low: torch.dtype) -> None:
    for module in modules:
        exempt = own_16_bit.get(id(module))
        for store, name in () if exempt is None else torch_private.attribute_stores(module):
            if isinstance(value := store[name], (Tensor, list, tuple, dict)) and name not in (exempt or ()):
                store[name] = widen_result(value, low)


def widen_for_hooks(module: nn.Module, low: torch.dtype) -> RemovableHandle:
    return module.register_forward_hook(lambda module, args, result: widen_result(result, low), prepend=True)
