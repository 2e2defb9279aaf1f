"""Gets the gradients that a backward graph has computed to the weights.

A replay's autograd node does not have an edge to each weight, which autograd would walk at every step. It has one to a
hub, through which any backward pass or `autograd.grad` reaches them, and one to an anchor. `autohalf.backward` asks
for the anchor alone where it can, and the node then fills `.grad` itself.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..core import ranks, torch_private
from ..params import grad_store
from ..params.grad_store import torchs_grad

LONGEST_LOSS = 64  # in autograd nodes

Grads = list[Tensor | None]

_links: weakref.WeakSet["Link"] = weakref.WeakSet()


class Link:
    """Between one model's replays and its weights."""

    def __init__(self, weights: list[Tensor], device: torch.device) -> None:
        self.weights, self.is_direct = weights, False
        self._waiting: list[tuple[int, Grads]] = []
        self.hub = _Hub.apply(self._waiting, device, *weights)
        # Autograd does not look at nodes that are nearer to the leaves than all that it is asked for.
        self.anchor = torch.zeros((), device=device, requires_grad=True).clone().clone()
        _links.add(self)

    def may_keep_16_bits(self) -> bool:
        return not torch.is_grad_enabled() and (self.is_direct or torch_private.accumulates_all_grads())

    def deliver(self, places: list[int], grads: Grads) -> None:
        """`grads` are for the weights at `places`, have their dtypes, and are not the graph's own memory."""
        if self.is_direct:
            _accumulate([self.weights[place] for place in places], grads)
            return
        everything: Grads = [None] * len(self.weights)
        for place, grad in zip(places, grads, strict=True):
            everything[place] = grad
        task = torch_private.backward_pass_id()
        # A pass that wanted no weight's gradient never reached the hub.
        self._waiting[:] = [*(entry for entry in self._waiting if entry[0] == task), (task, everything)]


class _Hub(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, waiting: list, device: torch.device, *weights: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.waiting, ctx.count = waiting, len(weights)
        return torch.zeros((), device=device)

    @staticmethod
    def backward(ctx: Any, _: Any) -> tuple[Tensor | None, ...]:
        totals: Grads = [None] * ctx.count
        for task, grads in ctx.waiting:
            if task == torch_private.backward_pass_id():
                totals = [b if a is None else a if b is None else a + b for a, b in zip(totals, grads, strict=True)]
        ctx.waiting.clear()
        return None, None, *totals


def _accumulate(weights: list[Tensor], grads: Grads) -> None:
    targets, terms = [], []
    with torch_private.unobserved():
        for weight, grad in zip(weights, grads, strict=True):
            if grad is None or not weight.requires_grad:
                continue
            if (target := torchs_grad(weight)) is None:
                grad_store.set_grad(weight, grad)
            else:
                targets.append(target)
                terms.append(grad)
        torch_private.add_(targets, terms)


@contextlib.contextmanager
def directly(loss: Tensor) -> Iterator[list[Tensor] | None]:
    """The `inputs` for `loss.backward`, if all of its gradients go through replays."""
    links = _links_behind(loss) if _links else []
    for link in links:
        link.is_direct = True
    try:
        yield [link.anchor for link in links] or None
    finally:
        for link in links:
            link.is_direct = False


def _links_behind(loss: Tensor) -> list[Link]:
    has_own_group = not ranks.size and torch.distributed.is_available() and torch.distributed.is_initialized()
    if loss.grad_fn is None or has_own_group:
        return []  # DistributedDataParallel hangs on the weights' own nodes
    links, nodes = [], [loss.grad_fn]
    for node in nodes:
        function, parents = torch_private.function_of(node), node.next_functions
        if captured := getattr(node, "captured", None):
            if captured.has_gradient_hooks():
                return []
            links.append(captured.arena.link)
            parents = parents[2:]
        elif not parents or len(nodes) > LONGEST_LOSS or (function and not function.__module__.startswith("autohalf")):
            return []
        nodes += [parent for parent, _ in parents if parent is not None and parent not in nodes]
    return links
