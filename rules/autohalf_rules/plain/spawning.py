"""What a worker would lack if it is not forked, as on macOS and Windows, and on Linux from Python 3.14.

Such a worker imports the script without running its main block, and gets the dataset as a pickle, which holds functions
and classes only by their names.
"""

import ast
from collections.abc import Iterator

from ..analysis import trees
from ..analysis.patterns.hazards import Hazard
from ..analysis.project import Binding, Project
from ..analysis.source import Function, Source

MOST_TRACED = 5000
Place = tuple[Source, ast.AST]


def spawn_hazard(project: Project, source: Source, dataset: ast.expr) -> Hazard | None:
    """Follows everything that goes into the dataset: arguments, variables, and the project's functions and classes."""
    seen: set[ast.AST] = set()
    too_much = Hazard(source, dataset, "its dataset is made from too much code to rule out a lambda")
    pending: list[Place] = [(source, dataset)]
    while pending:
        source, node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if len(seen) > MOST_TRACED:
            return too_much
        if isinstance(node, ast.expr) and (what := _problem(project, source, node)):
            return Hazard(source, node, what)
        pending += [(source, child) for child in trees.children(node)]
        if isinstance(node, ast.Name | ast.Attribute):
            pending += _sources_of(project, source, node)
    return None


def _problem(project: Project, source: Source, node: ast.AST) -> str | None:
    if isinstance(node, ast.Lambda) and not _is_used_at_once(source, node):
        return "its dataset holds a lambda"
    for binding in project.bindings(source, node) if isinstance(node, ast.Name) else ():
        if binding.kind in ("function", "class") and not _exists_on_import(binding):
            is_only_called = binding.kind == "function" and getattr(source.parent[node], "func", None) is node
            if not is_only_called and not _runs_in_worker(source, node):
                return f"its dataset holds {ast.unparse(node)}, defined inside a function or the main block"
        if _runs_in_worker(source, node) and _is_global(binding) and not _exists_on_import(binding):
            return f"its dataset reads the global {ast.unparse(node)}, set in a function or the main block"
    return None


def _is_used_at_once(source: Source, function: ast.Lambda) -> bool:
    user = source.parent[function]
    is_applied = isinstance(user, ast.Call) and getattr(user.func, "id", None) in ("map", "filter")
    return is_applied or getattr(user, "arg", None) == "key" or _runs_in_worker(source, function)


def _runs_in_worker(source: Source, node: ast.AST) -> bool:
    return getattr(source.scope_of(node), "name", None) in ("__getitem__", "__getitems__", "__call__")


def _is_global(binding: Binding) -> bool:
    source, scope = binding.source, binding.source.scope_of(binding.node)
    declared = (found for found in source.all(ast.Global) if source.scope_of(found) is scope)
    return scope is source.tree or any(getattr(binding.node, "id", None) in found.names for found in declared)


def _exists_on_import(binding: Binding) -> bool:
    return not any(
        isinstance(outer, Function) or (isinstance(outer, ast.If) and "__main__" in ast.unparse(outer.test))
        for outer in binding.source.ancestors(binding.node)
    )


def _sources_of(project: Project, source: Source, node: ast.Name | ast.Attribute) -> Iterator[Place]:
    for binding in project.definitions(source, node):
        if binding.kind in ("function", "class"):
            yield binding.source, binding.node
        elif binding.kind == "parameter":
            yield from project.arguments_for(binding)
        elif binding.value is not None:
            yield binding.source, binding.value
    if isinstance(node, ast.Name) and (bindings := project.bindings(source, node)):
        for use in source.names[node.id] if not project.full_names(source, node) else ():
            if project.bindings(source, use) is bindings:
                yield from ((source, value) for value in _stored_in(source, use))


def _stored_in(source: Source, holder: ast.AST) -> list[ast.expr]:
    """As by `holder.transform = value` or `holder.transforms.insert(0, value)`."""
    while isinstance(user := source.parent[holder], ast.Attribute | ast.Subscript) and user.value is holder:
        holder = user
    if isinstance(user, ast.Assign | ast.AugAssign) and user.value is not holder:
        return [user.value]
    is_method_call = isinstance(user, ast.Call) and user.func is holder and isinstance(holder, ast.Attribute)
    return user.args if is_method_call and isinstance(user, ast.Call) else []
