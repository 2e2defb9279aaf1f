"""The one home of the weights' gradients. Replay, clipping, unscaling, Adam and all-reduce reach them only here.

A gradient stays in the buffer where the backward pass left it: in bf16 at O3, and at a static address under CUDA
graphs. Clipping and unscaling only note their factor, which Adam's kernel applies as it reads. When the script looks at
`.grad`, the gradient is materialised: it becomes an fp32 tensor of its own, as in the original.

In fp16, gradients may lie there before the host knows whether they have overflowed. That check is settled before any of
them is materialised.
"""

import functools
import itertools
import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..core import torch_private
from ..core.origins import Origin, origin_of_namespace
from ..core.patches import Patch, Patcher
from ..core.state import WeightState, runtime
from ..core.tensors import is_shard
from ..core.thread_state import thread
from .open_check import OpenCheck

_NATIVE: Any = Tensor.grad
_materialised: Callable[[Tensor], Tensor | None] = _NATIVE.__get__
_lock = threading.RLock()  # a thread that logs may look at gradients while the training thread hands them over
_IN_PLACE = operator.attrgetter("grad")


class _Unchecked:
    check: OpenCheck | None = None  # each backward pass in fp16 settles the one before


class _Listener:
    before_use: Callable[[], None] | None = None


def call_before_use(listener: Callable[[], None] | None) -> None:
    """Before any gradient is read, replaced or dropped."""
    runtime.patches.install(Patch.LAZY_GRADIENTS, _intercept_grad)
    runtime.part(_Listener).before_use = listener


def _announce_use() -> None:
    if runtime.ranks.size and (listener := runtime.part(_Listener).before_use) is not None:
        listener()


class Gradients:
    """Those of some parameters, wherever they lie. Parameters without one are left out."""

    def __init__(self, params: list[Tensor]) -> None:
        _announce_use()
        with _lock, torch_private.unobserved():
            states = runtime.weight_states(params)
            found = _wherever_they_lie(params, states)
            self.places = [place for place, grad in enumerate(found) if grad is not None]  # in `params`
            self.params, self.states, self.tensors = self._picked(params), self._picked(states), self._picked(found)
            # What each tensor has yet to be multiplied by.
            self.factors: list[Tensor | None] = [state.grad_factor for state in self.states]

    def _picked(self, among: list[Any]) -> list[Any]:
        return among[:] if len(among) == len(self.places) else list(map(among.__getitem__, self.places))

    def weakly(self) -> Callable[[], list[Tensor]]:
        """Gives those of the parameters that are still alive."""
        references = [state.weight for state in self.states]
        return lambda: [weight for reference in references if (weight := reference()) is not None]

    @torch.no_grad()
    def scale_(self, factor: Tensor) -> None:
        with _lock:
            fresh = [state for state in self.states if state.grad is not None and state.grad_factor is None]
            if len(fresh) == len(self.states):
                for state in fresh:
                    state.grad_factor = factor
                self.factors[:] = [factor] * len(fresh)
                return
            own = [_materialised(p) for p, s in zip(self.params, self.states, strict=True) if s.grad is None]
            torch_private.multiply_([grad for grad in own if grad is not None], factor)
            distinct = dict(zip(map(id, self.factors), self.factors, strict=True))
            products = {key: factor if earlier is None else earlier * factor for key, earlier in distinct.items()}
            for at, state in enumerate(self.states):
                if state.grad is not None:
                    state.grad_factor = self.factors[at] = products[id(self.factors[at])]


def _wherever_they_lie(params: list[Tensor], states: list[WeightState]) -> list[Tensor | None]:
    own = list(map(_materialised, params))
    if not any(_are_there(own)):
        return [state.grad for state in states]
    if doubled := [s for s, grad in zip(states, own, strict=True) if grad is not None and s.grad is not None]:
        _materialise(doubled)
        own = list(map(_materialised, params))
    return [state.grad if grad is None else grad for state, grad in zip(states, own, strict=True)]


def in_fp32(params: Sequence[Tensor], *, own_memory: bool = True) -> Gradients:
    """True values that may be changed in place. Without `own_memory`, an fp32 static buffer will do."""
    with _lock:
        states = [state for state in runtime.weight_states(list(params)) if state.grad is not None]
        usable = not own_memory and all(s.grad_factor is None and s.grad.dtype == torch.float32 for s in states)  # type: ignore[union-attr]
        _materialise([] if usable else states)
        return Gradients(list(params))


def accumulate(weights: list[Tensor], states: list[WeightState], grads: list[Tensor]) -> None:
    """Add gradients, each laid out like its weight. Whoever reuses their memory calls `release` first."""
    runtime.patches.install(Patch.LAZY_GRADIENTS, _intercept_grad)
    with _lock, torch_private.unobserved():
        settle(states)
        release(states)
        sums: list[Any] = []
        for weight, state, grad, earlier in zip(weights, states, grads, map(_materialised, weights), strict=True):
            if state.grad is not None:  # the weight is listed twice
                _materialise([state])
                earlier = _materialised(weight)
            state.grad, state.delivered_with = grad, states
            if earlier is not None:
                sums.append(state)
        _materialise(sums)  # a sum over several backward passes is kept in fp32


def release(states: Iterable[WeightState]) -> None:
    """Move these gradients out of the buffers in which they were left."""
    with _lock:
        _materialise([state for state in states if state.grad is not None])


