"""The stream, memory and static buffers that one region's CUDA graphs share."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core.capturing import capturing
from ..core.origins import Location

KEEP_IN_A_TENSOR = "Keep that value in a GPU tensor, and update it in place, to turn them on."


class Uncapturable(Exception):
    """`cause` completes "no CUDA graphs for Net: ..."."""

    def __init__(
        self,
        cause: str,
        remedy: str = "",
        where: Location | None = None,
        affected_calls: tuple[int, int] | None = None,
        *,
        is_routine: bool = False,
    ) -> None:
        super().__init__(cause)
        self.is_routine = is_routine  # nothing is lost by it, so it is reported but not printed
        self.cause, self.remedy, self.where, self.affected_calls = cause, remedy, where, affected_calls


class GraphPool:
    """Only the latest replay's activations are intact."""

    class Settings:
        # As the warm-up's was. cuDNN keeps its timed algorithms by thread, and cannot time them during a capture.
        backward_is_threaded = True

    def __init__(self) -> None:
        self.stream: torch.cuda.Stream | None = None
        self.static_grads: dict[tuple, Tensor] = {}  # by the weight's state and the gradient's dtype
        self.keeps_grads_apart: bool | None = None  # from the activations, whose memory they would otherwise reuse
        self.link: Any = None
        self.surprise: str | None = None
        self.ticket: Callable[[], Any] = lambda: None  # lives as long as the latest replay awaits its backward pass
        self.forward_replays = 0
        self._memory: dict[bool, Any] = {}
        self._static_outputs: dict[tuple, Tensor] = {}

    def is_busy(self) -> bool:
        return self.ticket() is not None

    def static_output(self, index: int, like: Tensor) -> Tensor:
        """Carries one output out of the graphs, and later its gradient in. Shapes share it: logits can be huge."""
        key, size = (index, like.dtype), like.numel()
        if key not in self._static_outputs or len(self._static_outputs[key]) < size:
            self._static_outputs[key] = like.new_empty(size * 3 // 2 if key in self._static_outputs else size)
        return self._static_outputs[key].as_strided(like.shape, torch.empty_like(like, device="meta").stride())

    def capturing(
        self, graph: torch.cuda.CUDAGraph, *, apart: bool = False, if_empty: Callable[[], Any] = tuple
    ) -> contextlib.AbstractContextManager[None]:
        self.stream = self.stream or torch.cuda.Stream()
        if apart not in self._memory:
            self._memory[apart] = torch.cuda.graph_pool_handle()
        return capturing(graph, self.stream, self._memory[apart], if_empty)
