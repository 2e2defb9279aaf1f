"""The private APIs with which Inductor's joint graph of a forward and a backward pass is rewritten."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx


class JointRewrite(NamedTuple):
    # By op. Each function is given Inductor's own decomposition, and then the op's arguments.
    decompositions: dict[Any, Callable[..., Any]]
    rewrite: Callable[[fx.Graph], None]  # runs before Inductor's own passes
    identity: str  # for Inductor's caches, which cannot see what the other two do

    def for_inductor(self) -> tuple[dict[Any, Callable[..., Any]], dict[str, Any]]:
        """Its table of decompositions, and its settings."""
        from torch._inductor.custom_graph_pass import CustomGraphPass
        from torch._inductor.decomposition import select_decomp_table

        rewrite, identity, table = self.rewrite, self.identity, dict(select_decomp_table())

        class Pass(CustomGraphPass):
            def __call__(self, graph: fx.Graph) -> None:
                rewrite(graph)

            def uuid(self) -> str:
                return identity

        table |= {op: functools.partial(ours, table[op]) for op, ours in self.decompositions.items() if op in table}
        return table, {"joint_custom_pre_pass": Pass()}


def may_rewrite_joint_graphs() -> bool:
    """Older versions may leave the pass out of their caches' keys. The script may have set one of its own."""
    from torch._inductor import config

    return torch.__version__ >= "2.11" and not config.joint_custom_pre_pass


def backward_nodes(graph: fx.Graph) -> set[fx.Node]:
    """Those that follow from the gradients of the outputs. The forward pass cannot wait for any of them."""
    found = {node for node in graph.find_nodes(op="placeholder") if "tangents" in str(node.target)}
    for node in graph.nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def sort_topologically(graph: fx.Graph) -> None:
    """Only nodes that stand before one of their inputs move."""
    from torch._inductor.pattern_matcher import stable_topological_sort

    stable_topological_sort(graph)


def rms_norm_backward_op() -> Any:
    return torch.ops.aten._fused_rms_norm_backward.default


def unchecked_view_op() -> Any:
    return torch.ops.aten._unsafe_view.default
