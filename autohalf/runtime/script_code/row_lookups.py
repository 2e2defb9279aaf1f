"""Recognises a dataset's `__getitem__` that only takes one row from each of some attributes."""

from types import CodeType
from typing import Any, NamedTuple

from .bytecode import IS_SUPPORTED, Op, ops_of
from .caching import cached_by_code

_SELF, _INDEX = object(), object()


class Row(NamedTuple):
    attribute: str


class _Attribute(NamedTuple):
    name: str


@cached_by_code
def sample_form(code: CodeType) -> Row | list[Row] | dict[str, Row] | None:
    """What it returns; a list stands for a tuple too. None if it does anything else."""
    if not IS_SUPPORTED or code.co_argcount != 2:
        return None
    variables: dict[str, Any] = dict(zip(code.co_varnames, (_SELF, _INDEX), strict=False))
    stack: list[Any] = []
    for op in ops_of(code):
        if op.opname == "RETURN_VALUE":
            form = stack.pop()
            rows = form.values() if type(form) is dict else form if type(form) is list else [form]
            return form if rows and all(type(row) is Row for row in rows) else None
        if not _follow(op, stack, variables):
            return None
    return None


def _follow(op: Op, stack: list[Any], variables: dict[str, Any]) -> bool:
    def popped(count: int) -> list[Any]:
        return [stack.pop() for _ in range(count)][::-1]

    if op.kind == "load" and "FAST" in op.opname and op.value in variables:
        stack.append(variables[op.value])
    elif op.kind == "store" and "FAST" in op.opname:
        variables[op.value] = stack.pop()
    elif op.kind == "constant":
        stack.append(op.value)
    elif op.opname == "LOAD_ATTR" and op.stack_effect == 0 and stack[-1] is _SELF:
        stack[-1] = _Attribute(op.value)
    elif op.opname == "BINARY_SUBSCR" or op.matches("operator", "[]"):
        source, index = popped(2)
        stack.append(Row(source.name) if type(source) is _Attribute and index is _INDEX else None)
        return stack[-1] is not None
    elif op.opname in ("BUILD_TUPLE", "BUILD_LIST"):
        stack.append(popped(op.value))
    elif op.opname == "BUILD_CONST_KEY_MAP":
        keys = stack.pop()
        stack.append(dict(zip(keys, popped(op.value), strict=True)))
    elif op.opname == "BUILD_MAP" and all(type(key) is str for key in stack[len(stack) - 2 * op.value :: 2]):
        items = popped(2 * op.value)
        stack.append(dict(zip(items[::2], items[1::2], strict=True)))
    else:
        return False
    return True
