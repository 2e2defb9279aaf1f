"""Adds an op to a graph in one spelling of the many that torch has, so that the analysis needs few rules."""

import math
import operator
from typing import Any

import torch
from torch import fx

from .op_graph import OpGraph, aten, name_of, value_of
from .sizes import shape_of

NO_REDUCTION = 0
LOSSES = (aten.cross_entropy_loss.default, aten.nll_loss_nd.default)
_RESHAPES = frozenset({
    "view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as", "ravel",
})  # fmt: skip
_PERMUTATIONS = frozenset({"t", "transpose", "permute", "movedim", "moveaxis", "swapaxes", "swapdims", "mT", "numpy_T"})
_FILLED = {"zeros_like": 0, "new_zeros": 0, "empty_like": 0, "new_empty": 0, "ones_like": 1, "new_ones": 1}


def add(ops: OpGraph, op: Any, args: tuple, kwargs: dict, result: Any) -> fx.Node:
    """`args` are nodes, with the defaults filled in."""
    name = name_of(op)
    x: Any = args[0] if args else None
    if name in _RESHAPES and result.dtype == value_of(x).dtype:
        return ops.add(aten.reshape.default, (x, list(result.shape)), value=result)
    if name in _PERMUTATIONS:
        return ops.add(aten.permute.default, (x, _order(op, args)), value=result)
    if name in ("expand", "expand_as", "broadcast_to"):
        return ops.add(aten.expand.default, (x, list(result.shape)), value=result)
    if name in ("to", "type_as", "_to_copy") and result.device == value_of(x).device:
        return ops.add(aten.to.dtype, (x, result.dtype, False, result.dtype == value_of(x).dtype), value=result)
    if name in ("to", "type_as", "_to_copy") and x.target is aten.full.default and x.kwargs["dtype"] == result.dtype:
        return full(ops, x.args[1], result)
    if name in _FILLED or name in ("full_like", "new_full"):  # they read no value of their operand's
        return full(ops, _FILLED.get(name, args[-1]), result)
    if name in ("rand_like", "randn_like"):
        return ops.add(op, (full(ops, 0, value_of(x)), *args[1:]), kwargs, result)
    if name in ("split", "chunk"):
        sizes = [part.shape[args[2]] for part in result]
        return ops.add(aten.split_with_sizes.default, (x, sizes, args[2]), value=result)
    if name in ("cat", "concat", "concatenate") and result.dim() > 1:
        return _cat(ops, args[0], args[1], result)
    if name == "slice" and shape_of(result) == shape_of(value_of(x)) and args[4] == 1:  # older versions run each `:`
        return ops.add(aten.reshape.default, (x, list(result.shape)), value=result)
    if name == "stack":
        shape = [*result.shape[: args[1] % result.dim()], 1, *result.shape[args[1] % result.dim() + 1 :]]
        parts = [ops.call(aten.reshape.default, part, shape) for part in args[0]]
        return ops.add(aten.cat.default, (parts, args[1]), value=result)
    if op in (aten.matmul.default, aten.mm.default) and value_of(args[1]).dim() == 2:
        return _linear(ops, args[0], args[1], None, result)
    if op is aten.addmm.default and value_of(x).shape == result.shape[1:] and set(kwargs.values()) <= {1}:
        return _linear(ops, args[1], args[2], x, result)
    if op in LOSSES and value_of(x).dim() > 1 and value_of(args[1]).dtype == torch.int64:
        return _loss_of_rows(ops, op, args)
    return ops.add(op, args, kwargs, result)


def full(ops: OpGraph, filling: Any, like: torch.Tensor) -> fx.Node:
    return ops.add(aten.full.default, (list(like.shape), filling), {"dtype": like.dtype, "device": like.device}, like)


def part_of(ops: OpGraph, whole: fx.Node, place: int) -> fx.Node:
    return ops.add(operator.getitem, (whole, place), value=value_of(whole)[place])


def _order(op: Any, args: tuple) -> list[int]:
    numbered = torch.empty(list(range(2, 2 + value_of(args[0]).dim())), device="meta")
    return [size - 2 for size in op(numbered, *args[1:]).shape]


def _cat(ops: OpGraph, parts: list[fx.Node], dim: int, result: torch.Tensor) -> fx.Node:
    """An empty vector may be among the parts, as when a cache of keys is first filled. It only lends its dtype."""
    kept = [part for part in parts if value_of(part).dim() > 1]
    if len(kept) == 1:
        return ops.add(aten.to.dtype, (kept[0], result.dtype, False, True), value=result)
    joined = ops.call(aten.cat.default, kept, dim)
    return joined if value_of(joined).dtype == result.dtype else ops.call(aten.to.dtype, joined, result.dtype)


def _linear(ops: OpGraph, x: fx.Node, matrix: fx.Node, bias: fx.Node | None, result: torch.Tensor) -> fx.Node:
    return ops.add(aten.linear.default, (x, ops.call(aten.permute.default, matrix, [1, 0]), bias), value=result)


def _loss_of_rows(ops: OpGraph, op: Any, args: tuple) -> fx.Node:
    """Over a matrix with a row for each target."""
    scores, target, weight, reduction, ignored, *smoothing = args
    shape, rank = value_of(target).shape, value_of(scores).dim()
    if rank > 2:
        count = math.prod(shape)
        classes_last = ops.call(aten.permute.default, scores, [0, *range(2, rank), 1])
        scores = ops.call(aten.reshape.default, classes_last, [count, value_of(scores).shape[1]])
        target = ops.call(aten.reshape.default, target, [count])
    loss = ops.call(op, scores, target, weight, reduction, ignored, *smoothing)
    if reduction != NO_REDUCTION:
        return loss
    # This changes no value, but shows that the ignored rows do not count.
    loss = ops.call(aten.mul.Tensor, loss, ops.call(aten.ne.Scalar, target, ignored))
    return ops.call(aten.reshape.default, loss, list(shape))
