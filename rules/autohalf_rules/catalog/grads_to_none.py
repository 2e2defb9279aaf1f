"""Frees gradients instead of filling them with zeros.

    autohalf.zero_grad(optimizer)    # was optimizer.zero_grad(set_to_none=False)

A plain zero_grad() frees them already. A parameter that a step does not use still gets its zero gradient, so momentum
and weight decay act as before. Scripts that touch .grad themselves are left alone.
"""

import ast
from collections.abc import Iterator

import libcst as cst

from .. import edits
from ..analysis import Analysis
from ..analysis.source import Source
from ..findings import Finding, Options, Rule


def find(analysis: Analysis, options: Options) -> Iterator[Finding]:
    project = analysis.project
    readers = (
        f"{source.path}:{node.lineno}"
        for source in project.sources.values()
        for node in source.all(ast.Attribute)
        if node.attr == "grad" and not project.full_names(source, node)
    )
    reader = next(readers, None)
    for source, call in project.calls_by_name.get("zero_grad", []):
        converted = project.is_call_to(source, call, "autohalf.zero_grad")
        given = [ast.unparse(value) for value in (*call.args, *(keyword.value for keyword in call.keywords))]
        if not converted and (
            given != ["False"] or not isinstance(call.func, ast.Attribute) or "super()" in ast.unparse(call)
        ):
            continue
        undo = edits.restore_zeroing(project, source, call) if converted else None
        if reader:
            yield Finding(source, call, f"gradients stay zeroed: {reader} uses .grad", undo=undo, declined=True)
        else:
            yield Finding(
                source, call, "gradients are freed, not zeroed", None if converted else _edit(source, call), undo
            )


def _edit(source: Source, node: ast.Call) -> edits.Edit:
    function = edits.runtime_name(source, "zero_grad")
    bare = {"args": (), "whitespace_before_args": cst.SimpleWhitespace("")}
    return edits.rewrite_call(source, node, lambda call: edits.method_to_function(call.with_changes(**bare), function))


RULE = Rule("grads-to-none", __doc__, find)
