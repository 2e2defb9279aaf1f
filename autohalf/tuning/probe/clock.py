"""Times steps without making the host wait for the GPU between them."""

import time
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Mark:
    """The end of a step."""

    host_s: float
    event: torch.cuda.Event | None
    waited_for_data_s: float
    unusual: bool  # the step also evaluated, saved or captured a graph

    @classmethod
    def now(cls, waited_for_data_s: float, unusual: bool, device_type: str = "") -> "Mark":
        event = None
        if device_type == "mps":
            torch.mps.synchronize()  # otherwise only the time to queue the work is seen
        elif torch.cuda.is_initialized():
            event = torch.cuda.Event(enable_timing=True)
            event.record()
        return cls(time.perf_counter(), event, waited_for_data_s, unusual)

    def ms_since(self, earlier: "Mark") -> float:
        if self.event is None or earlier.event is None:
            return 1000 * (self.host_s - earlier.host_s)
        self.event.synchronize()
        return earlier.event.elapsed_time(self.event)


def mean_step(marks: list[Mark]) -> tuple[float, float]:
    """Milliseconds a step, and the share of them spent waiting for data.

    A mean, because workers deliver in bursts that a median would hide. The slowest step is left out as a hiccup.
    """
    steps = [(later.ms_since(earlier), later) for earlier, later in zip(marks, marks[1:], strict=False)]
    usual = sorted([step for step in steps if not step[1].unusual] or steps, key=lambda step: step[0])
    usual = usual[:-1] if len(usual) >= 8 else usual
    total = sum(ms for ms, _ in usual)
    return total / len(usual), min(1.0, 1000 * sum(mark.waited_for_data_s for _, mark in usual) / total)


class GpuProfile:
    """How long the GPU was busy between its start and `busy_ms`."""

    def __init__(self) -> None:
        torch.cuda.synchronize()
        self._profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self._profiler.start()

    def busy_ms(self) -> float:
        torch.cuda.synchronize()
        self._profiler.stop()
        on_gpu = (e for e in self._profiler.events() if e.device_type.name == "CUDA" and not e.is_user_annotation)
        return covered([(event.time_range.start, event.time_range.end) for event in on_gpu]) / 1000


def covered(spans: list[tuple[float, float]]) -> float:
    """Streams overlap, so their lengths cannot just be added."""
    total, reached = 0.0, float("-inf")
    for start, end in sorted(spans):
        total, reached = total + max(0.0, end - max(start, reached)), max(reached, end)
    return total
