"""Finds out whether all of a loss's gradients go through replays, which can hand them to the store themselves."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from ..core import torch_private
from .weight_casts import may_bypass_autograd

LONGEST_LOSS = 64  # in autograd nodes


class ShortWay(NamedTuple):
    nodes: list[Any]  # from the loss to the replays, without the weights' own
    edges: list[Any]  # the `WeightEdges` of each replay

    @contextlib.contextmanager
    def taken(self) -> Iterator[list[Tensor]]:
        """Gives the `inputs` for the backward pass."""
        try:
            for edges in self.edges:
                edges.is_direct = True
            yield [edges.anchor for edges in self.edges]
        finally:
            for edges in self.edges:
                edges.is_direct = False


def behind(loss: Tensor) -> ShortWay | None:
    found, nodes = [], [] if loss.grad_fn is None else [loss.grad_fn]
    for node in nodes:
        function, parents = torch_private.function_of(node), node.next_functions
        if captured := getattr(node, "captured", None):
            if not may_bypass_autograd(captured.weights):
                return None
            found.append(captured.edges)
            parents = parents[2:]
        elif not parents or len(nodes) > LONGEST_LOSS or (function and not function.__module__.startswith("autohalf")):
            return None
        nodes += [parent for parent, _ in parents if parent is not None and parent not in nodes]
    return ShortWay(nodes, found) if found else None
