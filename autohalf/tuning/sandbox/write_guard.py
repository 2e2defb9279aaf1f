"""Refuses the writes outside a trial's copy that Python can see and that were not redirected."""

import errno
import fcntl
import os
import sys
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# Audit events, with the positions of the paths whose directory entries they change.
_ENTRY_EVENTS = {"os.remove": (0,), "os.rmdir": (0,), "os.rename": (0, 1), "os.symlink": (1,), "os.link": (0, 1)}
_CONTENT_EVENTS = ("os.truncate", "os.chmod", "os.chown", "os.utime", "os.setxattr", "os.removexattr", "shutil.rmtree")

_writable: list[str] = []


def refuse_writes_outside(folders: list[str]) -> None:
    _writable.extend(os.path.join(os.path.realpath(folder), "") for folder in folders)
    sys.addaudithook(_audit)


def path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).partition(b"\0")[0])
    return os.readlink(f"/proc/self/fd/{descriptor}")


def database_in(uri: str) -> tuple[str, str, bool]:
    """The file that an SQLite `file:` URI names, its options, and whether they allow writing to it."""
    parts = urlsplit(uri)
    is_written = parse_qs(parts.query).get("mode", [""])[-1] not in ("ro", "memory")
    return unquote(parts.path, errors="surrogateescape"), parts.query, is_written


def _check(path: Any, *, follow: bool = True) -> None:
    if not isinstance(path, str | bytes | os.PathLike):
        return
    folder, name = os.path.split(os.path.abspath(os.fsdecode(path)))
    real = os.path.realpath(os.fsdecode(path)) if follow else os.path.join(os.path.realpath(folder), name)
    if not os.path.join(real, "").startswith(tuple(_writable)):
        raise PermissionError(errno.EACCES, "autohalf keeps trials from changing files outside their copy", real)


def _audit(event: str, args: tuple) -> None:
    if event == "open" and args[2] & _WRITING:
        if isinstance(args[0], int) or not os.path.isdir(args[0]):  # tempfile names the folder, and opens a file in it
            _check(args[0])
    elif event in _CONTENT_EVENTS:
        _check(args[0])
    elif event == "sqlite3.connect":
        name = os.fsdecode(args[0])
        file, _, is_written = database_in(name) if name.startswith("file:") else (name, "", True)
        if is_written:
            _check(file)
    elif event == "os.mkdir" and not os.path.exists(args[0]):
        _check(args[0], follow=False)
    for position in _ENTRY_EVENTS.get(event, ()):
        _check(args[position], follow=False)
