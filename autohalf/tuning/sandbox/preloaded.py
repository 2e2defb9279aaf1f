"""A process that imports torch once and forks a supervisor for each job, which saves every trial some seconds."""

import atexit
import contextlib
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


class Launcher:
    """Runs one job at a time, and ends with the tuner."""

    _idle: list["Launcher"] = []
    _lock = threading.Lock()

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.environment = dict(environment)
        self.channel, theirs = socket.socketpair()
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
    def idle(cls, environment: Mapping[str, str]) -> "Launcher":
        with cls._lock:
            while cls._idle:
                if (found := cls._idle.pop()).environment == environment and found.process.poll() is None:
                    return found
                found.close()
        return cls(environment)

    def start(self, description: Path, lifeline: int, output: int) -> "Forked":
        with contextlib.suppress(OSError):  # waiting will show that it has died
            socket.send_fds(self.channel, [os.fsencode(description)], [lifeline, output])
        return Forked(self)

    def release(self) -> None:
        with self._lock:
            self._idle.append(self)

    def close(self) -> None:
        self.channel.close()
        self.process.kill()
        self.process.wait()


class Forked:
    """A running supervisor, with the `wait` of a `Popen`."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher, self._status = launcher, -1

    def wait(self, timeout: float | None = None) -> int:
        if self._status < 0:
            if not select.select([self._launcher.channel], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired("trial", timeout or 0)
            self._status = LAUNCHER_DIED
            with contextlib.suppress(OSError, IndexError):
                self._status = self._launcher.channel.recv(1)[0]
                self._launcher.release()
        return self._status


def _serve(channel: socket.socket) -> NoReturn:
    linux.signal_when_orphaned(signal.SIGKILL)  # nothing listens to the channel during the import
    import torch

    torch.compiler.disable(lambda: None)  # imports the compiler's front end, as every optimizer does
    from ..probe import script

    linux.signal_when_orphaned(0)
    while (request := socket.recv_fds(channel, 1 << 16, 2))[0]:
        description, (lifeline, output) = request[:2]
        if (child := os.fork()) == 0:
            channel.close()
            for source, target in ((lifeline, 0), (output, 1), (output, 2)):
                os.dup2(source, target)
        os.close(lifeline)
        os.close(output)
        if child == 0:
            os._exit(supervisor.supervise(os.fsdecode(description), script.run_forked))
        status = supervisor.exit_status(os.waitpid(child, 0)[1])
        with contextlib.suppress(OSError):
            channel.send(bytes([status]))
    os._exit(0)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
