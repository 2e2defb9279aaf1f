"""Runs LayerNorm and RMSNorm as one kernel.

    @autohalf.layer_norm(weight="gamma", bias="beta", eps="eps")
    def forward(self, x):

A hand-written class gets the decorator only if its arithmetic is exactly one of the two, over the last dimension. Its
code, parameters and checkpoints stay as they are. nn.LayerNorm and nn.RMSNorm need no edit.
"""

import ast
from collections.abc import Iterator

from ... import edits
from ...analysis import Analysis, trees
from ...analysis.patterns.norm_algebra import Norm, recognise
from ...analysis.source import Source, last_name
from ...findings import Finding, Options, Rule

BUILT_IN = ("torch.nn.LayerNorm", "torch.nn.RMSNorm", "torch.nn.functional.layer_norm", "torch.nn.functional.rms_norm")


def find(analysis: Analysis, options: Options) -> Iterator[Finding]:
    project = analysis.project
    if options.precision and not analysis.existing_precision:
        for source, call in project.calls_to(*BUILT_IN):
            yield Finding(source, call, "runs in the faster of autohalf's kernel and torch's, with no edit")
    for source in project.sources.values():
        for cls in source.all(ast.ClassDef):
            for forward in cls.body:
                if isinstance(forward, ast.FunctionDef) and forward.name == "forward":
                    yield from _examine(analysis, source, cls, forward)


def _examine(analysis: Analysis, source: Source, cls: ast.ClassDef, forward: ast.FunctionDef) -> Iterator[Finding]:
    names = "autohalf.layer_norm", "autohalf.rms_norm"
    ours = next((d for d in forward.decorator_list if analysis.project.is_call_to(source, d, *names)), None)
    undo = edits.replace(source.start_of_line(ours.lineno), source.end_of_line(ours), "") if ours else None
    norm = recognise(analysis.project, source, cls, forward)
    if norm is None:
        if ours or _resembles_a_norm(cls):
            reason = "its arithmetic is not exactly LayerNorm or RMSNorm over the last dimension"
            yield Finding(source, forward, f"{cls.name} is not fused: {reason}", undo=undo, declined=True)
    elif [d for d in forward.decorator_list if d is not ours]:
        reason = "its forward has a decorator"
        yield Finding(source, forward, f"{cls.name} is not fused: {reason}", undo=undo, declined=True)
    else:
        line = f"{source.indent_of(forward)}@{source.runtime_alias}.{_decorator(norm)}{source.newline}"
        edit = None if ours else edits.insert(source.start_of_line(forward.lineno), line)
        message = f"{cls.name} is {'LayerNorm' if norm.centre else 'RMSNorm'} and runs as one kernel"
        yield Finding(source, forward, message, edit=edit, undo=undo)


def _decorator(norm: Norm) -> str:
    given = {"weight": norm.weight, "bias": norm.bias, "eps": norm.eps}
    shown = [f'{k}="{v}"' if isinstance(v, str) else f"{k}={v!r}" for k, v in given.items() if v is not None]
    return f"{'layer_norm' if norm.centre else 'rms_norm'}({', '.join(shown)})"


def _resembles_a_norm(cls: ast.ClassDef) -> bool:
    called = {last_name(node.func) for node in trees.walk(cls) if isinstance(node, ast.Call)}
    has_layers = bool(called & {"Linear", "Conv1d", "Conv2d", "Embedding", "matmul", "softmax"})
    return not has_layers and bool(called & {"mean", "var"}) and bool(called & {"std", "sqrt", "rsqrt"})


RULE = Rule("fused-norm", __doc__, find)
