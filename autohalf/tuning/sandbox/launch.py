"""The tuner's side of a job: choosing a protection, starting the supervisor, and bounding time and output."""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from ...errors import CommandError
from .job import Job

KEPT_OUTPUT = 64_000  # bytes, from the end


@dataclass(frozen=True)
class Outcome:
    status: int | None  # None: it met the time limit
    output: str


def new_scratch() -> str:
    return os.path.realpath(tempfile.mkdtemp(prefix="autohalf-"))


def run_job(job: Job, environment: Mapping[str, str], timeout: float) -> Outcome:
    description = Path(job.scratch, "job.json")
    description.write_text(json.dumps(dataclasses.asdict(job)))
    process = subprocess.Popen(
        [*python_module("autohalf.tuning.sandbox.supervisor"), str(description)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment,
        start_new_session=True,  # Ctrl-C is for the tuner alone, which then ends the job in order
    )
    assert process.stdin and process.stdout
    tail = bytearray()
    reader = threading.Thread(target=_keep_tail, args=(process.stdout, tail), daemon=True)
    reader.start()
    try:
        status = process.wait(timeout)
    except subprocess.TimeoutExpired:
        status = None
    finally:
        process.stdin.close()
        process.wait()
    reader.join(5)
    return Outcome(status, tail.decode(errors="replace"))


def python_module(name: str) -> list[str]:
    """Like `python -m`, without searching the user's folder: it may hold a `random.py`."""
    start = f"import sys; sys.path[0] = sys.prefix; import runpy; runpy.run_module({name!r}, run_name='__main__')"
    return [sys.executable, "-c", start]


def _keep_tail(stream: IO[bytes], tail: bytearray) -> None:
    with stream:
        while chunk := os.read(stream.fileno(), 1 << 16):
            tail += chunk
            del tail[:-KEPT_OUTPUT]


def choose_protection(wanted: str, project: Path, allow_unprotected: bool) -> str:
    """The first that works here, found by running an empty job."""
    if os.name != "posix":
        raise CommandError("tune needs Linux or macOS; on Windows, run it in WSL")
    failures = []
    for protection in ("overlay", "copy") if wanted == "auto" else (wanted,):
        job = Job(protection, str(project), str(project), new_scratch(), [sys.executable, "-S", "-c", ""])
        outcome = run_job(job, os.environ, timeout=120)
        if outcome.status == 0:
            return protection
        failures.append(f"{protection}: {outcome.output.strip() or 'no answer'}")
    if wanted == "overlay":
        raise CommandError(f"this machine allows no overlay ({failures[0]}); try --protection copy")
    if not allow_unprotected:
        raise CommandError(
            f"the kernel cannot keep trials from your files here ({'; '.join(failures)}). Trials would run in a copy "
            "of the project, and Python's own writes outside it would be refused, but a subprocess or C code could "
            "change large files and files outside the project. To accept that, pass --allow-unprotected"
        )
    return "unenforced"
