"""What a trial tries, and what came of it."""

import dataclasses
import math
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ...recipe import Recipe
from ..measurement import Measurement
from .effects import as_it_ran, idle_words, stock_parts

Status = Literal["ok", "diverged", "out-of-memory", "crashed", "timed-out", "pruned"]


@dataclass(frozen=True)
class Batching:
    """Other values for the script's own batch settings."""

    arguments: tuple[str, ...] = ()
    constants: tuple[tuple[str, int], ...] = ()  # by their keys
    factor: int = 1  # by which the effective batch grows

    def words(self) -> list[str]:
        return [*self.arguments, *(f"{key.split(':')[-2]}={value}" for key, value in self.constants)]


@dataclass(frozen=True)
class Candidate:
    recipe: Recipe | None  # None: the untouched original
    batching: Batching = Batching()
    is_stock: bool = False  # PyTorch's own recipe, written without autohalf's runtime

    def summary(self) -> str:
        if self.is_stock:
            return "stock recipe"
        return " ".join([self.recipe.summary() if self.recipe else "original", *self.batching.words()])

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Candidate":
        recipe, given = stored["recipe"], stored["batching"]
        batching = Batching(tuple(given["arguments"]), tuple(map(tuple, given["constants"])), given["factor"])
        return cls(recipe and Recipe.from_dict(recipe), batching, stored.get("is_stock", False))


@dataclass(eq=False)  # two runs with equal figures are still two trials
class Trial:
    candidate: Candidate
    arguments: tuple[str, ...]
    status: Status
    reason: str = ""
    measurement: Measurement = field(default_factory=Measurement)
    log: Path | None = None
    timings_ms: list[float] = field(default_factory=list)  # of all its runs
    retimed_ms: list[float] = field(default_factory=list)  # the last of those, which alternated with the original's
    startup_s: float = 0.0  # with cold caches, as the user's own run will have them
    values: dict[str, Any] = field(default_factory=dict)  # its point in the search space
    faults: list[dict[str, Any]] = field(default_factory=list)  # that a diagnosis of it found
    diff_lines: int = 0
    number: int = 0  # in the ledger
    idle: dict[str, Any] = field(default_factory=dict)  # the settings that did not apply, and what they ran as
    seconds: float = 0.0  # that its run took
    asked: Recipe | None = None  # of a finalist whose idle settings were then taken out of its candidate

    def summary(self) -> str:
        """What really ran."""
        if (asked := self.asked or self.candidate.recipe) is None:
            return self.candidate.summary()
        if self.candidate.is_stock:
            return f"stock recipe: {stock_parts(asked, self.measurement)}"
        ran = dataclasses.replace(self.candidate, recipe=as_it_ran(asked, self.idle)).summary()
        return f"{ran} [not applied: {', '.join(idle_words(asked, self.idle))}]" if self.idle else ran

    @property
    def step_ms(self) -> float | None:
        """The fastest of many trials is partly the luckiest, so later runs replace the first."""
        return statistics.fmean(self.retimed_ms or self.timings_ms) if self.timings_ms else None

    @property
    def samples_per_second(self) -> float | None:
        samples = self.measurement.samples_per_step
        return 1000 * samples / self.step_ms if samples and self.step_ms else None

    @property
    def time_split(self) -> dict[str, float] | None:
        """Of a step, in milliseconds. Waiting and the host's work count only while the GPU is idle."""
        measured = self.measurement
        if not self.step_ms or not measured.step_ms or (measured.on_cuda and measured.gpu_ms is None):
            return None
        gpu = min(self.step_ms, measured.gpu_ms or 0.0)
        data = min(measured.data_share * self.step_ms, self.step_ms - gpu)
        return {"data": data, "host": self.step_ms - gpu - data, "gpu": gpu}

    @property
    def audit_findings(self) -> list[dict[str, Any]]:
        return self.measurement.runtime.get("audit", [])

    def cost_ms(self, run_steps: int | None) -> float:
        """Of the original's samples of one step, with their share of the start-up if the run's length is known."""
        share = 1000 * self.startup_s / run_steps if run_steps else 0.0
        return (self.step_ms or math.inf) / self.candidate.batching.factor + share

    def as_dict(self) -> dict[str, Any]:
        return {
            "recipe": self.candidate.recipe and self.candidate.recipe.as_dict(),
            "args": list(self.arguments),
            "constants": dict(self.candidate.batching.constants),
            "batch_factor": self.candidate.batching.factor,
            "summary": self.summary(),
            "stock": self.candidate.is_stock,
            "not_applied": self.idle,
            "status": self.status,
            "reason": self.reason,
            "step_ms": self.step_ms,
            "timings_ms": self.timings_ms,
            "time_split": self.time_split,
            "startup_s": self.startup_s,
            "samples_per_second": self.samples_per_second,
            "peak_memory": self.measurement.peak_memory,
            "rank_memory": self.measurement.rank_memory,
            "losses": [total if math.isfinite(total := sum(step)) else None for step in self.measurement.losses],
            "faults": self.faults,
            "runtime_notes": self.measurement.runtime.get("notes", []),
            "refusals": self.measurement.runtime.get("refusals", []),
            "audit": self.audit_findings,
        }

    def stored(self) -> dict[str, Any]:
        return dataclasses.asdict(dataclasses.replace(self, log=None, asked=None))

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Trial":
        rebuilt: dict[str, Any] = {
            "candidate": Candidate.from_stored(stored["candidate"]),
            "arguments": tuple(stored["arguments"]),
            "measurement": Measurement(**stored["measurement"]),
        }
        return cls(**stored | rebuilt)
