"""What in a project rules a whole rewrite out."""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from .. import trees
from ..project import Project
from ..source import Source, last_name
from .flags import Flag, flag_of

_BYPASSING = {
    "torch.cuda.graph": "the script's own CUDA graphs",
    "torch.cuda.make_graphed_callables": "the script's own CUDA graphs",
    "torch.utils.cpp_extension.": "a C++ extension",
    "torch.utils.dlpack.": "another library",
    "torch.to_dlpack": "another library",
}
_SHARING = ("share_memory", "share_memory_")
_NODE_HOOKS = ("register_hook", "register_prehook")
_A_LEAF = re.compile(r"param|weight|bias|requires_grad", re.IGNORECASE)
_DIFFERENTIATING_TWICE = ("higher.", "learn2learn.", "torchopt.", "torch.autograd.functional.", "backpack.")


class Hazard(NamedTuple):
    source: Source
    node: ast.stmt | ast.expr
    what: str

    def __str__(self) -> str:
        return f"{self.what} ({self.source.path}:{self.node.lineno})"


def second_derivatives(project: Project, least: Flag = Flag.FIXED_FOR_THE_RUN) -> Hazard | None:
    """Fused attention and compiled graphs have none."""
    for source, call in project.calls:
        if flag_of(project, source, call, "create_graph") >= least:
            return Hazard(source, call, "the script takes second derivatives")
        if any(name.startswith(_DIFFERENTIATING_TWICE) for name in project.full_names(source, call.func)):
            return Hazard(source, call, "the script may take second derivatives")
    return None


def late_second_derivatives(project: Project) -> Hazard | None:
    """Those that the first backward pass might not show, such as a gradient penalty's."""
    for source, call in project.calls_by_name.get("grad", ()):
        if flag_of(project, source, call, "create_graph"):
            return Hazard(source, call, "the script takes second derivatives")
    return second_derivatives(project, Flag.AT_ANY_STEP)


def compile_hazard(project: Project) -> Hazard | None:
    """What the first passes, which run eagerly, might not show. The runtime decides the rest on the live objects."""
    for source, call in project.calls:
        if flag_of(project, source, call, "retain_graph"):
            return Hazard(source, call, "a compiled graph cannot be differentiated twice")
    uses_distributions = any("distributions" in source.text for source in project.sources.values())
    for source in project.sources.values() if uses_distributions else ():
        for handler in source.all(ast.ExceptHandler):
            named = project.bindings(source, handler.type) if isinstance(handler.type, ast.Name) else []
            caught = [handler.type, *(binding.value for binding in named if binding.kind == "value")]
            if handler.type and any(kind and "ValueError" in ast.unparse(kind) for kind in caught):
                return Hazard(source, handler.type, "compiling switches off the checks of a distribution's arguments")
    return second_derivatives(project, Flag.AT_ANY_STEP)


def training_without_gradients(project: Project) -> Hazard | None:
    """For a project with no backward pass. It may take its slopes from the losses at nearby weights."""
    for source in project.sources.values():
        for loop in (loop for loop in source.all(ast.For) if "parameters()" in ast.unparse(loop.iter)):
            for node in trees.walk(loop):
                is_sum = isinstance(node, ast.AugAssign | ast.Assign) and re.search(
                    r"\.data (\+=|-=|= .* [-+] )", ast.unparse(node)
                )
                if is_sum or (isinstance(node, ast.Call) and last_name(node.func) in ("add_", "sub_")):
                    return Hazard(source, loop, "the script trains without gradients, from differences of losses")
    return None


def raw_weight_access(project: Project) -> Hazard | None:
    """Ways to write to a weight that torch does not count, so that its bf16 copy would go stale."""
    for source, call in project.calls:
        for name in project.full_names(source, call.func):
            if user := next((user for prefix, user in _BYPASSING.items() if name.startswith(prefix)), None):
                return Hazard(source, call, f"{user} may write to the weights' memory directly")
    return _weights_in_another_process(project)


