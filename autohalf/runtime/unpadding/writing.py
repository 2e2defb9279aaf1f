"""Writes runnable graphs from the nodes of an OpGraph. Each input of such a graph names where a call finds it."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ..core.fx_graphs import ancestors
from .layouts import Layout, features
from .op_graph import OpGraph, aten, value_of, with_plain_sizes
from .sizes import Sizes, generic, is_fixed, shape_of


class Source(NamedTuple):
    kind: str  # "input", "constant", "size", "data", "rows" or "mask kind"
    place: int


class Writer:
    def __init__(self, ops: OpGraph, sizes: Sizes) -> None:
        self._ops, self._sizes = ops, sizes
        self.graph = fx.Graph()
        self.sources: dict[Source, fx.Node] = {}

    def _source(self, kind: str, place: int, **facts: Any) -> fx.Node:
        if (source := Source(kind, place)) not in self.sources:
            with self.graph.inserting_after(next(reversed(self.sources.values()), None)):
                self.sources[source] = self.graph.placeholder(f"source_{len(self.sources)}")
            self.sources[source].meta.update(facts)
        return self.sources[source]

    def _size(self, size: torch.SymInt) -> fx.Node:
        """A number would be compiled in at first, so it comes as the length of an empty tensor."""
        if generic(size) < 0:
            return self.graph.call_function(operator.neg, (self._size(-size),))
        carrier = self._source("size", self._sizes.index_of(size), shape=(None, 0))
        return self.graph.call_function(aten.sym_size.int, (carrier, 0))

    def _add(self, target: Any, args: Any, kwargs: Any, node: fx.Node, layout: Layout | None) -> fx.Node:
        """For the value of `node`, packed if there is a layout."""
        made = self.graph.call_function(target, tuple(args), dict(kwargs))
        made.meta.update(facts_of(node, layout))
        return made


class Excerpt(Writer):
    """Computes some nodes that follow from the data."""

    def __init__(self, ops: OpGraph, sizes: Sizes, wanted: Sequence[fx.Node]) -> None:
        super().__init__(ops, sizes)
        needed, copies = ancestors(wanted), dict[fx.Node, fx.Node]()
        for kind, nodes in (("input", ops.inputs), ("constant", ops.constants)):
            copies |= {x: self._source(kind, at, **facts_of(x, None)) for at, x in enumerate(nodes) if x in needed}
        for node in ops.graph.nodes:
            if node in needed and node not in copies:
                args, kwargs = with_plain_sizes(fx.map_arg((node.args, node.kwargs), copies.__getitem__), self._size)
                copies[node] = self._add(node.target, args, kwargs, node, None)
        self.graph.output(list(map(copies.__getitem__, wanted)))
        values = (value for value in map(value_of, needed) if isinstance(value, Tensor))
        self.copies_between_devices = len({value.device for value in values}) > 1


def facts_of(node: fx.Node, layout: Layout | None) -> dict[str, Any]:
    """For the code that takes the value as an input. None stands for a size that varies."""
    value = value_of(node)
    if not isinstance(value, Tensor):
        return {}
    own = tuple(size if is_fixed(size) else None for size in shape_of(value))
    return {"shape": (None, *features(layout.dims)) if layout else own, "dtype": value.dtype}
