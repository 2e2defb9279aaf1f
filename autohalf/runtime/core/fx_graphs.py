"""What lies behind a node in a traced graph."""

from collections.abc import Iterable

from torch import fx


def ancestors(wanted: Iterable[fx.Node]) -> set[fx.Node]:
    """With the nodes themselves."""
    found, pending = set(), list(wanted)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found
