"""Model calls whose result goes to a cross-entropy, and is otherwise only read."""

import ast

from ..origins import origins
from ..project import Project
from ..readers import assigned_variable, readers
from ..source import Source

_REARRANGING = ("view", "reshape", "flatten", "transpose", "permute", "squeeze", "unsqueeze", "contiguous", "float")
_METADATA = ("shape", "size", "dim", "device", "ndim")
# Each gives a new tensor, so no write can come back through it.
_READING = ("argmax", "max", "topk", "softmax", "log_softmax", "mean", "sum", "sigmoid", "logsumexp")


def is_cross_entropy(project: Project, source: Source, call: ast.Call) -> bool:
    if project.full_names(source, call.func):
        return project.is_call_to(source, call, "torch.nn.functional.cross_entropy")
    made = origins(project, source, call.func)
    return all(project.is_call_to(*origin, "torch.nn.CrossEntropyLoss") for origin in made)


def losses_of(project: Project, source: Source, node: ast.expr, depth: int = 0) -> list[ast.Call] | None:
    """The cross-entropy calls that take this value. None if it is written to, kept or handed on."""
    user = source.parent[node]
    outer = source.parent.get(user)
    onward: list[ast.expr]
    if depth > 12 or not isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
        return None
    if variable := assigned_variable(source, node):
        onward = list(readers(project, source, variable))
    elif isinstance(user, ast.Subscript) and user.value is node:
        onward = [user]
    elif isinstance(user, ast.Attribute) and isinstance(outer, ast.Call) and user.attr in _REARRANGING:
        onward = [outer]
    elif isinstance(user, ast.Attribute):
        return [] if user.attr in _METADATA + _READING else None
    elif isinstance(user, ast.Call) and user.args[:1] == [node]:
        if is_cross_entropy(project, source, user):
            return [user]
        names = [name for name in project.full_names(source, user.func) if name.startswith("torch.")]
        return [] if names and names[0].rpartition(".")[2] in _READING else None
    else:
        return None
    found = [losses_of(project, source, use, depth + 1) for use in onward]
    return None if None in found else [loss for losses in found for loss in losses or ()]
