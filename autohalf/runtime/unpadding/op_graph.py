"""A region's work as a graph of ATen ops that write to nothing."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ..core import torch_private
from ..core.fx_graphs import ancestors
from .sizes import NotUnpadded, OpenSize, generic, is_fixed

aten = torch.ops.aten
# Masks and labels are worked out twice, so they must not take a model's work.
_COSTLY = frozenset({
    "linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "embedding", "layer_norm", "rms_norm", "conv1d",
    "conv2d", "conv3d", "convolution", "scaled_dot_product_attention", "cross_entropy_loss", "nll_loss_nd",
})  # fmt: skip


def name_of(target: Any) -> str:
    return getattr(getattr(target, "overloadpacket", target), "__name__", "")


def value_of(node: Any) -> Any:
    """A tensor without memory, or a list of them."""
    return node.meta.get("value")


def is_from_data(node: Any) -> bool:
    """It follows from the batch and from constants, by cheap ops without chance, so it can be known beforehand."""
    return not isinstance(node, fx.Node) or node.meta["is_from_data"]


def argument(node: fx.Node, name: str) -> Any:
    names = [formal.name for formal in torch_private.schema_of(node.target).arguments]
    return node.kwargs.get(name) if names.index(name) >= len(node.args) else node.args[names.index(name)]


class OpGraph:
    def __init__(self) -> None:
        self.graph = fx.Graph()
        self.inputs: list[fx.Node] = []
        self.outputs: list[Any] = []
        self.constants: list[fx.Node] = []
        self._made: dict[str, fx.Node] = {}

    def add_input(self, value: Any, *, is_data: bool) -> fx.Node:
        self.inputs.append(node := self.graph.placeholder(f"input_{len(self.inputs)}"))
        node.meta.update(value=value, is_from_data=is_data)
        return node

    def add_constant(self, value: Tensor, constant: Tensor) -> fx.Node:
        self.constants.append(node := self.graph.placeholder(f"constant_{len(self.constants)}"))
        node.meta.update(value=value, constant=constant, is_from_data=True)
        return node

    def add(self, target: Any, args: Sequence[Any], kwargs: dict | None = None, value: Any = None) -> fx.Node:
        """Equal work on the data is done once, which shows that every layer has the same mask."""
        operands: list[fx.Node] = []
        args, kwargs = fx.node.map_aggregate((tuple(args), kwargs or {}), _wrapped)
        fx.map_arg((args, kwargs), operands.append)
        is_cheap = name_of(target) not in _COSTLY and getattr(target, "namespace", "aten") == "aten"
        is_data = is_cheap and not _draws(target, args) and all(map(is_from_data, operands))
        key = repr((id(target), args, kwargs)) if is_data else ""
        if key in self._made:
            return self._made[key]
        node = self.graph.call_function(target, tuple(args), dict(kwargs))
        node.meta.update(value=value, is_from_data=is_data)
        return self._made.setdefault(key, node) if is_data else node

    def call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        """Adds an op whose result is not known yet."""
        given: Any = fx.node.map_aggregate(fx.map_arg((args, kwargs), value_of), _unwrapped)
        return self.add(target, args, kwargs, target(*given[0], **given[1]))

    def needed(self) -> list[fx.Node]:
        """In the order of the script's own ops."""
        return list(filter(ancestors(filter(_is_node, self.outputs)).__contains__, self.graph.nodes))


def _is_node(value: Any) -> bool:
    return isinstance(value, fx.Node)


def _wrapped(item: Any) -> Any:
    if isinstance(item, torch.SymFloat | torch.SymBool):
        raise NotUnpadded("it computes with a fraction that follows from a varying size")
    return OpenSize(item) if isinstance(item, torch.SymInt) else item


def _unwrapped(item: Any) -> Any:
    return item.size if isinstance(item, OpenSize) else item


def _draws(target: Any, args: Sequence[Any]) -> bool:
    """An op may be the argument of a function that calls it."""
    return any(torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()) for op in (target, *args[:1]))


def with_plain_sizes(args: Any, replace: Callable[[torch.SymInt], Any]) -> Any:
    def plain(item: Any) -> Any:
        if not isinstance(item := _unwrapped(_wrapped(item)), torch.SymInt):
            return item
        return generic(item) if is_fixed(abs(generic(item))) else replace(item)

    return fx.node.map_aggregate(args, plain)
