"""The calls of a function or a module's `forward`, where all of them can be found."""

import ast

from .project import Project
from .readers import readers
from .source import Function, Source, last_name

Call = tuple[Source, ast.Call]
MAX_DEPTH = 4


def callers_of(project: Project, source: Source, function: ast.AST) -> list[Call]:
    """Empty if there may be calls that cannot be seen."""
    if not isinstance(function, Function):
        return []
    cls = source.scope_of(function)
    if not isinstance(cls, ast.ClassDef) or function.name != "forward":
        return _calls_of_every_mention(project, function.name)
    found = []
    for owner, made in _calls_of_every_mention(project, cls.name):
        match owner.parent[made]:
            case ast.Assign([ast.Attribute(ast.Name("self"), name)]):
                holder = next((node for node in owner.ancestors(made) if isinstance(node, ast.ClassDef)), owner.tree)
                uses = [a for a in owner.attributes.get(name, []) if holder in owner.ancestors(a)]
                calls = _as_calls([(owner, use) for use in uses if isinstance(use.ctx, ast.Load)])
            case _:
                calls = []
        if not calls:
            return []
        found += calls
    return found


def _calls_of_every_mention(project: Project, name: str) -> list[Call]:
    mentions = [
        (source, node)
        for source in project.sources.values()
        for node in (*source.names.get(name, []), *source.attributes.get(name, []))
        if last_name(getattr(source.parent[node], "func", node)) != "super"
    ]
    return _as_calls(mentions)


def _as_calls(mentions: list[tuple[Source, ast.expr]]) -> list[Call]:
    users = [(source, source.parent[node], node) for source, node in mentions]
    calls = [(source, user) for source, user, node in users if isinstance(user, ast.Call) and user.func is node]
    return calls if len(calls) == len(mentions) else []


def is_returned_for_nothing(project: Project, source: Source, node: ast.expr, depth: int = 0) -> bool:
    """Whether `node` is part of a returned tuple, and every caller drops that part."""
    results = source.parent[node]
    if not isinstance(results, ast.Tuple) or not isinstance(source.parent[results], ast.Return) or depth > MAX_DEPTH:
        return False
    place, calls = results.elts.index(node), callers_of(project, source, source.scope_of(node))
    for owner, call in calls:
        match owner.parent[call]:
            case ast.Subscript(_, ast.Constant(int() as taken)) if taken != place:
                pass
            case ast.Assign([ast.Tuple(targets)]) if len(targets) == len(results.elts):
                target = targets[place]
                if not isinstance(target, ast.Name):
                    return False
                uses = readers(project, owner, target)
                if not all(is_returned_for_nothing(project, owner, use, depth + 1) for use in uses):
                    return False
            case _:
                return False
    return bool(calls)


def values_given_for(project: Project, source: Source, parameter: ast.arg) -> list[tuple[Source, ast.expr]]:
    """For a parameter of `forward`, which no call names."""
    function = source.scope_of(parameter)
    if not isinstance(function, Function) or function.name != "forward" or parameter not in function.args.args[1:]:
        return []
    place = function.args.args.index(parameter) - 1
    return [
        (owner, value)
        for owner, call in callers_of(project, source, function)
        for value in (*call.args[place : place + 1], *(k.value for k in call.keywords if k.arg == parameter.arg))
    ]
