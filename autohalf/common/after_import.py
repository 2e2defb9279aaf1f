"""Acts on a package once the script has imported it. The script may first set variables such as OMP_NUM_THREADS."""

import functools
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from typing import Any


def after_import(name: str, callback: Callable[[Any], object]) -> None:
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, callback))


def patch_after_import(package: str, function: str, around: Callable[..., Any]) -> None:
    """Nothing happens if the package lacks it, as a user's own file of that name would."""

    def on_import(owner: Any) -> None:
        *path, name = function.split(".")
        owner = functools.reduce(lambda holder, part: getattr(holder, part, None), path, owner)
        if hasattr(owner, name):
            patch(owner, name, around)

    after_import(package, on_import)


def patch(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """`around` is given the original and the call's arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, patched)


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, callback: Callable[[Any], object]) -> None:
        self.name, self.callback, self.searching = name, callback, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_then_call(module: Any) -> None:
                execute(module)
                self.callback(module)

            spec.loader.exec_module = execute_then_call  # type: ignore[method-assign]
        return spec
