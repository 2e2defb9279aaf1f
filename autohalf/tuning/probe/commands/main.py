"""A trial's first process: runs the launch command so that every Python process in it starts with our hook."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from autohalf import __version__

from ...measurement import Plan, note_job
from ...sandbox import linux
from . import FOUND, PLAN_VARIABLE, STARTUP

POLL_S, MOST_POLLS = 0.25, 8  # a process that has not checked in by then never will
_PYTHON = re.compile(r"python[\d.]*")


def main(plan_path: str, *command: str) -> int:
    plan = Plan.read(plan_path)
    note_job()
    _plant_hook(plan)
    path = os.pathsep.join(filter(None, [STARTUP, os.environ.get("PYTHONPATH")]))
    os.environ.update({"PYTHONPATH": path, PLAN_VARIABLE: plan_path, "AUTOHALF_TRIAL_VERSION": __version__})
    process = subprocess.Popen(command)
    if plan.started is None and (unwatched := _first_unwatched(process, Path(plan.folder, "processes"))):
        Path(plan.folder, FOUND).write_text(json.dumps({"unwatched": unwatched}))
        return 1
    status = process.wait()
    return status if status >= 0 else 128 - status


def _plant_hook(plan: Plan) -> None:
    """`PYTHONPATH=. python train.py` drops our folder from the path. These files go with the trial's other writes."""
    for folder in (Path(os.path.realpath(name)) for name in (".", "src")):
        if plan.copy:
            is_thrown_away = folder.is_relative_to(plan.copy)
        else:
            is_thrown_away = not any(map(folder.is_relative_to, plan.writable))
        if is_thrown_away and not os.path.lexists(folder / "sitecustomize.py"):
            with contextlib.suppress(OSError):
                shutil.copyfile(Path(STARTUP, "sitecustomize.py"), folder / "sitecustomize.py")


def _first_unwatched(process: subprocess.Popen, checked_in: Path) -> str | None:
    """The command line of a Python process that goes on running without the hook. It could train to its end."""
    polls: dict[int, int] = {}
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(POLL_S)
            return None
        for pid, words in _descendants(os.getpid()):
            if words and _PYTHON.fullmatch(os.path.basename(words[0])) and not (checked_in / str(pid)).exists():
                polls[pid] = polls.get(pid, 0) + 1
                if polls[pid] > MOST_POLLS:
                    return " ".join(words)


def _descendants(ancestor: int) -> Iterator[tuple[int, list[str]]]:
    """With their command lines. Only Linux has /proc."""
    for pid in linux.descendants(ancestor):
        with contextlib.suppress(OSError):
            yield pid, os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")[:-1]


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
