"""The few system calls that Python does not wrap, and the tree of processes."""

import collections
import contextlib
import ctypes
import os
import struct
from collections.abc import Iterable
from pathlib import Path

CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000
MS_RDONLY, MS_REMOUNT, MS_BIND, MS_REC, MS_PRIVATE = 1, 32, 4096, 16384, 1 << 18
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 1, 36, 38
_LANDLOCK_CREATE, _LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT = 444, 445, 446

_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int, what: str) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{what}: {os.strerror(ctypes.get_errno())}")
    return result


def _words(*values: int) -> list[ctypes.c_long]:
    return [ctypes.c_long(value) for value in values]


def unshare(flags: int) -> None:
    _checked(_libc.unshare(flags), "unshare")


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    paths = os.fsencode(source), os.fsencode(target)
    _checked(_libc.mount(*paths, kind.encode(), ctypes.c_ulong(flags), os.fsencode(options) or None), f"mount {target}")


def adopt_orphans() -> None:
    """Descendants that detach become this process's children instead of init's."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, *_words(1, 0, 0, 0))


def signal_when_orphaned(number: int) -> None:
    """0 takes it back."""
    _libc.prctl(_PR_SET_PDEATHSIG, *_words(number, 0, 0, 0))


def descendants(ancestor: int) -> list[int]:
    """Parents before their children. Without /proc, none are found."""
    children = collections.defaultdict(list)
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            children[int((entry / "stat").read_bytes().rpartition(b")")[2].split()[1])].append(int(entry.name))
    for pid in (found := children[ancestor]):
        found += children[pid]
    return found


def listen_to_filter(seccomp: int, program: bytes) -> int:
    """Installs a seccomp filter, given the number of that system call. Returns the descriptor of its notifications."""
    steps, set_filter, new_listener = ctypes.create_string_buffer(program), 1, 8
    described = struct.pack("HP", len(program) // 8, ctypes.addressof(steps))
    return _checked(_libc.syscall(*_words(seccomp, set_filter, new_listener), described), "seccomp")


def deny_writes_outside(folders: Iterable[str]) -> None:
    """Landlock: binds this process and all that it starts."""
    version = _checked(_libc.syscall(*_words(_LANDLOCK_CREATE, 0, 0, 1)), "Landlock")
    if version < 3:
        raise OSError("this kernel's Landlock cannot stop files from being truncated")
    # WRITE_FILE, then REMOVE_DIR to TRUNCATE: everything but executing, reading and ioctl.
    writes = 1 << 1 | (1 << 15) - (1 << 4)
    attribute = struct.pack("Q", writes)
    ruleset = _checked(_libc.syscall(*_words(_LANDLOCK_CREATE), attribute, *_words(len(attribute), 0)), "Landlock")
    for folder in folders:
        with contextlib.suppress(FileNotFoundError):
            handle = os.open(folder, os.O_PATH | os.O_DIRECTORY)
            rule = struct.pack("=Qi", writes, handle)
            _checked(_libc.syscall(*_words(_LANDLOCK_ADD_RULE, ruleset, 1), rule, *_words(0)), "Landlock")
            os.close(handle)
    _checked(_libc.prctl(_PR_SET_NO_NEW_PRIVS, *_words(1, 0, 0, 0)), "prctl")
    _checked(_libc.syscall(*_words(_LANDLOCK_RESTRICT, ruleset, 0)), "Landlock")
    os.close(ruleset)
