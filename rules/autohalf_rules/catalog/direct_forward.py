"""With --graphs or --compile, lets a direct call of a model's `forward` count as a call of the model.

    autohalf.whole_model(model.forward)(x)    # was model.forward(x)

Otherwise the runtime would see only the model's parts, and capture or compile each by itself. A model with hooks, which
a direct call skips, runs as written.
"""

import ast
from collections.abc import Iterator

from .. import edits, lifting
from ..analysis import Analysis
from ..blocks import is_block
from ..findings import Finding, Options, Rule


def find(analysis: Analysis, options: Options) -> Iterator[Finding]:
    is_needed = options.graphs or options.compile != "off"
    for source, call in analysis.project.calls_by_name.get("forward", []) if is_needed else ():
        is_of_an_object = isinstance(call.func, ast.Attribute) and isinstance(call.func.value, ast.Name | ast.Attribute)
        is_in_text = any(isinstance(outer, ast.JoinedStr) for outer in source.enclosing(call))
        if (
            is_of_an_object
            and not is_in_text
            and any(is_block(analysis, source, outer) for outer in source.enclosing(call))
        ):
            edit = edits.wrap_expression(source, call.func, lifting.WHOLE_MODEL)
            yield Finding(source, call, "this call of `forward` counts as a call of the model", edit)


RULE = Rule("direct-forward", __doc__, find, comes_last=True)
