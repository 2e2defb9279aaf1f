"""Moves statements into a function that is called on the spot, and back.

The rules only ever see flat code: the engine lowers an earlier conversion's functions first, and lifts last.
"""

import ast
from collections.abc import Iterator

import libcst as cst

from . import edits
from .analysis.source import Source

DECORATOR = "whole_step"


def lift(source: Source, statements: list[ast.stmt], name: str, inputs: list[str], outputs: list[str]) -> edits.Edit:
    results, call = ", ".join(outputs), f"{name}({', '.join(inputs)})"

    def change(body: list[cst.BaseStatement]) -> list[cst.BaseStatement]:
        function = cst.parse_statement(f"@{source.runtime_alias}.{DECORATOR}\ndef {call}:\n pass\n")
        block = cst.IndentedBlock([*body, _line(f"return {results}")], indent=source.indent_step(statements[0]))
        return [function.with_changes(body=block), _line(f"{results} = {call}")]

    return edits.rewrite_statements(source, statements[0], statements[-1], change)


def _line(text: str) -> cst.BaseStatement:
    return cst.parse_statement(text + "\n")


def lowerings(source: Source) -> Iterator[edits.Edit]:
    """A function that the user has since changed in its shape stays as it is."""

    def change(statements: list[cst.BaseStatement]) -> list[cst.BaseStatement]:
        return list(cst.ensure_type(cst.ensure_type(statements[0], cst.FunctionDef).body, cst.IndentedBlock).body[:-1])

    for function in source.all(ast.FunctionDef):
        if [ast.unparse(decorator) for decorator in function.decorator_list] != [f"{source.runtime_alias}.{DECORATOR}"]:
            continue
        last, call = function.body[-1], source.next_sibling(function)
        returns = [node for node in source.all(ast.Return) if source.scope_of(node) is function]
        if call is None or returns != [last] or len(function.body) < 2 or returns[0].value is None:
            continue
        if any(source.scope_of(node) is function for node in (*source.all(ast.Global), *source.all(ast.Nonlocal))):
            continue
        expected = f"{ast.unparse(returns[0].value)} = {function.name}({ast.unparse(function.args)})"
        if len(source.names[function.name]) == 1 and ast.unparse(call) == ast.unparse(ast.parse(expected)):
            edit = edits.rewrite_statements(source, function, call, change)
            yield edits.Edit(source.start_of_line(function.decorator_list[0].lineno), edit.end, edit.transform)
