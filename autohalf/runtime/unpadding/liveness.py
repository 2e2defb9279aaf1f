"""Works back from a graph's results to the rows that each op has to compute.

Every result, and every op without a rule here, reads all rows of its operands. A few ops provably read less: attention
ignores masked keys, a loss ignores unlabelled rows, a product with a mask ignores what that zeroes, and indexing takes
only what it names. Each gives a term, which is a small computation on the batch that marks the tokens which it reads.
So the live rows are worked out anew for each batch, and nothing rests on how a first batch happened to look.
"""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from . import attention
from .fused_head import linear_loss
from .layouts import Form, Layout, features, holds_tokens
from .op_graph import OpGraph, argument, aten, is_from_data, name_of, value_of
from .row_ops import RowOps, layout_of_targets
from .rows import from_grid, to_grid
from .sizes import is_fixed, shape_of
from .spellings import LOSSES, NO_REDUCTION

ATTENTION = aten.scaled_dot_product_attention.default
_ZEROING = (aten.mul.Tensor, aten.logical_and.default, aten.bitwise_and.Tensor, aten.__and__.Tensor)
_SELECTING = (aten.select.int, aten.slice.Tensor, aten.index.Tensor, aten.gather.default, aten.index_select.default)


class Live(NamedTuple):
    terms: frozenset[fx.Node]
    with_earlier: bool = False  # all tokens before a marked one count too, as under causal attention

    def __or__(self, other: "Live") -> "Live":
        return Live(self.terms | other.terms, self.with_earlier or other.with_earlier)


