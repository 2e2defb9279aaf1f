"""Edits, as libcst transforms of small spans.

Only the span is parsed and printed again, so every other byte of the file stays as it was, and the cost of an edit
does not grow with the file.
"""

import ast
import functools
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

import libcst as cst

from . import brackets, debug_fields
from .analysis.project import Project
from .analysis.source import Source
from .constructs import FUNCTIONS
from .spellings import USUAL_ZEROING, earlier_spelling

_COMMENT = re.compile(r"#[^\r\n]*")
_ATOMS = (cst.Name, cst.Attribute, cst.Call, cst.Subscript)
_COMMA = cst.Comma(whitespace_after=cst.SimpleWhitespace(" "))
_NO_SPACE = cst.SimpleWhitespace("")
# Lines such as `loss.backward()` recur, in a project and from trial to trial. libcst's trees cannot be changed.
_parse_module = functools.lru_cache(1024)(cst.parse_module)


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


def apply(source: Source, edits: Iterable[Edit | Enclose], *, keep_debug_fields: bool = True) -> str:
    edits = list(edits)
    edited = [(edit.start, edit.end) for edit in edits if isinstance(edit, Edit) and keep_debug_fields]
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


def remove_lines(source: Source, first: int, last: int) -> Edit:
    start, end = source.start_of_line(first), source.start_of_line(last + 1)
    if start and source.text[end - 1] not in "\r\n":  # the file still ends without a line break
        start -= 2 if source.text.endswith("\r\n", 0, start) else 1
    return replace(start, end, "")


def remove_line(source: Source, statement: ast.stmt) -> Edit:
    return remove_lines(source, statement.lineno, statement.end_lineno or statement.lineno)


def remove_statement(
    source: Source,
    statement: ast.stmt,
    *,
    going: Collection[ast.stmt] = (),
    blank_above: bool = False,
    keep_comment: bool = True,
) -> Edit:
    """`going` are the other statements that are removed. Its block must not be left empty."""
    (start, end), following = source.span(statement), source.next_sibling(statement)
    is_last_left = following is None and all(other in going for other in source.earlier_siblings(statement))
    if following and not source.starts_line(following):
        return replace(start, source.span(following)[0], "")
    if is_last_left and source.parent[statement] is not source.tree:
        return replace(start, end, "pass")
    if not source.starts_line(statement):
        earlier = source.earlier_siblings(statement)[-1]
        return replace(start, end, "pass") if earlier in going else replace(source.span(earlier)[1], end, "")
    if keep_comment and (comment := _COMMENT.search(source.text, end, source.end_of_line(statement))):
        return replace(start, comment.start(), "")
    is_spaced = blank_above and statement.lineno > 1 and not source.lines[statement.lineno - 2].strip()
    return remove_lines(source, statement.lineno - is_spaced, statement.end_lineno or statement.lineno)


def decoration(source: Source, function: ast.FunctionDef, name: str) -> tuple[Edit | None, Edit | None]:
    """The edit that gives a function this decorator of the runtime's, or else the one that takes it off."""
    text = f"{source.runtime_alias}.{name}"
    if ours := next((found for found in function.decorator_list if ast.unparse(found) == text), None):
        return None, remove_decorator(source, ours)
    return insert(source.start_of_line(function.lineno), f"{source.indent_of(function)}@{text}{source.newline}"), None


def remove_decorator(source: Source, decorator: ast.expr) -> Edit:
    start, end = source.span(decorator)
    if comment := _COMMENT.search(source.text, end, source.end_of_line(decorator)):
        return replace(source.text.rindex("@", 0, start), comment.start(), "")
    return remove_lines(source, decorator.lineno, decorator.end_lineno or decorator.lineno)


def wrap_expression(source: Source, node: ast.expr, name: str, more_arguments: str = "") -> Edit:
    return Edit(*source.span(node), lambda text: f"{source.runtime_alias}.{name}({text}{more_arguments})")


def unwrap_expression(source: Source, node: ast.Call) -> Edit:
    (start, end), (inner_start, inner_end) = source.span(node), source.span(node.args[0])

    def transform(text: str) -> str:
        inner = text[inner_start - start : len(text) - (end - inner_end)]
        around = source.text[start:inner_start], source.text[inner_end:end]
        line_break = source.newline + re.split(r"\S", source.lines[node.lineno - 1])[0]
        above, below = ("".join(f"  {c}{line_break}" for c in _COMMENT.findall(part)) for part in around)
        if above or below or brackets.binds_too_loosely(source, node, node.args[0]):
            return f"({above}{inner}{below})"
        return brackets.able_to_span_lines(source, node, inner)

    return Edit(start, end, transform)


def respell_call(project: Project, source: Source, node: ast.Call, wanted: str) -> Edit | None:
    """Call torch's function `wanted` again, by the name that it had before."""
    kind = next(kind for kind, name in FUNCTIONS.items() if name == wanted)
    spelling = earlier_spelling(project, source, node, kind)
    return replace(*source.span(node.func), spelling) if spelling else None


