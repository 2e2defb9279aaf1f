"""What a step does to one parameter, as a list of ops, and how that list is run for many parameters at once."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autohalf_kernels import elementwise, reduce_each

from ...core import torch_private
from .alike import WEIGHT, Alike

BRANCH = "branch"
REDUCTIONS = ("norm", "sum", "mean", "amax", "amin", "any", "all")
# In elements. Each intermediate result exists for this many at once, and on a CPU it should stay in the cache.
GPU_PORTION, CPU_PORTION = 1 << 25, 1 << 18


class Value(NamedTuple):
    slot: int
    is_number: bool  # one for each parameter, such as a norm


class Op(NamedTuple):
    name: str
    result: Value | None
    operands: tuple[Any, ...]  # values and Python's numbers. A branch has its condition, and the way that is taken
    options: tuple[tuple[str, Any], ...] = ()


class Path(NamedTuple):
    """One way through the step's branches on tensors."""

    ops: tuple[Op, ...]
    state: tuple[tuple[Any, Any], ...] | None  # the entries that are new or replaced
    weight: int  # the slot of the weight's memory afterwards
    counts_writes: bool  # for autograd, which those through `.data` pass by


Values = dict[int, Any]  # by slot: a list of tensors, or a vector of numbers


def run(paths: list[Path], alike: Alike, state: dict[Any, Any]) -> None:
    weights, last_uses = alike.columns[WEIGHT], _last_uses(paths)
    is_idle = not any(path.ops for path in paths)
    for part in [slice(None)] if is_idle else _portions(weights, CPU_PORTION if weights[0].is_cpu else GPU_PORTION):
        values = {slot: column[part] for slot, column in alike.columns.items()}
        if not is_idle and not any(path.counts_writes for path in paths):
            values[WEIGHT] = list(map(torch_private.without_version, values[WEIGHT]))
        for path, members, results in _follow(paths, 0, weights[part], values, last_uses):
            _store(path, members, results, state)


def _portions(weights: list[Tensor], limit: int) -> Iterator[slice]:
    start = total = 0
    for at, size in enumerate(map(Tensor.numel, weights)):
        if total and total + size > limit:
            yield slice(start, at)
            start, total = at, 0
        total += size
    yield slice(start, None)


def _last_uses(paths: list[Path]) -> dict[int, int]:
    """For each slot that no path keeps, the place of the last op that reads it."""
    found: dict[int, int] = {}
    for at, ops in enumerate(itertools.zip_longest(*(path.ops for path in paths))):
        found |= {value.slot: at for op in ops if op for value in op.operands if type(value) is Value}
    kept = {value.slot for path in paths for _, value in path.state or () if type(value) is Value}
    return {slot: at for slot, at in found.items() if slot not in kept and all(slot != p.weight for p in paths)}


def _follow(
    paths: list[Path], start: int, members: list[Tensor], values: Values, last_uses: dict[int, int]
) -> Iterator[tuple[Path, list[Tensor], Values]]:
    """The paths are the same up to their next branch."""
    for at, op in enumerate(paths[0].ops[start:], start):
        if op.name == BRANCH:
            flags = list(map(bool, _as_vector(values[op.operands[0].slot]).tolist()))  # one wait for all members
            for way in sorted(set(flags)):
                chosen = [flag == way for flag in flags]
                further = [path for path in paths if path.ops[at].operands[1] == way]
                some = {slot: _picked(value, chosen) for slot, value in values.items()}
                yield from _follow(further, at + 1, _picked(members, chosen), some, last_uses)
            return
        assert op.result is not None
        values[op.result.slot] = _result_of(op, values)
        for value in op.operands:
            if type(value) is Value and last_uses.get(value.slot) == at:
                values.pop(value.slot, None)
    yield paths[0], members, values


def _result_of(op: Op, values: Values) -> Any:
    if op.name in REDUCTIONS:
        return reduce_each(op.name, values[op.operands[0].slot], *op.operands[1:])
    is_number = bool(op.result and op.result.is_number)
    form = _as_vector if is_number else _as_list
    operands = [form(values[operand.slot]) if type(operand) is Value else operand for operand in op.operands]
    if not is_number:
        return elementwise(op.name, operands, dict(op.options))
    return getattr(Tensor if op.name.endswith("_") else torch, op.name)(*operands, **dict(op.options))


def _as_vector(value: Any) -> Any:
    return torch.stack(value) if type(value) is list else value


def _as_list(value: Any) -> Any:
    return value if type(value) is list else list(value.unbind())


def _picked(value: Any, chosen: list[bool]) -> Any:
    if all(chosen):
        return value
    some = list(itertools.compress(_as_list(value), chosen))
    return some if type(value) is list else torch.stack(some)


def _entries(value: Any, members: list[Tensor], values: Values) -> list[Any]:
    if type(value) is not Value:
        return [value] * len(members)
    return list(map(torch_private.without_version, members)) if value.slot == WEIGHT else _as_list(values[value.slot])


def _store(path: Path, members: list[Tensor], values: Values, state: dict[Any, Any]) -> None:
    if path.state is not None:
        states = [state.setdefault(member, {}) for member in members]
        for name, value in path.state:
            for own, entry in zip(states, _entries(value, members, values), strict=True):
                own[name] = entry
    if path.weight != WEIGHT:
        for member, memory in zip(members, values[path.weight], strict=True):
            member.data = memory
