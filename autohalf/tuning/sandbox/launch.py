"""The tuner's side of a job: starting its supervisor, pausing it, and bounding time and output."""

import contextlib
import dataclasses
import json
import os
import socket
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...common.errors import CommandError
from .job import NO_SPACE, PAUSE, RESUME, SETUP_FAILED, Job, is_full, python_module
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


class RunningJob:
    """A `warm` job is the probe, in a fork of a process that has imported torch."""

    def __init__(self, job: Job, environment: Mapping[str, str], *, warm: bool = False) -> None:
        description = Path(job.scratch, "job.json")
        description.write_text(json.dumps(dataclasses.asdict(job)))
        (lifeline, self._held), (output, written) = socket.socketpair(), os.pipe()
        self._process: Forked | subprocess.Popen
        try:
            if warm:
                self._process = Launcher.of(environment).start(description, lifeline.fileno(), written)
            else:
                command = [*python_module("autohalf.tuning.sandbox.supervisor"), str(description)]
                # In a session of its own: Ctrl-C is for the tuner alone, which then ends the job in order.
                self._process = subprocess.Popen(
                    command,
                    stdin=lifeline.fileno(),
                    stdout=written,
                    stderr=written,
                    env=environment,
                    start_new_session=True,
                )
        finally:
            lifeline.close()
            os.close(written)
        self._tail = bytearray()
        self._status: int | None = None
        self._reader = threading.Thread(target=_keep_tail, args=(output, self._tail), daemon=True)
        self._reader.start()

    def has_ended(self, within_s: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._status = self._process.wait(within_s)
        return self._status is not None

    def end(self) -> Outcome:
        """Kills what still runs."""
        self._held.close()
        self._process.wait()
        self._reader.join(5)
        return Outcome(self._status, self._tail.decode(errors="replace"))

    def finish(self, timeout: float) -> Outcome:
        try:
            self.has_ended(timeout)
        finally:
            outcome = self.end()
        if outcome.status == SETUP_FAILED and NO_SPACE in outcome.output:
            raise CommandError(lack_of_space())
        return outcome

    @staticmethod
    @contextlib.contextmanager
    def paused(jobs: Sequence["RunningJob"]) -> Iterator[None]:
        """None of their processes runs meanwhile. For Linux."""
        RunningJob._order(jobs, PAUSE)
        try:
            yield
        finally:
            RunningJob._order(jobs, RESUME)

    @staticmethod
    def _order(jobs: Sequence["RunningJob"], order: bytes) -> None:
        for job in jobs:
            with contextlib.suppress(OSError):  # it has ended
                job._held.send(order)
        for job in jobs:
            with contextlib.suppress(OSError):
                job._held.recv(1)


def run_job(job: Job, environment: Mapping[str, str], timeout: float) -> Outcome:
    return RunningJob(job, environment).finish(timeout)


def _keep_tail(stream: int, tail: bytearray) -> None:
    while chunk := os.read(stream, 1 << 16):
        tail += chunk
        del tail[:-KEPT_OUTPUT]
    os.close(stream)
