"""CUDA graphs for the calls without gradients that training makes all the time: teachers, target networks, rollouts."""

import threading

import torch

from ..core.origins import Location
from ..core.refusals import refuse
from ..core.state import runtime
from ..regions.call import Call
from .cuda_graph import CudaGraph, TrainingThreads
from .graph_budget import has_spare_memory

EAGER_CALLS = 24  # a short evaluation is over before a capture has paid


class ForwardGraph(CudaGraph):
    """It has a validity and memory of its own, since these calls may come in eval mode, or before a backward pass."""

    trains = False

    def give_up(
        self,
        cause: str,
        remedy: str = "",
        where: Location | None = None,
        affected_calls: tuple[int, int] | None = None,
        *,
        quiet: bool = True,
    ) -> None:
        self.is_enabled = False
        self._start_anew()
        name, where = f"{self.region.name} without gradients", where or self.region.where
        refuse(
            self.path,
            name,
            cause,
            remedy,
            where=where,
            quiet=quiet and not affected_calls,
            affected_calls=affected_calls,
        )

    def _why_not_now(self, call: Call) -> str | None:
        if self._calls < EAGER_CALLS:
            return "its first calls without gradients run eagerly"
        if torch.is_inference_mode_enabled():
            return "calls in inference mode run eagerly"
        if threading.current_thread() not in runtime.part(TrainingThreads):  # two would share the graph's buffers
            return "calls without gradients run eagerly on a thread that does not train"
        return super()._why_not_now(call)

    def _has_room(self) -> bool:
        self._is_full = not (has_spare_memory() and super()._has_room())
        return not self._is_full
