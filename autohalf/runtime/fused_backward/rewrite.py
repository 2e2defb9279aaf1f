"""Replaces marked ops, and the sums and casts around them, with the kernels that do all of it in one pass."""

from typing import Any

import torch
from torch import fx

from ..core import torch_private
from ..core.fx_graphs import ancestors
from . import marks, nodes, ops
from .marks import Mark
from .nodes import add_call, aten, value_of
from .totals import Shares, Totals

MOST_PARTS = 4  # of a concatenation: query, key, value and a gate


def fuse(graph: fx.Graph, smallest: int) -> None:
    totals = Totals()
    for mark in map(marks.mark_at, _backward_pass_of(graph)):
        if mark and mark.kind == marks.NORM:
            _fuse_norm(mark, totals)
    if totals.has_any:
        _tidy(graph)  # of the sums that those norms were decomposed into
    for node in filter(nodes.is_sum_over_rows, _backward_pass_of(graph)):
        grad = nodes.before_reshapes(node.args[0])
        has_same_rows = nodes.width_of(grad) == nodes.width_of(node.args[0])
        if has_same_rows and (shares := totals.shares_of.get(grad) or _fuse_bias(grad, totals, smallest)):
            totals.replace(node, shares)
    marks.remove_all(graph)
    if totals.has_any:
        _tidy(graph)
        totals.merge_launches(graph)
        _tidy(graph)


def _backward_pass_of(graph: fx.Graph) -> list[fx.Node]:
    return sorted(torch_private.backward_nodes(graph))


def _tidy(graph: fx.Graph) -> None:
    torch_private.sort_topologically(graph)
    graph.eliminate_dead_code()


def _fuse_norm(norm: Mark, totals: Totals) -> None:
    upstream, x, weight, mean, scale = norm.operands
    if (x_grad := norm.result()) is None or norm.result(1) is None:
        return
    if (cast := nodes.only_user(x_grad)) is not None and nodes.is_cast(cast):
        x_grad = cast
    x_grad, residual = _with_skip_connection(x_grad, norm)
    terms = [] if residual else nodes.terms_of(nodes.before_reshapes(upstream))
    if terms:
        upstream, residual = terms
    branch_grad, dropout = _branch_of(x_grad)
    call = add_call(
        norm.node, ops.NORM_BACKWARD, nodes.before_upcast(upstream), nodes.before_upcast(x), weight, mean, scale,
        residual and nodes.before_upcast(residual), bool(terms), value_of(x_grad).dtype,
        *_mask_of(dropout), branch_grad and value_of(branch_grad).dtype,
    )  # fmt: skip
    new_x_grad, new_branch_grad, shares = nodes.items_of(call, norm.node)
    of_weight, of_bias, of_branch = (Shares(shares, place) for place in range(3))
    x_grad.replace_all_uses_with(new_x_grad)
    if branch_grad:
        branch_grad.replace_all_uses_with(new_branch_grad)
    totals.shares_of[new_branch_grad if branch_grad else new_x_grad] = of_branch
    totals.replace(norm.result(1), of_weight)
    if norm.result(2) is not None:
        totals.replace(norm.result(2), of_bias)


def _with_skip_connection(x_grad: fx.Node, norm: Mark) -> tuple[fx.Node, fx.Node | None]:
    """The sum with what a skip connection brings, and that term. It may not wait for the norm's own results."""
    total = nodes.only_user(x_grad)
    others = [term for term in nodes.terms_of(total) if term is not x_grad] if total else []
    return (total, others[0]) if total and others and norm.node not in ancestors(others) else (x_grad, None)


def _branch_of(x_grad: fx.Node) -> tuple[Any, Mark | None]:
    """What a residual sum's branch makes of this gradient by a downcast, by dropout or by both, and that dropout."""
    downcasts = [user for user in x_grad.users if nodes.is_cast(user) and value_of(user).dtype != torch.float32]
    for given in (x_grad, *downcasts):
        for mark in filter(None, map(marks.mark_at, given.users)):
            if mark.kind == marks.DROPOUT and mark.result() is not None and mark.result().users:
                return mark.result(), mark
    return next(iter(downcasts), None), None


def _mask_of(dropout: Mark | None) -> tuple[fx.Node | None, float]:
    return (dropout.operands[1], dropout.mask_scale) if dropout else (None, 1.0)


def _fuse_bias(grad: fx.Node, totals: Totals, smallest: int) -> Shares | None:
    """The shares of this gradient's sum over its rows, if the kernel can compute both."""
    mark, dropout, gelu = marks.mark_behind(grad), None, None
    if mark and mark.kind in (marks.GELU, marks.TANH_GELU):
        gelu, parts = mark, mark.operands[:1]
        if (earlier := marks.mark_behind(parts[0])) and earlier.kind == marks.DROPOUT:
            dropout, parts = earlier, earlier.operands[:1]
    elif mark and mark.kind == marks.DROPOUT:
        dropout, parts = mark, mark.operands[:1]
    else:
        parts = _equal_parts_of(grad, smallest)
    if not parts or value_of(parts[0]).dtype != value_of(grad).dtype:
        return None
    activation = (gelu.operands[1], gelu.kind == marks.TANH_GELU) if gelu else (None, False)
    call = add_call(grad, ops.BIAS_BACKWARD, list(parts), *_mask_of(dropout), *activation)
    new_grad, shares = nodes.items_of(call, grad)
    grad.replace_all_uses_with(new_grad)
    return totals.shares_of.setdefault(new_grad, Shares(shares))


def _equal_parts_of(node: Any, smallest: int) -> list[fx.Node]:
    """Of a concatenation along the last dimension."""
    if node.target is not aten.cat.default or node.kwargs or node.args[1:] not in ((-1,), (value_of(node).dim() - 1,)):
        return []
    values = list(map(value_of, node.args[0]))
    fit = all(
        nodes.is_plain(each) and each.dtype == values[0].dtype and nodes.are_alike(each, values[0]) for each in values
    )
    return node.args[0] if fit and len(values) <= MOST_PARTS and nodes.usual_size(value_of(node)) >= smallest else []
