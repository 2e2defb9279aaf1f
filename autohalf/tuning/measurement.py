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

_JOB, _RANK = "AUTOHALF_TRIAL_JOB", "AUTOHALF_TRIAL_RANK"


@dataclass(frozen=True)
class Plan:
    folder: str = ""  # for the results
    project: str = ""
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
    profile_below_ms: float | None = None  # a slower run is not worth its profile
    in_fp32: bool = False  # without the script's own autocast and GradScaler
    lowers_first_scale: bool = True  # so that a GradScaler does not skip the first steps, which are those compared
    leader: int | None = None  # the seat of the process that is measured; None: the first to train
    compiled_code: str | None = None  # the file in which to keep what torch.compile has made
    # For a launch command: what follows `python` in the process to watch. None while that is being found.
    started: list[str] | None = None
    more_arguments: list[str] = field(default_factory=list)  # for that process
    tells_phases: bool = False  # in `phase_path`
    has_gate: bool = False  # it starts beside other runs, and waits for its turn to be timed
    times_itself: bool = False  # as `adapt` does, which needs a quiet machine from the second step on

    @classmethod
    def read(cls, path: str) -> "Plan":
        return cls(**json.loads(Path(path).read_text()))

    @property
    def phase_path(self) -> Path:
        return Path(self.folder, "phase.txt")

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
    seat: int = 0  # 0 for the script's own process, and n for the n-th that it started
    is_configured: bool | None = None  # autohalf.configure was called. None in this and the next two: not recorded
    runtime_dtype: str | None = None  # "bf16" or "fp16" if the level cast a model, else empty
    own_dtype: str | None = None  # the same for torch's autocast, and for weights in 16 bits
    timed_replays: int | None = None  # of CUDA graphs
    device_memory: int | None = None  # all that the GPU has
    is_compiled: bool = False  # torch.compile traced a module
    has_fused_optimizer: bool = False  # by its own option
    has_grad_scaler: bool = False
    has_checkpointing: bool = False
    lengths_vary: bool = False  # of the batches of tokens
    libraries: list[str] = field(default_factory=list)  # of those that later trials can find loaded
    free_memory: int | None = None  # the least that was seen to be left of the GPU's
    host_memory: int | None = None  # its process's peak
    needs_the_machine: bool = False  # it holds a port or named shared memory, so two runs of it could collide
    has_embeddings: bool = False
    # Of the original's first backward pass. None: it could not be seen, as in compiled code.
    idle_share: float | None = None  # of its linear layers' results, in rows that did not reach the loss
    logit_count: int | None = None  # the entries of the largest input of a log-softmax
    has_raced: bool = False  # `adapt` timed a model's forms

    @property
    def on_cuda(self) -> bool:
        return self.device not in ("cpu", "mps")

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
        if self.error or own_rank() == 0:
            if _is_under_torchrun():
                os.kill(os.getppid(), signal.SIGKILL)  # the other ranks would wait for this one
            end_job()
        os._exit(0)


def note_job() -> None:
    """In a job's first process, so that those which it starts can end it."""
    if os.getsid(0) == os.getpid():
        os.environ.setdefault(_JOB, str(os.getpid()))


def end_job() -> None:
    """Before this process exits: a shell that saw that would go on to its next line, which may be an upload."""
    if (job := int(os.environ.get(_JOB) or os.getpid())) != os.getpid():
        for group in (job, os.getpgrp()):
            with contextlib.suppress(OSError):
                os.killpg(group, signal.SIGKILL)


def _is_under_torchrun() -> bool:
    return "AUTOHALF_TRIAL_RANKS" in os.environ


def own_rank() -> int:
    return int(os.environ.get(_RANK) or (os.environ.get("RANK", "0") if _is_under_torchrun() else 0))


def set_own_rank(rank: int) -> None:
    os.environ[_RANK] = str(rank)
