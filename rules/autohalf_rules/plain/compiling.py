"""torch.compile, in a form that keeps the names of the parameters. With --graphs, it replays CUDA graphs too."""

import ast
from collections.abc import Iterator

from .. import edits
from ..analysis.frameworks import Driver
from ..analysis.model_calls import Grade
from ..analysis.readers import LOOPS
from ..analysis.source import last_name
from ..findings import Finding
from . import frameworks
from .context import Context

_OWN_COMPILER = ("dynamo_backend", "dynamo_plugin")


def find(context: Context) -> Iterator[Finding]:
    if context.options.compile == "off":
        return
    drivers = context.analysis.drivers
    for driver in drivers:
        if driver.kind == "the Hugging Face Trainer" and not frameworks.compiles_by_option(context, driver):
            yield _compile_trainers_model(context, driver)
        elif any(given.arg in _OWN_COMPILER for given in driver.call.keywords):
            yield Finding(driver.source, driver.call, "left alone: the script chooses a compiler", declined=True)
            return
    if trainers := [driver for driver in drivers if driver.kind == "Lightning" and not _is_fabric(context, driver)]:
        yield from _compile_fitted(context, trainers[0])
    elif all(driver.kind != "the Hugging Face Trainer" for driver in drivers):
        yield from _compile_before_loops(context)


def _mode(context: Context) -> str:
    return 'mode="reduce-overhead"' if context.options.graphs else ""


def _is_fabric(context: Context, driver: Driver) -> bool:
    return any(name.endswith(".Fabric") for name in context.project.full_names(driver.source, driver.call.func))


def _compiled_in_place(context: Context) -> set[str]:
    calls = context.project.calls_by_name.get("compile", [])
    return {ast.unparse(call.func).removesuffix(".compile") for _, call in calls}


def _compile_trainers_model(context: Context, driver: Driver) -> Finding:
    source, call = driver.source, driver.call
    made = source.statement_of(call)
    following = source.next_sibling(made)
    if not isinstance(made, ast.Assign) or made.value is not call or not following or not source.starts_line(following):
        return Finding(source, call, "nothing is compiled: the Trainer's options are out of reach", declined=True)
    trainer, edit = ast.unparse(made.targets[0]), None
    if f"{trainer}.model" not in _compiled_in_place(context):
        # DataParallel's replicas would all run the first GPU's compiled model.
        indent = source.indent_of(made)
        lines = f"{indent}if {trainer}.args.n_gpu <= 1 and not {trainer}.args.torch_compile:{source.newline}"
        lines += f"{indent}{source.indent_step(made)}{trainer}.model.compile({_mode(context)})"
        edit = edits.insert_line(source, source.start_of_line((made.end_lineno or made.lineno) + 1), lines)
    return Finding(source, call, "the Trainer's model is compiled", edit)


def _compile_fitted(context: Context, driver: Driver) -> Iterator[Finding]:
    """Lightning takes the wrapper off again, so checkpoints keep their keys."""
    project, found = context.project, False
    for source, call in project.calls_by_name.get("fit", []):
        given = [*call.args[:1], *(keyword.value for keyword in call.keywords if keyword.arg == "model")]
        if not given or not frameworks.is_method_of_a_trainer(context, source, call):
            continue
        found, edit = True, None
        if not any(project.calls_to("torch.compile")):
            options = ", ".join(filter(None, ("{}", _mode(context))))
            edit = edits.Edit(*source.span(given[0]), f"{context.torch(source)}.compile({options})".format)
        yield Finding(source, call, "the LightningModule is compiled", edit)
    if not found:
        reason = "no call of the Trainer's fit is in sight; without --plain, autohalf compiles as it runs"
        yield Finding(driver.source, driver.call, f"nothing is compiled: {reason}", declined=True)


def _compile_before_loops(context: Context) -> Iterator[Finding]:
    """In place. Accelerate's own option would put `_orig_mod.` in the names of the parameters."""
    analysis, project, seen = context.analysis, context.project, set()
    compiled = _compiled_in_place(context)
    for source, call in (call for calls in analysis.training_calls.values() for call in calls):
        model = ast.unparse(call.func)
        if model in seen or analysis.models.grade(source, call) is not Grade.MODEL:
            continue
        seen.add(model)
        loops = [node for node in source.enclosing(call) if isinstance(node, LOOPS)]
        bindings = project.definitions(source, call.func)
        is_module = last_name(call.func) in analysis.models.treated_as_modules
        is_module &= not isinstance(call.func, ast.Subscript)
        inner = [loop for loop in loops if all(loop not in b.source.ancestors(b.node) for b in bindings)]
        if model in compiled:
            yield Finding(source, call, f"{model} is compiled")
        elif is_module and inner and source.starts_line(inner[-1]):
            line = f"{source.indent_of(inner[-1])}{model}.compile({_mode(context)})"
            edit = edits.insert_line(source, source.start_of_line(inner[-1].lineno), line)
            yield Finding(source, call, f"{model} is compiled", edit)
        else:
            reason = "no module is plainly there before the loop"
            yield Finding(source, call, f"{model} is not compiled: {reason}", declined=True)
