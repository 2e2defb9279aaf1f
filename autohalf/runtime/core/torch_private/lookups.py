"""Finds the private names that are needed at import, so that a script starts even if its torch lacks one."""

import pkgutil
from typing import Any

missing: list[str] = []
takes_fused_steps = True  # a recipe has no setting for it, so a failed self-check switches it off here


def private(name: str, stand_in: Any = None) -> Any:
    """`name` is as in "torch._C:Graph". A `stand_in` need only serve while autohalf is off."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        missing.append(name)
        return stand_in
