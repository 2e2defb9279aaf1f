"""What the user asked `tune` for."""

from dataclasses import dataclass

from ..recipe import Recipe

MEMORY_HEADROOM = 0.1  # for the CUDA context, longer batches and fragmentation


@dataclass(frozen=True)
class Request:
    base: Recipe = Recipe()  # the settings that the user has fixed
    script_arguments: tuple[str, ...] = ()
    trials: int = 20
    timeout: float = 300.0
    protection: str = "auto"
    allow_unprotected: bool = False
    allowed_writes: tuple[str, ...] = ()
    run_steps: int | None = None  # of the real run, if the user gives it
    max_memory: int | None = None  # bytes
    verify_steps: int | None = None
    may_change_batch: bool = False
    fresh: bool = False

    @property
    def memory_limit(self) -> float | None:
        return self.max_memory and self.max_memory * (1 - MEMORY_HEADROOM)
