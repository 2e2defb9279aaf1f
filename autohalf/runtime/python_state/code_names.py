"""The names through which a function's code can reach state."""

import dis
import functools
import itertools
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

_GLOBAL_OPS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "STORE_NAME")
_LOADING_OPS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM", "LOAD_GLOBAL", "LOAD_NAME")
# With one of these, the code can reach an attribute that it does not spell out.
_COMPUTING_NAMES = frozenset(
    {"getattr", "hasattr", "setattr", "delattr", "vars", "dir", "__dict__", "__getattribute__", "attrgetter"}
    | {"format", "format_map"}
)
_ASSIGNING_NAMES = frozenset({"setattr", "delattr", "vars", "globals", "__dict__", "__setattr__", "setitem"})


class Names(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]
    loaded: frozenset[str]  # of both kinds
    imports: frozenset[str]
    lines: dict[str, int]  # where each name first stands
    computes_names: bool


@functools.lru_cache(maxsize=8192)
def names_in(code: CodeType) -> Names:
    """Nested functions are included, since they may be written in line, as comprehensions are."""
    global_names, attributes, loaded, imports = (set[str]() for _ in range(4))
    lines: dict[str, int] = {}
    for part in _with_nested(code):
        line, starts = part.co_firstlineno, dict(dis.findlinestarts(part))
        for op in dis.get_instructions(part):
            line = starts.get(op.offset) or line
            if op.opcode in dis.hasname:
                kind = (
                    global_names if op.opname in _GLOBAL_OPS else imports if op.opname == "IMPORT_NAME" else attributes
                )
                kind.add(op.argval)
                lines.setdefault(op.argval, line)
                loaded |= {op.argval} if op.opname in _LOADING_OPS else set()
        texts = set(_identifiers(part.co_consts))
        attributes |= texts
        loaded |= texts
    computes = not _COMPUTING_NAMES.isdisjoint(global_names | attributes)
    return Names(frozenset(global_names), frozenset(attributes), frozenset(loaded), frozenset(imports), lines, computes)


class Writes(NamedTuple):
    keys: frozenset[object]  # the attributes, globals and constant keys that it assigns or deletes
    computes_names: bool
    computes_keys: bool  # it may write to any entry of a container
    augments: bool  # as `+=` does, which extends a list


@functools.lru_cache(maxsize=8192)
def writes_of(code: CodeType) -> Writes:
    keys, computes_keys, augments = set[object](), False, False
    for part in _with_nested(code):
        for before, op in itertools.pairwise(dis.get_instructions(part)):
            if op.opname in ("STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL"):
                keys.add(op.argval)
            elif op.opname in ("STORE_SUBSCR", "DELETE_SUBSCR") and before.opname == "LOAD_CONST":
                keys.add(before.argval if isinstance(before.argval, str) else None)
                computes_keys |= not isinstance(before.argval, str)
            else:
                augments |= op.opname.startswith("INPLACE_") or (op.opname == "BINARY_OP" and "=" in op.argrepr)
                computes_keys |= op.opname in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")
    names = names_in(code)
    computes_names = not _ASSIGNING_NAMES.isdisjoint(names.globals | names.attributes)
    return Writes(frozenset(keys), computes_names, computes_keys, augments)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _identifiers(constants: tuple | frozenset) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str) and constant.isidentifier():
            yield constant
        elif isinstance(constant, tuple | frozenset):
            yield from _identifiers(constant)
