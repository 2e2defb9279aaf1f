"""The 16-bit forms of the weights, for one forward pass. A group of them costs one launch and one autograd node."""

from typing import Any

import torch
from torch import Tensor, nn

from ..core import torch_private
from . import bf16_weights
from .bf16_weights import StoredParameter
from .grad_store import take_grads


class WeightCopies:
    def __init__(self, low: torch.dtype, groups: dict[int, list[Tensor]] | None = None) -> None:
        self._low, self._groups = low, groups or {}
        # Holding the weight keeps its id from being reused.
        self._made: dict[int, tuple[Tensor, Tensor, int, bool]] = {}

    def of(self, weight: Tensor) -> Tensor:
        """`weight` is a Parameter. Only an fp32 one is narrowed."""
        made = self._made.get(id(weight))
        if made is not None and made[2] == _stamp(weight) and made[3] == torch.is_grad_enabled():
            return made[1]
        with torch_private.unobserved():
            if weight.dtype != torch.float32:
                return weight
            if torch_private.in_function_transform():
                return bf16_weights.restore(weight).to(self._low)
            with_gradients = torch.is_grad_enabled()
            for member, copy in self._narrow(weight):
                self._made[id(member)] = member, copy, _stamp(member), with_gradients
        return self._made[id(weight)][1]

    def forget(self) -> None:
        """For when weights may have changed without a trace."""
        self._made.clear()

    def _narrow(self, weight: Tensor) -> list[tuple[Tensor, Tensor]]:
        if not (weight.requires_grad and torch.is_grad_enabled()):
            stored = type(weight) is StoredParameter
            return [(weight, bf16_weights.halves[id(weight)].high if stored else weight.to(self._low))]
        if not _can_share_a_node(weight, weight):
            return [(weight, weight.to(self._low))]
        group = self._groups.get(id(weight), [weight])
        members = [member for member in group if _can_share_a_node(member, weight)]
        for member in group:
            self._groups.pop(id(member), None)
        if len(members) == 1 and type(weight) is not StoredParameter:
            return [(weight, weight.to(self._low))]
        return list(zip(members, _Narrowed.apply(self._low, *members), strict=True))


def _stamp(weight: Tensor) -> int:
    return -1 if type(weight) is StoredParameter else torch_private.version_of(weight)


def _can_share_a_node(member: Tensor, weight: Tensor) -> bool:
    """A member that this pass does not use gets None for a gradient, which a hook would not expect."""
    if not member.requires_grad or member.device != weight.device:
        return False
    if type(member) is StoredParameter:
        return True
    plain = type(member) is nn.Parameter and member.dtype == torch.float32 and member.layout == torch.strided
    return plain and not torch_private.has_gradient_hooks(member)


class _Narrowed(torch.autograd.Function):
    repeatable = True  # its backward may run any number of times

    @staticmethod
    def forward(ctx: Any, low: torch.dtype, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.weights = weights
        cast = iter(torch_private.cast_all([w for w in weights if type(w) is not StoredParameter], low))
        return tuple(
            bf16_weights.halves[id(w)].high.detach() if type(w) is StoredParameter else next(cast) for w in weights
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        keeps = not torch.is_grad_enabled() and torch_private.accumulates_all_grads()
        rest = take_grads(ctx.weights, [None if grad is None else grad.contiguous() for grad in grads], keeps=keeps)
        if torch.is_grad_enabled():
            return None, *(None if grad is None else grad.float() for grad in rest)
        return None, *as_fresh_fp32(rest)


def as_fresh_fp32(grads: list[Tensor | None]) -> list[Tensor | None]:
    fresh = iter(torch_private.cast_all([grad for grad in grads if grad is not None], torch.float32))
    return [None if grad is None else next(fresh) for grad in grads]
