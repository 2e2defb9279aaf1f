"""Joins a wide output layer with its cross-entropy, where nothing else reads the logits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

import autohalf_kernels as kernels

from ..fused_ops.output_layer import WIDE_LAYER, is_odd_and_wide
from .op_graph import OpGraph, aten, value_of
from .sizes import is_fixed, shape_of

_REDUCTIONS = {1: "mean", 2: "sum"}
_COPIES = (aten.contiguous.default, aten.clone.default, aten.alias.default)


def linear_loss(
    x: Tensor, target: Tensor, layer: tuple, reduction: int, ignored: int, smoothing: float, in_chunks: bool
) -> Tensor:
    """The arguments that it shares with ATen's losses stand in the same places."""
    options = target, ignored, smoothing, _REDUCTIONS[reduction]
    if in_chunks:
        return kernels.linear_cross_entropy(x, layer[0], layer[1], *options)
    linear = kernels.aligned_linear if is_odd_and_wide(x, layer[0]) else F.linear
    return kernels.cross_entropy(linear(x, *layer), *options)


def fuse_heads(ops: OpGraph, *, in_chunks: bool) -> int:
    """Returns how many there were."""
    nodes = ops.needed()
    needed, fused = set(nodes), 0
    for loss in [node for node in nodes if node.target is aten.cross_entropy_loss.default]:
        _, target, class_weights, reduction, ignored, smoothing = loss.args
        is_plain = class_weights is None and reduction in _REDUCTIONS and value_of(target).dtype == torch.int64
        if is_plain and value_of(loss).dtype == torch.float32 and (way := _way_from_layer(loss, needed, ops.outputs)):
            with ops.graph.inserting_before(loss):
                x, layer = _same_way_for_input(ops, way)
                args = (x, target, layer, reduction, ignored, smoothing, in_chunks)
                joined = ops.add(linear_loss, args, value=value_of(loss))
            loss.replace_all_uses_with(joined)
            ops.outputs = [joined if output is loss else output for output in ops.outputs]
            fused += 1
    return fused


def _way_from_layer(loss: fx.Node, needed: set[fx.Node], outputs: list[Any]) -> list[tuple[fx.Node, int]]:
    """The layer and the ops that only move its rows, each with the dimension of the classes in its result."""
    node: Any = loss.args[0]
    way, shape, dim = list[tuple[fx.Node, int]](), shape_of(value_of(node)), -1
    if len(shape) != 2 or shape[1] < WIDE_LAYER or not is_fixed(shape[1]):
        return []
    while node.op == "call_function" and node not in outputs and sum(user in needed for user in node.users) == 1:
        way.insert(0, (node, dim))
        if node.target is aten.linear.default:
            return way if dim == -1 and value_of(node.args[1]).dim() == 2 else []
        if node.target is aten.permute.default:
            dim = node.args[1][dim] - len(node.args[1])
        elif not _keeps_rows(node, dim):
            break
        node = node.args[0]
    return []


def _keeps_rows(node: Any, dim: int) -> bool:
    if node.target is aten.reshape.default:
        return dim == -1 and shape_of(value_of(node))[-1] == shape_of(value_of(node.args[0]))[-1]
    if node.target is aten.slice.Tensor:  # of the classes, to drop those that were added for alignment
        return not _slices_classes(node, dim) or (not node.args[2] and node.args[4] == 1)
    return node.target in _COPIES or (node.target is aten.to.dtype and node.args[1] == torch.float32)


def _slices_classes(node: Any, dim: int) -> bool:
    return (node.args[1] - dim) % value_of(node).dim() == 0


def _same_way_for_input(ops: OpGraph, way: list[tuple[Any, int]]) -> tuple[fx.Node, tuple]:
    x, *layer = way[0][0].args
    for node, dim in way[1:]:
        if node.target is aten.reshape.default:
            x = ops.call(node.target, x, [*node.args[1][:-1], value_of(x).shape[-1]])
        elif node.target is aten.slice.Tensor and _slices_classes(node, dim):
            layer = [part and _first_rows(ops, part, value_of(node).shape[dim]) for part in layer]
        elif node.target in (aten.slice.Tensor, aten.permute.default):
            x = ops.call(node.target, x, *node.args[1:])
    return x, tuple(layer)


def _first_rows(ops: OpGraph, part: Any, count: int) -> fx.Node:
    """The kernels take an odd number of classes as it is, so a weight need not be padded for alignment."""
    if part.target is aten.pad.default and not any(part.args[1][:-1]) and len(value_of(part.args[0])) == count:
        return part.args[0]
    return ops.call(aten.slice.Tensor, part, 0, 0, count, 1)