def _weights_in_another_process(project: Project) -> Hazard | None:
    """torch.multiprocessing sends a GPU tensor by reference, with no sign on the tensor."""
    calls = (name for source, call in project.calls for name in project.full_names(source, call.func))
    if not any(name.startswith("torch.multiprocessing.") for name in calls):
        return None
    owners = (call.func for name in ("parameters", "state_dict") for _, call in project.calls_by_name.get(name, ()))
    models = {last_name(owner.value) for owner in owners if isinstance(owner, ast.Attribute)} - {None}
    for source, call in project.calls:
        name = last_name(call.func)
        sent = [given.value for given in call.keywords if given.arg in ("args", "kwargs", "initargs")]
        sent += call.args if name in ("put", "put_nowait", "send", "spawn", "apply_async", "starmap") else []
        mentions = (last_name(node) for value in sent for node in trees.walk(value) if isinstance(node, ast.expr))
        if name in _SHARING or not models.isdisjoint(mentions):
            return Hazard(source, call, "another process may write to the weights' memory directly")
    return None


def hooks_on_autograd_nodes(project: Project) -> Hazard | None:
    """Such a hook reads a weight's gradient in the middle of backward, and the runtime cannot see that it is there."""
    for source in project.sources.values():
        reaches = (node for node in source.all(ast.Attribute) if node.attr in ("next_functions", "get_gradient_edge"))
        if (node := next(reaches, None)) and any(project.calls_by_name.get(name) for name in _NODE_HOOKS):
            return Hazard(source, node, "the script hooks the weights' autograd nodes")
    return None


def inner_gradients(project: Project) -> Hazard | None:
    """A replay or compiled code has no path from one of a model's results to another."""
    for source, asked in asked_for_gradients(project):
        values = [(binding.kind, binding.value) for binding in project.definitions(source, asked)]
        is_one_of_several = isinstance(asked, ast.Attribute | ast.Subscript) or any(
            isinstance(value, ast.Attribute | ast.Subscript) or (kind == "element" and isinstance(value, ast.Call))
            for kind, value in values
        )
        spelled = " ".join(ast.unparse(node) for node in (asked, *(value for _, value in values)) if node)
        if is_one_of_several and not _A_LEAF.search(spelled) and not _is_made_a_leaf(project, asked):
            return Hazard(source, asked, f"the script asks for the gradient of {ast.unparse(asked)}")
    return None


def asked_for_gradients(project: Project) -> Iterator[tuple[Source, ast.expr]]:
    """What the script retains, hooks or differentiates with respect to."""
    for source, call in project.calls:
        asked: list[ast.expr] = []
        if isinstance(call.func, ast.Attribute) and call.func.attr in ("retain_grad", "register_hook"):
            asked = [call.func.value]
        elif project.is_call_to(source, call, "torch.autograd.grad", "autohalf.grad"):
            asked = [*call.args[1:2], *(given.value for given in call.keywords if given.arg == "inputs")]
        for value in asked:
            for item in value.elts if isinstance(value, ast.List | ast.Tuple) else [value]:
                yield source, item
                for binding in project.definitions(source, item) if isinstance(item, ast.Name) else ():
                    yield from project.arguments_for(binding) if binding.kind == "parameter" else ()


def _is_made_a_leaf(project: Project, value: ast.expr) -> bool:
    marked = [call.func for _, call in project.calls_by_name.get("requires_grad_", ())]
    marked += [binding.node for binding in project.attributes.get("requires_grad", ())]  # type: ignore[misc]
    return any(isinstance(node, ast.Attribute) and ast.unparse(node.value) == ast.unparse(value) for node in marked)


def may_be_true(call: ast.Call, keyword: str) -> bool:
    values = [given.value for given in call.keywords if given.arg == keyword]
    return any(ast.unparse(value) not in ("False", "None") for value in values)
