"""Runs one job under its protection, then kills whatever it started and deletes whatever it wrote.

The job also ends when standard input closes, which covers every way in which the tuner can die.
"""

import contextlib
import json
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from . import attribute_guard, linux, macos, overlay, shadow
from .job import DEVICES, NO_SPACE, PAUSE, SETUP_FAILED, Job, copy_root, is_full
from .uploads import policy, processes

Start = Callable[[list[str]], NoReturn]  # becomes the given command


def _execute(command: list[str]) -> NoReturn:
    os.execv(command[0], command)


def supervise(description: str, start: Start = _execute) -> int:
    job = Job(**json.loads(Path(description).read_text()))
    if sys.platform == "linux":
        linux.adopt_orphans()
    ours, theirs = socket.socketpair()
    if (child := os.fork()) == 0:
        ours.close()
        _become_job(job, start, theirs)
    theirs.close()
    signal.signal(signal.SIGTERM, lambda *_: os.kill(child, signal.SIGKILL))
    try:
        return _wait(job, child, ours)
    finally:
        _kill_descendants(child)
        _print_notes(job)
        remove_tree(Path(job.scratch))


def _wait(job: Job, child: int, channel: socket.socket) -> int:
    """The job sends through the `channel` where its changes of attributes wait for an answer, if it has any."""
    watched = [0, channel.fileno()]
    while 0 not in (ready := select.select(watched, [], [], 0.02)[0]) or _follow_order():
        finished, status = os.waitpid(child, os.WNOHANG)
        if finished:
            return exit_status(status)
        if channel.fileno() in ready:
            watched[1:] = socket.recv_fds(channel, 1, 1)[1]
        elif ready and ready[-1] != 0:
            attribute_guard.answer(ready[-1], _writable(job))
    return 1


def _follow_order() -> bool:
    """Stops or continues all of the job's processes. False once the tuner has hung up."""
    with contextlib.suppress(OSError):
        if order := os.read(0, 1):
            reached: set[int] = set()
            while fresh := [pid for pid in linux.descendants(os.getpid()) if pid not in reached]:
                reached.update(fresh)
                for pid in fresh:
                    with contextlib.suppress(OSError):
                        os.kill(pid, signal.SIGSTOP if order == PAUSE else signal.SIGCONT)
                if order != PAUSE:
                    break
            return bool(os.write(0, order))
    return False


def _writable(job: Job) -> list[str]:
    return [job.scratch, *job.kept, *DEVICES]


def _uploads_folder(job: Job) -> str:
    return os.path.join(job.scratch, "uploads")


def _print_notes(job: Job) -> None:
    """Last, since only the end of the output is kept."""
    notes = [policy.NOTE_PREFIX + note for note in policy.read_notes(_uploads_folder(job))]
    with contextlib.suppress(OSError):  # the tuner may be gone
        if notes := notes + [NO_SPACE] * is_full(job.scratch):
            os.write(2, "\n".join(["", *notes, ""]).encode(errors="replace"))


def exit_status(waited: int) -> int:
    """As a shell gives it."""
    code = os.waitstatus_to_exitcode(waited)
    return code if code >= 0 else 128 - code


def _become_job(job: Job, start: Start, channel: socket.socket) -> NoReturn:
    try:
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.environ.update(job.variables)
        command = _protected(job)
        with channel:
            if job.protection == "copy" and sys.platform == "linux" and (listener := attribute_guard.hand_over_calls()):
                socket.send_fds(channel, [b"."], [listener])
                os.close(listener)
        if sys.platform == "linux":
            linux.signal_when_orphaned(signal.SIGKILL)
        start(command)
    except BaseException as error:
        print(error, file=sys.stderr, flush=True)
    os._exit(SETUP_FAILED)


def _protected(job: Job) -> list[str]:
    """Puts the protection and the converted files in place. Returns the command to run."""
    scratch, project, arguments = Path(job.scratch), Path(job.project), job.arguments
    root = Path("/") if job.protection == "overlay" else Path(copy_root(job.scratch))
    converted = {Path(path): Path(holder).read_bytes() for path, holder in job.replacements.items()}
    os.mkdir(uploads := _uploads_folder(job))
    if job.protection == "overlay":
        overlay.enter(project, scratch, map(Path, [*job.kept, uploads]))
    else:
        shadow.build(root, project, Path(job.folder), [Path(path) for path in job.sources], set(map(Path, job.kept)))
        (scratch / "tmp").mkdir()
        os.environ["TMPDIR"] = str(scratch / "tmp")
        _import_from_copy(root, project)
        arguments = [_moved_into_copy(argument, root, project) for argument in arguments]
    processes.prepare(uploads)
    command, writable = job.command + arguments, _writable(job)
    if job.protection == "copy" and sys.platform == "darwin":
        command = macos.confined(command, writable)
    elif job.protection == "copy":
        linux.deny_writes_outside(writable)
    for path, data in converted.items():
        _replace_source(shadow.inside(root, path), data)
    for wanted, fetched in job.downloads.items():
        link = wanted if job.protection == "overlay" else shadow.View(str(root), writable).path(wanted, "entry")
        with contextlib.suppress(OSError):  # then the script fetches it again
            os.makedirs(os.path.dirname(link), exist_ok=True)
            shadow.link(link, fetched)
    # Also under an overlay: an inherited working directory still points at the real files.
    os.chdir(folder := shadow.inside(root, Path(job.folder)))
    os.environ["PWD"] = str(folder)
    return command


def _moved_into_copy(argument: str, root: Path, project: Path) -> str:
    """`--out=/the/project/runs` has to name the copy's folder."""
    return re.sub(f"(^|=){re.escape(str(project))}(?=/|$)", lambda m: f"{m[1]}{shadow.inside(root, project)}", argument)


def _import_from_copy(root: Path, project: Path) -> None:
    listed = [Path(os.path.realpath(entry)) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    # An editable install of the project is on sys.path too, and would import the unconverted files.
    listed += [path for entry in sys.path[1:] if (path := Path(entry)) in (project, project / "src")]
    moved = [shadow.inside(root, path) if path.is_relative_to(project) else path for path in listed]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, moved))


def _replace_source(path: Path, data: bytes) -> None:
    modified = path.stat().st_mtime
    path.chmod(path.stat().st_mode | 0o200)
    path.write_bytes(data)
    os.utime(path, (modified + 2, modified + 2))  # cached bytecode is judged by size and whole seconds


def _kill_descendants(child: int) -> None:
    # Only Linux hands orphans to this process. Elsewhere, those in other sessions are found while their parents live.
    for pid in [-child, *([] if sys.platform == "linux" else descendants(child))]:
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)
    while True:
        # Killing a child hands its own children to this process, so the loop reaches those that it has just started.
        for pid in linux.descendants(os.getpid()):
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        try:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                time.sleep(0.01)
        except ChildProcessError:
            return


def descendants(ancestor: int) -> list[int]:
    listing = subprocess.run(["ps", "-A", "-o", "pid=", "-o", "ppid="], capture_output=True, text=True).stdout
    pairs, found = [tuple(map(int, line.split())) for line in listing.splitlines()], [ancestor]
    for parent in found:
        found += [pid for pid, its_parent in pairs if its_parent == parent and pid != parent]
    return found[1:]


def remove_tree(top: Path) -> None:
    """An overlay leaves a folder that not even its owner may enter."""
    for folder, children, _ in os.walk(top):
        for child in children:
            if not os.path.islink(path := os.path.join(folder, child)):
                with contextlib.suppress(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(top, ignore_errors=True)


if __name__ == "__main__":
    sys.exit(supervise(sys.argv[1]))
