"""Which files a script reads as it starts: its inputs, and its downloads, which later trials need not fetch again."""

import contextlib
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from ..measurement import Measurement, Plan
from ..sandbox.shadow import View
from .traits import fixed_names

MOST_INPUTS, MOST_READS = 200, 20_000
_FETCHES = re.compile(r"\b(wget|curl|gdown|aria2c|git\b.*\bclone|aws|gsutil|kaggle|rsync|scp)\b")


class FileSurvey:
    def __init__(self, plan: Plan, found: Measurement, view: View | None) -> None:
        self._plan, self._found, self._view = plan, found, view
        self._reads: dict[str, None] = {}
        self._connects, self._is_open = False, True
        time.sleep(0.02)  # files are stamped by a coarse clock
        self._started = time.time() - 0.01
        sys.addaudithook(self._audit)

    def _audit(self, event: str, args: tuple) -> None:
        if not self._is_open:
            return
        if event == "open" and isinstance(args[0], str | os.PathLike) and len(self._reads) < MOST_READS:
            self._found.needs_the_machine |= fixed_names.is_shared_memory(os.fsdecode(args[0]))
            if not args[2] & (os.O_WRONLY | os.O_RDWR) and not (path := os.fsdecode(args[0])).endswith((".py", ".pyc")):
                self._reads[os.path.abspath(path)] = None
        elif event == "socket.connect":
            self._connects |= isinstance(args[1], tuple)
        elif event in ("subprocess.Popen", "os.system"):
            self._connects |= bool(_FETCHES.search(str(args[:2])))

    def finish(self) -> None:
        self._is_open = False
        self._found.needs_the_machine |= fixed_names.are_held()
        files = [Path(path) for path in self._reads if os.path.isfile(path) and not self._is_exempt(path)]
        new = {path for path in files if self._is_new(path)}
        old = (self._outside(path) for path in files if path not in new)
        self._found.inputs = [path for path in old if Path(path).is_relative_to(self._plan.project)][:MOST_INPUTS]
        # A download is new and was read back. Logs and output folders are not, and every trial makes its own.
        kept: list[Path] = []
        for path in sorted(set(self._with_companions(new))) if self._connects else ():
            if not (kept and path.is_relative_to(kept[-1])):
                kept.append(path)
        for number, path in enumerate(kept):
            os.makedirs(self._plan.survey or "", exist_ok=True)
            copy = os.path.join(self._plan.survey or "", str(number))
            with contextlib.suppress(OSError):
                (shutil.copytree if path.is_dir() else shutil.copy2)(path, copy)
                self._found.downloads[self._outside(path)] = copy

    def _with_companions(self, read_back: set[Path]) -> Iterator[Path]:
        """An archive comes with what was unpacked beside it, unless that place is shared with the script's outputs."""
        for folder in {path.parent for path in read_back}:
            if not Path(self._plan.project).is_relative_to(self._outside(folder)):
                yield from (path for path in folder.iterdir() if self._is_new(path))
        yield from read_back

    def _is_new(self, path: Path) -> bool:
        if path.is_dir() and not path.is_symlink():
            return all(map(self._is_new, path.iterdir()))
        return path.lstat().st_ctime >= self._started

    def _is_exempt(self, path: str) -> bool:
        outside = Path(self._outside(Path(path)))
        return outside.parts[1] in ("dev", "proc", "sys") or any(map(outside.is_relative_to, self._plan.writable))

    def _outside(self, path: Path) -> str:
        return self._view.outside(str(path)) if self._view else str(path)
