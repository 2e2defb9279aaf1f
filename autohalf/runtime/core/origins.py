"""Whose code a file holds, and where in the user's code a thread is."""

import enum
import functools
import os
import sys
import sysconfig
from types import FrameType
from typing import NamedTuple

_STANDARD = tuple({sysconfig.get_path(kind) + os.sep for kind in ("stdlib", "platstdlib")})
_INSTALLED = tuple({sysconfig.get_path(kind) + os.sep for kind in ("purelib", "platlib")})


class Origin(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()
    STANDARD = enum.auto()  # Python's own library, and NumPy
    TORCH = enum.auto()
    OURS = enum.auto()
    KERNEL = enum.auto()  # Triton, and the code that launches it


_PACKAGES = {
    "torch": Origin.TORCH,
    "numpy": Origin.STANDARD,
    "autohalf": Origin.OURS,
    "autohalf_kernels": Origin.KERNEL,
    "triton": Origin.KERNEL,
}


class Location(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


@functools.cache
def _origin(module: str, path: str | None) -> Origin:
    package = module.partition(".")[0]
    if package in _PACKAGES:
        return _PACKAGES[package]
    if path is None:
        return Origin.STANDARD if package in sys.stdlib_module_names else Origin.USER
    if path.startswith(_INSTALLED) or "site-packages" in path or "dist-packages" in path:
        return Origin.LIBRARY
    return Origin.STANDARD if path.startswith(_STANDARD) else Origin.USER


def origin_of_namespace(namespace: dict) -> Origin:
    """Of a module's globals."""
    path = namespace.get("__file__")
    return _origin(str(namespace.get("__name__")), path if isinstance(path, str) else None)


def origin_of_class(kind: type) -> Origin:
    name = str(kind.__module__)
    return origin_of_namespace(getattr(sys.modules.get(name), "__dict__", {"__name__": name}))


def script_location(start: FrameType | None = None) -> Location:
    """The innermost line of the user's own code, or else of a library that called the runtime."""
    frame, in_library = start or sys._getframe(1), None
    while frame is not None:
        origin = origin_of_namespace(frame.f_globals)
        if origin is Origin.USER:
            return Location(frame.f_code.co_filename, frame.f_lineno)
        if origin is Origin.LIBRARY and in_library is None:
            in_library = Location(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back  # type: ignore[assignment]
    return in_library or Location("", 0)
