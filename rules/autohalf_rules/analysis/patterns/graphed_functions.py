"""The functions of a training step that are worth CUDA graphs of their own, although they are no model's forward."""

import ast
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeGuard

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
    kinds = {function: kind for function, kind in verdicts.items() if kind}
    return dict.fromkeys(_losses_under_accelerate(analysis), "computes the loss") | kinds


def _losses_under_accelerate(analysis: "Analysis") -> Iterator[ast.AST]:
    """The functions that a loop calls for its loss. Elsewhere, `whole_step` takes in what they do around the model."""
    if not any(driver.kind == "Accelerate" for driver in analysis.drivers):
        return
    for source, call in itertools.chain(*analysis.training_calls.values()):
        found = {function.node: function.source for function in analysis.models.functions_run_by(source, call)}
        inner = {f for outer, owner in found.items() for f in functions_run(analysis, owner, outer) if f is not outer}
        for function in (f for f in found if f in analysis.functions_in_steps and f not in inner):
            run = {function: found[function]} | functions_run(analysis, found[function], function)
            has_backward = any(site.source.scope_of(site.call) in run for site in analysis.backward_sites)
            # A `while` here is mostly one over a tensor's dimensions.
            needs_python = not all(isinstance(node, ast.While) for node in _for_the_host(analysis, run))
            if _can_be_decorated(function) and not has_backward and not needs_python:
                yield function


def _for_the_host(analysis: "Analysis", run: dict[ast.AST, Source]) -> list[ast.AST]:
    found = (node for root, owner in run.items() for node in trees.walk(root) if needs_the_host(analysis, owner, node))
    # `super()` cannot move to another function, but these stay where they are.
    return [node for node in found if not isinstance(node, ast.Call) or last_name(node.func) != "super"]


def _can_be_decorated(function: ast.AST) -> TypeGuard[ast.FunctionDef]:
    if not isinstance(function, ast.FunctionDef) or function.name.startswith("__") or function.name == "forward":
        return False
    return all(last_name(getattr(d, "func", d)) in _HARMLESS_DECORATORS for d in function.decorator_list)


def _kind(analysis: "Analysis", source: Source, function: ast.AST) -> str | None:
    if not _can_be_decorated(function):
        return None
    run = {function: source} | functions_run(analysis, source, function)
    sites = [site for site in analysis.backward_sites if site.source.scope_of(site.call) in run]
    own = trees.walk(function)
    has_loop = any(is_loop_over_weights(analysis, source, node) for node in own)
    if not (sites or has_loop) or any(site.kind != "grad" for site in sites):
        return None
    calls = (node for node in own if isinstance(node, ast.Call))
    runs_a_model = any(analysis.models.grade(source, call) >= Grade.CALLABLE for call in calls)
    for_the_host = _for_the_host(analysis, run)
    if for_the_host and (sites or not all(map(_is_counting, for_the_host))):
        return None
    if not sites:
        return None if runs_a_model else "updates weights in a loop"
    is_for_the_loss = all(flag_of(analysis.project, site.source, site.call, "create_graph") for site in sites)
    return "takes a model's derivatives" if runs_a_model and is_for_the_loss else None


def _is_counting(node: ast.AST) -> bool:
    """That rules a graph out, and the runtime merges the loop's ops instead."""
    return isinstance(node, ast.AugAssign | ast.If | ast.IfExp)
