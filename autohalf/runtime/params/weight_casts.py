"""The 16-bit forms of the weights, for one forward pass. A group of them costs one launch and one autograd node."""

from typing import Any

import torch
from torch import Tensor, nn

from ..core import torch_private
from ..core.state import runtime
from ..core.thread_state import thread
from . import bf16_weights, grad_store

SHARED_USES = 16


class WeightCasts:
    def __init__(self, low: torch.dtype, groups: dict[int, list[Tensor]] | None = None) -> None:
        self.low, self._groups = low, groups or {}
        # Holding the weight keeps its id from being reused.
        self._made: dict[int, tuple[Tensor, Tensor, int, bool]] = {}
        self._uses: dict[int, int] = {}

    def of(self, weight: Tensor) -> Tensor:
        """`weight` is a Parameter. Only an fp32 one is downcast."""
        made = self._made.get(id(weight))
        with torch_private.unobserved():
            if made is not None and made[2] == torch_private.version_of(weight) and made[3] == torch.is_grad_enabled():
                return self._shared(weight, made[1])
            if weight.dtype != torch.float32:
                return weight
            if torch_private.in_function_transform():
                return weight.to(self.low)
            with_gradients = torch.is_grad_enabled()
            for member, cast in self._downcast(weight):
                self._made[id(member)] = member, cast, torch_private.version_of(member), with_gradients
        return self._made[id(weight)][1]

    def _shared(self, weight: Tensor, cast: Tensor) -> Tensor:
        """The gradients of one cast's uses are summed in 16 bits, so a weight in a long loop gets a new one in turn."""
        uses = self._uses[id(weight)] = self._uses.get(id(weight), 0) + 1
        if uses % SHARED_USES == 0 and cast.requires_grad:
            cast = weight.to(self.low)
            self._made[id(weight)] = weight, cast, *self._made[id(weight)][2:]
        return cast

    def forget(self) -> None:
        """For when weights may have changed without a trace."""
        self._made.clear()

    def _downcast(self, weight: Tensor) -> list[tuple[Tensor, Tensor]]:
        if thread.stand_ins is not None and (leaf := thread.stand_ins.bf16_leaf(weight)) is not None:
            return [(weight, leaf)]
        if not (weight.requires_grad and torch.is_grad_enabled()):
            (copy,) = self._lasting_copies([weight])
            return [(weight, weight.to(self.low) if copy is None else copy)]
        if not _can_share_a_node(weight, weight):
            return [(weight, weight.to(self.low))]
        group = self._groups.get(id(weight), [weight])
        members = [member for member in group if _can_share_a_node(member, weight)]
        for member in group:
            self._groups.pop(id(member), None)
        copies = self._lasting_copies(members)
        if len(members) == 1 and copies[0] is None:
            return [(weight, weight.to(self.low))]
        return list(zip(members, _Downcast.apply(self.low, copies, *members), strict=True))

    def _lasting_copies(self, weights: list[Tensor]) -> list[Tensor | None]:
        states = runtime.weight_states(weights)
        if self.low != torch.bfloat16 or all(state.copy is None for state in states):
            return [None] * len(weights)
        with thread.having(in_bookkeeping=True):
            bf16_weights.refresh(weights, states)
        return [state.copy for state in states]


def _can_share_a_node(member: Tensor, weight: Tensor) -> bool:
    """A member that this pass does not use gets None for a gradient, which a hook would not expect."""
    if not member.requires_grad or member.device != weight.device:
        return False
    if thread.stand_ins is not None and thread.stand_ins.bf16_leaf(member) is not None:
        return False
    plain = type(member) is nn.Parameter and member.dtype == torch.float32 and member.layout == torch.strided
    return plain and not torch_private.has_gradient_hooks(member)


class _Downcast(torch.autograd.Function):
    repeatable = True  # its backward may run any number of times

    @staticmethod
    def forward(ctx: Any, low: torch.dtype, copies: list[Tensor | None], *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.weights, ctx.has_copy = weights, [copy is not None for copy in copies]
        cast = iter(torch_private.cast_all([w for w, copy in zip(weights, copies, strict=True) if copy is None], low))
        return tuple(next(cast) if copy is None else copy.detach() for copy in copies)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return None, None, *(None if grad is None else grad.float() for grad in grads)
        rest = list(grads)
        if any(ctx.has_copy) and torch_private.accumulates_all_grads() and may_bypass_autograd(ctx.weights):
            places = [at for at, grad in enumerate(grads) if grad is not None and ctx.has_copy[at]]
            weights = [ctx.weights[place] for place in places]
            kept = [rest[place].contiguous() for place in places]  # type: ignore[union-attr]
            grad_store.accumulate(weights, runtime.weight_states(weights), kept)
            rest = [None if has_copy else grad for grad, has_copy in zip(grads, ctx.has_copy, strict=True)]
        return None, None, *as_fresh_fp32(rest)


def may_bypass_autograd(weights: Any) -> bool:
    """Whether autograd would do nothing with these weights' gradients but add them to `.grad`."""
    if torch_private.has_gradient_hooks(*weights):
        return False
    # DistributedDataParallel hangs on the weights' own nodes.
    return runtime.ranks.sums_afterwards or not (
        torch.distributed.is_available() and torch.distributed.is_initialized()
    )


def as_fresh_fp32(grads: list[Tensor | None]) -> list[Tensor | None]:
    fresh = iter(torch_private.cast_all([grad for grad in grads if grad is not None], torch.float32))
    return [None if grad is None else next(fresh) for grad in grads]
