"""Moves statements into a function that is called on the spot, and back.

The rules only ever see flat code: the engine lowers an earlier conversion's functions first, and lifts last.
"""

import ast
import contextlib
from collections.abc import Iterator

import libcst as cst

from . import edits
from .analysis import trees
from .analysis.source import Source

DECORATOR, WHOLE_MODEL = "whole_step", "whole_model"


def lift(source: Source, statements: list[ast.stmt], name: str, inputs: list[str], outputs: list[str]) -> edits.Edit:
    results, call = ", ".join(outputs), f"{name}({', '.join(inputs)})"

    def change(body: list[cst.BaseStatement]) -> list[cst.BaseStatement]:
        function = cst.parse_statement(f"@{source.runtime_alias}.{DECORATOR}\ndef {call}:\n pass\n")
        block = cst.IndentedBlock([*body, _line(f"return {results}")], indent=source.indent_step(statements[0]))
        return [function.with_changes(body=block), _line(f"{results} = {call}")]

    return edits.rewrite_statements(source, statements[0], statements[-1], change)


def _line(text: str) -> cst.BaseStatement:
    return cst.parse_statement(text + "\n")


def lifted_functions(source: Source) -> dict[ast.AST, ast.stmt]:
    """Each with the statement that calls it. One that the user has since changed in its shape is not among them."""
    found: dict[ast.AST, ast.stmt] = {}
    for function in source.all(ast.FunctionDef) if DECORATOR in source.text else ():
        if [ast.unparse(decorator) for decorator in function.decorator_list] != [f"{source.runtime_alias}.{DECORATOR}"]:
            continue
        last, call = function.body[-1], source.next_sibling(function)
        own = [node for node in trees.walk(function)[1:] if source.scope_of(node) is function]
        returns = [node for node in own if isinstance(node, ast.Return)]
        if call is None or returns != [last] or len(function.body) < 2 or returns[0].value is None:
            continue
        if any(isinstance(node, ast.Global | ast.Nonlocal | ast.Yield | ast.YieldFrom) for node in own):
            continue
        if not source.starts_line(last) or len(source.statements_on_line(call)) > 1:
            continue
        expected = f"{ast.unparse(returns[0].value)} = {function.name}({ast.unparse(function.args)})"
        with contextlib.suppress(SyntaxError):  # it returns something that cannot be assigned to
            if len(source.names.get(function.name, ())) == 1 and ast.unparse(call) == ast.unparse(ast.parse(expected)):
                found[function] = call
    return found


def lowerings(source: Source) -> Iterator[edits.Edit]:
    for wrapper in source.all(ast.Call) if WHOLE_MODEL in source.text else ():  # the rules look for calls of `forward`
        is_ours = ast.unparse(wrapper.func) == f"{source.runtime_alias}.{WHOLE_MODEL}" and len(wrapper.args) == 1
        if is_ours and getattr(source.parent[wrapper], "func", None) is wrapper:
            yield edits.unwrap_expression(source, wrapper)
    for function, call in lifted_functions(source).items():
        assert isinstance(function, ast.FunctionDef)
        edit = edits.rewrite_statements(source, function, call, _body)
        yield edits.Edit(source.start_of_line(function.decorator_list[0].lineno), edit.end, edit.transform)


def _body(statements: list[cst.BaseStatement]) -> list:
    """With the comments that the user has put on the lines that go."""
    function = cst.ensure_type(statements[0], cst.FunctionDef)
    block = cst.ensure_type(function.body, cst.IndentedBlock)
    *body, last = block.body
    above = _comments(*function.decorators, *function.lines_after_decorators, function.params, block.header)
    return [*above, *body, *_comments(last, *block.footer, *statements[1:])]


def _comments(*nodes: cst.CSTNode) -> list[cst.EmptyLine]:
    found = []
    for node in nodes:
        found += [cst.EmptyLine(comment=node)] if isinstance(node, cst.Comment) else _comments(*node.children)
    return found
