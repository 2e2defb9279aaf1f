"""What the runtime did: notes on what it left alone, and counts for the report."""

import atexit
import collections
import os
import sys
from typing import Any

# Counting ops costs host time at every call, so it happens only on request.
counting_ops = os.environ.get("AUTOHALF_REPORT", "") not in ("", "0")
low_ops: collections.Counter[str] = collections.Counter()
fp32_ops: collections.Counter[str] = collections.Counter()
events: collections.Counter[str] = collections.Counter()
notes: list[str] = []


def note(message: str) -> None:
    """Tell the user, once."""
    if message not in notes:
        notes.append(message)
        print(f"autohalf: {message}", file=sys.stderr)


def report() -> dict[str, Any]:
    """What ran in 16 bits and what was kept in fp32 (both need `AUTOHALF_REPORT=1`), event counts and notes."""
    return {
        "ops_in_16_bits": dict(low_ops),
        "ops_in_fp32": dict(fp32_ops),
        "skipped_steps": events["skipped steps"],
        "events": dict(events),
        "notes": list(notes),
    }


def _print_report() -> None:
    def listed(counts: collections.Counter[str]) -> str:
        return ", ".join(f"{name} x{count}" for name, count in counts.most_common()) or "nothing"

    others = collections.Counter({name: count for name, count in events.items() if name != "skipped steps"})
    print(
        f"autohalf report\n  in 16 bits: {listed(low_ops)}\n  kept in fp32: {listed(fp32_ops)}\n"
        f"  skipped steps: {events['skipped steps']}\n  also: {listed(others)}",
        file=sys.stderr,
    )


if counting_ops:
    atexit.register(_print_report)
