"""Whatever leaves a model is fp32 again: its result, what it stores on itself, and what hooks receive."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.utils.hooks import RemovableHandle

from ..core import torch_private
from ..core.autograd_graph import MODELS, UPCAST, is_upcast
from ..core.owned import ByObject
from ..core.state import runtime
from ..core.tensors import map_nested
from ..core.thread_state import thread
from ..scaling import scaled_hooks
from .layouts import row_major
from .policy import Policy


class Own16BitAttributes(ByObject[set[str]]):
    """For each module whose attributes are watched, those that the script itself keeps in 16 bits."""


def upcast_result(result: Any, policy: Policy) -> Any:
    def upcast(tensor: Tensor) -> Tensor:
        if isinstance(tensor, nn.Parameter):
            return tensor
        if policy.recipe.channels_last and tensor.layout == torch.strided:
            tensor = row_major(tensor)
        if tensor.dtype != policy.low:
            return tensor
        wide = tensor.float()
        if wide.grad_fn is not None:
            wide.grad_fn.metadata.update({UPCAST: True, MODELS: [policy.model]})  # type: ignore[attr-defined]
            is_the_scripts = thread.stand_ins is None and not thread.in_trial_run
            if policy.low == torch.float16 and is_the_scripts:
                wide.grad_fn.register_prehook(scaled_hooks.note_if_unscaled)
        return wide

    return map_nested(upcast, result)


def original_edge(tensor: Any) -> Any:
    """The model computed on with the 16-bit tensor, so a gradient with respect to its copy is taken there."""
    node = tensor.grad_fn if isinstance(tensor, Tensor) else None
    if node is None or not is_upcast(node):
        return tensor
    source, index = node.next_functions[0]
    return GradientEdge(source, index)  # type: ignore[arg-type]


def watch_attributes(module: nn.Module) -> None:
    """What is 16-bit before the module first runs, such as a memory bank, is so by the script's choice."""
    watched = runtime.part(Own16BitAttributes)
    if module not in watched:
        with torch_private.unobserved():
            stores = torch_private.attribute_stores(module)
            watched.set(
                module, {n for store, n in stores if isinstance(store[n], Tensor) and store[n].element_size() == 2}
            )


@torch_private.outside_the_compiler
def upcast_attributes(modules: Iterable[nn.Module], policy: Policy) -> None:
    watched = runtime.part(Own16BitAttributes)
    for module in modules:
        exempt = watched.get(module)
        for store, name in () if exempt is None else torch_private.attribute_stores(module):
            if isinstance(value := store[name], (Tensor, list, tuple, dict)) and name not in (exempt or ()):
                store[name] = upcast_result(value, policy)


def upcast_for_hooks(module: nn.Module, policy: Policy) -> RemovableHandle:
    return module.register_forward_hook(lambda module, args, result: upcast_result(result, policy), prepend=True)
