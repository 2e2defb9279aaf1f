"""One form for the bytecode of Python 3.10 to 3.14: a list of ops, with the jumps and handlers between them."""

import bisect
import dis
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any, Literal

from .caching import cached_by_code

IS_SUPPORTED = sys.implementation.name == "cpython" and sys.version_info[:2] <= (3, 14)

Kind = Literal["load", "store", "delete", "attribute", "constant", "null", "call", "operator", "other"]

_VARIABLE = re.compile(r"(LOAD|STORE|DELETE)_(?:FAST(?:_BORROW)?|NAME|GLOBAL|DEREF|CLASSDEREF|FROM_DICT_OR_\w+)")
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD"), "attribute"),
    **dict.fromkeys(("LOAD_CONST", "LOAD_SMALL_INT", "KW_NAMES"), "constant"),
    **dict.fromkeys(("CALL", "CALL_KW", "CALL_METHOD", "CALL_FUNCTION", "CALL_FUNCTION_KW"), "call"),
    "PUSH_NULL": "null",
}
_OPERATORS_OF_3_10 = {
    "BINARY_ADD": "+",
    "BINARY_SUBTRACT": "-",
    "BINARY_MULTIPLY": "*",
    "BINARY_TRUE_DIVIDE": "/",
    "INPLACE_ADD": "+=",
}
_IDLE = ("EXTENDED_ARG", "NOP", "NOT_TAKEN", "RESUME", "PRECALL")
_NEVER_GO_ON = (
    "RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE",
    "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT", "JUMP_ABSOLUTE",
)  # fmt: skip
_OPEN_BLOCKS = ("SETUP_FINALLY", "SETUP_WITH", "SETUP_ASYNC_WITH")


@dataclass
class Op:
    kind: Kind
    opname: str
    value: Any  # the name, the constant, the operator's symbol or the number of arguments
    offset: int
    line: int
    stack_effect: int  # when it does not jump
    next: int | None = None  # these three are indices of ops
    jump: int | None = None
    handler: int | None = None
    is_jump_target: bool = False

    def matches(self, kind: Kind, *values: Any) -> bool:
        return self.kind == kind and self.value in values


@cached_by_code
def ops_of(code: CodeType) -> list[Op]:
    ops: list[Op] = []
    jumps, line, lines = {}, code.co_firstlineno, dict(dis.findlinestarts(code))
    for instruction in dis.get_instructions(code):
        line = lines.get(instruction.offset) or line
        if instruction.opcode in dis.hasjrel or instruction.opcode in dis.hasjabs:
            jumps[len(ops)] = instruction.argval
        if instruction.opname not in _IDLE:
            ops += _translated(code, instruction, line)
    offsets = [op.offset for op in ops]
    for index, op in enumerate(ops):
        op.next = None if op.opname in _NEVER_GO_ON or index + 1 == len(ops) else index + 1
        if index in jumps and op.opname != "END_ASYNC_FOR":  # its target only serves monitoring
            op.jump = bisect.bisect_left(offsets, jumps[index])
            ops[op.jump].is_jump_target = True
    if sys.version_info < (3, 11):
        _find_handlers_by_blocks(ops)
    for entry in getattr(dis.Bytecode(code), "exception_entries", ()):
        for op in ops[bisect.bisect_left(offsets, entry.start) : bisect.bisect_left(offsets, entry.end)]:
            op.handler = bisect.bisect_left(offsets, entry.target)
    return ops


def index_at(ops: list[Op], offset: int) -> int:
    """Of the op that a frame's `f_lasti` lies in."""
    return bisect.bisect_right(ops, offset, key=lambda op: op.offset) - 1


def nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested_code(constant)


def _translated(code: CodeType, instruction: dis.Instruction, line: int) -> list[Op]:
    opname, value, offset = instruction.opname, instruction.argval, instruction.offset
    effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
    parts = list(_VARIABLE.finditer(opname))
    if len(parts) == 2:  # two instructions in one
        return [
            Op(part[1].lower(), part[0], name, offset, line, 1 if part[1] == "LOAD" else -1)  # type: ignore[arg-type]
            for part, name in zip(parts, value, strict=True)
        ]
    kind: Any = parts[0][1].lower() if parts else _KINDS.get(opname, "other")
    if opname == "BINARY_OP" or opname in _OPERATORS_OF_3_10:
        kind, value = "operator", _OPERATORS_OF_3_10.get(opname, instruction.argrepr)
    elif opname == "KW_NAMES":
        value = code.co_consts[instruction.arg or 0]
    elif opname == "CALL":
        effect = -value - 1  # 3.11 books a part of this on PRECALL
    return [Op(kind, opname, value, offset, line, effect)]


def _find_handlers_by_blocks(ops: list[Op]) -> None:
    """Python 3.10 has no table of handlers. It opens and closes blocks as it runs."""
    pending: list[tuple[int | None, tuple[int | None, ...]]] = [(0, ())]
    seen = set()
    while pending:
        index, blocks = pending.pop()
        if index is None or index in seen:
            continue
        seen.add(index)
        op = ops[index]
        op.handler = blocks[-1] if blocks else None
        pending.append((op.jump, blocks))
        if op.opname in _OPEN_BLOCKS:
            blocks, op.jump = (*blocks, op.jump), None
        pending.append((op.next, blocks[:-1] if op.opname == "POP_BLOCK" else blocks))
