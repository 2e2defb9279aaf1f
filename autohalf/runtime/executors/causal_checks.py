"""Compiled code cannot look at a mask. So the part of its graph that makes the mask is run and checked beforehand."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ..casting.op_tables import MASK_MAKING
from ..core import torch_private
from ..core.fx_graphs import ancestors
from ..core.thread_state import thread
from ..fused_ops import causal_masks
from .merged_layers import writes

_ON_SIZES = ("size", "floordiv", "truediv", "mod", "rsub", "lt", "sym_size")


class NotCausal(Exception):
    """The code has to be compiled for any mask."""


class CausalChecks:
    def __init__(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> None:
        """Takes the marks out of the graph."""
        marks = [node for node in graph.graph.nodes if node.target is causal_masks.must_be_causal]
        self._places: list[int] = []
        self._proven: set[Hashable] = set()
        self._masks = self._extract(graph, marks) if marks else None
        for mark in marks:
            graph.graph.erase_node(mark)
        if not any(isinstance(inputs[place], torch.SymInt) for place in self._places):
            self.check(inputs)  # which spares compiling a graph that could never run

    def check(self, inputs: Sequence[Any]) -> None:
        if self._masks is None:
            return
        given = [inputs[place] for place in self._places]
        key = tuple(causal_masks.identity_of(value) if isinstance(value, Tensor) else value for value in given)
        if key not in self._proven:
            if thread.stand_ins is not None or len(self._proven) >= causal_masks.MAX_VERDICTS:
                raise NotCausal
            with torch.no_grad(), torch_private.unobserved():
                if not all(causal_masks.is_triangle(*mark) for mark in self._masks(*given)):
                    raise NotCausal
            self._proven.add(key)

    def _extract(self, graph: fx.GraphModule, marks: list[fx.Node]) -> fx.GraphModule:
        needed = ancestors(parent for mark in marks for parent in mark.all_input_nodes)
        if not all(map(_makes_masks, needed)) or _is_written_elsewhere(graph, needed):
            raise NotCausal
        part, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        for place, node in enumerate(graph.graph.nodes):  # the inputs come first
            if node in needed:
                copies[node] = part.node_copy(node, copies.__getitem__)
                self._places += [place] if node.op == "placeholder" else []
        part.output([fx.map_arg(mark.args, copies.__getitem__) for mark in marks])
        return fx.GraphModule(graph, part)


def _makes_masks(node: fx.Node) -> bool:
    if getattr(torch_private.example_value(node), "requires_grad", False):
        return False
    if node.op == "placeholder":
        return True
    name = getattr(node.target, "__name__", node.target)
    writes_to_an_input = writes(node) and _source_of(node.args[0]).op == "placeholder"  # type: ignore[arg-type]
    return (
        node.op in ("call_function", "call_method")
        and (name in MASK_MAKING or name in _ON_SIZES)
        and not writes_to_an_input
    )


def _source_of(node: fx.Node) -> fx.Node:
    """The node whose memory this one's result lies in."""
    storage = torch_private.storage_key(torch_private.example_value(node))
    for parent in node.all_input_nodes:
        if (
            isinstance(value := torch_private.example_value(parent), Tensor)
            and torch_private.storage_key(value) == storage
        ):
            return _source_of(parent)
    return node


def _is_written_elsewhere(graph: fx.GraphModule, needed: set[fx.Node]) -> bool:
    """By a statement such as `mask[:, 0] = 1`, whose result nothing uses."""
    others = (node for node in graph.graph.nodes if node not in needed and writes(node) and node.all_input_nodes)
    targets = (node.all_input_nodes[0] for node in others)
    return any(
        isinstance(torch_private.example_value(target), Tensor) and _source_of(target) in needed for target in targets
    )
