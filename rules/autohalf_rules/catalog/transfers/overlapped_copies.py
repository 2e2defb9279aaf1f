"""With --overlap, copies each batch to the GPU while the step before it is still being computed.

    x = autohalf.async_copy(x).to(device)

A plain copy first waits for all earlier work. This one runs on a stream of its own, and later work waits for it.
"""

import ast
from collections.abc import Iterator

from ... import edits
from ...analysis import Analysis
from ...analysis.source import last_name
from ...analysis.training_loops import calls_in_steps
from ...findings import Finding, Options, Rule
from .non_blocking import is_copy_to_device


def find(analysis: Analysis, options: Options) -> Iterator[Finding]:
    project = analysis.project
    if not options.overlap:
        for source, call in project.calls_to("autohalf.async_copy"):
            message = "left alone: overlap is off"
            yield Finding(source, call, message, undo=edits.unwrap_expression(source, call), declined=True)
        return
    # Only the order of the default stream keeps such a result from being sent back before it has arrived.
    downloads = (
        f"{source.path}:{call.lineno}"
        for source, call in project.calls
        if any(given.arg == "non_blocking" for given in call.keywords)
        and (last_name(call.func) == "copy_" or "cpu" in ast.unparse(call))
    )
    download = next(downloads, None)
    for source, call in calls_in_steps(analysis):
        if not isinstance(call.func, ast.Attribute) or call.func.attr not in ("to", "cuda"):
            continue
        given = call.func.value
        wrapped = isinstance(given, ast.Call) and project.is_call_to(source, given, "autohalf.async_copy")
        undo = edits.unwrap_expression(source, given) if wrapped else None  # type: ignore[arg-type]
        if not is_copy_to_device(project, source, call, also=("non_blocking",)) or last_name(given) == "super":
            continue
        if download:
            reason = f"the copy is not overlapped: {download} may copy from the GPU without waiting"
            yield Finding(source, call, reason, undo=undo, declined=True)
        else:
            edit = None if wrapped else edits.wrap_expression(source, given, "async_copy")
            yield Finding(source, call, "the copy overlaps with the step before", edit, undo)


RULE = Rule("overlapped-copies", __doc__, find)
