"""Writes the graph that computes only the live rows. What follows from the data alone is among its inputs."""

import math
from typing import Any

from torch import fx

from . import attention, rows
from .fused_head import linear_loss
from .layouts import Layout, features
from .liveness import ATTENTION, Live, Liveness
from .op_graph import OpGraph, argument, aten, is_from_data, value_of, with_plain_sizes
from .row_ops import layout_of_targets
from .sizes import Sizes, is_contiguous, is_fixed, shape_of
from .writing import Writer, facts_of


class PackedGraph(Writer):
    def __init__(self, ops: OpGraph, sizes: Sizes, liveness: Liveness | None) -> None:
        super().__init__(ops, sizes)
        self._liveness: Any = liveness
        self._computed = liveness.computed if liveness else {}
        self.data: dict[fx.Node, int] = {}  # these three number the sources of their kind
        self.row_sets: dict[Live, int] = {}
        self.mask_kinds: dict[tuple[fx.Node, bool], int] = {}  # each with whether the kernel could run
        self.work: dict[Live | None, float] = {}  # multiplications for a token in linear layers; None: in padded ones
        self.shapes_vary = self.has_causal_kernel = False
        self._values: dict[tuple[fx.Node, Live | None, Layout | None], fx.Node] = {}
        self._inputs = {node: place for place, node in enumerate(ops.inputs)}
        for node in ops.needed():
            if node.op != "placeholder" and not is_from_data(node):
                self._write(node)
        self.graph.output(list(map(self._result, ops.outputs)))
        self.masks = list(map(liveness.mask_for, self.row_sets)) if liveness else []  # of the live tokens in each set
        self.work_by_set = [self.work.get(live, 0.0) for live in self.row_sets]

    def _result(self, node: Any) -> Any:
        """What follows from unpacked rows has the batch outermost in memory, and the script may want to view it."""
        result = self._mapped(node, {})
        if is_from_data(node) or node in self._inputs or value_of(node).dim() < 2 or not is_contiguous(value_of(node)):
            return result
        return self._add(aten.contiguous.default, (result,), {}, node, None)

    def _rows(self, live: Live) -> fx.Node:
        varying = self._liveness.varying_dims(live)
        self.shapes_vary |= bool(varying)
        return self._source("rows", self.row_sets.setdefault(live, len(self.row_sets)), varying=varying)

    def _mapped(self, args: Any, packed: dict[Any, fx.Node]) -> Any:
        return with_plain_sizes(fx.map_arg(args, lambda node: packed.get(node) or self._padded(node)), self._size)

    def _padded(self, node: fx.Node) -> fx.Node:
        if node in self._inputs:
            return self._source("input", self._inputs[node], **facts_of(node, None))
        if is_from_data(node):
            return self._source("data", self.data.setdefault(node, len(self.data)), **facts_of(node, None))
        if (node, None, None) not in self._values:
            live, layout = self._computed[node], self._layout(node)
            args = self._values[node, live, layout], layout.form, self._rows(live)
            self._values[node, None, None] = self._add(rows.unpack, args, {}, node, None)
        return self._values[node, None, None]

    def _packed(self, node: Any, live: Live, layout: Layout) -> fx.Node:
        if (known := self._values.get((node, live, layout))) is not None:
            return known
        if (own := self._computed.get(node)) is not None:
            made = self._add(
                rows.repack, (self._values[node, own, layout], self._rows(own), self._rows(live)), {}, node, layout
            )
        else:
            made = self._add(rows.pack, (self._padded(node), layout.form, self._rows(live)), {}, node, layout)
        if not is_from_data(node):  # a rotary table is gathered in each layer, which keeps their code the same
            self._values[node, live, layout] = made
        return made

    def _layout(self, node: Any) -> Layout:
        return self._liveness.row_ops[node].layout

    def _write(self, node: fx.Node) -> None:
        live = self._computed.get(node)
        labelled = self._liveness.labelled.get(node) if self._liveness else None
        if live is not None:
            made = self._attention(node, live) if node.target is ATTENTION else self._row_op(node, live)
        elif labelled is not None and (node.target is linear_loss or node.args[0] in self._computed):
            made = self._loss(node, labelled)
        else:
            made = self._add(node.target, self._mapped(node.args, {}), self._mapped(node.kwargs, {}), node, None)
        self._values[node, live, live and self._layout(node)] = made
        if node.target in (aten.linear.default, linear_loss):
            self._count_work(node, live or labelled)

    def _row_op(self, node: fx.Node, live: Live) -> fx.Node:
        op = self._liveness.row_ops[node]
        packed = {operand: self._packed(operand, live, layout) for operand, layout in op.operands.items()}
        return self._add(op.target, self._mapped(op.args, packed), self._mapped(op.kwargs, packed), node, op.layout)

    def _loss(self, node: Any, live: Live) -> fx.Node:
        layout = self._layout(node.args[0])
        scores = self._packed(node.args[0], live, layout)
        scores = self.graph.call_function(aten.flatten.using_ints, (scores, 0, 1))
        of_targets: Any = layout_of_targets(node, layout)
        given = self._padded(node.args[1]), of_targets.form, self._rows(live), self._mapped(node.args[4], {})
        target = self.graph.call_function(rows.pack_targets, given)
        return self._add(node.target, (scores, target, *self._mapped(node.args[2:], {})), {}, node, None)

    def _attention(self, node: Any, live: Live) -> fx.Node:
        liveness = self._liveness
        query, key, value = node.args[:3]
        keys, mask = liveness.keys.get(node), argument(node, "attn_mask")
        operands = [self._packed(query, live, self._layout(query))]
        operands += [self._packed(x, keys, self._layout(x)) if keys else self._padded(x) for x in (key, value)]
        forms = [self._layout(x).form if keys or x in (query, node) else None for x in (query, key, value, node)]
        has_kernel = keys is not None and attention.has_kernel(value_of(query), value_of(value))
        has_kernel &= keys is not None and shape_of(value_of(key))[1] == shape_of(value_of(value))[1]
        has_kernel &= shape_of(value_of(query))[1] % shape_of(value_of(key))[1] == 0
        kind: Any = attention.CAUSAL if has_kernel else attention.OTHER
        if mask is not None and keys is not None:
            given = mask, liveness.mask_for(live), liveness.mask_for(keys), liveness.is_self_attention(node)
            check = self._ops.add(attention.kind_of_mask, given), has_kernel
            kind = self._source("mask kind", self.mask_kinds.setdefault(check, len(self.mask_kinds)))
        self.has_causal_kernel |= mask is None and has_kernel
        options = {name: argument(node, name) for name in ("dropout_p", "is_causal", "scale")}
        options["enable_gqa"] = bool(argument(node, "enable_gqa"))
        both = self._rows(live), keys and self._rows(keys)
        args = tuple(operands), tuple(forms), both, self._mapped(mask, {}), kind, self._mapped(options, {})
        return self._add(attention.attend, args, {}, node, self._layout(node))

    def _count_work(self, node: Any, live: Live | None) -> None:
        weight = value_of(node.args[2][0] if node.target is linear_loss else node.args[1])
        x = node.args[0]
        packed = self._liveness and self._liveness.row_ops.layout_of(x if node.target is linear_loss else node)
        per_token = math.prod(features(packed.dims)[:-1]) if packed else 0
        if per_token and all(map(is_fixed, shape_of(weight))):
            self.work[live] = self.work.get(live, 0.0) + per_token * math.prod(shape_of(weight))
