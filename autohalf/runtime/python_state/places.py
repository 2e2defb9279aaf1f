"""Each kind of mutable object, read as a dict and written from one. A snapshot is a list of these."""

import collections
import contextvars
import functools
import gc
import math
import operator
import os
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ..core import torch_private

ABSENT: Any = type("Absent", (), {"__repr__": lambda _: "absent"})()
SCALARS = (int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size, range)


def is_same(new: Any, old: Any) -> bool:
    """Whether code could tell the two apart, other than by `is`."""
    if new is old:
        return True
    if type(new) is not type(old):
        return False
    if isinstance(new, tuple):
        return len(new) == len(old) and all(map(is_same, new, old))
    if isinstance(new, float):
        return new == old and math.copysign(1, new) == math.copysign(1, old)
    return isinstance(new, (*SCALARS, types.MethodType)) and bool(new == old)


class Change(NamedTuple):
    place: "Place"
    key: Any
    old: Any
    new: Any

    @property
    def slot(self) -> tuple[int, Any]:
        return id(self.place.target), self.key


class Place:
    is_repeatable = True  # a change that a call made can be made again without the call

    def __init__(self, target: Any, label: str) -> None:
        self.target, self.label = target, label
        self.recorded = self.read()

    def read(self) -> dict[Any, Any]:
        raise NotImplementedError

    def write(self, updates: dict[Any, Any]) -> None:
        """ABSENT deletes."""
        raise NotImplementedError

    def get(self, key: Any) -> Any:
        return self.read().get(key, ABSENT)

    def watches(self, key: Any) -> bool:
        return True

    def describe(self, key: Any) -> str:
        return f"`{self.label}`"

    def changes(self) -> Iterator[Change]:
        old, new = self.recorded, self.read()
        if len(old) == len(new) and (not old or (_are_same(old, new) and _are_same(old.values(), new.values()))):
            return
        for key in [*old, *(key for key in new if key not in old)]:
            before, now = old.get(key, ABSENT), new.get(key, ABSENT)
            if before is not now and self.watches(key) and not is_same(now, before):
                yield Change(self, key, before, now)


def _are_same(these: Iterable[Any], those: Iterable[Any]) -> bool:
    return all(map(operator.is_, these, those))


class Entries(Place):
    """A dict, whole. Its order counts, since a loop over it would follow that."""

    def read(self) -> dict[Any, Any]:
        target = self.target
        return target.copy() if type(target) is dict else dict(self._kind.items(target))

    def get(self, key: Any) -> Any:
        return dict.get(self.target, key, ABSENT)

    def write(self, updates: dict[Any, Any]) -> None:
        # A subclass's own methods have run already, and what they did is among the changes.
        kind = self._kind
        for key, value in updates.items():
            if value is ABSENT:
                kind.pop(self.target, key, None)
            else:
                kind.__setitem__(self.target, key, value)

    @property
    def _kind(self) -> Any:
        return collections.OrderedDict if isinstance(self.target, collections.OrderedDict) else dict

    def restore_order(self) -> bool:
        """Whether it had changed."""
        now = self.read()
        order = [*(key for key in self.recorded if key in now), *(key for key in now if key not in self.recorded)]
        if has_changed := not all(map(operator.is_, order, now)) and order != list(now):
            self._kind.clear(self.target)
            self.write({key: now[key] for key in order})
        return has_changed

    def describe(self, key: Any) -> str:
        is_table = self.label in torch_private.MODULE_TABLES
        return f"`{key}`" if is_table else f"`{self.label}[{key!r}]`"


class Attributes(Entries):
    """The namespace of an object, a class or a module, as far as the code names it."""

    def __init__(self, target: Any, label: str, watches: Callable[[Any], bool], owner: type | None = None) -> None:
        self.watches, self._class = watches, owner  # type: ignore[method-assign,assignment]
        super().__init__(target, label)

    def read(self) -> dict[Any, Any]:
        return dict(self.mapping)

    def get(self, key: Any) -> Any:
        return self.mapping.get(key, ABSENT)

    @property
    def mapping(self) -> Any:
        return vars(self._class) if self._class else self.target

    def write(self, updates: dict[Any, Any]) -> None:
        if self._class is None:
            return super().write(updates)
        return _set_attributes(self._class, updates, type.__setattr__, type.__delattr__)

    def describe(self, key: Any) -> str:
        return f"`{self.label}.{key}`" if self.label else f"`{key}`"


class TorchFunctions(Attributes):
    """One of torch's own classes or modules. Only its functions count, which a script may patch."""

    def read(self) -> dict[Any, Any]:
        return {name: value for name, value in self.mapping.items() if isinstance(value, _FUNCTIONS)}


_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, functools.partial, functools.partialmethod)


class ClassOf(Place):
    """An object's class and namespace, either of which can be swapped. The target is a weak reference."""

    is_repeatable = False

    def read(self) -> dict[Any, Any]:
        return {"__class__": type(item := self.target()), "__dict__": None if item is None else own_namespace(item)}

    def write(self, updates: dict[Any, Any]) -> None:
        _set_attributes(self.target(), updates, object.__setattr__, object.__delattr__)

    def describe(self, key: Any) -> str:
        return f"`{self.label}.{key}`"


def own_namespace(item: Any) -> Any:
    return object.__getattribute__(item, "__dict__")


