"""The loops that train, and the code that each of their steps runs."""

import ast
from typing import TYPE_CHECKING

from . import trees
from .readers import LOOPS
from .source import Source

if TYPE_CHECKING:
    from . import Analysis

MAX_CALL_DEPTH = 3


def training_loops(analysis: "Analysis") -> dict[ast.AST, Source]:
    """The innermost loop around each backward call, or around the calls of the function that makes it."""
    found: dict[ast.AST, Source] = {}
    places: list[tuple[Source, ast.Call]] = [(site.source, site.call) for site in analysis.backward_sites]
    for _ in range(MAX_CALL_DEPTH):
        callers = []
        for source, call in places:
            scope = source.scope_of(call)
            if loop := next((node for node in source.enclosing(call) if isinstance(node, LOOPS)), None):
                found[loop] = source
            elif name := getattr(scope, "name", None):
                named = analysis.project.calls_by_name.get(name, [])
                callers += [c for c in named if scope in [f.node for f in analysis.models.functions_run_by(*c)]]
        places = callers
    return found


def calls_in_steps(analysis: "Analysis") -> list[tuple[Source, ast.Call]]:
    """In those loops and in the functions that they call, outside the models."""
    inside = [(s, n) for loop, s in analysis.training_loops.items() for n in trees.walk(loop) if type(n) is ast.Call]
    functions, direct = analysis.models.reached_from(inside), {call for _, call in inside}
    return [
        (source, call)
        for source, call in analysis.project.calls
        if (call in direct or source.scope_of(call) in functions) and not analysis.models.is_inside_model(source, call)
    ]
