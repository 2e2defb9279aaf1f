"""The Python state that a call can read: where it lies, what it held, and what has changed since.

It starts from the call's objects, and grows with each function that is about to run. Only attributes and globals that
such a function names are followed, so state that the call never looks at neither costs time nor rules anything out.
"""

import collections
import contextvars
import functools
import gc
import itertools
import sys
import threading
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..core import torch_private
from ..core.origins import Location, Origin, origin_of_class, origin_of_namespace
from . import object_kinds, places
from .code_names import names_in
from .places import Change, Place

MAX_VALUES, MAX_ARRAY_BYTES = 200_000, 1 << 24
SAMPLED_ITEMS = 64
_FOLLOWED = (Origin.USER, Origin.LIBRARY)
_SCALARS = frozenset(map(id, places.SCALARS))
_LRU_CACHE = type(functools.cache(len))
_CONTAINERS: dict[Any, type[Place]] = {
    dict: places.Entries,
    list: places.Items,
    collections.deque: places.Items,
    set: places.Members,
}


@dataclass
class Reads:
    """What earlier calls were seen to run and to look up. It holds none of the script's data."""

    code: dict[int, tuple[types.CodeType, dict]] = field(default_factory=dict)  # by id, each with its globals
    environment: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)  # that the runtime reads in the code's stead

    def location_of(self, name: Any) -> Location | None:
        """Where the user's code names it."""
        for code, namespace in self.code.values():
            if origin_of_namespace(namespace) is Origin.USER and name in (lines := names_in(code).lines):
                return Location(code.co_filename, lines[name])
        return None


class _Vocabulary:
    """The names that the code has so far. Places ask it what they watch, and do not keep the snapshot alive by that."""

    def __init__(self) -> None:
        self.attributes: set[str] = set()
        self.is_computed = False

    def names(self, key: Any) -> bool:
        return key in self.attributes

    def may_name(self, key: Any) -> bool:
        if key in torch_private.IDLE_TABLES:
            return False
        return key in self.attributes or (self.is_computed and not str(key).startswith("__") and key not in _TO_DRIVERS)

    def may_call(self, key: Any) -> bool:
        """Python calls a class's special methods without the code naming them."""
        return self.may_name(key) or (key.startswith("__") and key not in _CLASS_RECORDS)


# From a LightningModule to the whole running Trainer. Lightning's properties, such as `global_step`, spell them out.
_TO_DRIVERS = ("_trainer", "_fabric", "_fabric_optimizers", "_current_fx_name", "_metric_attributes")
_CLASS_RECORDS = ("__annotations__", "__dataclass_fields__", "__dataclass_params__", "__slotnames__", "__orig_bases__")


