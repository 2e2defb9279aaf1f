"""The settings that are one line of stock PyTorch."""

import ast
from collections.abc import Iterator

from .. import edits
from ..analysis.model_calls import Grade
from ..analysis.patterns.apex_uses import apex_calls
from ..analysis.readers import LOOPS
from ..analysis.source import last_name
from ..findings import Finding
from ..header import configure_anchor
from .context import Context

_OWN_COMPILER = ("dynamo_backend", "dynamo_plugin")


def _line(context: Context, rule: str, statement: str, message: str) -> Iterator[Finding]:
    entry, anchor = context.project.entry, configure_anchor(context.analysis)
    if statement not in entry.text and context.is_on(rule, entry, anchor):
        context.add(entry, f"{context.torch(entry)}.{statement}")
    yield Finding(entry, anchor, message)


def find_tf32(context: Context) -> Iterator[Finding]:
    if context.options.tf32:
        yield from _line(context, "tf32", 'set_float32_matmul_precision("high")', "fp32 matrix products use TF32")


def find_cudnn_benchmark(context: Context) -> Iterator[Finding]:
    if context.options.cudnn_benchmark:
        yield from _line(context, "convolutions", "backends.cudnn.benchmark = True", "cuDNN times its algorithms")


def find_compile(context: Context) -> Iterator[Finding]:
    analysis, project, seen = context.analysis, context.project, set()
    compiled = {ast.unparse(call.func) for _, call in project.calls_by_name.get("compile", [])}
    # Accelerate's own option would put `_orig_mod.` in the names of the parameters.
    is_wanted = context.options.compile != "off" and all(
        driver.kind == "Accelerate" and not any(given.arg in _OWN_COMPILER for given in driver.call.keywords)
        for driver in analysis.drivers
    )
    for source, call in (call for calls in analysis.training_calls.values() for call in calls if is_wanted):
        model = ast.unparse(call.func)
        if model in seen or analysis.models.grade(source, call) is not Grade.MODEL:
            continue
        seen.add(model)
        loops = [node for node in source.enclosing(call) if isinstance(node, LOOPS)]
        bindings = project.definitions(source, call.func)
        is_module = last_name(call.func) in analysis.models.treated_as_modules and not isinstance(
            call.func, ast.Subscript
        )
        inner = [loop for loop in loops if all(loop not in b.source.ancestors(b.node) for b in bindings)]
        if f"{model}.compile" in compiled:
            yield Finding(source, call, f"{model} is compiled")
        elif is_module and inner and source.starts_line(inner[-1]):
            line = f"{source.indent_of(inner[-1])}{model}.compile()"  # in place, so that checkpoint keys stay
            yield Finding(
                source,
                call,
                f"{model} is compiled",
                edits.insert_line(source, source.start_of_line(inner[-1].lineno), line),
            )
        else:
            yield Finding(
                source, call, f"{model} is not compiled: no module is plainly there before the loop", declined=True
            )


def find_apex(context: Context) -> Iterator[Finding]:
    for source, call, name in apex_calls(context.project):
        yield Finding(
            source, call, f"left alone: replacing {name} takes autohalf's runtime, so drop --plain", declined=True
        )
