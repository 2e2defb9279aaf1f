"""Signs that something else already decides the script's precision or drives its loop."""

import ast
from typing import NamedTuple

from .project import Project
from .source import Source

_FRAMEWORK_CALLS = {
    "Lightning": ("lightning.", "pytorch_lightning."),
    "Accelerate": ("accelerate.Accelerator",),
    "the Hugging Face Trainer": ("transformers.Trainer", "transformers.Seq2SeqTrainer"),
    "DeepSpeed": ("deepspeed.initialize",),
    "FSDP": ("torch.distributed.fsdp.",),
}


class Sign(NamedTuple):
    source: Source
    call: ast.Call
    reason: str
    is_framework: bool = False


def find_existing_precision(project: Project) -> Sign | None:
    signs = [sign for source, call in project.calls if (sign := _sign(project, source, call))]
    return max(signs, key=lambda sign: sign.is_framework, default=None)


def _sign(project: Project, source: Source, call: ast.Call) -> Sign | None:
    where = f"{source.path}:{call.lineno}"
    arguments = [*call.args, *(given.value for given in call.keywords)]
    for name in project.full_names(source, call.func):
        for framework, prefixes in _FRAMEWORK_CALLS.items():
            if name.startswith(prefixes) and not name.endswith("seed_everything"):
                reason = f"{framework} drives this script ({where}); set its own precision option"
                return Sign(source, call, reason, is_framework=True)
        switched_off = any(isinstance(value, ast.Constant) and value.value is False for value in arguments)
        if name.startswith("torch.") and name.endswith((".autocast", ".GradScaler")) and not switched_off:
            return Sign(source, call, f"the script already uses torch.amp ({where})")
        if name.startswith("apex.") and name.endswith((".initialize", ".FP16_Optimizer")):
            return Sign(source, call, f"the script uses apex's mixed precision ({where})")
        if name == "torch.set_default_dtype" and ast.unparse(call).endswith(("float64)", "double)")):
            return Sign(source, call, f"the script asks for float64 ({where})")
    return None
