"""Follows a value back to the expressions that made it."""

import ast
from collections.abc import Iterator

from . import trees
from .project import MAX_FAN_OUT, Binding, Project
from .source import Source, last_name

_PASS_THROUGH_METHODS = frozenset({"to", "cuda", "cpu", "float", "eval", "train", "requires_grad_", "items", "values"})
_PASS_THROUGH_FUNCTIONS = frozenset(
    {"enumerate", "zip", "iter", "tqdm", "cycle", "islice", "deepcopy", "loader", "sharded"}
)


def origins(project: Project, source: Source, expression: ast.expr) -> list[tuple[Source, ast.expr]]:
    """The expressions that a value may have come from, through variables, containers, arguments and returns."""
    found: list[tuple[Source, ast.expr]] = []
    pending, seen = [(source, expression)], {expression}
    while pending and len(seen) < 8 * MAX_FAN_OUT:
        current = pending.pop()
        earlier = project.derived(_steps_back, *current)
        found += [] if earlier else [current]
        pending += [step for step in earlier if step[1] not in seen]
        seen.update(step[1] for step in earlier)
    return found


def instance_calls(project: Project, parameter: Binding) -> list[tuple[Source, ast.Call]]:
    """For a parameter of `__call__`, the calls of its class's objects."""
    method = parameter.source.scope_of(parameter.node)
    if getattr(method, "name", None) != "__call__":
        return []
    return project.derived(_calls_by_class).get(parameter.source.scope_of(method), [])


def _calls_by_class(project: Project) -> dict[ast.AST, list[tuple[Source, ast.Call]]]:
    """For all classes at once, since each would have to trace every call of the project."""
    found: dict[ast.AST, list[tuple[Source, ast.Call]]] = {}
    for source, call in project.calls:
        if not project.full_names(source, call.func):
            made = ((s, node) for s, node in origins(project, source, call.func) if isinstance(node, ast.Call))
            for cls in {maker.node for s, node in made for maker in project.definitions(s, node.func)}:
                found.setdefault(cls, []).append((source, call))
    return found


def _steps_back(project: Project, source: Source, node: ast.expr) -> list[tuple[Source, ast.expr]]:
    return list(_one_step_back(project, source, node))


def _one_step_back(project: Project, source: Source, node: ast.expr) -> Iterator[tuple[Source, ast.expr]]:
    if isinstance(node, ast.Name | ast.Attribute):
        for binding in project.definitions(source, node):
            if binding.value is not None:
                yield binding.source, binding.value
            elif binding.kind == "parameter":
                yield from project.arguments_for(binding)
    elif isinstance(node, ast.Subscript | ast.Starred | ast.DictComp):
        yield source, node.value
    elif isinstance(node, ast.ListComp):
        yield source, node.elt
    elif isinstance(node, ast.IfExp):
        yield from ((source, node.body), (source, node.orelse))
    elif isinstance(node, ast.Tuple | ast.List | ast.Dict):
        yield from ((source, item) for item in (node.values if isinstance(node, ast.Dict) else node.elts))
    elif isinstance(node, ast.Call):
        yield from _results_of(project, source, node)


def _results_of(project: Project, source: Source, call: ast.Call) -> Iterator[tuple[Source, ast.expr]]:
    if last_name(call.func) in _PASS_THROUGH_FUNCTIONS and project.full_names(source, call.func):
        yield from ((source, argument) for argument in call.args)
    elif isinstance(call.func, ast.Attribute) and call.func.attr in _PASS_THROUGH_METHODS:
        yield source, call.func.value
    else:
        for function in project.definitions(source, call.func):
            for node in trees.walk(function.node) if function.kind == "function" else ():
                if isinstance(node, ast.Return) and node.value is not None:
                    yield function.source, node.value
