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
import sys
import time
from pathlib import Path
from typing import NoReturn

from . import linux, overlay, shadow
from .job import DEVICES, SETUP_FAILED, Job


def main() -> int:
    job = Job(**json.loads(Path(sys.argv[1]).read_text()))
    if sys.platform == "linux":
        linux.adopt_orphans()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    if (child := os.fork()) == 0:
        _become_job(job)
    try:
        while not select.select([sys.stdin], [], [], 0.02)[0]:
            finished, status = os.waitpid(child, os.WNOHANG)
            if finished:
                code = os.waitstatus_to_exitcode(status)
                return code if code >= 0 else 128 - code
        return 1
    finally:
        _kill_descendants(child)
        remove_tree(Path(job.scratch))


def _become_job(job: Job) -> NoReturn:
    try:
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        _protect(job)
        os.execv(job.command[0], job.command + job.arguments)
    except BaseException as error:
        print(error, file=sys.stderr, flush=True)
    os._exit(SETUP_FAILED)


def _protect(job: Job) -> None:
    scratch, project = Path(job.scratch), Path(job.project)
    root = Path("/") if job.protection == "overlay" else scratch / "copy"
    converted = {Path(path): Path(holder).read_bytes() for path, holder in job.replacements.items()}
    if job.protection == "overlay":
        overlay.enter(project, scratch, map(Path, job.kept))
    else:
        shadow.build(root, project, Path(job.folder), [Path(path) for path in job.sources])
        (scratch / "tmp").mkdir()
        os.environ["TMPDIR"] = str(scratch / "tmp")
        _import_from_copy(root, project)
        job.arguments[:] = [_moved_into_copy(argument, root, project) for argument in job.arguments]
    if job.protection == "copy":
        linux.deny_writes_outside([job.scratch, *job.kept, *DEVICES])
    for path, data in converted.items():
        _replace_source(shadow.inside(root, path), data)
    # Also under an overlay: an inherited working directory still points at the real files.
    os.chdir(folder := shadow.inside(root, Path(job.folder)))
    os.environ["PWD"] = str(folder)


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
    with contextlib.suppress(OSError):
        os.killpg(child, signal.SIGKILL)
    while True:
        # Killing a child hands its own children to this process, so the loop reaches every generation.
        for pid in _children():
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        try:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                time.sleep(0.01)
        except ChildProcessError:
            return


def _children() -> list[int]:
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            if int((entry / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(entry.name))
    return found


def remove_tree(top: Path) -> None:
    """An overlay leaves a folder that not even its owner may enter."""
    for folder, children, _ in os.walk(top):
        for child in children:
            if not os.path.islink(path := os.path.join(folder, child)):
                with contextlib.suppress(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(top, ignore_errors=True)


if __name__ == "__main__":
    sys.exit(main())
