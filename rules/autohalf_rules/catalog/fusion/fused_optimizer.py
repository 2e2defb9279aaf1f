"""Updates all parameters in one launch.

    optimizer = autohalf.fuse(torch.optim.AdamW(...))

Adam, AdamW and SGD take a fused step, and torch's other optimizers their multi-tensor one, whenever the real gradients
allow it. The object, its groups and its saved state stay the same, so schedulers and checkpoints work as before.
An optimizer that is a Python loop over the parameters keeps its own arithmetic, which runs as multi-tensor ops.
"""

import ast
import re
from collections.abc import Iterator

from ... import edits
from ...analysis import Analysis
from ...analysis.origins import origins
from ...analysis.project import Binding
from ...analysis.source import Source, last_name
from ...findings import Finding, Options, Rule

CHOSEN = "the chosen optimizer"
DEEPEST_SUBCLASS = 4
FUSED = ("Adam", "AdamW", "SGD")
MULTI_TENSOR = ("Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop")
NO_FASTER_FORM = ("LBFGS", "SparseAdam", "Adafactor", "Muon")
_USUAL_NAMES = (
    "Adam",
    "AdamW",
    "AdamP",
    "AdaBelief",
    "AdaBound",
    "SGD",
    "SGDW",
    "LAMB",
    "Lamb",
    "LARS",
    "Lars",
    "Lion",
    "Yogi",
)
_LIBRARY_FACTORY = re.compile(r"(timm|transformers|mmcv)\..*\b(create|build)_optimizer(_v2)?")


def find(analysis: Analysis, options: Options) -> Iterator[Finding]:
    driver = analysis.existing_precision
    for source, call in analysis.project.calls:
        kinds = torch_optimizers(analysis, source, call.func) or [CHOSEN] * _is_factory(analysis, source, call)
        if not kinds and not _is_other_optimizer(analysis, source, call.func):
            continue
        outer = source.parent[call]
        wrapped = isinstance(outer, ast.Call) and analysis.project.is_call_to(source, outer, "autohalf.fuse")
        undo = edits.unwrap_call(source, outer) if wrapped else None  # type: ignore[arg-type]
        name = " or ".join(kinds) or last_name(call.func)
        # Adam's kernel replaces whichever one the script chose. A script that captures the step itself keeps its own.
        choices = ("capturable",) if {"Adam", "AdamW", CHOSEN} & set(kinds) else ("fused", "foreach", "capturable")
        own_choice = [given.arg for given in call.keywords if given.arg in choices]
        if driver and driver.is_engine:
            yield Finding(source, call, f"{name} is not fused: {driver.reason}", undo=undo, declined=True)
        elif own_choice:
            yield Finding(
                source, call, f"{name} is left alone: the script sets {own_choice[0]}", undo=undo, declined=True
            )
        elif not kinds:
            edit = None if wrapped else edits.wrap_call(source, call, "fuse")
            yield Finding(source, call, f"{name}'s own step runs as multi-tensor ops, if it can", edit=edit, undo=undo)
        elif set(kinds) <= set(NO_FASTER_FORM):
            yield Finding(source, call, f"{name} has no faster form", undo=undo, declined=True)
        else:
            form = "multi-tensor" if set(kinds) <= set(MULTI_TENSOR) else "fused"
            edit = None if wrapped else edits.wrap_call(source, call, "fuse")
            yield Finding(source, call, f"{name} takes a {form} step", edit=edit, undo=undo)


def torch_optimizers(analysis: Analysis, source: Source, callee: ast.expr) -> list[str]:
    project = analysis.project
    if isinstance(callee, ast.Call) and last_name(callee.func) == "getattr" and callee.args:
        return [CHOSEN] if "torch.optim" in project.full_names(source, callee.args[0]) else []
    kinds = {binding.kind for binding in project.definitions(source, callee)}
    is_chosen = isinstance(callee, ast.Subscript | ast.IfExp) or bool(kinds & {"value", "parameter"})
    choices = origins(project, source, callee) if is_chosen else [(source, callee)]
    names = (name for choice in choices for name in project.full_names(*choice) if name.startswith("torch.optim."))
    return sorted({name.rpartition(".")[2] for name in names} & {*FUSED, *MULTI_TENSOR, *NO_FASTER_FORM})


def _is_factory(analysis: Analysis, source: Source, call: ast.Call) -> bool:
    """It makes an optimizer from a configuration, so only the running script knows which."""
    project, statement = analysis.project, source.statement_of(call)
    if any(_LIBRARY_FACTORY.fullmatch(name) for name in project.full_names(source, call.func)):
        return True
    is_kept = isinstance(statement, ast.Assign) and "opt" in (last_name(statement.targets[0]) or "").lower()
    value = getattr(statement, "value", None)
    value = (
        value.args[0] if isinstance(value, ast.Call) and project.is_call_to(source, value, "autohalf.fuse") else value
    )
    if not is_kept or value is not call:
        return False
    given = [*call.args, *(keyword.value for keyword in call.keywords)]
    if any("torch.optim" in project.full_names(source, argument) for argument in given):
        return True
    is_seen = any(binding.kind in ("class", "function") for binding in project.definitions(source, call.func))
    is_seen |= last_name(call.func) in project.methods or any(
        "hydra" not in n for n in project.full_names(source, call.func)
    )
    has_options = bool(call.args) and any(keyword.arg in ("lr", None) for keyword in call.keywords)
    return not is_seen and (has_options or any(ast.unparse(argument).endswith(".parameters()") for argument in given))


def _is_other_optimizer(analysis: Analysis, source: Source, kind: ast.expr, depth: int = 0) -> bool:
    for meaning in analysis.project.meanings(source, kind):
        if isinstance(meaning, str) and "apex." in f".{meaning}":
            return False  # that rule has the word
        if isinstance(meaning, str) and meaning.rpartition(".")[2].endswith(_USUAL_NAMES):
            return True
        if isinstance(meaning, Binding) and depth < DEEPEST_SUBCLASS:
            for base in getattr(meaning.node, "bases", []):
                is_torchs = last_name(base) in ("Optimizer", *FUSED)
                if is_torchs or _is_other_optimizer(analysis, meaning.source, base, depth + 1):
                    return True
    return False


RULE = Rule("fused-optimizer", __doc__, find)
