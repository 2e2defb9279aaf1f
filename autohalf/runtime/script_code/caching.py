"""Keeps the reading of code out of the steady step."""

import functools
import threading
import time
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

MAX_ENTRIES = 1024
MIN_LIFE_S = 5.0
MAX_SHARE_OF_TIME = 0.005  # an answer that took long is kept longer

Result = TypeVar("Result")


def cached_by_code(function: Callable[..., Result]) -> Callable[..., Result]:
    """For a pure function of a code object and hashable values.

    It goes by identity: hashing code visits all the code inside it, and code from two files can compare equal.
    """
    results: dict[tuple, tuple[CodeType, Result]] = {}

    @functools.wraps(function)
    def cached(code: CodeType, *others: Any) -> Result:
        key = id(code), others
        if (entry := results.get(key)) is None:
            if len(results) >= MAX_ENTRIES:
                results.clear()
            entry = results[key] = code, function(code, *others)  # holding the code keeps its id from being reused
        return entry[1]

    return cached


class RecentAnswers(threading.local):
    """For what also depends on live objects, such as the helpers that a notebook may define anew."""

    def __init__(self) -> None:
        self._answers: dict[tuple[int, int], tuple[CodeType, int, float, Any]] = {}

    def get(self, frame: FrameType, work_out: Callable[..., Result], *arguments: Any) -> Result:
        """The answer for the call that the frame is making."""
        key, now = (id(frame.f_code), frame.f_lasti), time.monotonic()
        entry = self._answers.get(key)
        if entry is None or entry[1] != id(frame.f_globals) or now > entry[2]:
            if len(self._answers) >= MAX_ENTRIES:
                self._answers.clear()
            answer = work_out(*arguments)
            expiry = now + max(MIN_LIFE_S, (time.monotonic() - now) / MAX_SHARE_OF_TIME)
            entry = self._answers[key] = frame.f_code, id(frame.f_globals), expiry, answer
        return entry[3]
