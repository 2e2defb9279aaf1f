"""What lies behind a tensor in the autograd graph."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor

from . import torch_private

MODELS, UPCAST, SCALED = "autohalf models", "autohalf upcast", "autohalf scaled"  # keys in the metadata of a node


def is_upcast(node: Any) -> bool:
    """Whether this autograd node is where a model's 16-bit result became fp32."""
    return UPCAST in node.metadata


def original_edge(tensor: Any) -> Any:
    """The model computed on with the 16-bit tensor, so a gradient with respect to its copy is taken there."""
    node = tensor.grad_fn if isinstance(tensor, Tensor) else None
    return node.metadata[UPCAST] if node is not None and is_upcast(node) else tensor  # type: ignore[index]


class Ancestry(NamedTuple):
    leaves: list[Tensor]
    functions: set[type]  # the autograd Functions written in Python
    nodes: set[Any]


def ancestry(tensors: Iterable[Tensor], stop_at: Callable[[Any], bool] | None = None) -> Ancestry:
    found = Ancestry([], set(), set())
    pending, seen = [], found.nodes
    for tensor in tensors:
        if tensor.grad_fn is None and tensor.requires_grad:
            found.leaves.append(tensor)
        elif tensor.grad_fn is not None and tensor.grad_fn not in seen:
            seen.add(tensor.grad_fn)
            pending.append(tensor.grad_fn)
    while pending:
        node = pending.pop()
        if (leaf := torch_private.leaf_of(node)) is not None:
            found.leaves.append(leaf)
        elif function := torch_private.function_of(node):
            found.functions.add(function)
        for parent, _ in () if stop_at and stop_at(node) else node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                pending.append(parent)
    return found
