"""Whether the script may catch a ValueError, which then has to be raised on its own line."""

from types import CodeType, FrameType

from ..core.origins import Origin, origin_of_namespace
from .bytecode import IS_SUPPORTED, Op, index_at, ops_of
from .caching import cached_by_code

_CATCHING = frozenset({"ValueError", "Exception", "BaseException"})


def is_caught_above(frame: FrameType | None) -> bool:
    """By the user's own code. Frameworks catch errors only to clean up."""
    while frame is not None:
        if origin_of_namespace(frame.f_globals) is Origin.USER and may_catch(frame.f_code, frame.f_lasti):
            return True
        frame = frame.f_back
    return False


@cached_by_code
def may_catch(code: CodeType, offset: int | None = None) -> bool:
    """One that is raised at this offset, or anywhere."""
    if not IS_SUPPORTED:
        return True
    ops, names = ops_of(code), frozenset(code.co_names)
    pending = {op.handler for op in (ops if offset is None else [ops[index_at(ops, offset)]])} - {None}
    seen = set()
    while pending:
        seen.add(start := pending.pop())
        if _catches(ops[start:], names):
            return True
        pending |= {ops[start].handler} - seen - {None}  # type: ignore[index]
    return False


def _catches(handler: list[Op], names: frozenset[str]) -> bool:
    first = next(op for op in handler if op.opname not in ("PUSH_EXC_INFO", "DUP_TOP"))
    if first.opname == "WITH_EXCEPT_START":
        return "suppress" in names
    is_bare = first.opname == "POP_TOP"
    return is_bare or (first.kind == "load" and not names.isdisjoint(_CATCHING))
