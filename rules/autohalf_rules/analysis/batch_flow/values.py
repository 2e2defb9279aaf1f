"""What is known of a value: how it depends on the samples of the training batch."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from ..patterns.hazards import Hazard

VARIES: Any = object()  # in the place of a constant


class Form(enum.Enum):
    """What the latest op has made of a value. The next one that computes anything ends it."""

    BATCH = enum.auto()  # as the loader gave it: a tuple, a dict or a tensor
    CHAIN = enum.auto()  # of modules, which run in turn
    COLUMN = enum.auto()  # `x[:, None]`
    FLAT = enum.auto()
    MASK = enum.auto()
    NUMBERING = enum.auto()  # `arange(len(x))`
    RANKING = enum.auto()
    ROW = enum.auto()  # `x[None]`
    SHAPE = enum.auto()
    TRANSPOSED = enum.auto()


@dataclass(frozen=True, eq=False)
class Value:
    has_samples: bool = False  # it has an entry for each
    axis: int | None = None  # along which they lie
    is_picked: bool = False  # by a mask, so the ranks have different numbers of entries
    is_carried: bool = False  # from the step before
    has_mean: bool = False  # or a sum, over the samples. The ranks' add up only while it is used linearly
    growth: int | None = 0  # it is proportional to this power of the batch size; None if that is unknown
    counted: Hazard | None = None  # where the growth comes from
    flaw: Hazard | None = None  # where it has become something that the ranks' parts do not add up to
    form: Form | None = None
    items: tuple["Value", ...] | None = None  # of a tuple, a list or a dict
    is_open: bool = False  # its one item stands for any number of them
    keys: tuple[Any, ...] | None = None  # of its items, where all are known
    objects: tuple[Any, ...] = ()  # the functions, classes and instances that it may be
    constant: Any = VARIES

    @property
    def is_count(self) -> bool:
        return bool(self.growth) and not self.has_samples and not self.has_mean

    @property
    def is_own(self) -> bool:
        """Whether it differs among the ranks."""
        return self.has_samples or self.has_mean or bool(self.growth) or self.flaw is not None

    @property
    def entries(self) -> dict[Any, "Value"]:
        return dict(zip(self.keys or (), self.items or (), strict=False))

    def but(self, **changes: Any) -> "Value":
        return replace(self, **changes)


SHARED = Value()
UNKNOWN = Value(growth=None)


def many(item: Value) -> Value:
    return Value(items=(item,), is_open=True)


def keyed(entries: dict[Any, Value]) -> Value:
    """A figure that is only logged often lies beside the loss, and must not be taken for it."""
    if VARIES in entries:
        return many(either(entries.values()).but(constant=VARIES))
    return Value(items=tuple(entries.values()), keys=tuple(entries))


def either(values: Iterable[Value]) -> Value:
    """Where the alternatives disagree, it claims the least, except that a flaw of any of them counts."""
    first, *others = list(values) or [SHARED]
    for other in others:
        first = _either(first, other)
    return first


def _either(a: Value, b: Value) -> Value:
    if a is b:
        return a
    if a.keys is not None and b.keys is not None:
        ours, theirs = a.entries, b.entries
        return keyed(ours | theirs | {key: _either(ours[key], theirs[key]) for key in ours if key in theirs})
    if a.items and b.items:
        if len(a.items) == len(b.items) and a.is_open == b.is_open:
            return a.but(items=tuple(map(_either, a.items, b.items)))
        return many(either([*a.items, *b.items]))
    objects = tuple(dict.fromkeys((*a.objects, *b.objects)))
    if not a.is_own or not b.is_own:
        kept = a if a.is_own or (a.items and not b.is_own) or not (b.is_own or b.items) else b
        constant = a.constant if a.constant == b.constant else VARIES
        growth = None if None in (a.growth, b.growth) else kept.growth
        if (objects, constant, growth) == (kept.objects, kept.constant, kept.growth):
            return kept
        return kept.but(objects=objects, constant=constant, growth=growth)
    return Value(
        has_samples=a.has_samples or b.has_samples,
        axis=a.axis if a.axis == b.axis else None,
        is_picked=a.is_picked and b.is_picked,
        is_carried=a.is_carried and b.is_carried,
        has_mean=a.has_mean and b.has_mean,
        growth=a.growth if a.growth == b.growth else None,
        counted=a.counted or b.counted,
        flaw=a.flaw or b.flaw,
        form=a.form if a.form == b.form else None,
        objects=objects,
    )


def flattened(value: Value) -> Value:
    """Any of the values in a container."""
    return value if value.items is None else either(map(flattened, value.items))


def element(value: Value) -> Value:
    """What iterating gives. One sample's own mean is no mean over the batch, so nothing is claimed of it."""
    if value.items is not None:
        return either(value.items)
    if value.form in (Form.BATCH, Form.CHAIN):
        return value.but(form=None)
    return UNKNOWN if value.has_samples or value.is_count else value.but(constant=VARIES)


def unpacked(value: Value, place: int, length: int) -> Value:
    if value.items is not None:
        is_exact = not value.is_open and len(value.items) == length
        return value.items[place] if is_exact else either(value.items)
    if value.form is Form.SHAPE:
        return size_along(value, place)
    return value.but(form=None, constant=VARIES, axis=value.axis if value.form is Form.BATCH else None)


def size_along(shape: Value, dimension: Any) -> Value:
    if shape.axis is None or not isinstance(dimension, int):
        return UNKNOWN
    if dimension != shape.axis:
        return SHARED if dimension >= -1 else UNKNOWN
    return Value(growth=1, counted=shape.counted, has_mean=shape.is_picked)
