"""The functions of a training step that are worth CUDA graphs of their own, although they are no model's forward."""

import ast
from typing import TYPE_CHECKING

from .. import trees
from ..model_calls import Grade
from ..source import Source, last_name
from .flags import flag_of
from .host_work import functions_run, is_loop_over_weights, needs_the_host

if TYPE_CHECKING:
    from .. import Analysis

_HARMLESS_DECORATORS = ("no_grad", "staticmethod", "graphed")


def graphed_functions(analysis: "Analysis") -> dict[ast.AST, str]:
    """Each with what it does."""
    verdicts = {function: _kind(analysis, source, function) for function, source in analysis.functions_in_steps.items()}
    return {function: kind for function, kind in verdicts.items() if kind}


def _kind(analysis: "Analysis", source: Source, function: ast.AST) -> str | None:
    if not isinstance(function, ast.FunctionDef) or function.name.startswith("__") or function.name == "forward":
        return None
    if any(last_name(getattr(d, "func", d)) not in _HARMLESS_DECORATORS for d in function.decorator_list):
        return None
    run = {function: source} | functions_run(analysis, source, function)
    sites = [site for site in analysis.backward_sites if site.source.scope_of(site.call) in run]
    own = trees.walk(function)
    has_loop = any(is_loop_over_weights(analysis, source, node) for node in own)
    if not (sites or has_loop) or any(site.kind != "grad" for site in sites):
        return None
    calls = (node for node in own if isinstance(node, ast.Call))
    runs_a_model = any(analysis.models.grade(source, call) >= Grade.CALLABLE for call in calls)
    for_the_host = [n for root, owner in run.items() for n in trees.walk(root) if needs_the_host(analysis, owner, n)]
    if for_the_host and (sites or not all(map(_is_counting, for_the_host))):
        return None
    if not sites:
        return None if runs_a_model else "updates weights in a loop"
    is_for_the_loss = all(flag_of(analysis.project, site.source, site.call, "create_graph") for site in sites)
    return "takes a model's derivatives" if runs_a_model and is_for_the_loss else None


def _is_counting(node: ast.AST) -> bool:
    """That rules a graph out, and the runtime merges the loop's ops instead."""
    return isinstance(node, ast.AugAssign | ast.If | ast.IfExp)