class Slots(Place):
    def __init__(self, target: Any, label: str, watches: Callable[[Any], bool]) -> None:
        self.watches = watches  # type: ignore[method-assign,assignment]
        members = (member for base in type(target).__mro__ for member in vars(base).items())
        self.members = {name: member for name, member in members if isinstance(member, types.MemberDescriptorType)}
        super().__init__(target, label)

    def read(self) -> dict[Any, Any]:
        found = {}
        for name, member in self.members.items():
            try:
                found[name] = member.__get__(self.target)
            except AttributeError:
                continue
        return found

    def write(self, updates: dict[Any, Any]) -> None:
        _set_attributes(self.target, updates, object.__setattr__, object.__delattr__)

    def describe(self, key: Any) -> str:
        return f"`{self.label}.{key}`"


def _set_attributes(owner: Any, updates: dict[Any, Any], assign: Callable, delete: Callable) -> None:
    for name, value in updates.items():
        delete(owner, name) if value is ABSENT else assign(owner, name, value)


class Items(Place):
    """A list or a deque."""

    def read(self) -> dict[Any, Any]:
        return dict(enumerate(self._kind.__iter__(self.target)))

    @property
    def _kind(self) -> Any:
        return list if isinstance(self.target, list) else collections.deque

    def write(self, updates: dict[Any, Any]) -> None:
        contents = self.read() | updates
        self._kind.clear(self.target)
        self._kind.extend(self.target, [contents[at] for at in sorted(contents) if contents[at] is not ABSENT])


class Members(Place):
    """A set."""

    def read(self) -> dict[Any, Any]:
        return {member: member for member in self.target}

    def write(self, updates: dict[Any, Any]) -> None:
        for member, value in updates.items():
            set.discard(self.target, member) if value is ABSENT else set.add(self.target, member)


class Cell(Place):
    """A variable that a nested function shares with the one around it."""

    def read(self) -> dict[Any, Any]:
        try:
            return {"": self.target.cell_contents}
        except ValueError:
            return {}

    def write(self, updates: dict[Any, Any]) -> None:
        if updates[""] is ABSENT:
            del self.target.cell_contents
        else:
            self.target.cell_contents = updates[""]


class ContextVariable(Place):
    is_repeatable = False

    def read(self) -> dict[Any, Any]:
        return {} if (value := contextvars.ContextVar.get(self.target, ABSENT)) is ABSENT else {"": value}

    def write(self, updates: dict[Any, Any]) -> None:
        if updates[""] is not ABSENT:
            self.target.set(updates[""])


class EnvironmentVariable(Place):
    is_repeatable = False

    def read(self) -> dict[Any, Any]:
        return {"": os.environ.get(self.target)}

    def write(self, updates: dict[Any, Any]) -> None:
        os.environ.pop(self.target) if updates[""] is None else os.environ.update({self.target: updates[""]})


class Buffer(Place):
    """A NumPy array, a bytearray or the like, by value."""

    is_repeatable = False

    def read(self) -> dict[Any, Any]:
        content = self.target.tobytes() if hasattr(self.target, "tobytes") else bytes(self.target)
        return {"": content, "shape": getattr(self.target, "shape", None)}

    def write(self, updates: dict[Any, Any]) -> None:
        if "" in updates and hasattr(self.target, "dtype"):
            self.target.flat[:] = sys.modules["numpy"].frombuffer(updates[""], self.target.dtype)
        elif "" in updates:
            self.target[:] = type(self.target)(*filter(None, [getattr(self.target, "typecode", "")]), updates[""])


class RandomGenerator(Place):
    is_repeatable = False

    def read(self) -> dict[Any, Any]:
        generator = self.target
        if isinstance(generator, torch.Generator):
            return {"": bytes(generator.get_state().tolist())}
        if isinstance(generator, random.Random):
            return {"": pickle.dumps(generator.getstate())}
        return {
            "": pickle.dumps(
                generator.get_state() if hasattr(generator, "get_state") else generator.bit_generator.state
            )
        }

    def write(self, updates: dict[Any, Any]) -> None:
        generator = self.target
        if isinstance(generator, torch.Generator):
            generator.set_state(torch.tensor(list(updates[""]), dtype=torch.uint8, device="cpu"))
        elif isinstance(generator, random.Random):
            generator.setstate(pickle.loads(updates[""]))
        elif hasattr(generator, "set_state"):
            generator.set_state(pickle.loads(updates[""]))
        else:
            generator.bit_generator.state = pickle.loads(updates[""])

    def describe(self, key: Any) -> str:
        return f"the random generator `{self.label}`"


class CachedResults(Place):
    """What `functools.lru_cache` holds. A new entry changes no result, but one that is dropped is computed anew."""

    is_repeatable = False

    def read(self) -> dict[Any, Any]:
        # The cache has no public way in. An unbounded one keeps its results in a dict, a bounded one in a linked list.
        own = (vars(self.target), self.target.__wrapped__)
        held = [item for item in gc.get_referents(self.target) if not any(item is other for other in own)]
        if self.target.cache_parameters()["maxsize"] is None:
            held = [value for item in held if type(item) is dict for value in item.values()]
        return {id(item): item for item in held if not isinstance(item, type) and not self._is_table(item)}

    @staticmethod
    def _is_table(item: Any) -> bool:
        return type(item) is dict and all(type(link).__name__ == "_lru_list_elem" for link in item.values())

    def watches(self, key: Any) -> bool:
        return key in self.recorded

    def has_grown(self) -> bool:
        return not self.read().keys() <= self.recorded.keys()

    def has_gained_activations(self) -> bool:
        gained = [item for key, item in self.read().items() if key not in self.recorded]
        return any(isinstance(leaf, torch.Tensor) and leaf.requires_grad for leaf in torch_private.tree_leaves(gained))

    def write(self, updates: dict[Any, Any]) -> None:
        """The function fills it again."""

    def describe(self, key: Any) -> str:
        return f"the cache of `{self.label}`"
