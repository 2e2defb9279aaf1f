"""Landlock lets a file's mode, owner, times and extended attributes be changed. A seccomp filter closes that gap.

It hands those system calls to the supervisor, which lets them run inside the writable folders. Elsewhere they do
nothing and succeed.
"""

import contextlib
import fcntl
import os
import platform
import select
import struct
from collections.abc import Iterable
from typing import NamedTuple

from . import linux

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW = -100, 0x100
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_LOAD, _JUMP_IF_EQUAL, _RETURN, _ALLOW, _NOTIFY = 0x20, 0x15, 0x06, 0x7FFF0000, 0x7FC00000
_LONGEST_PATH = 4096


class _Call(NamedTuple):
    """The positions of a system call's arguments."""

    descriptor: int | None = None
    path: int | None = None
    flags: int | None = None
    follows: bool = True


_BY_PATH, _BY_LINK, _BY_DESCRIPTOR, _AT = _Call(path=0), _Call(path=0, follows=False), _Call(0), _Call(0, 1)
_NEWER = {452: _Call(0, 1, 3), 463: _Call(0, 1, 2), 466: _Call(0, 1, 2)}  # fchmodat2, setxattrat, removexattrat
# By machine: its audit number, the number of seccomp, and the chmod, chown, utime, setxattr and removexattr families.
_MACHINES = {
    "x86_64": (0xC000003E, 317, {
        **dict.fromkeys((90, 92, 132, 235, 188, 197), _BY_PATH), **dict.fromkeys((94, 189, 198), _BY_LINK),
        **dict.fromkeys((91, 93, 190, 199), _BY_DESCRIPTOR), 261: _AT, 268: _AT, 260: _Call(0, 1, 4),
        280: _Call(0, 1, 3), **_NEWER,
    }),
    "aarch64": (0xC00000B7, 277, {
        5: _BY_PATH, 14: _BY_PATH, 6: _BY_LINK, 15: _BY_LINK, **dict.fromkeys((7, 16, 52, 55), _BY_DESCRIPTOR),
        53: _AT, 54: _Call(0, 1, 4), 88: _Call(0, 1, 3), **_NEWER,
    }),
}  # fmt: skip


def hand_over_calls() -> int | None:
    """For this process and all that it starts. Returns what `answer` reads, or None if the kernel offers none."""
    if platform.machine() not in _MACHINES:
        return None
    architecture, seccomp, calls = _MACHINES[platform.machine()]
    program = [(_LOAD, 0, 0, 4), (_JUMP_IF_EQUAL, 0, len(calls) + 1, architecture), (_LOAD, 0, 0, 0)]
    program += [(_JUMP_IF_EQUAL, len(calls) - index, 0, number) for index, number in enumerate(calls)]
    program += [(_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _NOTIFY)]
    try:
        return linux.listen_to_filter(seccomp, b"".join(struct.pack("HBBI", *step) for step in program))
    except OSError:  # some containers listen already, and only one may
        return None


def answer(listener: int, writable: Iterable[str]) -> None:
    """One waiting call."""
    (waiting := select.poll()).register(listener, select.POLLIN)
    if not any(events & select.POLLIN for _, events in waiting.poll(0)):
        return  # the job has ended, and older kernels would wait for its next call
    with contextlib.suppress(FileNotFoundError, InterruptedError):  # its process was killed, or took a signal
        fcntl.ioctl(listener, _RECEIVE, request := bytearray(80))
        key, process, _, number, _, _, *arguments = struct.unpack("QIIiIQ6Q", request)
        try:
            path = _target(f"/proc/{process}", _MACHINES[platform.machine()][2][number], arguments)
            runs = not os.path.lexists(path) or f"{path}/".startswith(tuple(f"{folder}/" for folder in writable))
        except (OSError, ValueError):
            runs = False
        fcntl.ioctl(listener, _SEND, struct.pack("QqiI", key, 0, 0, _CONTINUE if runs else 0))


def _target(process: str, call: _Call, arguments: list[int]) -> str:
    descriptor = _AT_FDCWD if call.descriptor is None else (arguments[call.descriptor] + 2**31) % 2**32 - 2**31
    start, name = f"{process}/cwd" if descriptor == _AT_FDCWD else f"{process}/fd/{descriptor}", ""
    if call.path is not None and arguments[call.path]:
        with open(f"{process}/mem", "rb", buffering=0) as memory:
            name = os.fsdecode(os.pread(memory.fileno(), _LONGEST_PATH, arguments[call.path]).partition(b"\0")[0])
    for own in ("/proc/self/", "/proc/thread-self/", "/dev/"):
        name = f"{process}/{name.removeprefix(own)}" if name.startswith((f"{own}fd/", f"{own}cwd")) else name
    follows = call.follows and not (call.flags is not None and arguments[call.flags] & _AT_SYMLINK_NOFOLLOW)
    folder, last = os.path.split(path := os.path.join(start, name))
    return (
        os.path.realpath(path) if follows or last in ("", ".", "..") else os.path.join(os.path.realpath(folder), last)
    )
