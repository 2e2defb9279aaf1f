"""Which ops can run after one another."""

import enum
from collections.abc import Callable, Iterator

from .bytecode import Op

_LET_EXCEPTIONS_PASS = ("autocast", "no_grad", "enable_grad", "inference_mode", "set_grad_enabled")


class Paths(enum.Enum):
    NORMAL = enum.auto()  # nothing raises
    CAUGHT = enum.auto()  # and into `except` and `finally`
    ALL = enum.auto()  # and past a `with` that swallows the exception


def reachable(ops: list[Op], start: int | None, paths: Paths, is_last: Callable[[int], bool]) -> Iterator[int]:
    """From `start` on. A path ends at an op that `is_last`, unless that op raises: Ctrl-C can come anywhere."""
    pending, seen = [start], set()
    while pending:
        index = pending.pop()
        if index is None or index in seen:
            continue
        seen.add(index)
        yield index
        op = ops[index]
        if paths is not Paths.NORMAL:
            pending.append(op.handler)
        if op.opname == "WITH_EXCEPT_START" and not (paths is Paths.ALL and _may_swallow(ops, index)):
            continue
        if not is_last(index):
            pending += [op.jump, op.next]


def first_read(ops: list[Op], start: int | None, name: str, paths: Paths) -> Op | None:
    """An op that may read the value that the variable has at `start`."""

    def replaces(index: int) -> bool:
        return ops[index].matches("store", name) or ops[index].matches("delete", name)

    reads = (ops[index] for index in reachable(ops, start, paths, replaces) if ops[index].matches("load", name))
    # An inlined comprehension sets the value aside and puts it back, which only may lead to a read.
    return next((op for op in reads if paths is Paths.ALL or op.opname != "LOAD_FAST_AND_CLEAR"), None)


def _may_swallow(ops: list[Op], exit_call: int) -> bool:
    handler = exit_call - (ops[exit_call - 1].opname == "PUSH_EXC_INFO")
    body = next((index for index, op in enumerate(ops) if op.handler == handler), 0)
    manager = next((op for op in reversed(ops[:body]) if op.kind in ("load", "attribute")), None)
    return manager is None or not manager.matches("attribute", *_LET_EXCEPTIONS_PASS)
