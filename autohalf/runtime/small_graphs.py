"""CUDA graphs for the runtime's own chores, whose few small kernels cost the host far more than the GPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .core import activity, torch_private
from .core.capturing import capturing, leave_capture_mode
from .core.state import runtime
from .core.thread_state import thread
from .python_state import other_threads

WARM_UP_CALLS = 6


class SmallGraph:
    def __init__(self) -> None:
        self._calls, self._result = 0, None
        self._graph: torch.cuda.CUDAGraph | None = None

    def run(self, chore: Callable[[], Any], like: Tensor) -> Any:
        """At each call, `chore` has to read the same memory, on the device of `like`, and draw no random numbers.

        A later call may overwrite the result.
        """
        if not like.is_cuda or not _may_replay():
            return chore()
        self._calls += 1
        if self._calls == WARM_UP_CALLS + 1:
            self._capture(chore, like.device)
        if self._graph is None:
            return chore()
        self._graph.replay()
        activity.count(activity.Event.CHORE_REPLAY)
        return self._result

    def _capture(self, chore: Callable[[], Any], device: torch.device) -> None:
        if not torch_private.replays_leave_generators_alone() or other_threads.may_draw_random_numbers():
            return
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(device):
            torch.cuda.synchronize()  # a capture resets the seed that a running graph's dropout still reads
            try:
                with capturing(graph, torch.cuda.Stream()):
                    self._result = chore()
                self._graph = graph
            except RuntimeError:  # it waits for the GPU, or memory is short. It goes on as it has run so far
                leave_capture_mode()


def _may_replay() -> bool:
    is_watched = thread.watcher is not None or thread.recording is not None
    is_wanted = runtime.recipe is not None and runtime.recipe.graphs
    return is_wanted and not is_watched and not torch.cuda.is_current_stream_capturing()
