"""Calls that may leave the GPU working on memory that the host uses too."""

import itertools
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple

from .bytecode import Op, ops_of
from .caching import cached_by_code
from .expressions import callee_index

_FACTORIES = ("empty", "zeros", "ones", "full", "rand", "arange", "tensor", "new_")
_DOWNLOAD = "may copy to the host without waiting"


class Transfer(NamedTuple):
    line: int
    what: str
    target: tuple[str, ...] = ()  # a variable and its attributes, if the call is harmless unless they mean the host


@cached_by_code
def transfers_in(code: CodeType) -> list[Transfer]:
    words = {
        word
        for constant in code.co_consts
        for word in (constant if type(constant) is tuple else [constant])
        if type(word) is str
    }
    if {"non_blocking", "pin_memory", "Stream", "copy_", "to"}.isdisjoint({*words, *code.co_names}):
        return []
    ops = ops_of(code)
    in_dicts = [
        Transfer(op.line, _DOWNLOAD)
        for op in ops
        if op.kind == "constant" and type(op.value) is str and op.value == "non_blocking"
    ]
    return in_dicts + [found for index, op in enumerate(ops) if op.kind == "call" for found in _made_by(ops, index)]


def is_host(device: Any) -> bool:
    return (type(device) is str or type(device).__name__ == "device") and str(device).partition(":")[0] == "cpu"


def leads_to_host(variables: Mapping[str, Any], target: tuple[str, ...]) -> bool:
    """For `device`, `options.device` and `labels.device`."""
    value: Any = variables.get(target[0])
    for attribute in target[1:]:
        if not hasattr(type(value), "is_cpu"):
            value = getattr(value, "__dict__", {}).get(attribute)
    if hasattr(type(value), "is_cpu"):  # a tensor
        return value.is_cpu and "dtype" not in target
    return is_host(value)


def _made_by(ops: list[Op], call: int) -> Iterator[Transfer]:
    callee, last, line = callee_index(ops, call), ops[call - 1], ops[call].line
    name, arguments = ("", []) if callee is None else (ops[callee].value, ops[callee + 1 : call])
    keywords = last.value if last.opname == "KW_NAMES" or ops[call].opname.endswith("_KW") else ()
    is_pinned = name == "pin_memory" or ("pin_memory" in keywords and name.startswith(_FACTORIES))
    has_flag = (
        name in ("to", "copy_") and not keywords and any(op.kind == "constant" and op.value is True for op in arguments)
    )
    if name == "Stream":
        yield Transfer(line, "uses a stream of its own")
    elif is_pinned and not any(op.matches("attribute", "to", "cuda") for op in ops[call + 1 : call + 3]):
        yield Transfer(line, "keeps pinned memory")
    elif ("non_blocking" in keywords or has_flag) and name != "cuda":
        if name != "to" or any(op.kind == "constant" and is_host(op.value) for op in arguments):
            yield Transfer(line, _DOWNLOAD)
        for index, op in enumerate(arguments):
            if op.kind == "load":
                attributes = itertools.takewhile(
                    lambda following: following.kind == "attribute", arguments[index + 1 :]
                )
                yield Transfer(line, _DOWNLOAD, (op.value, *(attribute.value for attribute in attributes)))
