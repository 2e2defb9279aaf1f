"""torch.autocast around the model calls, whose results go on as fp32, and a GradScaler where fp16 is possible."""

import ast
import functools
from collections.abc import Iterator
from typing import NamedTuple

from .. import edits
from ..analysis.model_calls import Grade
from ..analysis.origins import origins
from ..analysis.patterns.apex_uses import apex_calls
from ..analysis.patterns.logits import losses_of
from ..analysis.patterns.loss_forms import difference_quotient, finite_differences
from ..analysis.patterns.stock_hazards import code_under_autocast, stock_hazard, unscaled_input
from ..analysis.readers import assigned_variable, readers
from ..analysis.slicing import Call
from ..analysis.source import Source, last_name
from ..blocks import obstacle
from ..findings import Finding
from .context import Context
from .printed_code import PRINTED, is_printed
from .scaler import ScalerPlan, plan_scaler, scaler_findings

_TO_FP32 = '''def {name}(result):
\t"""What leaves autocast is float32 again."""
\tif isinstance(result, dict):
\t\tfor key in list(result):
\t\t\tresult[key] = {name}(result[key])
\telif isinstance(result, (tuple, list)):
\t\tparts = [{name}(part) for part in result]
\t\treturn type(result)(*parts) if hasattr(result, "_fields") else type(result)(parts)
\treturn result.float() if getattr(result, "dtype", None) in ({torch}.float16, {torch}.bfloat16) else result'''
_AUTO = '''def {name}():
\t"""bf16 on a GPU that has it, and fp32 {elsewhere}."""
\tif not {torch}.cuda.is_available(){more}:
\t\treturn {torch}.autocast("cpu", enabled=False)
\treturn {torch}.autocast("cuda", {dtype})'''


class _Decision(NamedTuple):
    refusal: str | None
    scaler: ScalerPlan | None  # None: training never runs in fp16
    why_no_fp16: str | None


def _training_calls(context: Context) -> list[Call]:
    analysis, chosen = context.analysis, []
    for calls in analysis.training_calls.values():
        chosen += [call for call in calls if analysis.models.grade(*call) is Grade.MODEL] or calls
    return list(dict.fromkeys(chosen))


def _refusal(context: Context, calls: list[Call]) -> str | None:
    analysis = context.analysis
    if analysis.existing_precision:
        return analysis.existing_precision.reason
    if analysis.own_amp:
        return analysis.own_amp.what
    if any(name.endswith((".initialize", ".FP16_Optimizer")) for _, _, name in apex_calls(context.project)):
        return "the script uses apex's mixed precision"
    hazard = stock_hazard(analysis, code_under_autocast(analysis, calls)) or unscaled_input(analysis, calls)
    return hazard and f"{hazard}; without --plain, autohalf guards that"


@functools.lru_cache(1)
def _decide(context: Context) -> _Decision:
    analysis, dtype, calls = context.analysis, context.options.dtype, _training_calls(context)
    subtracts = finite_differences(analysis) or difference_quotient(analysis)
    refusal = _refusal(context, calls) or ("it subtracts nearby gradients or results" if subtracts else None)
    for source, call in calls:
        refusal = refusal or _obstacle(context, source, call)
    scaler = None if dtype == "bf16" else plan_scaler(context)
    why = str(analysis.fp16_hazard or (scaler if isinstance(scaler, str) else "")) or None
    is_wanted = any(context.is_on("cast-training", *call) for call in calls)
    refusal = refusal or (f"fp16 cannot be written plainly: {why}; bf16 can" if why and dtype == "fp16" else None)
    return _Decision(
        refusal, scaler if isinstance(scaler, ScalerPlan) and is_wanted and not (why or refusal) else None, why
    )


def _obstacle(context: Context, source: Source, call: ast.Call) -> str | None:
    leader = source.line_leader(call)
    line = source.statements_on_line(leader)
    where = f"({source.path}:{call.lineno})"
    if any(site.source.line_leader(site.call) in line for site in context.analysis.backward_sites):
        return f"the forward and the backward pass share a line {where}"
    if isinstance(source.parent[call], ast.Expr):
        return f"the call leaves its results in attributes, where they would stay in 16 bits {where}"
    if is_printed(source, *source.span(call)):
        return f"{PRINTED} {where}"
    return obstacle(source, call, leader)


