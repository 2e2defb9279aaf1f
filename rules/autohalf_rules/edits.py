"""Edits, as libcst transforms of small spans.

Only the span is parsed and printed again, so every other byte of the file stays as it was, and the cost of an edit
does not grow with the file.
"""

import ast
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import libcst as cst

from . import debug_fields
from .analysis.project import Project
from .analysis.source import Source

_PRODUCT_OPERATORS = (ast.Mult, ast.Div, ast.MatMult)


@dataclass(frozen=True)
class Edit:
    start: int
    end: int
    transform: Callable[[str], str]  # receives the span with the edits inside it already made


@dataclass(frozen=True)
class Enclose:
    """Put a statement in an autocast block, which neighbours share."""

    statement: ast.stmt
    logits: bool = False
    context: str | None = None  # in place of autohalf's own


def apply(source: Source, edits: Iterable[Edit | Enclose]) -> str:
    edits = list(edits)
    edited = [(edit.start, edit.end) for edit in edits if isinstance(edit, Edit)]
    edits += [replace(*replacement) for replacement in debug_fields.spelled_out(source, edited)]
    spans = {(e.start, e.end, e.start == e.end and id(e)): e for e in edits if isinstance(e, Edit)}
    blocks = _blocks(source, [edit for edit in edits if isinstance(edit, Enclose)])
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


def insert_line(source: Source, offset: int, line: str) -> Edit:
    is_unended = offset > 0 and source.text[offset - 1] not in "\r\n"
    return insert(offset, source.newline + line if is_unended else line + source.newline)


def remove_line(source: Source, statement: ast.stmt) -> Edit:
    start, end = source.start_of_line(statement.lineno), source.end_of_line(statement)
    is_unended = source.text[end - 1] not in "\r\n"
    return replace(start - len(source.newline) * is_unended, end, "")


def wrap_expression(source: Source, node: ast.expr, name: str, more_arguments: str = "") -> Edit:
    return Edit(*source.span(node), lambda text: f"{source.runtime_alias}.{name}({text}{more_arguments})")


def unwrap_expression(source: Source, node: ast.Call) -> Edit:
    (start, end), (inner_start, inner_end) = source.span(node), source.span(node.args[0])
    in_brackets = source.text[:start].rstrip().endswith(("(", ",", "[")) and source.text[end:].lstrip()[:1] in "),]"
    is_atom = isinstance(node.args[0], ast.Name | ast.Attribute | ast.Call | ast.Subscript)
    user = source.parent[node]
    binds_alike = isinstance(user, ast.BinOp) and isinstance(getattr(node.args[0], "op", None), _PRODUCT_OPERATORS)
    form = "{}" if in_brackets or is_atom or binds_alike else "({})"
    return Edit(start, end, lambda text: form.format(text[inner_start - start : len(text) - (end - inner_end)]))


def respell_call(project: Project, source: Source, node: ast.Call, wanted: str) -> Edit | None:
    """Call `wanted` instead, by the shortest name that the file's imports give it."""
    imports = project.imports_of(source).items()
    spellings = [name + wanted[len(full) :] for name, full in imports if f"{wanted}.".startswith(f"{full}.")]
    if not spellings:
        return None
    function = cst.parse_expression(min(spellings, key=len))
    return rewrite_call(source, node, lambda call: call.with_changes(func=function))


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
    return cst.Arg(cst.parse_expression(value), keyword=cst.Name(name), equal=tight)


def add_keywords(source: Source, node: ast.Call, values: dict[str, str]) -> Edit:
    """On the last argument's line."""

    def change(call: cst.Call) -> cst.Call:
        added, last = [keyword(name, value) for name, value in values.items()], call.args[-1:]
        if last:
            added[-1] = added[-1].with_changes(comma=last[0].comma, whitespace_after_arg=last[0].whitespace_after_arg)
        ended = [
            a.with_changes(comma=cst.MaybeSentinel.DEFAULT, whitespace_after_arg=cst.SimpleWhitespace("")) for a in last
        ]
        return call.with_changes(args=[*call.args[:-1], *ended, *added])

    return rewrite_call(source, node, change)


def _blocks(source: Source, wanted: list[Enclose]) -> list[Edit]:
    chosen = {edit.statement for edit in wanted}
    with_logits = chosen - {edit.statement for edit in wanted if not edit.logits}
    runs: list[list[ast.stmt]] = []
    for statement in sorted(chosen, key=lambda statement: statement.lineno):
        if any(ancestor in chosen for ancestor in source.ancestors(statement)):
            continue
        line = source.statements_on_line(statement)
        is_alike = bool(runs) and (runs[-1][0] in with_logits) == (statement in with_logits)
        if is_alike and source.next_sibling(runs[-1][-1]) is line[0]:
            runs[-1] += line
        else:
            runs.append(line)
    return [_enclose(source, run[0], run[-1], run[0] in with_logits, wanted[0].context) for run in runs]


def _enclose(source: Source, first: ast.stmt, last: ast.stmt, logits: bool, context: str | None) -> Edit:
    def change(statements: list[cst.BaseStatement]) -> list[cst.BaseStatement]:
        ours = cst.Call(runtime_name(source, "autocast"), [keyword("logits", "True")] if logits else [])
        item = cst.WithItem(cst.parse_expression(context) if context else ours)
        return [cst.With([item], cst.IndentedBlock(statements, indent=source.indent_step(first)))]

    return rewrite_statements(source, first, last, change)


def unenclose(source: Source, block: ast.With) -> Edit:
    def change(statements: list[cst.BaseStatement]) -> list[cst.BaseStatement]:
        suite = cst.ensure_type(statements[0], cst.With).body
        if isinstance(suite, cst.SimpleStatementSuite):
            return [cst.SimpleStatementLine(suite.body, trailing_whitespace=suite.trailing_whitespace)]
        suite = cst.ensure_type(suite, cst.IndentedBlock)
        first, *rest = suite.body
        comment = [cst.EmptyLine(comment=suite.header.comment)] if suite.header.comment else []
        return [first.with_changes(leading_lines=[*comment, *first.leading_lines]), *rest]  # type: ignore[attr-defined]

    return rewrite_statements(source, block, block, change)


def rewrite_statements(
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
