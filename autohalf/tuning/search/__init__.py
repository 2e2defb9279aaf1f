"""Proposes trials, runs them, and picks the winner."""

from typing import Any


def __getattr__(name: str) -> Any:
    """`Search` was released at this path. It loads on first use, since it imports Optuna."""
    if name != "Search":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .proposals import Search

    return Search
