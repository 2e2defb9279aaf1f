"""Valid code can nest deeper than the default stack lets a tree visitor go."""

import gc
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from .sources.source_files import MAX_DEPTH

Result = TypeVar("Result")

_THREAD_NAME = "autohalf-deep-stack"
_one_at_a_time = threading.Lock()  # the limits belong to the process, and an analysis fills its caches as it goes


def with_deep_stack(work: Callable[[], Result]) -> Result:
    if threading.current_thread().name == _THREAD_NAME:
        return work()
    with _one_at_a_time:
        return _in_own_thread(work)


def _in_own_thread(work: Callable[[], Result]) -> Result:
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    collecting = gc.isenabled()
    gc.disable()  # syntax trees are many small objects that all stay alive, and collecting would double the time
    limit, size = sys.getrecursionlimit(), threading.stack_size(128 << 20)
    sys.setrecursionlimit(max(limit, 20 * MAX_DEPTH))
    try:
        (thread := threading.Thread(target=run, name=_THREAD_NAME, daemon=True)).start()
        thread.join()
        return outcome.result()
    finally:
        threading.stack_size(size)
        sys.setrecursionlimit(limit)
        if collecting:
            gc.enable()
