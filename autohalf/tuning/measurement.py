"""What the tuner asks of a trial's process, and what that process answers."""

import contextlib
import dataclasses
import json
import os
import signal
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn


@dataclass(frozen=True)
class Plan:
    folder: str  # for the results
    project: str
    # The first steps run with the script's own loader settings, and their losses are compared.
    compared_steps: int | None = None  # None: as many as fit in a few seconds
    timed_steps: int | None = None  # 0: none
    settling_steps: int = 2  # between the two, for workers to start
    shortest_timing_s: float = 0.5
    give_up_above_ms: float | None = None
    seeds: list[int | None] = field(default_factory=list)  # those that the original chose, in order
    disturb: bool = False  # round the weights and draw other dropout masks, to learn how much that matters
    without_dropout: bool = False
    diagnose: bool = False
    profile: bool = False  # after the timed steps, see how long the GPU is busy
    survey: str | None = None  # note which files the script reads, and keep its downloads in this folder
    copy: str | None = None  # where the trial runs in a copy: its root
    writable: list[str] = field(default_factory=list)  # beside the copy

    def result_path(self, rank: int) -> Path:
        return Path(self.folder, f"measurement{f'-{rank}' if rank else ''}.json")


@dataclass
class Measurement:
    losses: list[list[float]] = field(default_factory=list)  # by step, then by backward call in the script
    stays_finite: bool = True  # after the compared steps
    learning_rates: list[float] = field(default_factory=list)
    passes: list[int] = field(default_factory=list)  # backward passes, by step
    batch_sums: list[float] = field(default_factory=list)  # of what loaders delivered, by step
    repeated_share: float = 0.0  # of the samples after the compared steps
    epoch_sizes: list[int] = field(default_factory=list)
    gradients: dict[str, list[float]] = field(default_factory=dict)  # of the first step: a sketch, by weight
    seeds: list[int | None] = field(default_factory=list)
    steps: int = 0
    timed_steps: int = 0
    step_ms: float | None = None
    startup_s: float = 0.0  # what the steps before the timed ones took beyond `step_ms` each
    data_share: float = 0.0  # of the timed steps, spent waiting for a DataLoader
    gpu_ms: float | None = None  # of a step, with a kernel or a copy running
    peak_memory: int | None = None  # bytes: of the GPU if one is used, else of the process
    rank_memory: list[int | None] = field(default_factory=list)
    ranks: int = 1
    batch_size: int | None = None  # of one forward pass on one rank
    loader_batch_sizes: list[int] = field(default_factory=list)
    has_loader_workers: bool = False
    has_batch_statistics: bool = False
    has_convolutions: bool = False
    has_adam: bool = False
    last_layer: str | None = None
    flags: dict[str, int] = field(default_factory=dict)  # the script's integer options
    inputs: list[str] = field(default_factory=list)  # files of the project that it read as it started
    downloads: dict[str, str] = field(default_factory=dict)
    needs_own_start: bool = False  # it sets up its process in a way that must come before torch is imported
    faults: list[dict[str, Any]] = field(default_factory=list)  # from a diagnosis: entry, path, line, message
    device: str = "cpu"
    native_bf16: bool = False
    torch_version: str = ""
    runtime: dict[str, Any] = field(default_factory=dict)  # autohalf.report()
    pruned: bool = False
    out_of_memory: bool = False
    error: str | None = None

    @property
    def passes_per_step(self) -> int:
        return self.passes[0] if self.passes else 1

    @property
    def samples_per_step(self) -> int | None:
        return self.batch_size and self.batch_size * self.passes_per_step * self.ranks

    def write(self, plan: Plan) -> None:
        path = plan.result_path(own_rank())
        path.with_suffix(".tmp").write_text(json.dumps(dataclasses.asdict(self)))
        os.replace(path.with_suffix(".tmp"), path)

    def deliver(self, plan: Plan) -> NoReturn:
        """Exit without unwinding: the script's `finally` and `atexit` code would save, upload or carry on."""
        self.write(plan)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        if _is_under_torchrun() and (self.error or own_rank() == 0):
            os.kill(os.getppid(), signal.SIGKILL)  # the other ranks would wait for this one
        os._exit(0)


def _is_under_torchrun() -> bool:
    return "AUTOHALF_TRIAL_RANKS" in os.environ


def own_rank() -> int:
    return int(os.environ.get("RANK", "0")) if _is_under_torchrun() else 0
