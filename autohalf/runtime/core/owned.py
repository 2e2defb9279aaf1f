"""Keeps facts about the script's objects beside them, so that the objects copy and pickle as they did."""

import weakref
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class ByObject(Generic[T]):
    """A value for each object, by identity. An entry goes when its object does, so no later object inherits it."""

    def __init__(self) -> None:
        self.by_id: dict[int, T] = {}  # a plain dict, which `map` and torch.compile can both read
        self._references: dict[int, weakref.ref] = {}

    def get(self, owner: object) -> T | None:
        return self.by_id.get(id(owner))

    def set(self, owner: object, value: T) -> T:
        key, by_id, references = id(owner), self.by_id, self._references

        def drop(_: object) -> None:
            references.pop(key, None)
            by_id.pop(key, None)

        references[key], by_id[key] = weakref.ref(owner, drop), value
        return value

    def discard(self, owner: object) -> None:
        self._references.pop(id(owner), None)
        self.by_id.pop(id(owner), None)

    def __contains__(self, owner: object) -> bool:
        return id(owner) in self.by_id

    def values(self) -> Iterator[T]:
        return iter(list(self.by_id.values()))


class HasParts:
    """Lets each package keep its own state on a shared owner, without the owner importing that package."""

    def __init__(self) -> None:
        self._parts: dict[type, Any] = {}

    def part(self, kind: type[T]) -> T:
        """Made on first use."""
        found = self._parts.get(kind)
        return self._parts.setdefault(kind, kind()) if found is None else found
