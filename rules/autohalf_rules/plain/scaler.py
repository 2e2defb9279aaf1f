"""GradScaler's recipe, for the one shape of loop that it fits."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

import libcst as cst

from .. import edits
from ..analysis.origins import origins
from ..analysis.patterns.loss_forms import unusual_forms
from ..analysis.readers import LOOPS
from ..analysis.source import Source
from ..findings import Finding
from .context import Context

# GradScaler's own start of 65536 skips the first steps, which a schedule does not give back.
FIRST_SCALE = 1024
_CLIPS = ("clip_grad_norm_", "clip_grad_value_")


class ScalerPlan(NamedTuple):
    source: Source
    backward: ast.Call
    step: ast.Call
    clip: ast.Call | None
    loop: ast.stmt


def plan_scaler(context: Context) -> ScalerPlan | str:
    """Or the reason why there is none."""
    project, sites = context.project, context.analysis.backward_sites
    if len(sites) != 1 or sites[0].kind != "backward" or sites[0].call.args or sites[0].call.keywords:
        return "GradScaler is written only for one plain backward call"
    source, backward = sites[0].source, sites[0].call
    if not context.is_on("loss-scaling", source, backward):
        return "loss scaling is switched off"
    if any(form == "summed" for _, _, form in unusual_forms(context.analysis, sites[0])):
        return "a summed loss would overflow, and GradScaler would skip the first steps"
    steps = [(s, call) for s, call in project.calls_by_name.get("step", []) if _steps_an_optimizer(context, s, call)]
    loops = [node for node in source.enclosing(backward) if isinstance(node, LOOPS)]
    if (
        len(steps) != 1
        or not loops
        or loops[-1] not in steps[0][0].enclosing(step := steps[0][1])
        or step.args
        or step.keywords
    ):
        return "GradScaler needs one plain step of one of torch's optimizers, in the loop of the backward call"
    if not any(loops[-1] in owner.enclosing(call) for owner, call in project.calls_by_name.get("zero_grad", [])):
        return "the loop does not zero its gradients, so scaled ones would be added to unscaled ones"
    for owner in project.sources.values():
        for node in owner.all(ast.Attribute):
            if node.attr in ("grad", "register_hook", "register_full_backward_hook") and not project.full_names(
                owner, node
            ):
                return f"{owner.path}:{node.lineno} would see scaled gradients"
    clips = [call for name in _CLIPS for _, call in project.calls_by_name.get(name, [])]
    statement = source.statement_of(step)
    lines = [statement, *(source.statement_of(clip) for clip in clips if clip in source.parent)]
    if len(clips) > 1 or len(lines) != 1 + len(clips) or (clips and not _comes_before(source, lines[1], statement)):
        return "gradients are clipped elsewhere than just before the step"
    if not isinstance(source.parent[step], ast.Expr) or not all(_has_own_line(source, line) for line in lines):
        return "the step or the clipping shares its line"
    return ScalerPlan(source, backward, step, clips[0] if clips else None, loops[-1])


def _steps_an_optimizer(context: Context, source: Source, call: ast.Call) -> bool:
    made = origins(context.project, source, call.func.value) if isinstance(call.func, ast.Attribute) else []
    names = [n for s, o in made if isinstance(o, ast.Call) for n in context.project.full_names(s, o.func) or [""]]
    return bool(names) and all(
        n.startswith("torch.optim.") and "lr_scheduler" not in n and "LBFGS" not in n for n in names
    )


def _comes_before(source: Source, clip: ast.stmt, step: ast.stmt) -> bool:
    holder = source.parent[clip]
    return not {clip, holder if isinstance(holder, ast.If) else clip}.isdisjoint(source.earlier_siblings(step))


def _has_own_line(source: Source, statement: ast.stmt) -> bool:
    return source.starts_line(statement) and len(source.statements_on_line(statement)) == 1


def scaler_findings(context: Context, plan: ScalerPlan) -> Iterator[Finding]:
    source, name = plan.source, context.free_name(plan.source, "scaler")
    torch, optimizer = context.torch(source), ast.unparse(plan.step.func.value)  # type: ignore[attr-defined]
    has_gpu = f"{torch}.cuda.is_available()"
    if context.options.dtype == "fp16":
        made = f'{name} = {torch}.amp.GradScaler("cuda" if {has_gpu} else "cpu", init_scale={FIRST_SCALE})'
    else:
        is_old = f"{has_gpu} and {torch}.cuda.get_device_capability()[0] < 8"
        made = f"{name} = {torch}.amp.GradScaler(init_scale={FIRST_SCALE}, enabled={is_old})"

    def finding(edit: edits.Edit) -> Finding:
        return Finding(source, plan.backward, "a GradScaler scales the loss in fp16", edit)

    def line_above(statement: ast.stmt, text: str) -> Finding:
        return finding(
            edits.insert_line(source, source.start_of_line(statement.lineno), source.indent_of(statement) + text)
        )

    # Asking for the GPU at import would come before the script has chosen its card or started its processes.
    texts = " ".join(other.text for other in context.project.sources.values())
    if source.scope_of(plan.loop) is source.tree or "CUDA_VISIBLE_DEVICES" in texts or "multiprocessing" in texts:
        yield line_above(source.line_leader(plan.loop), made)
    else:
        context.add(source, made)

    def scaled(call: cst.Call) -> cst.BaseExpression:
        loss = edits.method_to_function(call, cst.parse_expression(f"{name}.scale"))
        return call.with_changes(func=cst.Attribute(loss, cst.Name("backward")))

    yield finding(edits.rewrite_call(source, plan.backward, scaled))
    if plan.clip:
        yield line_above(source.statement_of(plan.clip), f"{name}.unscale_({optimizer})")
    statement = source.statement_of(plan.step)
    yield finding(edits.replace(*source.span(plan.step), f"{name}.step({optimizer})"))
    yield finding(
        edits.insert_line(source, source.end_of_line(statement), f"{source.indent_of(statement)}{name}.update()")
    )
