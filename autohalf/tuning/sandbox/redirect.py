"""Sends the file operations that Python can see into a trial's copy, whatever path they name."""

import builtins
import contextlib
import functools
import io
import os
import pkgutil
import shutil
import sys
import tempfile
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

from ...common.after_import import after_import
from .shadow import Access, View
from .write_guard import database_in, path_of

Parameter = tuple[int, str, Access]  # position, keyword, and what is done to the path

_OS: dict[str, list[Parameter]] = {
    **{name: [(0, "path", "read")] for name in ("stat", "access", "listdir", "listxattr", "getxattr")},
    **{name: [(0, "path", "look")] for name in ("lstat", "readlink")},
    **{name: [(0, "path", "entry")] for name in ("mkdir", "remove", "unlink", "mkfifo", "mknod")},
    **{name: [(0, "path", "change")] for name in ("truncate", "chdir", "rmdir", "lchmod", "lchown", "chflags")},
    **{name: [(0, "src", "entry"), (1, "dst", "entry")] for name in ("rename", "replace")},
    "link": [(0, "src", "change"), (1, "dst", "entry")],
    "symlink": [(1, "dst", "entry")],
}
_ATTRIBUTE_SETTERS = ("chmod", "chown", "utime", "setxattr", "removexattr")  # they take a path or a descriptor
_FOLDER_KEYWORDS = {"path": "dir_fd", "src": "src_dir_fd", "dst": "dst_dir_fd"}
# These open their files from C, C++ or Rust, or with an `open` that they keep out of reach.
_LIBRARIES: dict[str, dict[str, Parameter]] = {
    "torch": {"save": (1, "f", "replace"), "load": (0, "f", "read")},
    "safetensors": {"serialize_file": (1, "filename", "replace"), "safe_open": (0, "filename", "read")},
    "numpy": {"savetxt": (0, "fname", "replace"), "loadtxt": (0, "fname", "read")},
    "sqlite3.dbapi2": {"connect": (0, "database", "change")},
    "cv2": {"imwrite": (0, "filename", "replace")},
}
_IMPLEMENTATIONS = ("posix", "_io")


class _Redirected:
    """Not a function, which would become a method where a class holds it."""

    def __init__(self, view: View, function: Any, parameters: Callable[[tuple, dict], list[Parameter]]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.view, self.function, self.parameters = view, function, parameters

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = list(args)
        for position, keyword, access in () if self.view.is_busy else self.parameters(args, kwargs):
            access = "look" if access == "read" and kwargs.get("follow_symlinks") is False else access
            path = given[position] if position < len(given) else kwargs.get(keyword)
            folder = kwargs.get(_FOLDER_KEYWORDS.get(keyword, ""), kwargs.get("dir_fd"))
            if path is None or (folder is not None and access in ("read", "look")):
                continue
            # The moved path is absolute, so the call then ignores the folder's descriptor.
            path = self._moved(path if folder is None else os.path.join(path_of(folder), os.fsdecode(path)), access)
            if position < len(given):
                given[position] = path
            else:
                kwargs[keyword] = path
        return self.function(*given, **kwargs)

    def __reduce__(self) -> Any:
        """By name, as the function would be: a dataset may hold `torch.load`."""
        module = {"posix": "os", "_io": "io"}.get(self.function.__module__, self.function.__module__)
        return pkgutil.resolve_name, (f"{module}:{self.function.__name__}",)

    def _moved(self, path: Any, access: Access) -> Any:
        if not isinstance(path, str | bytes | os.PathLike) or not (text := os.fsdecode(path)):
            return path
        moved = self.view.path(text, access)
        return path if moved == text else os.fsencode(moved) if isinstance(path, bytes) else moved


class _RedirectedSetter(_Redirected):
    """A descriptor that was opened for reading may belong to the real file."""

    def _moved(self, path: Any, access: Access) -> Any:
        if isinstance(path, int) and os.path.exists(named := path_of(path)) and not named.startswith(self.view.root):
            path = named
        return super()._moved(path, access)


class _RedirectedDatabase(_Redirected):
    def _moved(self, path: Any, access: Access) -> Any:
        if not (isinstance(path, str | bytes | os.PathLike) and (text := os.fsdecode(path)).startswith("file:")):
            return super()._moved(path, access)
        file, options, is_written = database_in(text)
        return f"file:{quote(os.fsencode(super()._moved(file, access if is_written else 'read')))}?{options}"


def _redirected_file_class(view: View) -> type:
    real = io.FileIO

    class StandsForReal(type):
        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, real) if cls is FileIO else super().__instancecheck__(instance)

    class FileIO(io.FileIO, metaclass=StandsForReal):  # type: ignore[metaclass]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            _Redirected(view, super().__init__, _for_open)(*args, **kwargs)

    return FileIO


