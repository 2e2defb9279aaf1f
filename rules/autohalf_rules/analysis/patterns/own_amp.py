"""The script's own use of torch.amp: its autocast blocks, its GradScaler, or a library's wrapper around one."""

import ast
from typing import TYPE_CHECKING

from ..backward_sites import SCALER_WRAPPERS
from ..project import Project
from ..source import Source, last_name
from .hazards import Hazard

if TYPE_CHECKING:
    from .. import Analysis

_CLIPPING = ("clip_grad_norm_", "clip_grad_norm", "clip_grad_value_")


def find_own_amp(analysis: "Analysis") -> Hazard | None:
    """A use that may concern training. An autocast that only serves sampling or evaluation decides nothing."""
    project = analysis.project
    uses = [
        (source, call)
        for source, call in project.calls
        if (_is_scaler(project, source, call) or _is_autocast(project, source, call)) and not _is_off(call)
    ]
    uses = [use for use in uses if not analysis.backward_sites or not _is_beside_training(analysis, *use)]
    if not uses:
        return None
    source, call = max(uses, key=lambda use: use[0] is project.entry)
    return Hazard(source, call, f"the script already uses torch.amp ({source.path}:{call.lineno}){_when(source, call)}")


def is_kept_in_fp32(project: Project, source: Source, node: ast.AST) -> bool:
    """Whether the innermost autocast around this node is written as switched off."""
    contexts = (context for outer in source.enclosing(node) for context in reversed(_contexts_of(outer)))
    innermost = next((context for context in contexts if _is_autocast(project, source, context)), None)
    return isinstance(innermost, ast.Call) and _is_off(innermost)


def clipping_of_scaled_gradients(project: Project) -> Hazard | None:
    """The step's size then depends on the loss scale, which settles elsewhere in bf16 than in fp16."""
    scalers = (call for source, call in project.calls if _is_scaler(project, source, call) and not _is_off(call))
    clips = [found for name in _CLIPPING for found in project.calls_by_name.get(name, ())]
    if any(scalers) and (clip := next((clip for clip in clips if _meets_scaled_gradients(project, *clip)), None)):
        return Hazard(*clip, "the script clips its gradients without calling its GradScaler's unscale_ first")
    return None


def _meets_scaled_gradients(project: Project, source: Source, clip: ast.Call) -> bool:
    """A function with a backward pass of its own shows it. A helper may follow any of the project's."""

    def beside(name: str) -> bool:
        calls = project.calls_by_name.get(name, ())
        return any(owner is source and source.scope_of(call) is source.scope_of(clip) for owner, call in calls)

    if beside("backward") and beside("step"):
        return beside("scale") and not beside("unscale_")
    return not project.calls_by_name.get("unscale_")


def _is_beside_training(analysis: "Analysis", source: Source, call: ast.Call) -> bool:
    models, holder = analysis.models, source.statement_of(call)
    if not _is_autocast(analysis.project, source, call) or call not in _contexts_of(holder):
        return False  # an object that is kept for later may be entered anywhere
    if models.gradient_free_region(source, call):
        return True
    training = [found for calls in analysis.training_calls.values() for found in calls]
    if any(holder in owner.ancestors(inner) for owner, inner in training) or models.is_inside_model(source, call):
        return False
    reached = models.reached_from(training)
    return holder not in reached and source.scope_of(call) not in reached


def _contexts_of(node: ast.AST) -> list[ast.expr]:
    items = node.items if isinstance(node, ast.With) else []
    return [*(item.context_expr for item in items), *getattr(node, "decorator_list", [])]


def _is_autocast(project: Project, source: Source, node: ast.expr) -> bool:
    if not isinstance(node, ast.Call):
        return False
    is_partial = last_name(node.func) == "partial" and node.args
    names = project.full_names(source, node.args[0] if is_partial else node.func)
    return any(name.startswith("torch.") and name.endswith(".autocast") for name in names)


def _is_scaler(project: Project, source: Source, call: ast.Call) -> bool:
    names = project.full_names(source, call.func)
    return any(
        name in SCALER_WRAPPERS or (name.startswith("torch.") and name.endswith(".GradScaler")) for name in names
    )


def _is_off(call: ast.Call) -> bool:
    values = [*call.args, *(given.value for given in call.keywords if given.arg == "enabled")]
    return any(isinstance(value, ast.Constant) and value.value is False for value in values)


def _when(source: Source, call: ast.Call) -> str:
    switch = next((ast.unparse(given.value) for given in call.keywords if given.arg == "enabled"), "True")
    branches = [node for node in source.enclosing(call) if isinstance(node, ast.If)]
    if switch == "True" and branches and source.statement_of(call) in branches[0].body:
        switch = "True" if "__name__" in (test := ast.unparse(branches[0].test)) else test
    return "" if switch == "True" else f", when {switch} is true"
