"""Which variables some lines need if they move into a function, and who could tell that they have moved."""

import ast
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .. import shared_variables, trees
from ..readers import LOOPS
from ..source import Source, last_name
from .hazards import asked_for_gradients

if TYPE_CHECKING:
    from .. import Analysis

# They look at the caller's frame.
REFLECTING_CALLS = ("locals", "globals", "vars", "dir", "eval", "exec", "_getframe", "currentframe", "super")


def names_in(source: Source, node: ast.AST) -> list[ast.Name]:
    """In the order of the text, without a comprehension's own variables."""
    names = [name for name in trees.walk(node) if isinstance(name, ast.Name) and not _is_comprehensions(source, name)]
    return sorted(names, key=lambda name: (name.lineno, name.col_offset))


def _is_comprehensions(source: Source, name: ast.Name) -> bool:
    for outer in source.enclosing(name):
        clauses = getattr(outer, "generators", [])
        own = [getattr(node, "id", None) for clause in clauses for node in trees.walk(clause.target)]
        if name.id in own and clauses[0].iter not in (name, *source.ancestors(name)):
            return True
    return False


def targets(source: Source, statements: list[ast.stmt]) -> list[ast.Name]:
    return [name for statement in statements for name in names_in(source, statement) if isinstance(name.ctx, ast.Store)]


def in_running_order(statements: list[ast.stmt]) -> Iterator[ast.AST]:
    """Simple statements, and the parts of the others' headings."""
    for statement in statements:
        match statement:
            case ast.With(items, body):
                yield from (*items, *in_running_order(body))
            case ast.For(target, iterated, body):
                yield from (iterated, target, *in_running_order(body))
            case ast.If(test, body, otherwise):
                yield from (test, *in_running_order(body), *in_running_order(otherwise))
            case _:
                yield statement


def inputs(analysis: "Analysis", source: Source, statements: list[ast.stmt]) -> list[ast.Name]:
    """Variables come in as arguments. A function's globals stay globals, which the runtime watches."""
    scope, own = source.scope_of(statements[0]), {target.id for target in targets(source, statements)}
    assigned: set[str] = set()
    found: dict[str, ast.Name] = {}
    for part in in_running_order(statements):
        names = names_in(source, part)
        for name in names:
            is_read = isinstance(name.ctx, ast.Load) or isinstance(part, ast.AugAssign)
            for binding in analysis.project.bindings(source, name)[:1] if is_read and name.id not in assigned else ():
                is_variable = binding.kind in ("value", "element") and scope is source.tree
                if is_variable or name.id in own or source.scope_of(binding.node) is not source.tree:
                    found.setdefault(name.id, name)
        assigned |= {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return list(found.values())


def why_noticed(analysis: "Analysis", source: Source, statements: list[ast.stmt]) -> str | None:
    """The function works on copies of the variables, and its results are assigned only once all its lines have run."""
    project, scope = analysis.project, source.scope_of(statements[0])
    *earlier, _ = in_running_order(statements)
    early = [name for part in earlier for name in names_in(source, part) if isinstance(name.ctx, ast.Store)]
    for owner, asked in asked_for_gradients(project):
        is_outside = (
            owner is source and source.scope_of(asked) is scope and set(statements).isdisjoint(source.ancestors(asked))
        )
        if is_outside and last_name(asked) in [name.id for name in early]:
            return f"line {asked.lineno} asks for the gradient of {last_name(asked)}"
    for variable in (*inputs(analysis, source, statements), *early):
        if write := shared_variables.write_from_elsewhere(project, source, variable):
            return f"line {write.lineno} may assign {write.id} while these lines run"
    for target in early:
        if use := shared_variables.use_from_elsewhere(project, source, target):
            return f"line {use.lineno} may read {use.id} while these lines run"
        if use := shared_variables.read_after_exception(project, source, target, statements[0]):
            return f"line {use.lineno} may read {use.id} after an exception in these lines"
    if early and scope is source.tree and source is not project.entry:
        return f"other files may read {early[0].id} while these lines run"
    loops = [block for block in source.enclosing(statements[0]) if isinstance(block, LOOPS)]
    for call in shared_variables.reflecting_calls(source):
        is_own = source.scope_of(call) is scope
        may_follow = is_own and call.lineno >= (loops[-1] if loops else statements[0]).lineno
        # Such a call would list the function among the variables.
        lists_variables = may_follow and last_name(call.func) not in ("eval", "exec")
        is_in_helper = not is_own or any(isinstance(outer, ast.Lambda) for outer in source.enclosing(call))
        may_see_early = early and scope is source.tree and is_in_helper and last_name(call.func) != "locals"
        if lists_variables or may_see_early:
            return f"line {call.lineno} reaches variables without naming them"
    return None
