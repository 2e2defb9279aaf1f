"""Finds the ops that treat each token by itself, and the layouts of their results. Any other op mixes the tokens."""

import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ..core import torch_private
from . import attention
from .layouts import Layout, features, holds_tokens
from .op_graph import argument, aten, is_from_data, name_of, value_of
from .sizes import OpenSize, generic, is_fixed, shape_of
from .spellings import LOSSES, NO_REDUCTION

# Torch does not tag these as pointwise.
_POINTWISE = frozenset({
    "dropout", "detach", "alias", "masked_fill", "where", "gelu", "silu", "mish", "elu", "selu", "celu", "leaky_relu",
    "relu6", "hardtanh", "hardswish", "hardsigmoid", "softplus", "log_sigmoid", "rsub", "__and__", "__or__",
})  # fmt: skip
# Each works along the dimensions in its argument `dim`.
_ALONG = frozenset({
    "softmax", "log_softmax", "sum", "mean", "var", "std", "var_mean", "std_mean", "amax", "amin", "max", "min",
    "argmax", "norm", "linalg_vector_norm", "logsumexp", "cumsum", "glu", "cat", "slice", "narrow", "select",
    "split_with_sizes", "unbind", "gather", "topk", "repeat_interleave", "cosine_similarity",
})  # fmt: skip
# These are pointwise where they do not reduce.
_POINTWISE_LOSSES = frozenset({
    "kl_div", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy_with_logits",
})  # fmt: skip
_LAYERS = (aten.linear.default, aten.layer_norm.default, aten.rms_norm.default)


class RowOp(NamedTuple):
    layouts: list[Layout]  # of its result, or of each of them
    operands: dict[fx.Node, Layout]  # those that it takes packed, each with the layout that it has to be in
    target: Any
    args: tuple  # for packed operands
    kwargs: Any

    @property
    def layout(self) -> Layout:
        return self.layouts[0]


class RowOps(dict[fx.Node, RowOp]):
    """With three dimensions, an embedding or the input of a layer is taken for a batch of sequences.

    That is no assumption about the model: whatever the dimensions mean, a row is skipped only if nothing reads it.
    """

    def __init__(self, nodes: Iterable[fx.Node], *, batch_first: bool) -> None:
        super().__init__()
        self._batch_first = batch_first
        for node in nodes:
            if not is_from_data(node) and node.op == "call_function" and (found := self._examine(node)):
                self[node] = found

    def layout_of(self, node: Any) -> Layout | None:
        return self[node].layout if isinstance(node, fx.Node) and node in self else None

    def _examine(self, node: Any) -> RowOp | None:
        if node.target in _LAYERS:
            return self._layer(node)
        if node.target is aten.embedding.default:
            return self._lookup(node)
        if not any(operand in self for operand in node.all_input_nodes):
            return None
        if node.target is operator.getitem:
            whole, place = self[node.args[0]], node.args[1]
            return _as_it_is(node, whole.layouts[place], {node.args[0]: whole.layout})
        if node.target is aten.scaled_dot_product_attention.default:
            return self._attention(node)
        name = name_of(node.target)
        if name in _ALONG and any(formal.name == "dim" for formal in torch_private.schema_of(node.target).arguments):
            return self._along(node)
        if (
            name in _POINTWISE
            or (name in _POINTWISE_LOSSES and argument(node, "reduction") == NO_REDUCTION)
            or torch.Tag.pointwise in getattr(node.target, "tags", ())
            or node.target is aten.to.dtype
        ):
            return self._pointwise(node)
        layout = self.layout_of(node.args[0])
        return self._rearranged(node, layout) if layout else None

    def _layer(self, node: Any) -> RowOp | None:
        x = node.args[0]
        layout = self.layout_of(x)
        if layout is None and value_of(x).dim() == 3:
            layout = Layout.of_activations(value_of(x).shape, batch_first=self._batch_first)
        is_linear = node.target is aten.linear.default
        mixed = 1 if is_linear else len(node.args[1])
        if layout is None or not layout.is_free(*range(-mixed, 0)) or x in node.args[1:]:
            return None
        if is_linear and [value_of(part).dim() for part in node.args[1:] if part is not None] not in ([2], [2, 1]):
            return None
        return _as_it_is(node, layout.with_features(shape_of(value_of(node))), {x: layout})

    def _lookup(self, node: fx.Node) -> RowOp | None:
        is_plain = not argument(node, "scale_grad_by_freq") and value_of(node).dim() == 3
        layout = Layout.of_activations(value_of(node).shape, batch_first=self._batch_first) if is_plain else None
        return _as_it_is(node, layout, {node.args[1]: layout.with_dims(layout.dims[:2])}) if layout else None

    def _widest(self, operands: Iterable[fx.Node]) -> Layout | None:
        layouts = filter(None, map(self.layout_of, operands))
        return max(layouts, key=lambda layout: layout.grid[0] * layout.grid[1], default=None)

    def _pointwise(self, node: fx.Node) -> RowOp | None:
        widest = self._widest(node.all_input_nodes)
        if not isinstance(value_of(node), Tensor) or _has_open_sizes(node) or "memory_format" in node.kwargs:
            return self._rearranged(node, widest) if node.target is aten.clone.default and widest else None
        if widest is None or (layout := widest.with_features(shape_of(value_of(node)))) is None:
            return None
        operands = {x: _as_broadcast(layout, shape_of(value_of(x))) for x in node.all_input_nodes}
        return _as_it_is(node, layout, {x: wanted for x, wanted in operands.items() if wanted})

    def _along(self, node: fx.Node) -> RowOp | None:
        given, widest = argument(node, "dim"), self._widest(node.all_input_nodes)
        if widest is None or given is None or given == [] or node.target is aten.repeat_interleave.self_Tensor:
            return None
        rank = len(widest.dims)
        dims = [dim % rank - rank for dim in ([given] if isinstance(given, int) else given)]
        if node.target is aten.slice.Tensor and not widest.is_free(*dims):
            return _shifted(node, widest, dims[0])
        shapes = {x: shape_of(value_of(x)) for x in node.all_input_nodes}
        if not widest.is_free(*dims) or _has_open_sizes(node) or any(len(shape) != rank for shape in shapes.values()):
            return None
        reduced = widest.with_dims([dim for place, dim in enumerate(widest.dims) if place - rank not in dims])
        results = map(shape_of, torch_private.tree_leaves(value_of(node)))
        layouts: Any = [(widest if len(shape) == rank else reduced).with_features(shape) for shape in results]
        operands: Any = {x: widest.with_features(shape) for x, shape in shapes.items()}
        if None in layouts or None in operands.values():
            return None
        place = [formal.name for formal in torch_private.schema_of(node.target).arguments].index("dim")
        args = (*node.args[:place], dims[0] if isinstance(given, int) else dims, *node.args[place + 1 :])
        return RowOp(layouts, operands, node.target, args, node.kwargs) if place < len(node.args) else None

    def _rearranged(self, node: fx.Node, layout: Layout) -> RowOp | None:
        x: Any = node.args[0]
        if not isinstance(value_of(node), Tensor):
            return None
        shape, operands = shape_of(value_of(node)), {x: layout}
        if node.target is aten.reshape.default and (reshaped := layout.reshaped(shape)):
            return RowOp([reshaped], operands, node.target, (x, [-1, *features(reshaped.dims)]), {})
        if node.target is aten.expand.default and (expanded := layout.with_features(shape)):
            return RowOp([expanded], operands, _expanded, (x, features(expanded.dims)), {})
        if node.target is aten.permute.default:
            order: Any = node.args[1]
            permuted = layout.with_dims([layout.dims[dim] for dim in order])
            return RowOp([permuted], operands, node.target, (x, [0, *(dim + 1 for dim in order)]), {})
        if node.target in (aten.contiguous.default, aten.clone.default):
            return RowOp([layout], operands, aten.contiguous.default, (x,), {})
        if node.target is aten.view_as_real.default:
            return _as_it_is(node, layout.with_dims([*layout.dims, (2,)]), operands)
        if node.target is aten.view_as_complex.default and layout.is_free(-1):
            return RowOp([layout.with_dims(layout.dims[:-1])], operands, _as_complex, (x,), {})
        if node.target in LOSSES and node.args[3] == NO_REDUCTION and (targets := layout_of_targets(node, layout)):
            operands[node.args[1]] = targets
            return RowOp([targets], operands, _row_losses, (node.target, *node.args), {})
        return None

    def _attention(self, node: fx.Node) -> RowOp | None:
        layout = self.layout_of(node.args[0])
        if layout is None or not attention.is_by_heads(layout) or not is_from_data(argument(node, "attn_mask")):
            return None
        if shape_of(value_of(node))[:3] != shape_of(value_of(node.args[0]))[:3]:
            return None
        return _as_it_is(node, layout.with_features(shape_of(value_of(node))), {node.args[0]: layout})