def leave_unchecked(weights: list[Tensor], factor: Tensor, check_of: Callable[[Gradients], OpenCheck | None]) -> bool:
    """Note the factor that unscales fresh gradients. False if some are not in place, or `check_of` declines."""
    with _lock:
        gradients = Gradients(weights)
        if not gradients.states or not all(_are_there(map(_IN_PLACE, gradients.states))):
            return False
        if (check := check_of(gradients)) is None:
            return False
        for state in gradients.states:
            state.grad_factor = factor
        runtime.part(_Unchecked).check = check
        return True


def open_check(states: Iterable[WeightState]) -> OpenCheck | None:
    """The one that some of these gradients wait for."""
    check = runtime.part(_Unchecked).check
    if check is None or not check.is_about(state for state in states if state.grad is not None):
        return None
    return check


def settle(states: Iterable[WeightState] | None = None, *, only: OpenCheck | None = None) -> None:
    """Wait for the open check. With `states`, only if it is about some of them."""
    with _lock:
        unchecked = runtime.part(_Unchecked)
        if (check := unchecked.check) is None or only not in (None, check):
            return
        if states is None or check.is_about(states):
            unchecked.check = None
            with torch_private.unobserved():
                check.settle()


def has_any(params: list[Tensor], states: list[WeightState]) -> bool:
    with torch_private.unobserved():
        return any_in_place(states) or any(_are_there(map(_materialised, params)))


def _are_there(grads: Iterable[Tensor | None]) -> Iterable[bool]:
    return map(operator.is_not, grads, itertools.repeat(None))


def having_own_grad(params: list[Tensor]) -> list[Tensor]:
    return list(itertools.compress(params, _are_there(map(_materialised, params))))


def any_in_place(states: Iterable[WeightState]) -> bool:
    return any(_are_there(map(_IN_PLACE, states)))


def assign(weight: Tensor, grad: Tensor | None) -> None:
    _announce_use()
    with _lock:
        if (state := runtime.weights.get(weight)) is not None:
            state.grad = state.grad_factor = None
        _NATIVE.__set__(weight, grad)


def zero(params: list[Tensor]) -> None:
    _announce_use()
    with _lock, torch_private.unobserved():
        for state in filter(None, map(runtime.weights.by_id.get, map(id, params))):
            state.grad = state.grad_factor = None
        for param in having_own_grad(params):
            _NATIVE.__set__(param, None)


def _materialise(states: list[WeightState]) -> None:
    if not states:
        return
    settle(states)  # which materialises them itself, if they have overflowed
    states = [state for state in dict.fromkeys(states) if state.grad is not None]
    pairs: list[Any] = [(weight, state) for state in states if (weight := state.weight()) is not None]
    if not pairs:
        return
    with torch_private.unobserved(), torch.inference_mode(False), torch.no_grad():
        fresh = torch_private.cast_all([state.grad for _, state in pairs], torch.float32)
        by_factor: dict[Any, list[Tensor]] = {}
        for (_, state), grad in zip(pairs, fresh, strict=True):
            by_factor.setdefault(state.grad_factor, []).append(grad)
        for factor, grads in by_factor.items():
            torch_private.multiply_([] if factor is None else grads, factor)
        targets, terms = [], []
        for (weight, state), grad in zip(pairs, fresh, strict=True):
            # Whoever reads a gradient may go on to update the weight, in a kernel that leaves no trace.
            state.grad = state.grad_factor = state.copy_source = None
            if (earlier := _materialised(weight)) is None:
                _NATIVE.__set__(weight, grad.to(weight.device, weight.dtype))
            elif earlier.is_sparse or earlier.requires_grad:
                _NATIVE.__set__(weight, grad + earlier)
            else:
                targets.append(earlier)
                terms.append(grad)
        torch_private.add_(targets, terms)


def _intercept_grad(patcher: Patcher) -> None:
    states = runtime.weights

    def look(weight: Tensor) -> Tensor | None:
        _announce_use()
        state = states.by_id.get(id(weight))
        if state is not None and state.grad is not None:
            release([state, *state.delivered_with])  # one launch, as the script is likely to look at all
        return _materialised(weight)

    for name in torch_private.GRADIENT_ATTRIBUTES:
        patcher.replace(nn.Parameter, name, property(look, assign, lambda weight: assign(weight, None)))
    patcher.on_removal(lambda: release(states.values()))
    _intercept_zeroing(patcher, nn.Module, lambda module: torch_private.listed(module.parameters()))
    _intercept_zeroing(patcher, Optimizer, parameters_of)


def _intercept_zeroing(patcher: Patcher, owner: Any, params_of: Callable[[Any], list[Tensor]]) -> None:
    """`zero_grad` looks at each gradient before it drops it, which would materialise them all for nothing."""
    plain = owner.zero_grad
    has_other_patch = origin_of_namespace(plain.__globals__) is not Origin.TORCH

    @functools.wraps(plain)
    def zero_grad(self: Any, set_to_none: bool = True) -> Any:
        if not set_to_none or torch.compiler.is_compiling() or thread.watcher is not None:
            return plain(self, set_to_none)
        zero(params_of(self))
        return plain(self, set_to_none) if has_other_patch else None

    patcher.replace(owner, "zero_grad", zero_grad)


def has_shards(params: list[Tensor]) -> bool:
    """Under --fsdp."""
    if any(state and state.is_replaced for state in map(runtime.weights.get, params)):
        raise RuntimeError("autohalf: these weights have been replaced by their shards; keep them in a list or a dict")
    return any(map(is_shard, params))


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return list(itertools.chain.from_iterable([group["params"] for group in optimizer.param_groups]))
