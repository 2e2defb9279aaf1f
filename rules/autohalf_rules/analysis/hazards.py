"""What in a project rules a whole rewrite out."""

import ast
from typing import NamedTuple

from .project import Project
from .source import Source, last_name

_BYPASSING = {
    "torch.jit.": "TorchScript",
    "torch.compile": "the script's own torch.compile",
    "torch.func.": "torch.func",
    "functorch.": "functorch",
    "torch.vmap": "vmap",
    "torch.export": "torch.export",
    "torch.onnx.": "ONNX export",
    "torch.cuda.graph": "the script's own CUDA graphs",
    "torch.cuda.make_graphed_callables": "the script's own CUDA graphs",
    "torch.utils.cpp_extension.": "a C++ extension",
    "torch.multiprocessing.": "another process",
    "torch.nn.parallel.data_parallel": "data_parallel",
    "torch.nn.parallel.replicate": "replicate",
}
_CONSTRUCTORS = (".Parameter", ".Variable", "Tensor", ".tensor", ".as_tensor", ".asarray", ".from_dlpack", ".to_dlpack")
_DIFFERENTIATING_TWICE = ("higher.", "learn2learn.", "torchopt.", "torch.autograd.functional.", "backpack.")


class Hazard(NamedTuple):
    source: Source
    node: ast.stmt | ast.expr
    what: str

    def __str__(self) -> str:
        return f"{self.what} ({self.source.path}:{self.node.lineno})"


def second_derivatives(project: Project) -> Hazard | None:
    """Fused attention and compiled graphs have none."""
    for source, call in project.calls:
        if may_be_true(call, "create_graph"):
            return Hazard(source, call, "the script takes second derivatives")
        if any(name.startswith(_DIFFERENTIATING_TWICE) for name in project.full_names(source, call.func)):
            return Hazard(source, call, "the script may take second derivatives")
    return None


def compile_hazard(project: Project) -> Hazard | None:
    for source, call in project.calls:
        if project.is_call_to(source, call, "torch.compile"):
            return Hazard(source, call, "the script compiles its model itself")
        if may_be_true(call, "retain_graph"):
            return Hazard(source, call, "a compiled graph cannot be differentiated twice")
    return second_derivatives(project)


def raw_weight_access(project: Project) -> Hazard | None:
    """Ways to a parameter's memory that pass through no op, where the runtime could not restore it first."""
    for source, call in project.calls:
        for name in project.full_names(source, call.func):
            if user := next((user for prefix, user in _BYPASSING.items() if name.startswith(prefix)), None):
                return Hazard(source, call, f"{user} may read the weights' memory directly")
            wraps = name.startswith("torch.") and name.endswith(_CONSTRUCTORS)
            if wraps and call.args and _may_be_a_parameter(project, source, call.args[0]):
                return Hazard(source, call, "a tensor is made straight from a parameter's memory")
    for source in project.sources.values():
        for assignment in source.all(ast.Assign):
            is_data = any(getattr(target, "attr", None) == "data" for target in assignment.targets)
            if is_data and _may_be_a_parameter(project, source, assignment.value):
                return Hazard(source, assignment, "a tensor is pointed at a parameter's memory")
    return None


def may_be_true(call: ast.Call, keyword: str) -> bool:
    return any(given.arg == keyword and ast.unparse(given.value) not in ("False", "None") for given in call.keywords)


def _may_be_a_parameter(project: Project, source: Source, node: ast.expr) -> bool:
    if last_name(node) in ("weight", "bias") and isinstance(node, ast.Attribute):
        return True
    values = [b.value for b in project.definitions(source, node) if b.value] if isinstance(node, ast.Name) else []
    return any("parameters()" in ast.unparse(value) or last_name(value) in ("weight", "bias") for value in values)