class Liveness:
    def __init__(self, ops: OpGraph, *, batch_first: bool) -> None:
        nodes = ops.needed()
        self.ops, self.row_ops = ops, RowOps(nodes, batch_first=batch_first)
        self.computed: dict[fx.Node, Live] = {}  # the ops that run packed
        self.keys: dict[fx.Node, Live] = {}  # of each attention among them, unless all are read
        self.labelled: dict[fx.Node, Live] = {}  # of each loss
        self._grids: dict[fx.Node, tuple[int, int]] = {}  # of the terms
        self._read: dict[fx.Node, Live | None] = dict.fromkeys(n for n in ops.outputs if isinstance(n, fx.Node))
        self._readers = dict.fromkeys(self._read, "a result that the script reads")  # of all rows of each node
        self._streams = _latest_attention(nodes)
        for node in reversed(nodes):
            self._visit(node)
        for node in nodes:  # the parts of a result come in the rows of the whole
            if node.target is operator.getitem and node in self.computed:
                del self.computed[node]
                if (whole := self.computed.get(node.all_input_nodes[0])) is not None:
                    self.computed[node] = whole
        padded = [node for node in self.row_ops if node.target is aten.linear.default and node not in self.computed]
        self.reader = (
            self._readers[padded[-1]] if padded else "an op that mixes the positions"
        )  # of the last such layer

    def mask_for(self, live: Live) -> fx.Node:
        return self.ops.add(_union, (live.with_earlier, *sorted(live.terms)))

    def varying_dims(self, live: Live) -> list[int]:
        return [dim for dim, size in enumerate(self._grids[min(live.terms)]) if not is_fixed(size)]

    def is_self_attention(self, node: Any) -> bool:
        query, key = map(self.row_ops.layout_of, node.args[:2])
        is_one_stream = self._streams[node.args[0]] is self._streams[node.args[1]]
        return bool(query and key and query.grid == key.grid and is_one_stream)

    def _visit(self, node: fx.Node) -> None:
        live, narrow = self._read[node], {}
        if live is None or node not in self.row_ops:
            narrow = self._read_by_whole(node)
        elif node.target is ATTENTION:
            narrow = self._read_by_attention(node, live)
        else:
            self.computed[node] = live
            operands = self.row_ops[node].operands.items()
            narrow = {operand: live for operand, wanted in operands if self.row_ops.layout_of(operand) == wanted}
        for operand in node.all_input_nodes:
            own = narrow.get(operand)
            before = self._read.get(operand, own)
            self._read[operand] = own | before if own and before else None
            if own is None:
                passes_on = live is None and node in self.row_ops
                self._readers.setdefault(operand, self._readers[node] if passes_on else f"its `{name_of(node.target)}`")

    def _read_by_attention(self, node: fx.Node, live: Live) -> dict[Any, Live]:
        query, key, value = node.args[:3]
        layouts, mask = list(map(self.row_ops.layout_of, (key, value))), argument(node, "attn_mask")
        grid, is_self, keys = self.row_ops[node].layout.grid, self.is_self_attention(node), None
        if all(layout and attention.is_by_heads(layout) and layout.grid[0] == grid[0] for layout in layouts):
            if mask is not None and not argument(node, "is_causal"):
                keys = self._term(attention.visible_keys, layouts[0], mask)
            elif mask is None and argument(node, "is_causal") and is_self:
                keys = Live(live.terms, with_earlier=True)
        if keys is None and (is_self or query in (key, value)):
            return {}
        self.computed[node] = live = live | keys if keys and is_self else live
        if keys is None:
            return {query: live}
        self.keys[node] = keys = live if is_self else keys
        return {query: live, key: keys, value: keys}

    def _read_by_whole(self, node: Any) -> dict[Any, Live]:
        """What an op reads whose own result is needed for every token."""
        if node.target in _ZEROING and node.args[0] is not node.args[1]:
            return self._masked(node, node.args[0], node.args[1], True) | self._masked(
                node, node.args[1], node.args[0], True
            )
        if node.target in (aten.masked_fill.Scalar, aten.masked_fill.Tensor):
            return self._masked(node, node.args[0], node.args[1], False)
        if name_of(node.target) == "where" and len(node.args) == 3 and node.args[1] is not node.args[2]:
            condition, chosen, other = node.args
            return self._masked(node, chosen, condition, True) | self._masked(node, other, condition, False)
        layout = self.row_ops.layout_of(node.args[0]) if node.args else None
        if layout and (node.target is linear_loss or (node.target in LOSSES and node.args[3] != NO_REDUCTION)):
            return self._labelled(node, layout)
        if layout and node.target in _SELECTING and all(map(is_from_data, node.all_input_nodes[1:])):
            return self._selected(node, layout)
        return {}

    def _term(self, function: Any, layout: Any, *args: Any) -> Live:
        self._grids[term := self.ops.add(function, (*args, *layout.sizes))] = layout.grid
        return Live(frozenset([term]))

    def _masked(self, node: fx.Node, x: Any, mask: Any, passing: bool) -> dict[Any, Live]:
        layout = self.row_ops.layout_of(x)
        if layout is None or not isinstance(mask, fx.Node) or not is_from_data(mask):
            return {}
        shape, own = shape_of(value_of(x)), (1,) * len(layout.dims) + shape_of(value_of(mask))
        sizes = list(zip(layout.dims, shape, own[-len(shape) :], strict=True))
        if shape != shape_of(value_of(node)) or any(holds_tokens(dim) and full != size for dim, full, size in sizes):
            return {}
        of_mask = layout.with_dims([dim if size > 1 else () for dim, _, size in sizes])
        return {x: self._term(_passed, layout, mask, passing, of_mask.form)}

    def _labelled(self, node: fx.Node, layout: Layout) -> dict[Any, Live]:
        if not is_from_data(node.args[1]) or (targets := layout_of_targets(node, layout)) is None:
            return {}
        has_label = self.ops.add(aten.ne.Scalar, (node.args[1], node.args[4]))
        self.labelled[node] = self._term(_passed, layout, has_label, True, targets.form)
        return {node.args[0]: self.labelled[node]}

    def _selected(self, node: fx.Node, layout: Layout) -> dict[Any, Live]:
        """Marking them takes the op once more, on token numbers, so it has to leave most of its operand behind."""
        if node in self.row_ops or 2 * _elements(node) > _elements(node.args[0]) or node.kwargs.get("sparse_grad"):
            return {}
        device = value_of(node).device
        return {node.args[0]: self._term(_selected, layout, node.target, node.args[1:], layout.form, device)}


def _elements(node: Any) -> int:
    return math.prod(shape_of(value_of(node)))


def _latest_attention(nodes: list[fx.Node]) -> dict[fx.Node, fx.Node | None]:
    """Queries and keys that come after the same attention are of the same tokens, as a rule."""
    latest: dict[fx.Node, fx.Node | None] = {}
    for node in nodes:
        earlier = filter(None, map(latest.__getitem__, node.all_input_nodes))
        latest[node] = node if node.target is ATTENTION else max(earlier, default=None)
    return latest


def _passed(mask: Tensor, passing: bool, form: Form, batch: int, length: int) -> Tensor:
    passes = mask.bool() if passing else ~mask
    return to_grid(passes, form, batch, length).flatten(2).any(2)


def _selected(op: Any, args: tuple, form: Form, device: torch.device, batch: int, length: int) -> Tensor:
    numbers = torch.arange(batch * length, device=device).view(batch, length, *[1] * len(form[0]))
    taken = op(from_grid(numbers.expand(batch, length, *features(form[0])), form), *args)
    marks = torch.zeros(batch * length, dtype=torch.bool, device=device)
    return marks.index_fill_(0, taken.flatten(), True).view(batch, length)


def _union(with_earlier: bool, first: Tensor, *others: Tensor) -> Tensor:
    for other in others:
        first = first | other
    return (first.flip(1).cumsum(1).flip(1) > 0) if with_earlier else first.contiguous()