class _Entry:
    """A folder's entry that does not show the copy's own links, which `rglob` would not enter."""

    def __init__(self, folder: Any, name: Any) -> None:
        self.name, self.path = name, os.path.join(folder, name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self.path).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())


class _Listing(contextlib.AbstractContextManager):
    def __init__(self, folder: Any) -> None:
        self._entries = iter([_Entry(folder, name) for name in os.listdir(folder)])

    def __iter__(self) -> "_Listing":
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def close(self) -> None:
        self._entries = iter(())

    def __exit__(self, *error: object) -> None:
        self.close()


class _RedirectedScan(_Redirected):
    def __call__(self, path: Any = ".") -> Any:
        if self.view.is_busy or not isinstance(path, str | bytes | os.PathLike):
            return self.function(path)
        is_copied = os.path.abspath(os.fsdecode(self._moved(path, "read"))).startswith(self.view.root)
        return _Listing(os.fspath(path)) if is_copied else super().__call__(path)


def _for_open(args: tuple, kwargs: dict) -> list[Parameter]:
    mode = args[1] if len(args) > 1 else kwargs.get("mode", "r")
    access: Access = "replace" if "w" in mode else "change" if set(mode) & set("ax+") else "read"
    return [] if kwargs.get("opener") else [(0, "file", access)]


def _for_os_open(args: tuple, kwargs: dict) -> list[Parameter]:
    flags = args[1] if len(args) > 1 else kwargs.get("flags", 0)
    writes = flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)
    return [(0, "path", "replace" if flags & os.O_TRUNC else "change" if writes else "read")]


def _always(*parameters: Parameter) -> Callable[[tuple, dict], list[Parameter]]:
    return lambda args, kwargs: list(parameters)


def install(view: View, project: str) -> None:
    wrappers = [_Redirected(view, builtins.open, _for_open), _Redirected(view, os.open, _for_os_open)]
    wrappers += [_Redirected(view, getattr(os, name), _always(*on)) for name, on in _OS.items() if hasattr(os, name)]
    changes = _always((0, "path", "change"))
    setters = {
        name: _RedirectedSetter(view, getattr(os, name), changes) for name in _ATTRIBUTE_SETTERS if name in dir(os)
    }
    wrappers += [*setters.values(), _Redirected(view, shutil.rmtree, changes)]
    wrappers.append(_RedirectedScan(view, os.scandir, _always((0, "path", "read"))))
    _replace_everywhere(wrappers)
    _replace_defaults(tempfile, wrappers)
    vars(os).update(fchmod=setters["chmod"], fchown=setters["chown"])
    vars(io).update(FileIO=_redirected_file_class(view))
    for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        abilities.update([wrapper for wrapper in wrappers if wrapper.function in abilities])
    for name, functions in _LIBRARIES.items():
        after_import(name, functools.partial(_redirect_library, view, functions))
    sys.path_hooks.insert(0, functools.partial(_finder_in_copy, view, project))


def _redirect_library(view: View, functions: dict[str, Parameter], module: Any) -> None:
    found = [(getattr(module, name), parameter) for name, parameter in functions.items() if hasattr(module, name)]
    kind = _RedirectedDatabase if module.__name__.startswith("sqlite3") else _Redirected
    _replace_everywhere([kind(view, function, _always(parameter)) for function, parameter in found])


def _replace_everywhere(wrappers: list[_Redirected]) -> None:
    """Modules hold these under names of their own, as `tarfile.bltn_open`."""
    by_identity = {id(wrapper.function): wrapper for wrapper in wrappers}
    for name, module in list(sys.modules.items()):
        if name not in _IMPLEMENTATIONS:
            members = getattr(module, "__dict__", {})
            for key, value in list(members.items()):
                if id(value) in by_identity and isinstance(members, dict):
                    members[key] = by_identity[id(value)]


def _replace_defaults(module: Any, wrappers: list[_Redirected]) -> None:
    """Methods that may run as Python shuts down hold them as default arguments."""
    by_identity = {id(wrapper.function): wrapper for wrapper in wrappers}
    for cls in (value for value in vars(module).values() if isinstance(value, type)):
        for method in vars(cls).values():
            if defaults := getattr(method, "__defaults__", None):
                method.__defaults__ = tuple(by_identity.get(id(value), value) for value in defaults)


def _finder_in_copy(view: View, project: str, entry: str) -> Any:
    """`sys.path.append("/the/project")` has to find the converted files."""
    # The copy itself lies in the project if the temporary folder does.
    if os.path.join(entry, "").startswith(os.path.join(project, "")) and not entry.startswith(view.root):
        for hook in sys.path_hooks if (moved := view.path(entry, "read")).startswith(view.root) else ():
            with contextlib.suppress(ImportError):
                return hook(moved)
    raise ImportError
