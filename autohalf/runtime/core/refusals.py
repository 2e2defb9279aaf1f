"""The one record of a fast path that was not taken. Notes, the report and the tuner all read it."""

import enum
import sys
from dataclasses import dataclass
from typing import Any

from .origins import Location, script_location
from .state import runtime


class FastPath(enum.Enum):
    """Each value completes "no ... for Net"."""

    MIXED_PRECISION = "16-bit arithmetic"
    LOSS_SCALING = "loss scaling"
    BF16_WEIGHTS = "O3"
    CUDA_GRAPHS = "CUDA graphs"
    COMPILE = "torch.compile"
    MICRO_BATCHES = "micro-batches"
    ADAPTING = "timing of other forms"
    PADDING = "padding to buckets"
    UNPADDING = "unpadding"
    CHUNKED_LOSS = "loss in chunks"
    FLOAT8 = "float8"
    KEPT_ACTIVATIONS = "switching off of checkpointing"
    CHANNELS_LAST = "channels_last"
    ALIGNED_ROWS = "aligned rows"
    FUSED_ATTENTION = "fused attention"
    CAUSAL_KERNEL = "causal attention kernel"
    FUSED_NORM = "fused norm"
    FUSED_LOSS = "fused cross-entropy"
    FUSED_BACKWARD = "fused backward kernels"
    FUSED_OPTIMIZER = "fused step"
    FUSED_CLIPPING = "fused clipping"
    LOADER_WORKERS = "added workers"
    ASYNC_ITEM = "deferred .item()"
    ASYNC_COPY = "overlapped copy"
    OVERLAPPED_EXCHANGE = "all-reduce during the backward pass"
    SHARDING = "sharding"
    FRAMEWORK_OPTION = "change of options"
    AUDIT = "audit"


@dataclass(frozen=True)
class Refusal:
    path: FastPath
    region: str
    where: Location
    cause: str
    remedy: str = ""  # what the user could change, as a sentence
    is_quiet: bool = False  # it is routine, as for an evaluation or a warm-up, so it is reported but not printed
    affected_calls: tuple[int, int] | None = None  # if an audit found it: the first and last that may have been wrong

    def __str__(self) -> str:
        text = f"no {self.path.value} for {self.region}: {self.cause}{f' ({self.where})' if self.where.line else ''}."
        if self.affected_calls:
            first, last = self.affected_calls
            steps = f"step {last}" if first == last else f"steps {first} to {last}"
            text = f"warning: {text} An audit found this; {steps} may have been affected."
        return f"{text} {self.remedy}".rstrip()

    def as_dict(self) -> dict[str, Any]:
        return {
            "path": self.path.name.lower(),
            "region": self.region,
            "file": self.where.file,
            "line": self.where.line,
            "cause": self.cause,
            "remedy": self.remedy,
            "quiet": self.is_quiet,
            "affected_steps": self.affected_calls and list(self.affected_calls),
            "message": str(self),
        }


def refuse(
    path: FastPath,
    region: str,
    cause: str,
    remedy: str = "",
    *,
    where: Location | None = None,
    quiet: bool = False,
    affected_calls: tuple[int, int] | None = None,
) -> None:
    """Record it, and tell the user once. `where` is by default the line of the script that is running."""
    key = path, region, cause
    if key not in runtime.log.refusals:
        refusal = Refusal(path, region, where or script_location(), cause, remedy, quiet, affected_calls)
        runtime.log.refusals[key] = refusal
        if not quiet:
            note(str(refusal))


def note(message: str) -> None:
    """Tell the user, once."""
    if message not in runtime.log.notes:
        runtime.log.notes.append(message)
        print(f"autohalf: {message}", file=sys.stderr)


def first_line(error: BaseException) -> str:
    return "".join(str(error).strip().splitlines()[:1])[:200]
