"""Whatever leaves a model is fp32 again: its result, what it stores on itself, and what hooks receive."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import RemovableHandle

from ..core import torch_private
from ..core.autograd_graph import MODELS, UPCAST
from ..core.owned import ByObject
from ..core.patches import Patch
from ..core.state import runtime
from ..core.tensors import map_nested
from ..core.thread_state import thread
from ..scaling import scaled_hooks
from .layouts import row_major
from .policy import Policy


class Own16BitAttributes(ByObject[set[str]]):
    """For each module whose attributes are watched, those that the script itself keeps in 16 bits."""


def upcast_result(result: Any, policy: Policy, *, is_alone: bool = True) -> Any:
    """Unless a tensor `is_alone`, the model may have computed its other results from it."""

    def upcast(given: Tensor) -> Tensor:
        nonlocal is_alone
        if isinstance(given, nn.Parameter):
            return given
        tensor = row_major(given) if policy.recipe.channels_last and given.layout == torch.strided else given
        if tensor.dtype == policy.low and (tensor := tensor.float()).grad_fn is not None:
            tensor.grad_fn.metadata.update({UPCAST: get_gradient_edge(given), MODELS: [policy.model]})  # type: ignore[attr-defined]
            if policy.low == torch.float16 and thread.stand_ins is None and not thread.in_trial_run:
                tensor.grad_fn.register_prehook(scaled_hooks.note_if_unscaled)
        if tensor.requires_grad:
            if not is_alone:
                runtime.patches.install(Patch.GRADIENT_HOOKS, scaled_hooks.install)
            is_alone = False
        return tensor

    return map_nested(upcast, result)


def upcast_additions(holders: Any, given: Iterable[Tensor], policy: Policy) -> None:
    """What a forward has put into the lists and dicts that it was given."""
    known = set(map(id, given))
    map_nested(lambda t: t if id(t) in known else upcast_result(t, policy, is_alone=False), holders)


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
                store[name] = upcast_result(value, policy, is_alone=False)


def upcast_for_hooks(module: nn.Module, policy: Policy) -> RemovableHandle:
    return module.register_forward_hook(lambda module, args, result: upcast_result(result, policy), prepend=True)
