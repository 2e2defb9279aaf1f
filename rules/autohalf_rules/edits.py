"""Edits, as libcst transforms of small spans.

Only the span is parsed and printed again, so every other byte of the file stays as it was, and the cost of an edit
does not grow with the file.
"""

import ast
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import libcst as cst

from .analysis.source import Source


@dataclass(frozen=True)
class Edit:
    start: int
    end: int
    transform: Callable[[str], str]  # receives the span with the edits inside it already made


@dataclass(frozen=True)
class Enclose:
    """Put a statement in an autocast block, which neighbours share."""

    statement: ast.stmt


def apply(source: Source, edits: Iterable[Edit | Enclose]) -> str:
    edits = list(edits)
    spans = {(e.start, e.end, id(e.transform)): e for e in edits if isinstance(e, Edit)}
    blocks = _blocks(source, [edit.statement for edit in edits if isinstance(edit, Enclose)])
    # Insertions first, then outer spans before inner ones.
    pending = sorted([*blocks, *spans.values()], key=lambda edit: (edit.start, edit.end > edit.start, -edit.end))
    pending.reverse()

    def render(start: int, end: int, outermost: bool) -> str:
        pieces = []
        while pending and (outermost or (pending[-1].end <= end and pending[-1].start < end)):
            edit = pending.pop()
            pieces += [source.text[start : edit.start], edit.transform(render(edit.start, edit.end, False))]
            start = edit.end
        return "".join([*pieces, source.text[start:end]])

    return render(0, len(source.text), True)


def insert(offset: int, text: str) -> Edit:
    return Edit(offset, offset, lambda _: text)


def replace(start: int, end: int, text: str) -> Edit:
    return Edit(start, end, lambda _: text)


def rewrite_call(source: Source, node: ast.Call, change: Callable[[cst.Call], cst.BaseExpression]) -> Edit:
    def transform(text: str) -> str:
        module = cst.parse_module(f"({text}){source.newline}")  # the brackets let it span lines
        line = cst.ensure_type(module.body[0], cst.SimpleStatementLine)
        call = cst.ensure_type(cst.ensure_type(line.body[0], cst.Expr).value, cst.Call)
        return module.code_for_node(change(call.with_changes(lpar=(), rpar=())))

    return Edit(*source.span(node), transform)


def runtime_name(source: Source, name: str) -> cst.Attribute:
    return cst.Attribute(cst.Name(source.runtime_alias), cst.Name(name))


def wrap_call(source: Source, node: ast.Call, name: str) -> Edit:
    return rewrite_call(source, node, lambda call: cst.Call(runtime_name(source, name), [cst.Arg(call)]))


def unwrap_call(source: Source, node: ast.Call) -> Edit:
    return rewrite_call(source, node, lambda call: call.args[0].value)


def method_to_function(call: cst.Call, function: cst.BaseExpression) -> cst.Call:
    """`a.f(b)` becomes `function(a, b)`."""
    owner = cst.ensure_type(call.func, cst.Attribute).value
    if len(owner.lpar) == 1 and not isinstance(owner, cst.Tuple | cst.GeneratorExp | cst.Yield):
        spaces = owner.lpar[0].whitespace_after, owner.rpar[0].whitespace_before
        if all(isinstance(space, cst.SimpleWhitespace) for space in spaces):  # otherwise they hold comments
            owner = owner.with_changes(lpar=(), rpar=())
    return call.with_changes(func=function, args=[cst.Arg(owner), *call.args])


def function_to_method(call: cst.Call, name: str) -> cst.Call:
    owner = call.args[0].value
    if not owner.lpar and not isinstance(owner, cst.Name | cst.Attribute | cst.Call | cst.Subscript):
        owner = owner.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
    return call.with_changes(func=cst.Attribute(owner, cst.Name(name)), args=call.args[1:])


def keyword(name: str, value: str) -> cst.Arg:
    tight = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
    return cst.Arg(cst.Name(value), keyword=cst.Name(name), equal=tight)


def _blocks(source: Source, statements: list[ast.stmt]) -> list[Edit]:
    chosen = set(statements)
    runs: list[list[ast.stmt]] = []
    for statement in sorted(chosen, key=lambda statement: statement.lineno):
        if any(ancestor in chosen for ancestor in source.ancestors(statement)):
            continue
        line = source.statements_on_line(statement)
        if runs and source.next_sibling(runs[-1][-1]) is line[0]:
            runs[-1] += line
        else:
            runs.append(line)
    return [_enclose(source, run[0], run[-1]) for run in runs]


def _enclose(source: Source, first: ast.stmt, last: ast.stmt) -> Edit:
    def change(statements: list[cst.BaseStatement]) -> list[cst.BaseStatement]:
        item = cst.WithItem(cst.Call(runtime_name(source, "autocast")))
        return [cst.With([item], cst.IndentedBlock(statements, indent=source.indent_step(first)))]

    return _rewrite_statements(source, first, last, change)


def unenclose(source: Source, block: ast.With) -> Edit:
    def change(statements: list[cst.BaseStatement]) -> list[cst.BaseStatement]:
        suite = cst.ensure_type(statements[0], cst.With).body
        if isinstance(suite, cst.SimpleStatementSuite):
            return [cst.SimpleStatementLine(suite.body, trailing_whitespace=suite.trailing_whitespace)]
        suite = cst.ensure_type(suite, cst.IndentedBlock)
        first, *rest = suite.body
        comment = [cst.EmptyLine(comment=suite.header.comment)] if suite.header.comment else []
        return [first.with_changes(leading_lines=[*comment, *first.leading_lines]), *rest]  # type: ignore[attr-defined]

    return _rewrite_statements(source, block, block, change)


def _rewrite_statements(
    source: Source,
    first: ast.stmt,
    last: ast.stmt,
    change: Callable[[list[cst.BaseStatement]], list[cst.BaseStatement]],
) -> Edit:
    """libcst moves comments and bracketed lines with their block, and leaves multi-line strings as they are."""
    indent = source.indent_of(first)
    opening = f"if 1:{source.newline}" if indent else ""

    def transform(text: str) -> str:
        ending = "" if text.endswith("\n") else "\n" if text.endswith("\r") else source.newline
        module = cst.parse_module(opening + text + ending)
        if indent:
            holder = cst.ensure_type(module.body[0], cst.If)
            suite = cst.ensure_type(holder.body, cst.IndentedBlock)
            body = [holder.with_changes(body=suite.with_changes(body=change(list(suite.body))))]
        else:
            body = change(list(module.body))  # type: ignore[assignment]
        return module.with_changes(body=body).code.removeprefix(opening).removesuffix(ending)

    return Edit(source.span(first)[0] - len(indent), source.end_of_line(last), transform)
