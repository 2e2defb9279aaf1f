"""The tuner's side of a job: starting its supervisor, and bounding time and output."""

import dataclasses
import json
import os
import subprocess
import tempfile
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ...common.errors import CommandError
from .job import NO_SPACE, SETUP_FAILED, Job, is_full, python_module
from .preloaded import Forked, Launcher

KEPT_OUTPUT = 64_000  # bytes, from the end


@dataclass(frozen=True)
class Outcome:
    status: int | None  # None: it met the time limit
    output: str


def lack_of_space() -> str:
    return (
        f"the temporary folder {tempfile.gettempdir()}, which holds what a trial writes, ran out of space. "
        "Set TMPDIR to a folder with more room"
    )


def new_scratch() -> str:
    if is_full(tempfile.gettempdir()):
        raise CommandError(lack_of_space())
    return os.path.realpath(tempfile.mkdtemp(prefix="autohalf-"))


def run_job(job: Job, environment: Mapping[str, str], timeout: float, *, warm: bool = False) -> Outcome:
    """A `warm` job is the probe, in a fork of a process that has imported torch."""
    description = Path(job.scratch, "job.json")
    description.write_text(json.dumps(dataclasses.asdict(job)))
    (lifeline, held), (output, written) = os.pipe(), os.pipe()
    process: Forked | subprocess.Popen
    try:
        if warm:
            process = Launcher.idle(environment).start(description, lifeline, written)
        else:
            command = [*python_module("autohalf.tuning.sandbox.supervisor"), str(description)]
            # In a session of its own: Ctrl-C is for the tuner alone, which then ends the job in order.
            process = subprocess.Popen(
                command, stdin=lifeline, stdout=written, stderr=written, env=environment, start_new_session=True
            )
    finally:
        os.close(lifeline)
        os.close(written)
    tail = bytearray()
    reader = threading.Thread(target=_keep_tail, args=(output, tail), daemon=True)
    reader.start()
    try:
        status = process.wait(timeout)
    except subprocess.TimeoutExpired:
        status = None
    finally:
        os.close(held)
        process.wait()
    reader.join(5)
    text = tail.decode(errors="replace")
    if status == SETUP_FAILED and NO_SPACE in text:
        raise CommandError(lack_of_space())
    return Outcome(status, text)


def _keep_tail(stream: int, tail: bytearray) -> None:
    while chunk := os.read(stream, 1 << 16):
        tail += chunk
        del tail[:-KEPT_OUTPUT]
    os.close(stream)
