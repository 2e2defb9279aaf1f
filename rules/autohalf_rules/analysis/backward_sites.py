"""The calls that start a backward pass."""

import ast
from dataclasses import dataclass
from typing import Literal

from .origins import origins
from .project import Project
from .source import Function, Source, last_name

Kind = Literal["backward", "backward_all", "grad", "foreign", "scaler"]

TORCH_NAMES: dict[Kind, str] = {"backward_all": "torch.autograd.backward", "grad": "torch.autograd.grad"}
# Their objects are called with a loss, and run the backward pass and the step through a GradScaler.
SCALER_WRAPPERS = ("timm.utils.NativeScaler", "timm.utils.cuda.NativeScaler")


@dataclass(frozen=True)
class BackwardSite:
    source: Source
    call: ast.Call
    kind: Kind  # the runtime's function for it; "foreign" for a library's own `backward(loss)`, "scaler" for a wrapper
    loss: ast.expr
    converted: bool = False


def find_backward_sites(project: Project) -> list[BackwardSite]:
    drivers = {
        last_name(call.func.value)
        for method in ("step", "zero_grad", "prepare", "setup")
        for _, call in project.calls_by_name.get(method, [])
        if isinstance(call.func, ast.Attribute)
    }
    sites = (_site(project, source, call, drivers) for source, call in project.calls)
    return [site for site in sites if site and not _inside_function_backward(site)] + _calls_of_wrappers(project)


def _calls_of_wrappers(project: Project) -> list[BackwardSite]:
    made = {call for _, call in project.calls_to(*SCALER_WRAPPERS)}
    return [
        BackwardSite(source, call, "scaler", loss)
        for source, call in (project.calls if made else ())
        for loss in [*call.args, *(given.value for given in call.keywords if given.arg == "loss")][:1]
        if any(origin in made for _, origin in origins(project, source, call.func))
    ]


def _site(project: Project, source: Source, call: ast.Call, drivers: set[str | None]) -> BackwardSite | None:
    names = project.full_names(source, call.func)
    named = (given.value for given in call.keywords if given.arg in ("outputs", "tensors", "loss"))
    first = call.args[0] if call.args else next(named, None)
    kinds: tuple[Kind, ...] = ("backward", "backward_all", "grad")
    for kind in kinds:
        if first is not None and (f"autohalf.{kind}" in names or TORCH_NAMES.get(kind) in names):
            return BackwardSite(source, call, kind, first, converted=f"autohalf.{kind}" in names)
    if names or not isinstance(call.func, ast.Attribute) or call.func.attr != "backward":
        return None
    owner = call.func.value
    is_class = any(binding.kind == "class" for binding in project.definitions(source, owner))
    if is_class or (
        isinstance(owner, ast.Name | ast.Call) and last_name(getattr(owner, "func", owner)) in ("self", "super")
    ):
        return None
    if first is not None and last_name(owner) in drivers:  # `optimizer.backward(loss)`
        wrappers = [m for m in project.methods.get("backward", []) if not _is_function_backward(m.node)]
        return None if wrappers else BackwardSite(source, call, "foreign", first)
    return BackwardSite(source, call, "backward", owner)


def _is_function_backward(node: ast.AST) -> bool:
    return isinstance(node, Function) and node.name == "backward" and bool(node.decorator_list)


def _inside_function_backward(site: BackwardSite) -> bool:
    """An autograd Function's own `backward` receives gradients that are scaled already."""
    return _is_function_backward(site.source.scope_of(site.call))
