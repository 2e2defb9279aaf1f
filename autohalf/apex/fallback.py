import importlib
from collections.abc import Callable
from typing import Any


def from_apex(own_name: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, for the names that have no replacement here."""
    module = own_name.removeprefix("autohalf.")

    def attribute(name: str) -> Any:
        try:
            return getattr(None if name.startswith("__") else importlib.import_module(module), name)
        except (ImportError, AttributeError) as error:
            raise AttributeError(f"autohalf has no replacement for {module}.{name}, and apex lacks it") from error

    return attribute
