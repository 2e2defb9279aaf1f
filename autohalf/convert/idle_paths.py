"""Turns the announcement of a fast path into a reason, where the text shows that the path would do nothing."""

import ast
import dataclasses

from autohalf_rules import Analysis, Note
from autohalf_rules.catalog.fusion.fused_optimizer import CHOSEN

from ..recipe import Recipe

_NEED_TRAINING = ("cuda-graphs", "compile", "stored-weights", "batch-split", "fused-loss")
_NEED_A_BLOCK = (*_NEED_TRAINING, "precision-lists", "convolutions")
_SEVERAL_DEVICES = (
    "torch.nn.DataParallel",
    "torch.nn.parallel.DataParallel",
    "torch.nn.parallel.DistributedDataParallel",
)


class IdlePaths:
    """The setting stays in the configure line, and so takes effect once the cause is gone."""

    def __init__(self, analysis: Analysis, recipe: Recipe) -> None:
        self._recipe, self._trains, self._has_own_amp = recipe, bool(analysis.backward_sites), bool(analysis.own_amp)
        self._needs_no_block = bool(analysis.drivers) or any(analysis.project.calls_to("autohalf.attach"))
        self._several_devices = _several_devices(analysis)

    def corrected(self, notes: list[Note]) -> list[Note]:
        reasons = {} if self._needs_no_block else self._reasons([note for note in notes if note.applied])
        return [
            dataclasses.replace(note, applied=False, message=f"has no effect: {reasons[note.rule]}")
            if note.applied and note.rule in reasons and not note.message.startswith("cuDNN")  # for the whole process
            else note
            for note in notes
        ]

    def _reasons(self, applied: list[Note]) -> dict[str, str]:
        rules, reasons = {note.rule for note in applied}, {}
        if self._recipe.level == "O3" and (cause := self._why_cast_anew(applied)):
            reasons["stored-weights"] = f"{cause}, so the weights are cast at each pass, as at O2"
        if not self._trains:
            reasons |= dict.fromkeys(_NEED_TRAINING, "it serves training passes, and the script has none")
        elif "cast-training" not in rules and not (self._has_own_amp and "configure" in rules):
            paths = _NEED_TRAINING if "cast-inference" in rules else _NEED_A_BLOCK
            reasons |= dict.fromkeys(paths, "no training pass is in an autohalf.autocast block")
        return reasons

    def _why_cast_anew(self, applied: list[Note]) -> str | None:
        if self._recipe.dtype == "fp16":
            return "O3 needs bf16"
        if self._recipe.kernels == "torch":
            return "O3 needs autohalf's Adam kernel, which --kernels torch rules out"
        optimizers = [note.message for note in applied if note.rule == "fused-optimizer"]
        if not any(CHOSEN in message or {"Adam", "AdamW"} & set(message.split()) for message in optimizers):
            return "O3 needs torch's Adam or AdamW inside autohalf.fuse"
        return self._several_devices


def _several_devices(analysis: Analysis) -> str | None:
    for source, call in analysis.project.calls_to(*_SEVERAL_DEVICES):
        tests = (node.test for node in source.enclosing(call) if isinstance(node, ast.If | ast.IfExp))
        if source is analysis.project.entry and all("__name__" in ast.unparse(test) for test in tests):
            return f"the model runs on several devices ({source.path}:{call.lineno})"
    return None
