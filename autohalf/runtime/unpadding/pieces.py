"""Cuts a packed graph between its layers, so that each kind of layer is compiled once, for any number of rows."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx, nn

from ..core import torch_private
from ..executors.compiled_code import compile_apart, with_inductor
from .attention import attend
from .fused_head import linear_loss
from .op_graph import name_of
from .rows import Rows

_LANDMARKS = (attend.__name__, "scaled_dot_product_attention", "softmax")  # a layer has one, or two


class Pieces:
    def __init__(self, graph: fx.Graph, *, compiles: bool) -> None:
        self._compiles = compiles
        self._code: dict[tuple, Callable[..., Any]] = {}
        self._inputs = list(graph.find_nodes(op="placeholder"))
        self._output: Any = graph.output_node()
        nodes = [node for node in graph.nodes if node.op == "call_function"]
        bounds = sorted({0, len(nodes), *_cuts(nodes)})
        self._pieces = [self._piece(nodes[start:end]) for start, end in itertools.pairwise(bounds)]
        last_uses = {node: place for place, piece in enumerate(self._pieces) for node in piece[1]}
        self._spent = [
            [node for node in piece[1] if last_uses[node] == place and self._output not in node.users]
            for place, piece in enumerate(self._pieces)
        ]

    def __call__(self, inputs: Sequence[Any]) -> Any:
        values = dict(zip(self._inputs, inputs, strict=True))
        for (run, given, made), spent in zip(self._pieces, self._spent, strict=True):
            if self._compiles:
                for node in given:
                    _mark_what_varies(node, values[node])
            values.update(zip(made, run(*map(values.__getitem__, given)), strict=True))
            for node in spent:
                del values[node]
        return tuple(fx.map_arg(self._output.args[0], values.__getitem__))

    def _piece(self, nodes: list[Any]) -> tuple[Callable[..., Any], list[fx.Node], list[fx.Node]]:
        own, part = set(nodes), fx.Graph()
        given = list(dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in own))
        made = [node for node in nodes if not own.issuperset(node.users)]
        copies = {node: part.placeholder(f"input_{place}") for place, node in enumerate(given)}
        for node in nodes:
            args: Any = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = part.call_function(node.target, *args)
        part.output(tuple(map(copies.__getitem__, made)))
        module = fx.GraphModule(nn.Module(), part)
        if not self._compiles or len(nodes) == 1:  # such as a fused loss
            return module.forward, given, made
        key = module.code, *((node.meta.get("shape"), node.meta.get("dtype")) for node in given)
        if key not in self._code:
            self._code[key] = functools.partial(_call, compile_apart("piece", with_inductor), module.forward)
        return self._code[key], given, made


def _call(compiled: Callable[..., Any], function: Callable[..., Any], *args: Any) -> Any:
    return compiled(function, (), args, {})


def _cuts(nodes: list[fx.Node]) -> list[int]:
    """Before each landmark, the last place that the fewest values cross. A fused loss is a piece of its own."""
    places = {node: place for place, node in enumerate(nodes)}
    changes = [0] * (len(nodes) + 2)
    for node, place in places.items():
        changes[place + 1] += 1
        changes[max((places.get(user, len(nodes)) for user in node.users), default=place) + 1] -= 1
    crossing = list(itertools.accumulate(changes))
    landmarks = [0, *(place for node, place in places.items() if name_of(node.target) in _LANDMARKS)]
    spans = (range(end, start, -1) for start, end in itertools.pairwise(landmarks) if end > start)
    losses = [place + after for node, place in places.items() if node.target is linear_loss for after in (0, 1)]
    return [*(min(span, key=crossing.__getitem__) for span in spans), *losses]


def _mark_what_varies(node: fx.Node, value: Any) -> None:
    if isinstance(value, Rows):
        for tensor in (value.tokens, value.is_used):
            torch_private.mark_as_varying(tensor, 0)
        for dimension in node.meta["varying"]:
            torch_private.mark_as_varying(value.live, dimension)
            torch_private.mark_as_varying(value.slots, 0)
        if 0 in node.meta["varying"]:
            torch_private.mark_as_varying(value.starts, 0)
    elif isinstance(value, Tensor):
        for dimension, size in enumerate(node.meta.get("shape", ())):
            if size is None:
                torch_private.mark_as_varying(value, dimension)
