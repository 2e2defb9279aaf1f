"""Reads and adds the nodes of a joint graph, in which a contiguous tensor counts as its rows, whatever its shape."""

import math
import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true, sym_eq

from ..core import torch_private

aten = torch.ops.aten
CAST = torch.ops.prims.convert_element_type.default
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# Between contiguous tensors of one size, these leave each element in its place.
_RESHAPES = {
    aten.view.default, torch_private.unchecked_view_op(), aten.clone.default, aten.alias.default, aten.permute.default,
    aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default,
}  # fmt: skip


def value_of(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, fx.Node) else None


def is_plain(value: Any) -> bool:
    """Whether a kernel can read it where it lies."""
    if not isinstance(value, Tensor) or value.layout != torch.strided or has_free_unbacked_symbols(value):
        return False
    return value.dtype in (*FLOATS, torch.bool) and value.is_contiguous()


def are_alike(one: Tensor, other: Tensor) -> bool:
    """In shape, at every call."""
    return one.dim() == other.dim() and statically_known_true(sym_eq(tuple(one.shape), tuple(other.shape)))


def usual_size(tensor: Tensor) -> int:
    return math.prod(size if isinstance(size, int) else torch_private.hint_of(size) for size in tensor.shape)


def width_of(node: Any) -> int | None:
    """None if it varies."""
    shape = value_of(node).shape
    return shape[-1] if shape and isinstance(shape[-1], int) else None


def is_item(node: fx.Node) -> bool:
    return node.target is operator.getitem


def only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def before_reshapes(node: Any) -> Any:
    while node.target in _RESHAPES and is_plain(value_of(node)) and is_plain(value_of(node.args[0])):
        node = node.args[0]
    return node


def is_cast(node: fx.Node) -> bool:
    values = map(value_of, (node, *node.args[:1]))
    return node.target is CAST and all(is_plain(value) and value.dtype in FLOATS for value in values)


def before_upcast(node: Any) -> Any:
    """The kernels upcast what they load."""
    return node.args[0] if is_cast(node) and value_of(node).dtype == torch.float32 else node


def terms_of(node: fx.Node) -> list[Any]:
    """The two operands of a sum without broadcasting, and none for any other node."""
    if node.target is not aten.add.Tensor or node.kwargs or not is_plain(total := value_of(node)):
        return []
    values = list(map(value_of, node.args))
    fit = all(is_plain(value) and value.dtype in FLOATS and are_alike(value, total) for value in values)
    return list(node.args) if fit else []


def is_sum_over_rows(node: Any) -> bool:
    """Of a tensor with a fixed width, as for a bias's gradient."""
    if node.target is not aten.sum.dim_IntList or not is_plain(summed := value_of(node.args[0])) or summed.dim() < 2:
        return False
    is_over_rows = {dim % summed.dim() for dim in node.args[1] or ()} == set(range(summed.dim() - 1))
    return is_over_rows and width_of(node.args[0]) is not None and {summed.dtype, value_of(node).dtype} <= set(FLOATS)


def add_call(beside: fx.Node, target: Any, *args: Any) -> Any:
    """It inherits what tells Inductor that `beside` belongs to the backward pass."""
    with beside.graph.inserting_before(beside):
        node = beside.graph.call_function(target, args)
    with torch_private.faking():
        value = target(*fx.map_arg(args, value_of))
    kept = {key: entry for key, entry in beside.meta.items() if key not in ("tensor_meta", "eager_input_vals")}
    node.meta = kept | {"val": value}
    return node


def items_of(call: fx.Node, beside: fx.Node) -> list[Any]:
    return [add_call(beside, operator.getitem, call, place) for place in range(len(value_of(call)))]