def restore_zeroing(project: Project, source: Source, node: ast.Call) -> Edit:
    def change(call: cst.Call) -> cst.Call:
        method = function_to_method(call, "zero_grad")
        spelling = earlier_spelling(project, source, node, "zero_grad") or USUAL_ZEROING
        earlier = cst.ensure_type(_parsed(spelling, source)[1], cst.Call)
        return method if method.args else earlier.with_changes(func=method.func)

    return rewrite_call(source, node, change)


def _parsed(text: str, source: Source) -> tuple[cst.Module, cst.BaseExpression]:
    module = _parse_module(f"({text}){source.newline}")  # the brackets let it span lines
    line = cst.ensure_type(module.body[0], cst.SimpleStatementLine)
    return module, cst.ensure_type(line.body[0], cst.Expr).value.with_changes(lpar=(), rpar=())


def rewrite_call(source: Source, node: ast.Call, change: Callable[[cst.Call], cst.BaseExpression]) -> Edit:
    def transform(text: str) -> str:
        module, call = _parsed(text, source)
        changed = module.code_for_node(change(cst.ensure_type(call, cst.Call)))
        return brackets.able_to_span_lines(source, node, changed)

    return Edit(*source.span(node), transform)


def runtime_name(source: Source, name: str) -> cst.Attribute:
    return cst.Attribute(cst.Name(source.runtime_alias), cst.Name(name))


def wrap_call(source: Source, node: ast.Call, name: str) -> Edit:
    return wrap_expression(source, node, name)


def unwrap_call(source: Source, node: ast.Call) -> Edit:
    return unwrap_expression(source, node)


def method_to_function(call: cst.Call, function: cst.BaseExpression) -> cst.Call:
    """`a.f(b)` becomes `function(a, b)`. Spaces and needless brackets are kept, for the way back."""
    method = cst.ensure_type(call.func, cst.Attribute)
    owner, dot = method.value, method.dot
    is_tight = len(owner.lpar) == 1 and owner.lpar[0].whitespace_after.empty and owner.rpar[0].whitespace_before.empty
    if is_tight and not isinstance(owner, (*_ATOMS, cst.Tuple, cst.GeneratorExp, cst.Yield)):
        owner = owner.with_changes(lpar=(), rpar=())
    if isinstance(function, cst.Attribute):
        function = function.with_changes(dot=cst.Dot(whitespace_after=dot.whitespace_after))
    first = cst.Arg(owner, whitespace_after_arg=dot.whitespace_before)
    if call.args:
        first = cst.Arg(owner, comma=cst.Comma(dot.whitespace_before, cst.SimpleWhitespace(" ")))
    return call.with_changes(func=function, args=[first, *call.args])


def function_to_method(call: cst.Call, name: str) -> cst.Call:
    first, *rest = call.args
    owner, opening = first.value, call.whitespace_before_args
    if not owner.lpar and not isinstance(owner, _ATOMS):
        owner = owner.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
    gap = first.whitespace_after_arg
    if isinstance(first.comma, cst.Comma):
        gap = first.comma.whitespace_before
        opening = first.comma.whitespace_after if _has_comment(first.comma.whitespace_after) else opening
    is_rewrapped = isinstance(opening, cst.ParenthesizedWhitespace) and not rest  # by a formatter
    if is_rewrapped and (isinstance(first.comma, cst.Comma) or isinstance(gap, cst.ParenthesizedWhitespace)):
        gap, opening = _NO_SPACE, next(filter(_has_comment, (opening, gap)), _NO_SPACE)
    after = call.func.dot.whitespace_after if isinstance(call.func, cst.Attribute) else _NO_SPACE
    method = cst.Attribute(owner, cst.Name(name), cst.Dot(gap, after))
    return call.with_changes(func=method, args=rest, whitespace_before_args=opening)


def _has_comment(space: cst.BaseParenthesizableWhitespace) -> bool:
    return "#" in cst.Module([]).code_for_node(space)


@functools.lru_cache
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


def remove_last_keyword(source: Source, node: ast.Call) -> Edit:
    def change(call: cst.Call) -> cst.Call:
        *kept, last = call.args
        if not kept:
            spaces = [call.whitespace_before_args, last.whitespace_after_arg]
            return call.with_changes(args=[], whitespace_before_args=next(filter(_has_comment, spaces), spaces[0]))
        comma = cst.ensure_type(kept[-1].comma, cst.Comma)
        is_ended = isinstance(last.comma, cst.Comma) or not last.whitespace_after_arg.empty
        # The first release put the keyword after a trailing comma, and `add_keywords` puts it before.
        if not _has_comment(comma.whitespace_after) and (is_ended or comma.deep_equals(_COMMA)):
            kept[-1] = kept[-1].with_changes(comma=last.comma, whitespace_after_arg=last.whitespace_after_arg)
        return call.with_changes(args=kept)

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
        module = _parse_module(opening + text + ending)
        if indent:
            holder = cst.ensure_type(module.body[0], cst.If)
            suite = cst.ensure_type(holder.body, cst.IndentedBlock)
            body = [holder.with_changes(body=suite.with_changes(body=change(list(suite.body))))]
        else:
            body = change(list(module.body))  # type: ignore[assignment]
        return module.with_changes(body=body).code.removeprefix(opening).removesuffix(ending)

    return Edit(source.span(first)[0] - len(indent), source.end_of_line(last), transform)
