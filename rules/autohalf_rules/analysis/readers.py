"""Which uses of a variable may see the value that one statement gives it."""

import ast

from . import trees
from .project import Project
from .source import Source

LOOPS = (ast.For, ast.While, ast.AsyncFor)


def mentions(project: Project, source: Source, variable: ast.Name) -> list[ast.Name]:
    """Every occurrence of the same variable, in nested functions too."""
    bindings = project.bindings(source, variable)
    return [name for name in source.names.get(variable.id, []) if project.bindings(source, name) is bindings]


def readers(project: Project, source: Source, target: ast.Name) -> list[ast.Name]:
    """Errs on the side of too many. The target of `+=` counts as a reader."""
    scope, assignment = source.scope_of(target), source.statement_of(target)
    loops = [node for node in source.enclosing(target) if isinstance(node, LOOPS)]
    found = []
    for name in mentions(project, source, target):
        if name is target or (isinstance(name.ctx, ast.Store) and not isinstance(source.parent[name], ast.AugAssign)):
            continue
        if source.scope_of(name) is not scope:
            found.append(name)
        elif _end(assignment) <= _start(name) or not set(loops).isdisjoint(source.enclosing(name)):
            found += [] if _is_reassigned_before(source, name, assignment, loops) else [name]
    return found


def _start(node: ast.stmt | ast.expr) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _end(node: ast.stmt) -> tuple[int, int]:
    return node.end_lineno or 0, node.end_col_offset or 0


def _is_reassigned_before(source: Source, name: ast.Name, assignment: ast.stmt, loops: list) -> bool:
    """Walks back from the use through statements that must have run, until `assignment` could have."""
    node: ast.AST = source.statement_of(name)
    while node is not source.scope_of(name):
        parent = source.parent[node]
        for earlier in reversed(source.earlier_siblings(node) if isinstance(node, ast.stmt) else []):
            if _start(earlier) <= _start(assignment) < _end(earlier):
                return False
            if always_assigns(earlier, name.id):
                return True
        if isinstance(parent, ast.For) and node in parent.body and _binds(parent.target, name.id):
            return True
        is_caught = isinstance(parent, ast.stmt) and hasattr(parent, "handlers")
        if parent in loops or (is_caught and parent in source.ancestors(assignment)):
            return False
        node = parent
    return False


def always_assigns(statement: ast.stmt, name: str) -> bool:
    if isinstance(statement, ast.With):
        return any(always_assigns(inner, name) for inner in statement.body)
    return isinstance(statement, ast.Assign) and any(_binds(target, name) for target in statement.targets)


def _binds(target: ast.expr, name: str) -> bool:
    return any(isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, ast.Store) for n in trees.walk(target))


def assigned_variable(source: Source, value: ast.AST) -> ast.Name | None:
    """`x` for the `value` in `x = value`."""
    match source.parent[value]:
        case ast.Assign([ast.Name() as target]) | ast.AnnAssign(ast.Name() as target):
            return target
    return None
