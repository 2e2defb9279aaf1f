"""Where a run that started beside others waits until they are paused. Both sides signal with files in its folder."""

import dataclasses
import json
import os
import time
from pathlib import Path
from typing import Any

from ..measurement import Plan

STEPS_BEFORE = 8  # in these, a script whose shapes repeat is compiled, captured and audited
POLL_S = 0.01
# Of the plan. They depend on the trials before, and are first needed after the gate.
LATE_FIELDS = ("give_up_above_ms", "profile", "profile_below_ms", "compiled_code")

Span = tuple[float, float]  # by time.perf_counter, which on Linux is one clock for all processes


class Gate:
    def __init__(self, folder: str | Path) -> None:
        self._reached, self._opened, self._left = (Path(folder, f"gate.{n}") for n in ("reached", "opened", "left"))

    @property
    def is_reached(self) -> bool:
        return self._reached.exists()

    @property
    def is_left(self) -> bool:
        return self._left.exists()

    def open(self, late: dict[str, Any], pauses: list[Span]) -> None:
        (staged := self._opened.with_suffix(".tmp")).write_text(json.dumps([late, pauses]))
        os.replace(staged, self._opened)

    def wait(self, plan: Plan, since: float) -> tuple[Plan, float]:
        """The whole plan, and the seconds that the run has lost by being paused and by waiting."""
        arrived = time.perf_counter()
        self._reached.touch()
        while not self._opened.exists():
            time.sleep(POLL_S)
        late, pauses = json.loads(self._opened.read_text())
        lost_s = time.perf_counter() - arrived + overlap(pauses, (since, arrived))
        return dataclasses.replace(plan, **late), lost_s

    def leave(self) -> None:
        """The others may go on."""
        self._left.touch()

    def working_s(self, started: float, pauses: list[Span]) -> float:
        """How long the run has really had so far, on its way to the gate."""
        now = time.perf_counter()
        until = now - max(0.0, time.time() - self._reached.stat().st_mtime) if self.is_reached else now
        return until - started - overlap(pauses, (started, until))


def overlap(spans: list[Span], within: Span) -> float:
    return sum(max(0.0, min(end, within[1]) - max(start, within[0])) for start, end in spans)
