"""Joins new settings with those that a converted script has already."""

from collections.abc import Mapping
from typing import Any

from ..recipe import Recipe

_OPPOSITE_LIST = {"black_list": "white_list", "white_list": "black_list"}


def joined(earlier: Recipe, stated: Mapping[str, Any]) -> Recipe:
    """An earlier setting stays unless it is stated anew, or cannot be combined with one that is."""
    stated = {"fsdp": False, **stated} if stated.get("ddp") is False else stated
    settings = dict(stated)
    for name, value in earlier.changes().items():
        if name not in stated:
            choices = ({name: choice} for choice in _nearest_values(name, value, stated))
            settings |= next((choice for choice in choices if _is_valid(settings | choice)), {})
    return Recipe(**settings)


def _nearest_values(name: str, value: Any, stated: Mapping[str, Any]) -> list[Any]:
    if name in _OPPOSITE_LIST:
        return [[entry for entry in value if entry not in stated.get(_OPPOSITE_LIST[name], ())]]
    return [value, "O2"] if name == "level" and value == "O3" else [value]


def _is_valid(settings: Mapping[str, Any]) -> bool:
    try:
        Recipe(**settings)
    except ValueError:
        return False
    return True


def differences(earlier: Recipe, recipe: Recipe) -> list[str]:
    old = earlier.as_dict()
    return [f"{name} from {old[name]} to {new}" for name, new in recipe.as_dict().items() if new != old[name]]
