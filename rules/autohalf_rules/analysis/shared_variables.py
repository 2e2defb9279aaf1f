"""Who can see a variable while some lines are running, or after they have raised."""

import ast

from .project import Project
from .readers import LOOPS, mentions, readers
from .source import Source, last_name

_CATCHING = (ast.Try, getattr(ast, "TryStar", ast.Try))
_PASSING = ("autocast", "no_grad", "enable_grad", "inference_mode", "set_grad_enabled", "nullcontext")


def use_from_elsewhere(project: Project, source: Source, variable: ast.Name) -> ast.Name | None:
    """In a function, lambda or generator of its own, which may run at any time."""
    scope = source.scope_of(variable)
    return next((name for name in mentions(project, source, variable) if _runs_apart(source, name, scope)), None)


def write_from_elsewhere(project: Project, source: Source, variable: ast.Name) -> ast.Name | None:
    """Through `global` or `nonlocal`."""
    scope = source.scope_of(variable)
    writes = (name for name in mentions(project, source, variable) if not isinstance(name.ctx, ast.Load))
    return next(
        (
            name
            for name in writes
            if not project.is_local(source.scope_of(name), name.id) and source.scope_of(name) is not scope
        ),
        None,
    )


def _runs_apart(source: Source, name: ast.Name, scope: ast.AST) -> bool:
    if source.scope_of(name) is not scope:
        return True
    for outer in source.enclosing(name):
        if isinstance(outer, ast.GeneratorExp) and not isinstance(source.parent[outer], ast.Call | ast.Starred):
            holder = source.parent[outer]
            if not (isinstance(holder, ast.Assign) and isinstance(holder.targets[0], ast.Tuple | ast.List)):
                return True
        if isinstance(outer, ast.Lambda):
            return True
    return False


def catching_blocks(project: Project, source: Source, node: ast.AST) -> list[ast.stmt]:
    """The `try` and `with` blocks around it, after which the scope may go on although it raised. Innermost first."""

    def may_swallow(item: ast.withitem) -> bool:
        return not _lets_exceptions_pass(project, source, item.context_expr)

    return [
        block
        for block in source.enclosing(node)
        if isinstance(block, _CATCHING)
        or (isinstance(block, ast.With | ast.AsyncWith) and any(map(may_swallow, block.items)))
    ]


def _lets_exceptions_pass(
    project: Project, source: Source, manager: ast.expr | None, *, is_value: bool = False
) -> bool:
    """Also if it is a variable, as in `ctx = nullcontext() if on_cpu else autocast()`."""
    if isinstance(manager, ast.IfExp):
        branches = manager.body, manager.orelse
        return all(_lets_exceptions_pass(project, source, branch, is_value=is_value) for branch in branches)
    if isinstance(manager, ast.Name) and not is_value:
        bindings = project.bindings(source, manager)
        passing = (
            b.kind == "value" and _lets_exceptions_pass(project, b.source, b.value, is_value=True) for b in bindings
        )
        return bool(bindings) and all(passing)
    if not isinstance(manager, ast.Call):
        return False
    if isinstance(manager.func, ast.Attribute):
        return manager.func.attr in _PASSING
    names = project.full_names(source, manager.func)
    return bool(names) and all(name.rpartition(".")[2] in _PASSING for name in names)


def read_after_exception(project: Project, source: Source, target: ast.Name, first: ast.stmt) -> ast.Name | None:
    """A use that may see this assignment although a later one among the lines from `first` on has raised."""
    if not (blocks := catching_blocks(project, source, first)):
        return None
    block = {first, *source.later_siblings(first)}
    goes_round = any(isinstance(outer, LOOPS) for outer in source.enclosing(blocks[0]))

    def only_follows_success(name: ast.Name) -> bool:
        is_below = (name.lineno, name.col_offset) >= _end(source.statement_of(target))
        return not block.isdisjoint(source.ancestors(name)) and (is_below or not goes_round)

    return next((name for name in readers(project, source, target) if not only_follows_success(name)), None)


def _end(statement: ast.stmt) -> tuple[int, int]:
    return statement.end_lineno or 0, statement.end_col_offset or 0


def reflecting_calls(source: Source) -> list[ast.Call]:
    """Those that can reach variables without naming them."""
    return [
        call
        for call in source.all(ast.Call)
        if isinstance(call.func, ast.Name)
        and (
            last_name(call.func) in ("locals", "globals", "eval", "exec")
            or (call.func.id in ("vars", "dir") and not call.args)
        )
    ]
