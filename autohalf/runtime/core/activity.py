"""Counts what the runtime did, and reports it together with what it left alone."""

import atexit
import collections
import enum
import sys
from collections.abc import Callable
from typing import Any

from .origins import Location
from .refusals import note
from .state import runtime
from .thread_state import thread

__all__ = ["Event", "count", "note", "report", "total"]


class Event(enum.Enum):
    """The values are the keys of the report."""

    SKIPPED_STEP = "skipped steps"
    OVERFLOW = "overflows"
    UNCHECKED_STEP = "fp16 steps without a wait"
    GRAPH_CAPTURE = "CUDA graphs captured"
    GRAPH_REPLAY = "CUDA graph replays"
    CHORE_REPLAY = "token counts and gradient norms replayed"
    MERGED_LOOP = "loops over weights merged"
    UPDATE_REPLAY = "whole updates replayed"
    SCHEDULED_NUMBER = "changing numbers given as tensors"
    COMPILATION = "graphs compiled"
    AUDIT = "audits"
    BF16_WEIGHT = "weights stored in 16 bits"
    OWN_ADAM_STEP = "Adam steps in autohalf's kernel"
    TORCH_ADAM_STEP = "Adam steps in torch's fused kernel"
    TRACED_STEP = "optimizer loops run as multi-tensor ops"
    DEFERRED_UNSCALING = "GradScaler checks in one launch"
    FUSED_ATTENTION = "fused attention"
    CAUSAL_ATTENTION = "causal attention"
    FUSED_GRADIENT_NORM = "gradient norms in one launch"
    FUSED_LOSS = "fused cross-entropy"
    FUSED_BACKWARD = "fused backward kernels"
    DEFERRED_READ = "deferred reads"
    SPLIT_BATCH = "batches split"
    PADDED_BATCH = "batches padded"
    UNPADDED_BATCH = "batches unpadded"
    VARLEN_ATTENTION = "batches with variable-length attention"
    CHUNKED_LOSS = "losses in chunks"
    FLOAT8 = "models in float8"
    CHECKPOINT = "checkpointed segments"
    CHECKPOINT_OFF = "segments run without checkpointing"
    EPOCH_IN_WORKERS = "epochs loaded by workers"
    BATCH_AT_ONCE = "batches indexed at once"
    RUN_IN_PARTS = "models run in parts"
    BUCKET = "buckets of gradients exchanged"
    PASS_WITHOUT_EXCHANGE = "backward passes without an exchange"
    SUM_IN_PLACE = "replayed gradients summed in place"
    SHARDED_MODEL = "models sharded"
    FUNCTION_IN_FP32 = "{} ran in fp32"
    FUNCTION_IN_16_BITS = "{} ran in 16 bits"
    OP_RETRIED_IN_FP32 = "{} refused 16 bits and ran in fp32"


class BackwardListeners(list[Callable[[Location, Any], None]]):
    """Each is told the line and the loss of every backward pass of a replayed update, which autograd never sees."""


def count(event: Event, subject: str = "") -> None:
    """What an audit runs is not the script's work, although what it compiles is kept."""
    if not thread.in_trial_run or event is Event.COMPILATION:
        runtime.log.events[event, subject] += 1


def total(*events: Event) -> int:
    return sum(runtime.log.events[event, ""] for event in events)


def report() -> dict[str, Any]:
    """What ran in 16 bits and in fp32 (both need `AUTOHALF_REPORT=1`), event counts, notes, refusals and audits."""
    log, refusals = runtime.log, [refusal.as_dict() for refusal in list(runtime.log.refusals.values())]
    return {
        "ops_in_16_bits": dict(log.low_ops),
        "ops_in_fp32": dict(log.fp32_ops),
        "skipped_steps": total(Event.SKIPPED_STEP),
        "events": {event.value.format(subject): number for (event, subject), number in list(log.events.items())},
        "notes": list(log.notes),
        "refusals": refusals,
        "audit": [refusal for refusal in refusals if refusal["affected_steps"]],
    }


def _print_report() -> None:
    def listed(counts: dict[str, int]) -> str:
        return ", ".join(f"{name} x{number}" for name, number in collections.Counter(counts).most_common()) or "nothing"

    found = report()
    found["events"].pop(Event.SKIPPED_STEP.value, None)
    lines = [
        f"in 16 bits: {listed(found['ops_in_16_bits'])}",
        f"kept in fp32: {listed(found['ops_in_fp32'])}",
        f"skipped steps: {found['skipped_steps']}",
        f"also: {listed(found['events'])}",
        *(refusal["message"] for refusal in found["refusals"]),
    ]
    print("\n  ".join(["autohalf report", *lines]), file=sys.stderr)


if runtime.log.counts_ops:
    atexit.register(_print_report)
