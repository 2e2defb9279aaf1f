"""Begins and ends the capture of a CUDA graph."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch


@contextlib.contextmanager
def capturing(
    graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream, memory: Any = None, if_empty: Callable[[], Any] = tuple
) -> Iterator[None]:
    """Without `memory`, which is a pool's handle, the graph has a pool of its own."""
    with torch.cuda.stream(stream), _failing_early():
        # thread_local: other threads may allocate and copy meanwhile.
        graph.capture_begin(memory, capture_error_mode="thread_local")
        try:
            yield
        finally:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                graph.capture_end()
            if any("Graph is empty" in str(warning.message) for warning in caught):
                if_empty()


@contextlib.contextmanager
def _failing_early() -> Iterator[None]:
    """A wait that the trial run missed then raises before it is made, which lets the capture end cleanly.

    The setting is the whole process's, and would make another thread's `.item()` raise too.
    """
    if threading.active_count() > 1:
        yield
        return
    before = torch.cuda.get_sync_debug_mode()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the debug mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def leave_capture_mode() -> None:
    """A capture that CUDA aborted leaves the random generator unusable until some capture ends properly."""
    with contextlib.suppress(RuntimeError), capturing(torch.cuda.CUDAGraph(), torch.cuda.Stream()):
        pass