def find_training(context: Context) -> Iterator[Finding]:
    if not context.options.precision:
        return
    decision, dtype = _decide(context), context.options.dtype
    message = f"the forward pass runs under torch.autocast ({dtype})"
    if dtype == "auto" and decision.why_no_fp16:
        message += f", and in fp32 on a GPU without bf16: {decision.why_no_fp16}"
    for source, call in _training_calls(context):
        if decision.refusal:
            yield Finding(source, call, f"stays as it is: {decision.refusal}", declined=True)
        else:
            yield from _cast(context, "cast-training", source, call, message)
    for site in (site for site, calls in context.analysis.training_calls.items() if not calls):
        yield Finding(site.source, site.call, "stays in fp32: no call of a module leads to this loss", declined=True)


def find_inference(context: Context) -> Iterator[Finding]:
    analysis = context.analysis
    found = analysis.other_model_calls if context.options.precision else []
    refusal = _refusal(context, [(source, call) for source, call, _ in found])
    if analysis.backward_sites and found:
        refusal = refusal or _decide(context).refusal
    elif context.options.dtype == "fp16" and analysis.fp16_hazard:
        refusal = refusal or str(analysis.fp16_hazard)
    for source, call, is_inference in found:
        reason = refusal or _obstacle(context, source, call) or (None if is_inference else "no loss was traced to it")
        if reason:
            yield Finding(source, call, f"stays as it is: {reason}", declined=True)
        else:
            yield from _cast(context, "cast-inference", source, call, "evaluation runs under torch.autocast")


def find_scaling(context: Context) -> Iterator[Finding]:
    if context.options.precision and "cast-training" in context.options.rules and (plan := _decide(context).scaler):
        yield from scaler_findings(context, plan)


def uses_scaler(context: Context) -> bool:
    return bool(context.options.precision and _decide(context).scaler)


def _cast(context: Context, rule: str, source: Source, call: ast.Call, message: str) -> Iterator[Finding]:
    if not context.is_on(rule, source, call):
        yield Finding(source, call, message)
        return
    yield Finding(source, call, message, edits.Enclose(source.line_leader(call), context=_autocast(context, source)))
    if _is_one_tensor(context, source, call):
        yield Finding(source, call, message, edits.Edit(*source.span(call), "{}.float()".format))
    else:
        name = context.free_name(source, "to_fp32")
        context.add(source, _TO_FP32.format(name=name, torch=context.torch(source)))
        yield Finding(source, call, message, edits.Edit(*source.span(call), f"{name}({{}})".format))


def _autocast(context: Context, source: Source) -> str:
    torch, dtype = context.torch(source), context.options.dtype
    if dtype != "auto":
        kind = "bfloat16" if dtype == "bf16" else "float16"
        return f'{torch}.autocast("cuda" if {torch}.cuda.is_available() else "cpu", {torch}.{kind})'
    name, capability = context.free_name(source, "mixed_precision"), f"{torch}.cuda.get_device_capability()[0]"
    analysis = context.analysis
    if uses_scaler(context) if analysis.backward_sites else not analysis.fp16_hazard:
        parts = {"elsewhere": "on a CPU. An older GPU gets fp16", "more": ""}
        parts["dtype"] = f"{torch}.bfloat16 if {capability} >= 8 else {torch}.float16"
    else:
        parts = {"elsewhere": "elsewhere", "more": f" or {capability} < 8", "dtype": f"{torch}.bfloat16"}
    context.add(source, _AUTO.format(name=name, torch=torch, **parts))
    return f"{name}()"


def _is_one_tensor(context: Context, source: Source, call: ast.Call) -> bool:
    """It goes straight into one of torch's losses, or is asked what only a tensor answers."""
    project = context.project
    variable = assigned_variable(source, call)
    for use in readers(project, source, variable) if variable else [call]:
        user = source.parent[use]
        if isinstance(user, ast.Attribute) and user.attr in ("argmax", "softmax", "log_softmax", "sigmoid", "backward"):
            return True
        if (
            isinstance(user, ast.Call)
            and user.args[:1] == [use]
            and (not variable or len(project.bindings(source, variable)) < 4)
        ):
            made = [getattr(o, "func", o) for _, o in origins(project, source, user.func)]
            names = [name for node in made for name in _names(context, source, node)]
            if names and all(
                n.startswith("torch.") and n.lower().endswith(("loss", "entropy", "max", "logits")) for n in names
            ):
                return True
    return bool(variable and not _is_indexed(context, source, variable) and losses_of(project, source, call))


def _names(context: Context, source: Source, node: ast.expr) -> list[str]:
    owner = next((s for s in context.project.sources.values() if node in s.parent), source)
    return context.project.full_names(owner, node) or [last_name(node) or ""]


def _is_indexed(context: Context, source: Source, variable: ast.Name) -> bool:
    return any(isinstance(source.parent[use], ast.Subscript) for use in readers(context.project, source, variable))
