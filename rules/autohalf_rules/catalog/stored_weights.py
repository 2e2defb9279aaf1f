"""At O3, stores weights and gradients in 16 bits, and clips inside the Adam kernel.

    autohalf.clip_grad_norm_(model.parameters(), 1.0)    # was torch.nn.utils.clip_grad_norm_

The optimizer keeps each weight's missing bits, and the script sees the exact fp32 values wherever it looks. A project
that could reach a weight's memory without an op, as TorchScript and C++ extensions do, gets O2 instead.
"""

import ast
from collections.abc import Iterator

from .. import edits
from ..analysis import Analysis
from ..analysis.source import Source
from ..findings import Finding, Options, Rule
from ..header import configure_anchor

CLIP = "torch.nn.utils.clip_grad_norm_"


def find(analysis: Analysis, options: Options) -> Iterator[Finding]:
    project = analysis.project
    if options.stores_weights:
        message = "weights and gradients are stored in 16 bits wherever the running script allows"
        yield Finding(project.entry, configure_anchor(analysis), message)
    for source, call in project.calls_to(CLIP, "autohalf.clip_grad_norm_"):
        converted = project.is_call_to(source, call, "autohalf.clip_grad_norm_")
        undo = edits.respell_call(project, source, call, CLIP) if converted else None
        if options.stores_weights and not analysis.existing_precision:
            edit = None if converted else _edit(source, call)
            yield Finding(source, call, "Adam applies the clipping as it reads the gradients", edit, undo)
        elif converted:
            yield Finding(source, call, "left alone: not needed below O3", undo=undo, declined=True)


def _edit(source: Source, call: ast.Call) -> edits.Edit:
    function = edits.runtime_name(source, "clip_grad_norm_")
    return edits.rewrite_call(source, call, lambda old: old.with_changes(func=function))


RULE = Rule("stored-weights", __doc__, find)
