"""Removes the wait for the GPU that `.item()` makes at every step.

    total += autohalf.async_item(loss)    # was loss.item()
    ...
    total = autohalf.sync_items(total)    # before each read, and after the loop

The number is copied in the background and added by Python in the same order, so every printed value stays the same.
It applies to a local total or list that is not read at every step, and not where a clock or a copy needs the wait.
The running script checks that again, and waits as before if an edit has since made it untrue.
"""

import ast
import functools
from collections.abc import Iterator
from typing import Any

from ... import edits
from ...analysis import Analysis, trees
from ...analysis.patterns.needed_waits import clock_reads
from ...analysis.readers import LOOPS, mentions
from ...analysis.shared_variables import catching_blocks, reflecting_calls, use_from_elsewhere
from ...analysis.source import Source
from ...findings import Finding, Options, Rule

_ARITHMETIC = (ast.Add, ast.Sub, ast.Mult, ast.Div)


def find(analysis: Analysis, options: Options) -> Iterator[Finding]:
    findings: list[tuple[int, Finding]] = []
    for loop, source in analysis.training_loops.items():
        findings += _examine(analysis, source, loop)
    kept = {finding.undo.start for _, finding in findings if finding.undo}
    for source, call in analysis.project.calls_to("autohalf.async_item", "autohalf.sync_items"):
        if (undo := _undo(analysis, source, call)) and undo.start not in kept:  # the script has changed around it
            yield Finding(source, call, "no longer fits the loop", undo=undo, declined=True)
    # Of two lines that go to one place, the one that belongs to the inner loop comes first.
    yield from (finding for _, finding in sorted(findings, key=lambda pair: -pair[0]))


def _examine(analysis: Analysis, source: Source, loop: Any) -> Iterator[tuple[int, Finding]]:
    reads = [node for node in trees.walk(loop) if _is_read(analysis, source, node) and _loop_of(source, node) is loop]
    totals = {read: _total_of(source, read) for read in reads if isinstance(read, ast.Call)}
    obstacles = {read: _obstacle(analysis, source, loop, read, total) for read, total in totals.items()}
    obstacles = {read: why for read, why in obstacles.items() if why}
    waiting = next((read for read in obstacles if _runs_every_step(source, loop, read)), None)
    for read, total in totals.items():
        undo = _undo(analysis, source, read)
        if total is None and not (undo or read is waiting):
            continue
        if total is None or read in obstacles or waiting:
            reason = obstacles.get(read) or f"line {getattr(waiting, 'lineno', 0)} waits at every step anyway"
            yield 0, Finding(source, read, f"the step still waits for the GPU: {reason}", undo=undo, declined=True)
            continue
        # One comment switches off all reads into a total, since they share the lines that settle it.
        sharing = [other for other, name in totals.items() if name and name.id == total.id]
        anchor = next((other for other in sharing if source.is_ignored(RULE.name, other)), read)
        message = f"{total.id} is gathered without waiting for the GPU"
        defer = functools.partial(edits.method_to_function, function=edits.runtime_name(source, "async_item"))
        edit = edits.rewrite_call(source, read, defer)
        yield 0, Finding(source, anchor, message, None if undo else edit, undo)
        if read is sharing[0]:
            for depth, add, remove in _settling(analysis, source, loop, total):
                yield depth, Finding(source, anchor, message, add, remove)


def _is_read(analysis: Analysis, source: Source, node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Attribute(_, "item"), [], []):
            return True
    return analysis.project.is_call_to(source, node, "autohalf.async_item")


def _loop_of(source: Source, node: ast.AST) -> ast.AST | None:
    return next((ancestor for ancestor in source.enclosing(node) if isinstance(ancestor, LOOPS)), None)


def _runs_every_step(source: Source, loop: Any, node: ast.AST) -> bool:
    statement = source.line_leader(node)
    between = list(source.ancestors(statement))
    return statement is loop or all(isinstance(block, ast.With | ast.Try) for block in between[: between.index(loop)])


def _total_of(source: Source, read: ast.AST) -> ast.Name | None:
    """`total` for `total += read * n` and `total.append(read)`."""
    while isinstance(user := source.parent[read], ast.BinOp) and isinstance(user.op, _ARITHMETIC):
        read = user
    match user:
        case ast.AugAssign(ast.Name() as total, ast.Add()):
            return total
        case ast.Call(ast.Attribute(ast.Name() as total, "append"), [_]) if isinstance(source.parent[user], ast.Expr):
            return total
    return None


def _uses(analysis: Analysis, source: Source, total: ast.Name) -> list[ast.Name]:
    """Where the script needs the total's value: all but where it adds to it, replaces it or settles it."""

    def needs_value(name: ast.Name) -> bool:
        user = source.parent[name]
        if isinstance(user, ast.AugAssign) and user.target is name:
            return not isinstance(user.op, ast.Add)
        appends = getattr(user, "attr", None) == "append" and isinstance(source.parent[user], ast.Call)
        return (
            isinstance(name.ctx, ast.Load) and not appends and not _settles(analysis, source.statement_of(name), source)
        )

    return [name for name in mentions(analysis.project, source, total) if needs_value(name)]


