"""What in a project rules a whole rewrite out."""

import ast
from typing import NamedTuple

from .project import Project
from .source import Source

_BYPASSING = {
    "torch.cuda.graph": "the script's own CUDA graphs",
    "torch.cuda.make_graphed_callables": "the script's own CUDA graphs",
    "torch.utils.cpp_extension.": "a C++ extension",
    "torch.multiprocessing.": "another process",
    "torch.utils.dlpack.": "another library",
    "torch.to_dlpack": "another library",
}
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
    """Ways to write to a weight that torch does not count, so that its bf16 copy would go stale."""
    for source, call in project.calls:
        for name in project.full_names(source, call.func):
            if user := next((user for prefix, user in _BYPASSING.items() if name.startswith(prefix)), None):
                return Hazard(source, call, f"{user} may write to the weights' memory directly")
    return None


def may_be_true(call: ast.Call, keyword: str) -> bool:
    return any(given.arg == keyword and ast.unparse(given.value) not in ("False", "None") for given in call.keywords)
