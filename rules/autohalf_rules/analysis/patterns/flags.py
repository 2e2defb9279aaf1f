"""What the text shows of an argument such as `create_graph`, which is often handed down through several functions."""

import ast
import enum
from collections.abc import Iterator

from ..origins import instance_calls
from ..project import MAX_FAN_OUT, MAX_HOPS, Binding, Project
from ..source import Function, Source, last_name

_PLACES: dict[tuple, int] = {("grad", "retain_graph"): 3, ("grad", "create_graph"): 4}


class Flag(enum.IntEnum):
    NEVER = 0
    FIXED_FOR_THE_RUN = 1  # by an option or by the kind of optimizer, so the first steps show it
    AT_ANY_STEP = 2


def flag_of(project: Project, source: Source, call: ast.Call, keyword: str) -> Flag:
    values = [given.value for given in call.keywords if given.arg == keyword]
    if (place := _PLACES.get((last_name(call.func), keyword))) is not None:
        values += call.args[place : place + 1]
    return max((_flag(project, source, value, 0) for value in values), default=Flag.NEVER)


def _flag(project: Project, source: Source, value: ast.expr, hops: int) -> Flag:
    match value:
        case _ if hops > MAX_HOPS:
            return Flag.AT_ANY_STEP
        case ast.Constant(constant):
            return Flag.AT_ANY_STEP if constant else Flag.NEVER
        case ast.BoolOp(_, parts):
            return max(_flag(project, source, part, hops + 1) for part in parts)
        case ast.Call(ast.Name("hasattr" | "getattr" | "isinstance")):
            return Flag.FIXED_FOR_THE_RUN
        case ast.Attribute(_, name) if name != "training" and not project.definitions(source, value):
            return Flag.FIXED_FOR_THE_RUN  # nothing in the project assigns it
        case ast.Name() | ast.Attribute() if bindings := project.definitions(source, value):
            given = (found for binding in bindings for found in _values_of(project, binding))
            flags = (Flag.AT_ANY_STEP if found is None else _flag(project, *found, hops + 1) for found in given)
            return max(flags, default=Flag.AT_ANY_STEP)
    return Flag.AT_ANY_STEP


def _values_of(project: Project, binding: Binding) -> Iterator[tuple[Source, ast.expr] | None]:
    """None stands for a value that the text does not show."""
    source, function = binding.source, binding.source.scope_of(binding.node)
    if binding.kind != "parameter" or not isinstance(function, Function):
        yield (source, binding.value) if binding.kind == "value" and binding.value else None
        return
    owner, signature = source.scope_of(function), function.args
    name = owner.name if function.name == "__init__" and isinstance(owner, ast.ClassDef) else function.name
    callers = instance_calls(project, binding) or project.calls_by_name.get(name, [])
    if not 0 < len(callers) <= MAX_FAN_OUT or any(_unpacks(call) for _, call in callers):
        yield None
    positional = [*signature.posonlyargs, *signature.args]
    defaults = dict(zip(reversed(positional), reversed(signature.defaults), strict=False))
    defaults |= {arg: value for arg, value in zip(signature.kwonlyargs, signature.kw_defaults, strict=True) if value}
    yield from ((source, value) for arg, value in defaults.items() if arg is binding.node)
    yield from project.arguments_for(binding, callers)


def _unpacks(call: ast.Call) -> bool:
    return any(isinstance(arg, ast.Starred) for arg in call.args) or any(not given.arg for given in call.keywords)
