"""Gets the gradients that a backward graph has computed to the weights.

A replay's autograd node does not have an edge to each weight, which autograd would walk at every step. It has one to a
hub, through which any backward pass or `autograd.grad` reaches them, and one to an anchor. `autohalf.backward` asks
for the anchor alone where it can, and the node then hands the gradients to the store itself.
"""

import contextlib
import itertools
import operator
from typing import Any

import torch
from torch import Tensor

from ..core import torch_private
from ..core.state import WeightState, runtime
from ..params import grad_store, short_way
from ..params.weight_casts import may_bypass_autograd

_IS_TRAINED = operator.attrgetter("requires_grad")

Grads = list[Tensor | None]


class WeightEdges:
    """Between one graph's replays and its weights."""

    def __init__(self, weights: list[Tensor], device: torch.device) -> None:
        self.weights, self.states, self.is_direct = weights, runtime.weight_states(weights), False
        self._waiting: list[tuple[int, int, Tensor]] = []  # a backward pass, a weight's place, and its gradient
        self._places = {id(weight): place for place, weight in enumerate(weights)}
        self._are_fp32 = all(weight.dtype == torch.float32 for weight in weights)
        self.hub = _Hub.apply(self._waiting, device, *weights)
        # Autograd does not look at nodes that are nearer to the leaves than all that it is asked for.
        self.anchor = torch.zeros((), device=device, requires_grad=True).clone().clone()

    def deliver(self, weights: list[Tensor], states: list[WeightState], static_grads: list[Tensor]) -> None:
        if self.is_direct or (torch_private.accumulates_all_grads() and may_bypass_autograd(weights)):
            trained = list(map(_IS_TRAINED, weights))  # one may have been frozen since the forward pass
            lists: list[Any] = [weights, states, static_grads]
            self._accumulate(*(lists if all(trained) else (list(itertools.compress(each, trained)) for each in lists)))
        else:
            self._deliver_through_autograd(weights, list(_copies_for(weights, static_grads)))

    def _accumulate(self, weights: list[Any], states: list[Any], grads: list[Any]) -> None:
        if self._are_fp32:
            return grad_store.accumulate(weights, states, grads)
        # The store keeps sums in fp32. Other weights' gradients are summed in their own type, as autograd does it.
        in_fp32 = [weight.dtype == torch.float32 for weight in weights]
        others = list(map(operator.not_, in_fp32))
        _add_to_grad(*(list(itertools.compress(among, others)) for among in (weights, grads)))
        kept: list[Any] = [list(itertools.compress(among, in_fp32)) for among in (weights, states, grads)]
        return grad_store.accumulate(*kept)

    def deliver_recomputed(self, grads: Grads) -> None:
        """One for each weight."""
        if not self.is_direct:
            return self._deliver_through_autograd(self.weights, grads)
        pairs = [(weight, grad) for weight, grad in zip(self.weights, grads, strict=True) if grad is not None]
        weights, laid_out = [weight for weight, _ in pairs], [torch.empty_like(w).copy_(grad) for w, grad in pairs]
        return self._accumulate(weights, runtime.weight_states(weights), laid_out)

    def _deliver_through_autograd(self, weights: list[Tensor], grads: Grads) -> None:
        """`grads` are not the graph's own memory."""
        task = torch_private.backward_pass_id()
        # A pass that wanted no weight's gradient never reached the hub.
        self._waiting[:] = [entry for entry in self._waiting if entry[0] == task]
        pairs = zip(weights, grads, strict=True)
        self._waiting += [(task, self._places[id(weight)], grad) for weight, grad in pairs if grad is not None]


def _copies_for(weights: list[Tensor], grads: list[Tensor]) -> list[Tensor]:
    """Each in its weight's dtype."""
    copies = [torch.empty_like(grad, dtype=weight.dtype) for weight, grad in zip(weights, grads, strict=True)]
    torch_private.copy_(copies, grads)
    return copies


@torch.no_grad()
def _add_to_grad(weights: list[Tensor], grads: list[Tensor]) -> None:
    with torch_private.unobserved():
        earlier: list[Any] = [weight.grad for weight in weights]
        first = [at for at, grad in enumerate(earlier) if grad is None]
        later = [at for at, grad in enumerate(earlier) if grad is not None]
        torch_private.add_([earlier[at] for at in later], [grads[at] for at in later])
        without = [weights[at] for at in first]
        for weight, copy in zip(without, _copies_for(without, [grads[at] for at in first]), strict=True):
            weight.grad = copy


class _Hub(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, waiting: list, device: torch.device, *weights: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.waiting, ctx.count = waiting, len(weights)
        return torch.zeros((), device=device)

    @staticmethod
    def backward(ctx: Any, _: Any) -> tuple[Tensor | None, ...]:
        totals: list[Any] = [None] * ctx.count
        for task, place, grad in ctx.waiting:
            if task == torch_private.backward_pass_id():
                totals[place] = grad if totals[place] is None else totals[place] + grad
        ctx.waiting.clear()
        return None, None, *totals


def directly(loss: Tensor) -> contextlib.AbstractContextManager[list[Tensor] | None]:
    """Gives the `inputs` for `loss.backward`, if all of its gradients go through replays."""
    way = short_way.behind(loss)
    return way.taken() if way else contextlib.nullcontext()


def copies_of(grads: Grads) -> Grads:
    fresh = iter(torch_private.copies([grad for grad in grads if grad is not None]))
    return [None if grad is None else next(fresh) for grad in grads]
