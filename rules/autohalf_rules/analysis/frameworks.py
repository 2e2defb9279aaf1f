"""The calls that make the object through which a framework trains."""

import ast
from typing import Literal, NamedTuple

from .origins import origins
from .project import Binding, Project
from .source import Source

Kind = Literal["Lightning", "the Hugging Face Trainer", "Accelerate"]
_LIGHTNING = ("lightning.", "pytorch_lightning.", "lightning_fabric.")
_LIGHTNING_MAKERS = (".Trainer", ".Fabric", ".LightningCLI", ".Trainer.from_argparse_args")


class Driver(NamedTuple):
    source: Source
    call: ast.Call
    kind: Kind
    ours: ast.Call | None  # the `autohalf.framework(...)` that is called in place of the class


def find_drivers(project: Project) -> list[Driver]:
    found = []
    for source, call in project.calls:
        wrapped = isinstance(call.func, ast.Call) and project.is_call_to(source, call.func, "autohalf.framework")
        ours = call.func if wrapped and isinstance(call.func, ast.Call) and call.func.args else None
        callee = ours.args[0] if ours else call.func
        kind = _kind(project, source, callee, depth=0)
        if kind is None and "hydra.utils.instantiate" in project.full_names(source, callee):
            kind = "Lightning" if _is_fitted(project, call) else None
        found += [Driver(source, call, kind, ours)] if kind else []
    return found


def _kind(project: Project, source: Source, callee: ast.expr, depth: int) -> Kind | None:
    for meaning in project.meanings(source, callee):
        if isinstance(meaning, str):
            if meaning.startswith(_LIGHTNING) and meaning.endswith(_LIGHTNING_MAKERS):
                return "Lightning"
            if meaning.startswith(("transformers.", "trl.")) and meaning.endswith("Trainer"):
                return "the Hugging Face Trainer"
            if meaning.startswith("accelerate.") and meaning.endswith(".Accelerator"):
                return "Accelerate"
        elif isinstance(meaning, Binding) and isinstance(meaning.node, ast.ClassDef) and depth < 4:
            inherited = (_kind(project, meaning.source, base, depth + 1) for base in meaning.node.bases)
            if kind := next(filter(None, inherited), None):
                return kind
    return None


def _is_fitted(project: Project, made: ast.Call) -> bool:
    if not any("lightning" in source.text for source in project.sources.values()):
        return False
    fits = [(source, call.func) for source, call in project.calls_by_name.get("fit", [])]
    return any(
        origin is made for s, f in fits if isinstance(f, ast.Attribute) for _, origin in origins(project, s, f.value)
    )
