"""What a CUDA graph could not hold, as far as the text shows it. The runtime has the last word."""

import ast
from typing import TYPE_CHECKING

from .. import trees
from ..source import Source, last_name
from .lifted_lines import REFLECTING_CALLS

if TYPE_CHECKING:
    from .. import Analysis

_HOST_CALLS = (
    *REFLECTING_CALLS, "tolist", "numpy", "cpu", "next", "print", "time", "async_item", "async_copy", "sync_items",
)  # fmt: skip
_HOST_PACKAGES = ("random.", "numpy.random.", "time.", "logging.", "wandb.", "os.")
_LISTS_OF_WEIGHTS = ("parameters", "named_parameters", "buffers", "named_buffers", "state_dict")


def needs_the_host(analysis: "Analysis", source: Source, node: ast.AST) -> bool:
    """Of this node alone."""
    match node:
        case ast.Call(callee):
            is_mode_switch = isinstance(callee, ast.Attribute) and callee.attr == "eval" and not node.args
            names = analysis.project.full_names(source, callee)
            return (last_name(callee) in _HOST_CALLS and not is_mode_switch) or any(
                n.startswith(_HOST_PACKAGES) for n in names
            )
        case ast.If(test) | ast.IfExp(test):  # every so many steps
            return any(isinstance(part, ast.Mod) for part in ast.walk(test))
        case ast.AugAssign(ast.Attribute(), _, ast.Constant()):  # a counter
            return True
    return isinstance(node, ast.Yield | ast.YieldFrom | ast.Await | ast.While)


def functions_run(analysis: "Analysis", source: Source, node: ast.AST) -> dict[ast.AST, Source]:
    """The project's own that the calls in this node lead to, apart from the models' forward passes."""
    found: dict[ast.AST, Source] = {}
    pending = [(source, node)]
    while pending:
        owner, root = pending.pop()
        for call in (call for call in trees.walk(root) if isinstance(call, ast.Call)):
            if last_name(call.func) == "step" and not call.args:  # an optimizer's, which a replay calls for real
                continue
            for function in analysis.models.functions_run_by(owner, call):
                if function.node not in found:
                    found[function.node] = function.source
                    pending.append((function.source, function.node))
    return found


def leads_to_the_host(analysis: "Analysis", source: Source, node: ast.AST) -> bool:
    roots = {node: source} | functions_run(analysis, source, node)
    return any(needs_the_host(analysis, owner, part) for root, owner in roots.items() for part in trees.walk(root))


def is_loop_over_weights(analysis: "Analysis", source: Source, node: ast.AST) -> bool:
    """Such as a soft update or an EMA."""
    if not isinstance(node, ast.For) or node.orelse:
        return False
    names = [name for name in trees.walk(node.iter) if isinstance(name, ast.Name | ast.Attribute)]
    given = [
        b.value for name in names for b in analysis.project.definitions(source, name) if b.kind == "value" and b.value
    ]
    calls = (call for root in (node.iter, *given) for call in trees.walk(root) if isinstance(call, ast.Call))
    if not any(last_name(call.func) in _LISTS_OF_WEIGHTS for call in calls):
        return False
    inside = [part for statement in node.body for part in trees.walk(statement)]
    reads_gradients = any(isinstance(part, ast.Attribute) and part.attr == "grad" for part in inside)
    return not reads_gradients and any(map(is_in_place_op, inside))


def is_in_place_op(node: ast.AST) -> bool:
    name = last_name(node.func) or "" if isinstance(node, ast.Call) else ""
    return name.endswith("_") and not name.endswith(("__", "requires_grad_"))
