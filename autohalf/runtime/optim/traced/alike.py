"""Sorts an optimizer's parameters into sets whose members its step cannot tell apart."""

import collections
import enum
import itertools
import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...params import grad_store
from .obstacles import Untraceable, is_plain

WEIGHT, GRADIENT, FIRST_ENTRY = range(3)  # the slots of a parameter's tensors; those of its state follow in order

_KIND = operator.attrgetter("__class__", "dtype", "layout", "device")
_SHAPE = operator.attrgetter("shape")


class Entry(enum.Enum):
    """What stands in a description for a tensor of the state, or for an attribute that a parameter lacks."""

    WHOLE = enum.auto()  # shaped like its parameter
    NUMBER = enum.auto()
    MISSING = enum.auto()


@dataclass(eq=False)
class Alike:
    group: int
    kind: tuple
    has_gradient: bool
    state: dict[Any, Any] | None  # each value is plain, or an `Entry`
    facts: dict[str, Any]  # the parameters' attributes that the step has asked for
    places: list[int]  # among all of the optimizer's parameters
    columns: dict[int, list[Tensor]] = field(default_factory=dict)  # by slot

    @property
    def device(self) -> torch.device:
        return self.kind[-1]

    @property
    def is_fp32(self) -> bool:
        return self.kind[:3] == (nn.Parameter, torch.float32, torch.strided)


def sets_of(optimizer: Optimizer, facts: list[str]) -> list[Alike]:
    params = grad_store.parameters_of(optimizer)
    if not all(map(isinstance, optimizer.state, itertools.repeat(Tensor))):
        raise Untraceable("it keeps state that belongs to no parameter")
    gradients, states = grad_store.in_fp32(params), list(map(optimizer.state.get, params))
    grads = dict(zip(gradients.places, gradients.tensors, strict=True))
    descriptions = zip(
        (number for number, group in enumerate(optimizer.param_groups) for _ in group["params"]),
        map(_KIND, params),
        map(grads.__contains__, range(len(params))),
        map(_described, states),
        map(bool, map(Tensor.dim, params)),
        *([getattr(param, name, Entry.MISSING) for param in params] for name in facts),
        strict=True,
    )
    places: dict[tuple, list[int]] = collections.defaultdict(list)
    try:
        for place, description in enumerate(descriptions):
            places[description].append(place)
    except TypeError:
        raise Untraceable("it keeps a list or a dict for each parameter") from None
    sets = []
    for (group, kind, has_gradient, _, _, *answers), members in places.items():
        if not all(answer is Entry.MISSING or is_plain(answer) for answer in answers):
            raise Untraceable("its step reads an object that is attached to a parameter")
        first = states[members[0]]
        state = first and {name: _entry(value, params[members[0]]) for name, value in first.items()}
        sets.append(Alike(group, kind, has_gradient, state, dict(zip(facts, answers, strict=True)), members))
        _gather(sets[-1], params, grads, states)
    tensors = [t for alike in sets if alike.is_fp32 for column in alike.columns.values() for t in column]
    if len(set(map(Tensor.data_ptr, tensors))) < len(tensors):
        raise Untraceable("some of its tensors share their memory")
    return sets


def _described(state: dict[Any, Any] | None) -> tuple | None:
    return None if state is None else (*state, *[Tensor if type(item) is Tensor else item for item in state.values()])


def _entry(value: Any, param: Tensor) -> Any:
    if type(value) is Tensor:
        return Entry.WHOLE if value.dim() == param.dim() else Entry.NUMBER
    if not is_plain(value):
        raise Untraceable(f"it keeps a {type(value).__name__} in a parameter's state")
    return value


def _gather(alike: Alike, params: list[Tensor], grads: dict[int, Tensor], states: list[Any]) -> None:
    weights = alike.columns[WEIGHT] = list(map(params.__getitem__, alike.places))
    if not alike.is_fp32:
        return
    shapes, own = list(map(_SHAPE, weights)), list(map(states.__getitem__, alike.places))
    if alike.has_gradient:
        alike.columns[GRADIENT] = _checked(list(map(grads.__getitem__, alike.places)), alike, shapes)
    for slot, (name, value) in enumerate((alike.state or {}).items(), FIRST_ENTRY):
        if isinstance(value, Entry):
            column = list(map(operator.itemgetter(name), own))
            alike.columns[slot] = _checked(column, alike, shapes if value is Entry.WHOLE else [()] * len(own))


def _checked(tensors: list[Tensor], alike: Alike, shapes: list[Any]) -> list[Tensor]:
    if set(map(_KIND, tensors)) != {(Tensor, *alike.kind[1:])} or list(map(_SHAPE, tensors)) != shapes:
        raise Untraceable("a gradient or a tensor of its state is sparse, or unlike its parameter in shape or type")
    return tensors
