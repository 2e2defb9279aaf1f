"""Follows values on the stack: what a call calls, and what takes a result. None stands for "cannot tell"."""

from typing import NamedTuple

from .bytecode import Op

_SHUFFLING = ("SWAP", "COPY", "ROT_", "DUP_", "FOR_ITER", "YIELD", "SEND", "RETURN", "RAISE", "JUMP_BACKWARD")


class Use(NamedTuple):
    by: int  # the op's index
    values_above: int  # 0 for a right operand or a last argument, 1 for a left operand


def callee_index(ops: list[Op], call: int) -> int | None:
    """Of the op that loads the variable or attribute that is called."""
    if ops[call].kind != "call":
        return None
    unexplained = ops[call].value + ops[call].opname.endswith("_KW")  # the keywords' names are one more value
    index = call - 1
    while index >= 0 and (unexplained > 0 or ops[index].kind == "null"):
        if ops[index].is_jump_target or ops[index + 1].is_jump_target:
            return None
        unexplained -= ops[index].stack_effect if unexplained else 0
        index -= 1
    return index if not unexplained and ops[index].kind in ("load", "attribute") else None


def callee_name(ops: list[Op], call: int) -> str | None:
    index = callee_index(ops, call)
    return None if index is None else ops[index].value


def use_of(ops: list[Op], producer: int) -> Use | None:
    """What takes the value that an op leaves on top of the stack."""
    index, above = ops[producer].next, 0
    while index is not None and not ops[index].opname.startswith(_SHUFFLING):
        op = ops[index]
        only_pops = "JUMP" in op.opname or op.opname == "POP_TOP" or op.kind == "store"
        only_pushes = op.kind in ("load", "constant", "null")
        if not only_pushes and (above + op.stack_effect < 0 if only_pops else min(above, above + op.stack_effect) <= 0):
            return Use(index, above)
        above += op.stack_effect
        index = op.jump if op.opname == "JUMP_FORWARD" else op.next
    return None


def stores_after(ops: list[Op], call: int) -> list[int]:
    """The stores of `a = call()` or `a, b = call()`. Empty for any other use of the result."""
    following = ops[call + 1]
    stores = range(call + 2, call + 2 + following.value) if following.opname == "UNPACK_SEQUENCE" else [call + 1]
    return list(stores) if all(ops[index].kind == "store" for index in stores) else []
