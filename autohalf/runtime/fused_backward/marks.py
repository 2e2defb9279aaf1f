"""Notes where a norm, GELU or dropout is differentiated, since Inductor takes such ops apart before any pass sees them.

Each is decomposed as usual, and its results go through a mark that also names its operands. Where no kernel takes the
op's place, the mark is removed again, and the graph is the one that Inductor would have had.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ..core import torch_private
from . import nodes, ops

aten = torch.ops.aten
NORM, GELU, TANH_GELU, DROPOUT = "norm", "gelu", "tanh gelu", "dropout"
NARROWEST_NORM, WIDEST_NORM = 256, 4096  # a wider row does not fit in the registers


def _mark(results: list[Tensor], kind: str, operands: list[Tensor | None], mask_scale: float) -> list[Tensor]:
    """It runs only in a subgraph that the pass is not given, such as a branch of `torch.cond`."""
    return [result.new_empty_strided(result.shape, result.stride()).copy_(result) for result in results]


MARK = ops.register(_mark, _mark, is_kernel=False)


class Mark(NamedTuple):
    node: fx.Node
    kind: str
    operands: list[Any]  # the gradient that arrives comes first
    mask_scale: float

    def result(self, place: int = 0) -> Any:
        """None if nothing uses it."""
        return next((user for user in self.node.users if user.args[1] == place), None)


def mark_at(node: fx.Node) -> Mark | None:
    given: Any = node.args
    return Mark(node, *given[1:]) if node.target is MARK else None


def mark_behind(result: fx.Node) -> Mark | None:
    """The mark whose first result this is."""
    given: Any = result.args
    return mark_at(given[0]) if nodes.is_item(result) and given[1] == 0 else None


def remove_all(graph: fx.Graph) -> None:
    for mark in graph.find_nodes(op="call_function", target=MARK):
        for item in list(mark.users):
            item.replace_all_uses_with(mark.args[0][item.args[1]])
            graph.erase_node(item)
        graph.erase_node(mark)


def marking_decompositions(device: torch.device, smallest: int) -> dict[Any, Callable[..., Any]]:
    marker = functools.partial(_marked, device, smallest)
    by_op = {
        aten.native_layer_norm_backward.default: _layer_norm,
        torch_private.rms_norm_backward_op(): _rms_norm,
        aten.gelu_backward.default: _gelu,
        aten.native_dropout_backward.default: _dropout,
    }
    return {op: functools.partial(marker, describe) for op, describe in by_op.items()}


Description = tuple[str, list[Any], float] | None  # as in a `Mark`


def _layer_norm(upstream: Tensor, x: Tensor, shape: list, mean: Any, scale: Tensor, *rest: Any) -> Description:
    weight, *_, wanted = rest
    # Without a sum over the rows, Inductor needs only one pass too, and fuses it with what surrounds it.
    if len(shape) != 1 or not all(wanted[:2]) or weight is None or not isinstance(width := x.shape[-1], int):
        return None
    return (NORM, [upstream, x, weight, mean, scale], 1.0) if NARROWEST_NORM <= width <= WIDEST_NORM else None


def _rms_norm(upstream: Tensor, x: Tensor, shape: list, *rest: Any) -> Description:
    return _layer_norm(upstream, x, shape, None, *rest)


def _gelu(upstream: Tensor, x: Tensor, approximate: str = "none") -> Description:
    return TANH_GELU if approximate == "tanh" else GELU, [upstream, x], 1.0


def _dropout(upstream: Tensor, mask: Tensor, scale: Any) -> Description:
    return (DROPOUT, [upstream, mask], scale) if isinstance(scale, float) else None


def _marked(
    device: torch.device,
    smallest: int,
    describe: Callable[..., Description],
    decompose: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    decomposed, description = decompose(*args, **kwargs), describe(*args, **kwargs)
    if decomposed is NotImplemented or description is None:
        return decomposed
    results = [decomposed] if isinstance(decomposed, Tensor) else list(decomposed)
    present, (upstream, other, *_) = [result for result in results if result is not None], description[1]
    tensors = [tensor for tensor in (*present, *description[1]) if tensor is not None]
    if not all(nodes.is_plain(each) and each.device == device for each in tensors):
        return decomposed
    if not nodes.are_alike(upstream, other) or not upstream.dim() or nodes.usual_size(upstream) < smallest:
        return decomposed
    marked = iter(MARK(present, *description))
    results = [None if result is None else next(marked) for result in results]
    return results[0] if isinstance(decomposed, Tensor) else tuple(results)
