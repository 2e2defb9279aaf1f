"""O3: a weight gets a lasting bf16 copy, which the model reads and Adam's kernel writes beside the fp32 master weight.

The Parameter itself stays the master weight, so whatever reads it, by any route, finds its exact values. A write to it
makes the copy stale, and the next pass casts it anew.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..core import activity, torch_private
from ..core.patches import Patch, Patcher
from ..core.state import WeightState, runtime
from ..core.thread_state import thread
from . import grad_store, persistent_alloc


def give_copy(weight: Tensor) -> None:
    runtime.patches.install(Patch.DATA_WRITES, _watch_data)
    state = runtime.weight(weight)
    state.copy, state.copy_source = persistent_alloc.empty_like(weight, torch.bfloat16), None
    state.is_exposed = torch_private.is_aliased(weight)
    activity.count(activity.Event.BF16_WEIGHT)


def copy_of(weight: Tensor, state: WeightState) -> Tensor | None:
    """None also if the script has since moved the weight or given it another shape. It may be stale."""
    copy = state.copy
    if copy is not None and state.copy_source is None and _layout(copy) != _layout(weight):
        copy = state.copy = None
    return copy


def copies_of(weights: list[Tensor], states: list[WeightState]) -> list[Tensor | None]:
    """`copy_of` each."""
    in_doubt = [state for state in states if state.copy_source is None and state.copy is not None]
    return list(map(copy_of, weights, states)) if in_doubt else [state.copy for state in states]


def _layout(tensor: Tensor) -> tuple:
    return tensor.shape, tensor.stride(), tensor.device, tensor.dtype in (torch.float32, torch.bfloat16)


def refresh(weights: list[Tensor], states: list[WeightState]) -> None:
    """Make the copies of these weights current. Call with torch functions unobserved."""
    stale = [
        (weight, state)
        for weight, state, source in zip(weights, states, _sources(weights), strict=True)
        if state.copy_source != source or state.is_exposed
    ]
    for weight, state in stale:
        state.copy_source = None
        copy_of(weight, state)
    stale = [(weight, state) for weight, state in stale if state.copy is not None]
    if stale:
        with torch.no_grad():
            # An earlier pass may still need a copy for its backward, and would read the weight's new values too.
            targets = [torch_private.without_version(state.copy) for _, state in stale]  # type: ignore[arg-type]
            torch_private.copy_(targets, [weight for weight, _ in stale])
        for weight, state in stale:
            state.is_exposed = state.is_exposed and torch_private.is_aliased(weight)
        mark_current([weight for weight, _ in stale], [state for _, state in stale])


def mark_current(weights: list[Tensor], states: list[WeightState], addresses: list[int] | None = None) -> None:
    """`addresses` are the weights', if the caller has just checked them."""
    # A capture runs nothing, an audit takes its writes back, and on a CPU NumPy can write without a trace.
    if weights and weights[0].is_cuda and thread.in_own_call:
        for state, source in zip(states, _sources(weights, addresses), strict=True):
            state.copy_source = source
    else:
        mark_stale(states)


def mark_stale(states: list[WeightState]) -> None:
    for state in states:
        state.copy_source = None


def _sources(weights: list[Tensor], addresses: list[int] | None = None) -> "zip[tuple[int, int]]":
    return zip(torch_private.versions_of_weights(weights), addresses or map(Tensor.data_ptr, weights), strict=True)


def _expose(tensor: Tensor) -> None:
    """A write through `.data` leaves no trace, so the copy is distrusted until no other tensor shares the memory."""
    if torch.compiler.is_compiling() or type(tensor) not in (Tensor, nn.Parameter):
        return
    if (own := runtime.weights.get(tensor)) is not None:
        own.is_exposed, own.copy_source = True, None
        return
    with torch_private.unobserved():
        if tensor.dtype != torch.float32 or tensor.layout != torch.strided or torch_private.in_function_transform():
            return
        if tensor.grad_fn is not None and torch_private.base_of(tensor).grad_fn is not None:
            return  # an activation
        if torch_private.is_aliased(tensor):  # it may be an entry of a state_dict, or a row of a weight
            for state in runtime.weights.values():
                state.is_exposed = True


def _watch_data(patcher: Patcher) -> None:
    native: Any = Tensor.data

    def get(tensor: Tensor) -> Tensor:
        _expose(tensor)
        return native.__get__(tensor)

    def assign(tensor: Tensor, value: Tensor) -> None:
        native.__set__(tensor, value)
        _expose(tensor)
        if isinstance(value, Tensor):
            _expose(value)

    patcher.replace(Tensor, "data", property(get, assign))
    patcher.hook(register_optimizer_step_pre_hook(_before_step))


@torch_private.outside_the_compiler
def _before_step(optimizer: torch.optim.Optimizer, args: tuple, kwargs: dict) -> None:
    """torch's fused kernels leave no trace either. The store does the same for the gradients that it hands out."""
    with torch_private.unobserved():
        mark_stale(runtime.weight_states(grad_store.having_own_grad(grad_store.parameters_of(optimizer))))
