"""The names through which a function's code can reach state."""

import dis
import functools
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