class Snapshot:
    def __init__(
        self, roots: Iterable[Any], reads: Reads | None = None, skipped: Collection = (), *, for_dataset: bool = False
    ) -> None:
        """`skipped` are slots whose values are not followed.

        `for_dataset`: no call is watched, so all of the user's code that can be reached counts as run. Long containers
        and arrays are only listed, in `bulk`.
        """
        self.reads, self.places = reads or Reads(), list[Place]()
        self.objects: dict[int, Any] = {}
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []
        self.bulk: list[Any] = []
        self.loaded_names: set[str] = set()
        self.array_bytes = self._values = 0
        self._skipped, self._for_dataset, self._vocabulary = skipped, for_dataset, _Vocabulary()
        self._vocabulary.is_computed = for_dataset
        self._pending: collections.deque[tuple[Any, str | None]] = collections.deque()
        self._pending += [(root, None) for root in (*roots, *(() if for_dataset else torch_private.global_hooks()))]
        self._learned: set[int] = set()
        self._unnamed: dict[Any, list[Place]] = collections.defaultdict(list)  # attributes that no code names so far
        self._not_run: dict[int, list[types.FunctionType]] = collections.defaultdict(list)  # by the id of their code
        self._globals: dict[int, tuple[Place, set[str]]] = {}
        self._unreadable: list[tuple[Any, str | None]] = []
        self._too_large: str | None = None
        for library in () if for_dataset else (torch, nn.functional):
            self._watch_attributes(places.TorchFunctions(vars(library), library.__name__, self._vocabulary.names))
        self.learn_attributes(self.reads.attributes)
        for code, namespace in list(self.reads.code.values()):
            self._learn(code, namespace)
        self.places += [places.EnvironmentVariable(name, f"${name}") for name in self.reads.environment]
        self._walk()

    def learn(self, code: types.CodeType, namespace: dict) -> None:
        """Call before the code runs."""
        self._learn(code, namespace)
        self._walk()

    def learn_attributes(self, names: Iterable[str]) -> None:
        self.reads.attributes.update(names := set(names))
        self.loaded_names |= names
        self._name(names)
        self._walk()

    def learn_variable(self, name: str) -> None:
        if name not in self.reads.environment:
            self.reads.environment.add(name)
            self.places.append(places.EnvironmentVariable(name, f"${name}"))

    def blind_spot(self) -> tuple[str, str | None] | None:
        """What keeps this snapshot from being complete, and the name under which the code reaches that."""
        for item, name in self._unreadable:
            if name is None or name in self.loaded_names or self._vocabulary.is_computed:
                return (
                    f"it uses {f'`{name}`, ' if name else ''}a {type(item).__name__}, whose state cannot be read",
                    name,
                )
        return (f"`{self._too_large}` is too large to be checked", self._too_large) if self._too_large else None

    def changes(self) -> list[Change]:
        """In an order that does not depend on how the snapshot grew."""
        found = {change.slot: change for place in self.places if _may_have_changed(place) for change in place.changes()}
        return sorted(found.values(), key=lambda change: (change.slot[0], str(change.key)))

    def has_filled_caches(self) -> bool:
        return any(place.has_grown() for place in self.places if isinstance(place, places.CachedResults))

    def clear_spoiled_caches(self, *, all_that_grew: bool) -> bool:
        """Whether any has gained an entry that the script must not get. One entry alone cannot be taken out."""
        grown = (place for place in self.places if isinstance(place, places.CachedResults) and place.has_grown())
        spoiled = [place for place in grown if all_that_grew or place.has_gained_activations()]
        for place in spoiled:
            place.target.cache_clear()
            place.recorded = place.read()
        return bool(spoiled)

    def restore(self, changes: list[Change] | None = None) -> None:
        write((change.place, change.key, change.old) for change in (self.changes() if changes is None else changes))

    def restore_order(self) -> str | None:
        """Of the dicts. Returns the name of one whose order had changed."""
        dicts = (place for place in self.places if type(place) is places.Entries and len(place.recorded) > 1)
        changed = [place.label for place in dicts if place.restore_order()]
        return next(iter(changed), None)

    def _learn(self, code: types.CodeType, namespace: dict) -> None:
        if id(code) in self._learned:
            return
        self._learned.add(id(code))
        self.reads.code[id(code)] = code, namespace
        origin, names = origin_of_namespace(namespace), names_in(code)
        for function in self._not_run.pop(id(code), ()):
            self._follow_function(function)
        if origin is Origin.OURS:
            return
        self.loaded_names |= names.loaded | set(code.co_freevars)
        self._name(names.attributes)
        if origin in _FOLLOWED:
            self._follow_globals(namespace, set(namespace) if "globals" in names.globals else set(names.globals))
            spellings = (full for name in names.imports for full in (name, f"{namespace.get('__package__')}.{name}"))
            self._pending += [(sys.modules.get(name), name) for name in spellings]
        if names.computes_names and origin is not Origin.TORCH and not self._vocabulary.is_computed:
            self._vocabulary.is_computed = origin in _FOLLOWED or namespace.get("__name__") in ("copy", "dataclasses")
            self._name(list(self._unnamed) if self._vocabulary.is_computed else (), spelled_out=False)

    def _name(self, names: Iterable[Any], *, spelled_out: bool = True) -> None:
        self._vocabulary.attributes.update(names if spelled_out else ())
        for name in self._unnamed.keys() & names:
            self._follow_keys([(place, name) for place in self._unnamed.pop(name)])

    def _follow_keys(self, keys: Iterable[tuple[Place, Any]]) -> None:
        for place, key in keys:
            if not place.watches(key):
                self._unnamed[key].append(place)
            elif (id(place.target), key) not in self._skipped:
                self._pending.append((place.recorded[key], key))

    def _follow_globals(self, namespace: dict, wanted: set[str]) -> None:
        if id(namespace) not in self._globals:
            named: set[str] = set()
            self.places.append(places.Attributes(namespace, "", named.__contains__))
            self._globals[id(namespace)] = self.places[-1], named
        place, named = self._globals[id(namespace)]
        wanted = {name for name in wanted - named if not name.startswith("__")}
        named |= wanted
        self._follow_keys([(place, name) for name in sorted(wanted) if name in place.recorded])

    def _walk(self) -> None:
        pending, objects = self._pending, self.objects
        while pending and not self._too_large:
            item, name = pending.popleft()
            if id(kind := type(item)) not in _SCALARS and id(item) not in objects:
                objects[id(item)] = item
                # First, since a large model has tens of thousands.
                if kind is dict or (kind is collections.OrderedDict and name in torch_private.HOOK_TABLES):
                    if item:
                        self._visit_container(item, name)
                    else:
                        self._watch_whole(places.Entries(item, name or kind.__name__), name)
                elif not object_kinds.is_inert(item):
                    self._visit(item, name)

    def _visit(self, item: Any, name: str | None) -> None:
        kind, label = type(item), name or type(item).__name__
        if issubclass(kind, Tensor):
            self.tensors.append(item)
            if vars(item) or not self._for_dataset:
                self._watch_attributes(places.Attributes(vars(item), label, self._vocabulary.names))
        elif kind is types.FunctionType:
            self._visit_function(item)
        elif issubclass(kind, type):
            self._visit_class(item)
        elif issubclass(kind, types.ModuleType):
            if (origin := origin_of_namespace(vars(item))) in _FOLLOWED:
                whole = origin is Origin.USER and not self._for_dataset
                watches = self._vocabulary.may_name if whole else self._vocabulary.names
                self._watch_attributes(places.Attributes(vars(item), item.__name__, watches))
        elif (held := _held_by(item)) is not None:
            self._pending += [(value, name) for value in held]
        elif object_kinds.is_array(item):
            self._visit_array(item, label)
        elif special := _special_place(item):
            self._watch_whole(special(item, label), name)
        elif isinstance(item, torch.autocast):  # it notes on itself what to put back, which is no state of the call's
            self._watch_attributes(places.Attributes(vars(item), label, lambda key: not key.startswith("prev")))
        else:
            self._visit_instance(item, name)

    def _visit_class(self, kind: type) -> None:
        for base in (base for base in kind.__mro__ if base is kind or id(base) not in self.objects):
            if origin_of_class(base) in _FOLLOWED:
                self.objects[id(base)] = base
                self._watch_attributes(places.Attributes(base, base.__name__, self._vocabulary.may_call, base))
            elif issubclass(base, nn.Module) and not self._for_dataset:
                self.objects[id(base)] = base
                self._watch_attributes(places.TorchFunctions(base, base.__name__, self._vocabulary.names, base))

    def _visit_function(self, function: types.FunctionType) -> None:
        code, origin = function.__code__, origin_of_namespace(function.__globals__)
        if self._for_dataset and origin is Origin.USER:
            self._learn(code, function.__globals__)
        if id(code) in self._learned or origin is Origin.OURS or (self._for_dataset and origin is not Origin.USER):
            self._follow_function(function)
        else:
            self._not_run[id(code)].append(function)

    def _follow_function(self, function: types.FunctionType) -> None:
        origin = origin_of_namespace(function.__globals__)
        self._pending.append((vars(function).get("__wrapped__"), function.__name__))
        if origin is Origin.OURS or (self._for_dataset and origin is not Origin.USER):
            return
        self._pending += zip(function.__closure__ or (), function.__code__.co_freevars, strict=True)
        self._pending += [(function.__defaults__, None), (function.__kwdefaults__, None)]
        if origin is Origin.USER:
            self._watch_attributes(places.Attributes(vars(function), function.__name__, self._vocabulary.names))

    def _visit_array(self, array: Any, label: str) -> None:
        if self._for_dataset:
            self.bulk.append(array)
            return
        self.array_bytes += getattr(array, "nbytes", None) or len(array)
        if self.array_bytes > MAX_ARRAY_BYTES:
            self._too_large = label
        elif getattr(getattr(array, "dtype", None), "hasobject", False):
            self._unreadable.append((array, label))
        else:
            self.places.append(places.Buffer(array, label))

    def _visit_instance(self, item: Any, name: str | None) -> None:
        kind: Any = type(item)
        if not object_kinds.is_readable(kind):
            self._unreadable.append((item, name))
        if issubclass(kind, nn.Module):
            self.modules.append(item)
        self._pending.append((kind, name))
        if issubclass(kind, (*_CONTAINERS, tuple, frozenset)):
            self._visit_container(item, name)
        if (attributes := object_kinds.attributes_of(item)) is not None:
            self._watch_attributes(places.Attributes(attributes, kind.__name__, self._vocabulary.may_name))
            if kind.__weakrefoffset__ and not issubclass(kind, threading.local):
                self.places.append(places.ClassOf(weakref.ref(item), kind.__name__))
        if any(vars(base).get("__slots__") for base in kind.__mro__):
            self._watch_attributes(places.Slots(item, kind.__name__, self._vocabulary.may_name))

    def _visit_container(self, item: Any, name: str | None) -> None:
        label, kind = name or type(item).__name__, next((k for k in _CONTAINERS if isinstance(item, k)), None)
        if self._for_dataset and len(item) > SAMPLED_ITEMS:
            self.bulk.append(item)
            sample = itertools.islice(item.values() if kind is dict else item, SAMPLED_ITEMS // 4)
            self._pending += [(value, name) for value in sample]
        elif (values := self._values + len(item)) > MAX_VALUES:
            self._too_large = label
        elif kind is None:
            self._values = values
            self._pending += [(value, name) for value in item]
        else:
            self._values = values
            self._watch_whole(_CONTAINERS[kind](item, label), name)

    def _watch_whole(self, place: Place, name: str | None) -> None:
        self.places.append(place)
        if not place.recorded:
            return
        is_table = name in torch_private.MODULE_TABLES
        self._pending += [(key, name) for key in place.recorded if type(place) is places.Entries]
        for key, value in place.recorded.items():
            if (id(place.target), key) not in self._skipped:
                self._pending.append((value, key if is_table else name))

    def _watch_attributes(self, place: Place) -> None:
        self.places.append(place)
        self._follow_keys(zip(itertools.repeat(place), place.recorded))


def _may_have_changed(place: Place) -> bool:
    """Half of a model's places are tables that stay empty."""
    if place.recorded or type(place.target) not in (dict, collections.OrderedDict):
        return True
    return bool(place.target)


def _held_by(item: Any) -> Iterable[Any] | None:
    """For the objects that cannot change, but lead to others."""
    if isinstance(item, types.MethodType):
        return item.__self__, item.__func__
    if isinstance(item, types.BuiltinMethodType | types.MethodWrapperType):
        return [item.__self__]
    if isinstance(item, functools.partial):
        return item.func, item.args, item.keywords
    if isinstance(item, staticmethod | classmethod):
        return [item.__func__]
    if isinstance(item, property):
        return item.fget, item.fset
    if isinstance(item, types.MappingProxyType):
        return gc.get_referents(item)
    return [item()] if isinstance(item, weakref.ref) else None


def _special_place(item: Any) -> Callable[[Any, str], Place] | None:
    if object_kinds.is_random_generator(item):
        return places.RandomGenerator
    kinds = {
        types.CellType: places.Cell,
        contextvars.ContextVar: places.ContextVariable,
        _LRU_CACHE: places.CachedResults,
    }
    return kinds.get(type(item))


def write(values: Iterator[tuple[Place, Any, Any]]) -> None:
    """Each item is a place, a key in it and the value to put there."""
    by_place: dict[Place, dict] = collections.defaultdict(dict)
    for place, key, value in values:
        by_place[place][key] = value
    for place, updates in by_place.items():
        place.write(updates)
