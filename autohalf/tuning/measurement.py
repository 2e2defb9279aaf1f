"""What the tuner asks of a trial's process, and what that process answers."""

import contextlib
import dataclasses
import json
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn


@dataclass(frozen=True)
class Plan:
    result_path: str
    # The first steps run with the script's own loader settings, and their losses are compared.
    compared_steps: int | None = None  # None: as many as fit in a few seconds
    timed_steps: int | None = None
    settling_steps: int = 2  # between the two, for workers to start
    give_up_above_ms: float | None = None
    disturb: bool = False  # round the weights and draw other dropout masks, to learn how much that matters
    writable: list[str] | None = None  # where Python itself has to refuse writes outside these folders


@dataclass
class Measurement:
    losses: list[list[float]] = field(default_factory=list)  # by step, then by backward call in the script
    stays_finite: bool = True  # after the compared steps
    learning_rates: list[float] = field(default_factory=list)
    gradient_sample: list[float] = field(default_factory=list)  # of the first step
    steps: int = 0
    timed_steps: int = 0
    step_ms: float | None = None
    startup_s: float = 0.0  # what the steps before the timed ones took beyond `step_ms` each
    data_share: float = 0.0  # of the timed steps, spent waiting for a DataLoader
    peak_memory: int | None = None  # bytes: of the GPU if one is used, else of the process
    batch_size: int | None = None  # of one forward pass
    passes_per_step: int = 1
    loader_batch_sizes: list[int] = field(default_factory=list)
    has_loader_workers: bool = False
    has_batch_statistics: bool = False
    has_convolutions: bool = False
    has_adam: bool = False
    last_layer: str | None = None
    flags: dict[str, int] = field(default_factory=dict)  # the script's integer options
    device: str = "cpu"
    native_bf16: bool = False
    torch_version: str = ""
    runtime: dict[str, Any] = field(default_factory=dict)  # autohalf.report()
    pruned: bool = False
    out_of_memory: bool = False
    error: str | None = None

    @property
    def samples_per_step(self) -> int | None:
        return self.batch_size and self.batch_size * self.passes_per_step

    def deliver(self, plan: Plan) -> NoReturn:
        """Exit without unwinding: the script's `finally` and `atexit` code would save, upload or carry on."""
        Path(plan.result_path).write_text(json.dumps(dataclasses.asdict(self)))
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        os._exit(0)
