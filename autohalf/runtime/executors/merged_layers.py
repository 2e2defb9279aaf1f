"""Turns linear layers that share their input, as query, key and value do, into one product of a traced graph."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

WIDEST = 1024  # a wider layer fills the GPU by itself
_ASSIGNMENTS = (operator.setitem, operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.ipow)


def merge_layers(graph: fx.GraphModule, weights: dict[fx.Node, torch.Tensor]) -> None:
    """`weights` are the graph's 16-bit inputs. The results become views, so nothing in the graph may write."""
    if any(map(writes, graph.graph.nodes)):
        return
    groups: dict[tuple, list[fx.Node]] = {}
    for node in graph.graph.find_nodes(op="call_function", target=F.linear):
        given: Any = (*node.args, None, None, None)
        x, weight, bias = given[:3]
        is_plain = not node.kwargs and weight in weights and (bias is None or bias in weights)
        if is_plain and len(weights[weight]) <= WIDEST and len(weights[weight]) % 8 == 0 and not _is_returned(node):
            groups.setdefault((x, bias is None), []).append(node)
    for (x, has_no_bias), layers in groups.items():
        if len(layers) > 1:
            with graph.graph.inserting_before(min(layers)):
                add = graph.graph.call_function
                weight = add(torch.cat, ([layer.args[1] for layer in layers],))
                bias = None if has_no_bias else add(torch.cat, ([layer.args[2] for layer in layers],))
                widths = [len(weights[layer.args[1]]) for layer in layers]  # type: ignore[index]
                parts = add(torch.split, (add(F.linear, (x, weight, bias)), widths, -1))
                results = [add(operator.getitem, (parts, index)) for index in range(len(layers))]
            for layer, result in zip(layers, results, strict=True):
                layer.replace_all_uses_with(result)
                graph.graph.erase_node(layer)


def writes(node: fx.Node) -> bool:
    name = str(getattr(node.target, "__name__", node.target))
    in_place = node.op.startswith("call") and name.endswith("_") and not name.endswith("__")
    switches_gradients = name == "_set_grad_enabled"
    asks_in_place = node.kwargs.get("inplace") or (name == "dropout" and node.args[3:] == (True,))
    return bool(in_place or switches_gradients or asks_in_place or node.target in _ASSIGNMENTS)


def _is_returned(node: fx.Node) -> bool:
    return any(user.op == "output" for user in node.users)