def layout_of_targets(loss: fx.Node, scores: Layout) -> Layout | None:
    """Of a loss whose first operand has a row for each class index in its second."""
    has_indices = value_of(loss.args[1]).dtype == torch.int64 and value_of(loss.args[1]).dim() == 1
    return scores.with_dims(scores.dims[:1]) if has_indices and len(scores.dims) == 2 and scores.is_free(1) else None


def _as_it_is(node: fx.Node, layout: Layout | None, operands: dict) -> RowOp | None:
    return RowOp([layout], operands, node.target, node.args, node.kwargs) if layout else None


def _has_open_sizes(node: fx.Node) -> bool:
    sizes = (leaf for leaf in torch_private.tree_leaves((node.args, node.kwargs)) if isinstance(leaf, OpenSize))
    return name_of(node.target) in _ALONG and not all(is_fixed(abs(generic(size))) for size in sizes)


def _as_broadcast(result: Layout, shape: tuple[int, ...]) -> Layout | None:
    """The layout of a pointwise op's operand. None if it is the same for every token."""
    pairs = list(zip(result.dims, (1,) * (len(result.dims) - len(shape)) + shape, strict=True))
    if all(size == 1 for dim, size in pairs if holds_tokens(dim)):
        return None
    return result.with_dims([dim if holds_tokens(dim) or size > 1 else () for dim, size in pairs])


def _shifted(node: Any, layout: Layout, dim: int) -> RowOp | None:
    x, _, start, _, step = node.args
    shifted = layout.sliced(dim, generic(start or 0), shape_of(value_of(node))[dim]) if step == 1 else None
    return RowOp([shifted], {x: layout}, aten.alias.default, (x,), {}) if shifted else None


def _expanded(x: Tensor, sizes: list[int]) -> Tensor:
    return x.reshape(len(x), *[1] * (len(sizes) + 1 - x.dim()), *x.shape[1:]).expand(-1, *sizes)


def _as_complex(x: Tensor) -> Tensor:
    return torch.view_as_complex(x.contiguous())


def _row_losses(op: Any, scores: Tensor, target: Tensor, *options: Any) -> Tensor:
    return op(scores.flatten(0, 1), target.flatten(), *options).view(target.shape)
