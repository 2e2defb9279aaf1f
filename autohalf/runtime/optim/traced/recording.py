"""Stand-ins for one parameter's tensors, and the list of ops that a step applies to them. Nothing is computed."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .alike import FIRST_ENTRY, GRADIENT, WEIGHT, Alike, Entry
from .obstacles import Untraceable, is_plain
from .program import BRANCH, Op, Path, Value


class NewFact(BaseException):
    """The step asks for an attribute in which the parameters of a set may differ. Its argument is the name."""


class Symbol(Tensor):
    """Without memory, so code that goes round torch functions fails on it."""

    recording: "Recording"
    value: Value
    is_counted: bool  # autograd notices a write through it

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("data", "grad"):
            raise Untraceable(f"its step sets {name} on a tensor")
        super().__setattr__(name, value)


class WeightSymbol(Symbol, nn.Parameter):
    def __getattr__(self, name: str) -> Any:
        if (found := self.recording.fact(name)) is Entry.MISSING:
            raise AttributeError(name)
        return found


class Shape(Sequence[int]):
    """A parameter's. Most steps ask only for its length, which splits the parameters into far fewer sets."""

    def __init__(self, recording: "Recording") -> None:
        self._recording = recording

    def __len__(self) -> int:
        return self._recording.fact("ndim")

    def __getitem__(self, index: Any) -> Any:
        return self._recording.fact("shape")[index]

    def __eq__(self, other: object) -> bool:
        return self[:] == (other[:] if isinstance(other, Shape) else other)

    def __hash__(self) -> int:
        return hash(self[:])

    def __repr__(self) -> str:
        return repr(self[:])

    def numel(self) -> int:
        return self[:].numel()


@functools.cache
def _nothing() -> Tensor:
    return torch.empty((), dtype=torch.float32, device="meta")


class Recording:
    """Its branches on tensors go as `ways` says, and after those as if their conditions were false."""

    def __init__(self, alike: Alike, ways: tuple[bool, ...]) -> None:
        self.alike, self.ways, self._planned = alike, list[bool](), ways
        self.masks: set[int] = set()  # the slots of bool tensors. All others are fp32
        self.never_negative: set[int] = set()
        self._ops: list[Op] = []
        self._counts_writes, self._inputs = False, FIRST_ENTRY + len(alike.state or ())
        self.weight = self.symbol(Value(WEIGHT, False), kind=WeightSymbol)
        self.gradient = self.symbol(Value(GRADIENT, False)) if alike.has_gradient else None
        self.state = alike.state and {
            name: self.symbol(Value(slot, value is Entry.NUMBER)) if isinstance(value, Entry) else value
            for slot, (name, value) in enumerate(alike.state.items(), FIRST_ENTRY)
        }

    def symbol(self, value: Value, *, is_counted: bool = True, kind: Any = Symbol) -> Symbol:
        made = _nothing().as_subclass(kind)
        vars(made).update(recording=self, value=value, is_counted=is_counted)
        return made

    def fact(self, name: str) -> Any:
        if name not in self.alike.facts:
            raise NewFact(name)
        return self.alike.facts[name]

    def record(self, name: str, operands: list[Any], options: dict[str, Any], *, is_number: bool) -> Symbol:
        values = tuple(map(self._value_of, operands))
        if not name.endswith("_"):
            result = self.symbol(Value(self._inputs + len(self._ops), is_number))
        elif (result := operands[0]).value.is_number and (not is_number or result.value.slot < self._inputs):
            raise Untraceable("its step changes a single number of its state in place")
        else:
            self._counts_writes |= result.value.slot == WEIGHT and result.is_counted
            self.never_negative.discard(result.value.slot)
        self._ops.append(Op(name, result.value, values, tuple(options.items())))
        return result

    def branch(self, condition: Symbol) -> bool:
        if not condition.value.is_number:
            raise Untraceable("its step branches on a whole tensor")
        self.ways.append(len(self.ways) < len(self._planned) and self._planned[len(self.ways)])
        self._ops.append(Op(BRANCH, None, (condition.value, self.ways[-1])))
        return self.ways[-1]

    def path(self, state: dict[Any, Any] | None) -> Path:
        """`state` is the parameter's after the step."""
        if not set(self.alike.state or ()) <= set(state or ()):
            raise Untraceable("its step removes some of its state")
        before = self.state or {}
        changed = {name: item for name, item in (state or {}).items() if name not in before or item is not before[name]}
        entries = None if state is None else tuple((name, self._kept(item)) for name, item in changed.items())
        return Path(tuple(self._ops), entries, self.weight.value.slot, self._counts_writes)

    def _kept(self, item: Any) -> Any:
        if item is self.weight:
            raise Untraceable("it keeps a parameter in its state")
        return self._value_of(item)

    def _value_of(self, item: Any) -> Any:
        if not isinstance(item, Symbol):
            if not is_plain(item):
                raise Untraceable(f"its step uses a {type(item).__name__} that is not a parameter's own")
            return item
        if item.recording is not self:
            raise Untraceable("its step combines the tensors of several parameters")
        return item.value
