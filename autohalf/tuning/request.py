"""What the user asked `tune` for."""

from dataclasses import dataclass, field

from ..recipe import Recipe

MEMORY_HEADROOM = 0.1  # for the CUDA context, longer batches and fragmentation


@dataclass(frozen=True)
class Launch:
    """A command such as `bash run.sh`, and the Python process of it that trains."""

    command: tuple[str, ...]
    python: str
    program: tuple[str, ...]  # a file, or -m or -c with what follows it


@dataclass(frozen=True)
class Request:
    base: Recipe = Recipe()  # the settings that the user has fixed
    script_arguments: tuple[str, ...] = ()
    trials: int = 20
    trial_timeout: float = 300.0
    protection: str = "auto"
    allow_unprotected: bool = False
    allow_write: tuple[str, ...] = ()
    allow_upload: tuple[str, ...] = ()  # hosts
    run_steps: int | None = None  # of the real run, if the user gives it
    max_memory: int | None = None  # bytes
    verify_steps: int | None = None
    allow_batch_change: bool = False
    fresh: bool = False
    nproc_per_node: int | None = None
    gpus: tuple[str, ...] = ()
    storage: str | None = field(default=None, repr=False)  # it may hold a password
    study_name: str | None = None
    pinned: tuple[str, ...] = ()  # the settings of `base` that are not searched, beside its dtype and its lists
    time_budget: float | None = None  # seconds
    launch: Launch | None = None
    one_at_a_time: bool = False  # no run starts before the one before it has ended

    @property
    def memory_limit(self) -> float | None:
        return self.max_memory and self.max_memory * (1 - MEMORY_HEADROOM)
