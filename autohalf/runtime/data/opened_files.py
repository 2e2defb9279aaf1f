"""Workers read ahead, so a label file that the script rewrites in mid-epoch would reach it some batches late."""

import collections
import contextlib
import os
import sys

CHECKED_FILES = 8  # of each batch: those that it opened most often

Stamps = dict[str, tuple[int, int, int] | None]


class OpenedFiles:
    """For a worker process alone, since an audit hook cannot be removed."""

    def __init__(self) -> None:
        self._counts: collections.Counter[str] = collections.Counter()
        self._stamps: Stamps = {}
        sys.addaudithook(self._on_event)

    def _on_event(self, event: str, args: tuple) -> None:
        if event == "open" and isinstance(args[0], str | os.PathLike) and not args[2] & (os.O_WRONLY | os.O_RDWR):
            path = os.fsdecode(args[0])
            if not path.startswith(("/proc/", "/dev/", "/sys/")):
                self._counts[path] += 1
                if len(self._stamps) < CHECKED_FILES or self._counts[path] == 2:
                    self._stamps.setdefault(path, _stamp(path))

    def take(self) -> Stamps:
        """Those since the last call, as they were when they were opened."""
        found = sorted(self._stamps.items(), key=lambda entry: -self._counts[entry[0]])[:CHECKED_FILES]
        self._counts, self._stamps = collections.Counter(), {}
        return {path: stamp for path, stamp in found if stamp}


def first_changed(stamps: Stamps) -> str | None:
    return next((path for path, stamp in stamps.items() if _stamp(path) != stamp), None)


def _stamp(path: str) -> tuple[int, int, int] | None:
    with contextlib.suppress(OSError):
        status = os.stat(path)
        return status.st_ino, status.st_mtime_ns, status.st_size
    return None
