"""Finishes the kernels' sums over rows, several in one launch."""

from typing import Any, NamedTuple

import torch
from torch import fx

from ..core.fx_graphs import ancestors
from . import nodes, ops
from .nodes import add_call, aten, value_of

AT_ONCE = 10  # about a block's. Their shares are held until then


class Shares(NamedTuple):
    node: fx.Node
    place: int | None = None  # along its second dimension, if it holds those of several sums


class Totals:
    def __init__(self) -> None:
        self.shares_of: dict[fx.Node, Shares] = {}  # by the gradient that they are the sums of
        self.has_any = False

    def replace(self, total: fx.Node, shares: Shares) -> None:
        """At first with a launch of its own."""
        while (user := nodes.only_user(total)) and _keeps_the_numbers(user):
            total = user  # under autocast, the sum is in fp32 and is then downcast
        like, self.has_any = value_of(total), True
        own = shares.node if shares.place is None else add_call(total, aten.select.int, shares.node, 1, shares.place)
        launch = add_call(total, ops.ADD_SHARES, [own], like.dtype)
        total.replace_all_uses_with(
            add_call(total, aten.view.default, *nodes.items_of(launch, total), list(like.shape))
        )

    def merge_launches(self, graph: fx.Graph) -> None:
        """Only those whose totals no kernel waits for, as one does where another layer has computed the bias."""
        single: list[Any] = graph.find_nodes(op="call_function", target=ops.ADD_SHARES)
        awaited = ancestors(launch.args[0][0] for launch in single)
        by_dtype: dict[torch.dtype, list[Any]] = {}
        for launch in single:
            if launch not in awaited:
                by_dtype.setdefault(launch.args[1], []).append(launch)
        for dtype, launches in by_dtype.items():
            for start in range(0, len(launches), AT_ONCE):
                group = launches[start : start + AT_ONCE]
                merged = add_call(group[-1], ops.ADD_SHARES, [launch.args[0][0] for launch in group], dtype)
                for launch, total in zip(group, nodes.items_of(merged, group[-1]), strict=True):
                    next(iter(launch.users)).replace_all_uses_with(total)


def _keeps_the_numbers(node: fx.Node) -> bool:
    """A cast, or a reshape to sizes that can be written down."""
    is_reshape = nodes.before_reshapes(node) is not node
    return (is_reshape or nodes.is_cast(node)) and all(isinstance(size, int) for size in value_of(node).shape)
