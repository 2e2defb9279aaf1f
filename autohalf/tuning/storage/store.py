"""A study's folder: what identifies it, who holds it, and the trials that it has finished."""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from ...common import state_folder
from ..candidates.trials import Trial
from ..sandbox.supervisor import remove_tree

FORMAT_VERSION = 3
RESUMABLE_FORMATS = (2, 3)  # the fields that 3 adds to a trial have defaults, which stand for "not recorded"


def write_json(path: Path, value: Any) -> None:
    """Whole or not at all."""
    with (staged := path.with_suffix(".tmp")).open("w") as file:
        json.dump(value, file, indent=1)
        file.flush()
        os.fsync(file.fileno())
    os.replace(staged, path)


def read_json(path: Path) -> dict[str, Any] | None:
    """None where a crash has left it torn."""
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return found if isinstance(found, dict) else None


def _hold(folder: Path) -> IO[str] | None:
    """The lock ends with the process, however that ends."""
    try:
        file = (folder / "lock").open("a")
    except OSError:
        return None
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    except OSError:
        pass  # a file system without locks
    return file


@contextlib.contextmanager
def _waiting_for(name: str) -> Iterator[None]:
    with (state_folder.ensure() / f"{name}.lock").open("a") as file:
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def taking_turns(card: str | None) -> contextlib.AbstractContextManager:
    """Two tunes in one folder would otherwise time each other."""
    place = f"{os.uname().nodename} {card or os.environ.get('CUDA_VISIBLE_DEVICES')}"
    return _waiting_for(f"turn-{hashlib.sha256(place.encode()).hexdigest()[:8]}")


class Store(contextlib.AbstractContextManager):
    """Starts as a new study, and may then take up an earlier one."""

    def __init__(self) -> None:
        with _waiting_for("folders"):
            self.folder, self.cache = state_folder.new_entry("studies"), state_folder.new_entry("caches")
            self._locks = [_hold(self.folder), _hold(self.cache)]
            for left in set(self.cache.parent.iterdir()) - {self.cache}:  # by a tuner that was killed
                if lock := _hold(left):
                    remove_tree(left)
                    lock.close()

    def __exit__(self, *error: object) -> None:
        remove_tree(self.cache)
        for lock in filter(None, self._locks):
            lock.close()

    def earlier(self, identity: dict[str, Any]) -> Iterator[tuple[Path, Trial]]:
        """The studies of the same thing, newest first, each with its run of the original."""
        for folder in sorted(self.folder.parent.iterdir(), reverse=True):
            stated = read_json(folder / "identity.json") or {}
            if stated.get("format") in RESUMABLE_FORMATS and stated.get("identity") == identity:
                with contextlib.suppress(KeyError, TypeError, ValueError):
                    yield folder, Trial.from_stored(stated["original"])

    def take_up(self, folder: Path) -> bool:
        """False if another tune is working on it."""
        if (lock := _hold(folder)) is None:
            return False
        self._locks.append(lock)
        for run in (path for path in self.folder.iterdir() if path.is_dir()):
            shutil.rmtree(folder / run.name, ignore_errors=True)
            run.rename(folder / run.name)
        shutil.rmtree(self.folder)
        self.folder = folder
        return True

    def begin(self, identity: dict[str, Any], original: Trial) -> None:
        stated = {"format": FORMAT_VERSION, "identity": identity, "original": original.stored()}
        write_json(self.folder / "identity.json", stated)

    def keep(self, number: int, trial: Trial) -> None:
        (self.folder / str(number)).mkdir(exist_ok=True)
        write_json(self.folder / str(number) / "trial.json", trial.stored())

    def kept(self) -> dict[int, Trial]:
        found = {}
        for number in sorted(int(path.name) for path in self.folder.iterdir() if path.name.isdecimal()):
            with contextlib.suppress(KeyError, TypeError, ValueError):
                found[number] = Trial.from_stored(read_json(self.folder / str(number) / "trial.json") or {})
        return found