def _obstacle(analysis: Analysis, source: Source, loop: Any, read: ast.Call, total: ast.Name | None) -> str | None:
    if total is None:
        return "this value is not just added to a local variable or list"
    if analysis.unfinished_copy:
        return str(analysis.unfinished_copy)
    if reason := _why_exposed(analysis, source, loop, total):
        return reason
    uses = _uses(analysis, source, total)
    left = _left_early(analysis, source, loop, total)
    if loop.orelse or not all(isinstance(b, ast.With) and _start_of(analysis, source, b, total) for b in left):
        return f"the loop can end in a way that would leave {total.id} unsettled"
    if any(_runs_every_step(source, loop, use) for use in uses if loop in source.ancestors(use)):
        return f"{total.id} is read at every step"
    clocks = clock_reads(analysis, source, loop)
    if clock := next((clock for clock in clocks if _runs_every_step(source, loop, clock)), None):
        return f"line {clock.lineno} reads a clock at every step"
    if any(source.line_leader(use) is source.line_leader(read) for use in (*uses, *clocks)):
        return f"{total.id} is read on the same line"
    return None


def _why_exposed(analysis: Analysis, source: Source, loop: Any, total: ast.Name) -> str | None:
    """To other code than the lines of its own scope that name it."""
    project, scope = analysis.project, source.scope_of(loop)
    is_list, start = _is_list(source, total), _start_of(analysis, source, loop, total)
    if start is None or use_from_elsewhere(project, source, total) or not project.is_local(scope, total.id):
        return f"{total.id} is not a plain local {'list' if is_list else 'number'} that is always set before the loop"
    if scope is source.tree and source is not project.entry:
        return f"other files can read {total.id}"
    if scope is source.tree and "__autohalf_cell__" in source.names:
        return f"other cells can read {total.id} once this one is stopped; a function's own variable they cannot"
    if call := next((c for c in reflecting_calls(source) if scope in (source.tree, source.scope_of(c))), None):
        return f"line {call.lineno} can reach {total.id} without naming it"
    uses = _uses(analysis, source, total)
    is_shared = len(getattr(start, "targets", ())) > 1 or any(start.lineno <= use.lineno < loop.lineno for use in uses)
    return f"{total.id} may have another name" if is_list and is_shared else None


def _is_list(source: Source, total: ast.Name) -> bool:
    return not isinstance(source.parent[total], ast.AugAssign)


def _start_of(analysis: Analysis, source: Source, block: ast.stmt, total: ast.Name) -> ast.stmt | None:
    """The last fresh value that the total is sure to get before the block. Without one, settling it could fail."""
    blocks = [node for node in (block, *source.enclosing(block)) if isinstance(node, ast.stmt)]
    certain = {earlier for b in blocks if b is not source.scope_of(block) for earlier in source.earlier_siblings(b)}
    fresh = (
        source.statement_of(binding.node)
        for binding in analysis.project.bindings(source, total)
        if binding.kind == "value" and isinstance(binding.value, ast.List if _is_list(source, total) else ast.Constant)
    )
    return max((statement for statement in fresh if statement in certain), key=lambda s: s.lineno, default=None)


def _left_early(analysis: Analysis, source: Source, loop: Any, total: ast.Name) -> list[ast.stmt]:
    """The blocks that an exception can leave for a read of the total, past the line after the loop."""
    uses = _uses(analysis, source, total)

    def is_read_outside(block: Any) -> bool:
        return any(set(block.body).isdisjoint(source.ancestors(use)) for use in uses)

    return [block for block in catching_blocks(analysis.project, source, loop) if is_read_outside(block)]


def _settles(analysis: Analysis, statement: ast.stmt | None, source: Source) -> ast.Call | None:
    call = statement.value if isinstance(statement, ast.Assign) else None
    return (
        call
        if isinstance(call, ast.Call) and analysis.project.is_call_to(source, call, "autohalf.sync_items")
        else None
    )


def _settling(
    analysis: Analysis, source: Source, loop: Any, total: ast.Name
) -> Iterator[tuple[int, edits.Edit | None, edits.Edit | None]]:
    """For each place that settles the total: its depth, and the edit that adds the line or the one that removes it."""
    needs = [*_uses(analysis, source, total), *clock_reads(analysis, source, loop)]
    inside = [source.line_leader(node) for node in needs if loop in source.ancestors(node)]
    ends = [loop, *_left_early(analysis, source, loop, total)]
    for statement in (*dict.fromkeys(inside), *ends):
        is_end = statement in ends
        neighbours = source.later_siblings(statement) if is_end else source.earlier_siblings(statement)[::-1]
        existing = None
        for neighbour in neighbours:
            if (call := _settles(analysis, neighbour, source)) is None:
                break
            existing = call if ast.unparse(call.args[0]) == total.id else existing
        indent = source.indent_of(statement)
        line = f"{indent}{total.id} = {source.runtime_alias}.sync_items({total.id})"
        if existing:
            yield 0, None, _undo(analysis, source, existing)
        elif is_end:
            yield len(indent), edits.insert_line(source, source.end_of_line(statement), line), None
        else:
            yield len(indent), edits.insert_line(source, source.start_of_line(statement.lineno), line), None


def _undo(analysis: Analysis, source: Source, call: ast.Call) -> edits.Edit | None:
    if analysis.project.is_call_to(source, call, "autohalf.async_item") and call.args:
        return edits.rewrite_call(source, call, lambda old: edits.function_to_method(old, "item"))
    statement = source.statement_of(call)
    return edits.remove_line(source, statement) if _settles(analysis, statement, source) else None


RULE = Rule("deferred-reads", __doc__, find)
