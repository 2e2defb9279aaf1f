"""Signs that something else already decides the script's precision or drives its loop.

A script's own torch.amp is not among them, since a level can take it over: see patterns/own_amp.py.
"""

import ast
import re
from typing import TYPE_CHECKING, NamedTuple

from .model_calls import Grade
from .source import Source, last_name

if TYPE_CHECKING:
    from . import Analysis

_ENGINES = {
    "deepspeed.initialize": 'DeepSpeed drives this script ({}); put "bf16": {{"enabled": true}} in its configuration',
    "torch.distributed.fsdp.fully_shard": (
        "FSDP shards this model ({}); pass it mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16)"
    ),
    ".FullyShardedDataParallel": (
        "FSDP shards this model ({}); pass it mixed_precision=MixedPrecision(param_dtype=torch.bfloat16)"
    ),
}
_FLOAT64 = re.compile(r"\b(float64|double|DoubleTensor)\b")
_16_BITS = re.compile(r"\b(half|b?float16)\b")


class Sign(NamedTuple):
    source: Source
    call: ast.Call
    reason: str
    is_framework: bool = False
    is_engine: bool = False  # it takes over the optimizer and the loaders too

    @property
    def is_driver(self) -> bool:
        """Lightning, the Trainer or Accelerate, whose models and backward passes `autohalf.framework` finds."""
        return self.is_framework and not self.is_engine


def find_existing_precision(analysis: "Analysis") -> Sign | None:
    signs = [
        Sign(source, call, f"{kind} runs the models of this script ({source.path}:{call.lineno})", is_framework=True)
        for source, call, kind, _ in analysis.drivers
    ]
    signs += [sign for source, call in analysis.project.calls if (sign := _sign(analysis, source, call))]
    return max(signs, key=lambda s: (s.is_engine, s.is_framework, s.source is analysis.project.entry), default=None)


def _sign(analysis: "Analysis", source: Source, call: ast.Call) -> Sign | None:
    where = f"{source.path}:{call.lineno}"
    names = analysis.project.full_names(source, call.func)
    for name in names:
        if reason := next((text for ending, text in _ENGINES.items() if name.endswith(ending)), None):
            return Sign(source, call, reason.format(where), is_framework=True, is_engine=True)
        if name.startswith("torch.set_default_") and _FLOAT64.search(ast.unparse(call)):
            return Sign(source, call, f"the script asks for float64 ({where})")
    if (
        not names
        and last_name(call.func) in ("double", "half", "bfloat16", "to")
        and _always_casts_a_model(analysis, source, call)
    ):
        cast = " ".join([last_name(call.func) or "", *map(ast.unparse, (*call.args, *call.keywords))])
        if _FLOAT64.search(cast) or (_16_BITS.search(cast) and " if " not in cast):
            return Sign(
                source,
                call,
                f"the script keeps its model in {'float64' if _FLOAT64.search(cast) else '16 bits'} ({where})",
            )
    return None


def _always_casts_a_model(analysis: "Analysis", source: Source, call: ast.Call) -> bool:
    """The one that trains. Where a flag decides, or it is a teacher or a copy, the running script sorts it out."""
    line = source.lines[(call.end_lineno or 1) - 1]
    if not isinstance(call.func, ast.Attribute) or not (_FLOAT64.search(line) or _16_BITS.search(line)):
        return False
    tests = [node.test for node in source.enclosing(call) if isinstance(node, ast.If | ast.IfExp)]
    if any("__name__" not in ast.unparse(test) for test in tests) or analysis.models.in_module_class(source, call):
        return False
    holder = source.statement_of(call)
    name = last_name(holder.targets[0]) if isinstance(holder, ast.Assign) else last_name(call.func.value)
    trained = {
        last_name(model.func)
        for calls in analysis.training_calls.values()
        for owner, model in calls
        if analysis.models.grade(owner, model) is Grade.MODEL
    }
    return trained == {name}
