"""A process that imports torch once and forks a supervisor for each job, which saves every trial some seconds."""

import atexit
import contextlib
import gc
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from . import linux, supervisor
from .job import python_module

LAUNCHER_DIED = 98
POLL_S = 0.01


class Launcher:
    """Runs any number of jobs, and ends with the tuner."""

    running: list["Launcher"] = []
    _lock = threading.Lock()

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.environment = dict(environment)
        self.channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self.process = subprocess.Popen(
                [*python_module(__name__), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,
            )
        atexit.register(self.close)

    @classmethod
    def of(cls, environment: Mapping[str, str]) -> "Launcher":
        """A new one begins its import at once."""
        with cls._lock:
            for found in cls.running:
                if found.environment == environment and found.process.poll() is None:
                    return found
                found.close()
            cls.running[:] = [cls(environment)]
            return cls.running[0]

    def start(self, description: Path, lifeline: int, output: int) -> "Forked":
        return self._fork(description, [lifeline, output])

    def load_compiled_code(self, saved: Path) -> "Forked":
        """Into torch's own cache. This is no job: none of the user's code runs."""
        return self._fork(saved, [])

    def _fork(self, file: Path, streams: list[int]) -> "Forked":
        ours, theirs = socket.socketpair()
        with theirs, contextlib.suppress(OSError):  # waiting will show that it has died
            socket.send_fds(self.channel, [os.fsencode(file)], [theirs.fileno(), *streams])
        return Forked(ours)

    def close(self) -> None:
        self.channel.close()
        self.process.kill()
        self.process.wait()


class Forked:
    """A child of the launcher, with the `wait` of a `Popen`."""

    def __init__(self, answer: socket.socket) -> None:
        self._answer, self._status = answer, -1

    def wait(self, timeout: float | None = None) -> int:
        if self._status < 0:
            if not select.select([self._answer], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired("trial", timeout or 0)
            self._status = LAUNCHER_DIED
            with self._answer, contextlib.suppress(OSError, IndexError):
                self._status = self._answer.recv(1)[0]
        return self._status


def _serve(channel: socket.socket) -> NoReturn:
    linux.signal_when_orphaned(signal.SIGKILL)  # nothing listens to the channel during the import
    gc.disable()  # importing makes many objects and little garbage
    import torch

    torch.compiler.disable(lambda: None)  # imports the compiler's front end, as every optimizer does
    from ..probe import script

    gc.freeze()  # or a trial's first full collection would copy all the pages that hold these
    gc.enable()
    linux.signal_when_orphaned(0)
    answers: dict[int, int] = {}  # where each child's exit status goes
    while True:
        if select.select([channel], [], [], POLL_S if answers else None)[0]:
            file, descriptors = socket.recv_fds(channel, 1 << 16, 3)[:2]
            if not file:
                os._exit(0)
            answer, *streams = descriptors
            if (child := os.fork()) == 0:
                for descriptor in (channel.detach(), answer, *answers.values()):
                    os.close(descriptor)
                _become_child(os.fsdecode(file), streams, script.run_forked)
            answers[child] = answer
            for descriptor in streams:
                os.close(descriptor)
        while answers and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            with contextlib.suppress(OSError, KeyError), open(answers.pop(ended[0]), "wb", 0) as stream:
                stream.write(bytes([supervisor.exit_status(ended[1])]))


def _become_child(file: str, streams: list[int], start: supervisor.Start) -> NoReturn:
    import torch

    if not streams:
        os._exit(not torch.compiler.load_cache_artifacts(Path(file).read_bytes()))
    lifeline, output = streams
    for source, target in ((lifeline, 0), (output, 1), (output, 2)):
        os.dup2(source, target)
    os.close(lifeline)
    os.close(output)
    os._exit(supervisor.supervise(file, start))


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
