"""Reports the calls that this thread makes to a hook of the kind that `sys.setprofile` takes.

That function reports every call and return, which makes a forward pass several times as slow. From Python 3.12 on,
`sys.monitoring` can leave out those that the hook has no use for. It serves one thread at a time.
"""

import contextlib
import os
import sys
import threading
import types
from collections.abc import Callable
from typing import Any, NamedTuple

_monitoring: Any = getattr(sys, "monitoring", None)
_TOOL = 4  # Python reserves this id for no kind of tool


class Interest(NamedTuple):
    """Which of a function's later events the hook needs. It may be sent others too."""

    starts: bool = False
    native_calls: bool = False
    returns: bool = False


# For the start of a function, it returns its interest in that function, or None if it cannot tell yet.
Hook = Callable[[types.FrameType, str, Any], Interest | None]


def run_reporting(call: Callable[[], Any], hook: Hook) -> tuple[Any, bool]:
    """The result, and whether the hook was told to the end. It is told nothing more once it has raised."""
    try:
        if _claim_tool():
            return _Monitor(hook).run(call)
        try:
            sys.setprofile(hook)
            result = call()
            was_complete = sys.getprofile() is hook
            sys.setprofile(None)  # here too, since Ctrl-C could strike at the start of `finally`
        finally:
            sys.setprofile(None)
        return result, was_complete
    finally:
        release_tool()


def _tool_name() -> str:
    return f"autohalf in thread {threading.get_ident()}"


def _claim_tool() -> bool:
    if _monitoring is not None:
        with contextlib.suppress(ValueError):  # another thread or another tool has it
            _monitoring.use_tool_id(_TOOL, _tool_name())
            return True
    return False


def release_tool(name: str | None = None) -> None:
    """If this thread has it. After Ctrl-C, it is safe to call again."""
    if _monitoring is not None and _monitoring.get_tool(_TOOL) == (name or _tool_name()):
        _monitoring.set_events(_TOOL, 0)
        for event in _EVENTS:
            if (callback := _monitoring.register_callback(_TOOL, getattr(_monitoring.events, event), None)) is not None:
                callback.__self__.stop()
        _monitoring.free_tool_id(_TOOL)


def _release_in_child() -> None:
    if (name := _monitoring.get_tool(_TOOL) or "").startswith("autohalf"):
        release_tool(name)


if _monitoring is not None and hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_in_child)


class _Monitor:
    """Its callbacks run in all threads, and `DISABLE` holds for all."""

    def __init__(self, hook: Hook) -> None:
        self._hook, self._thread = hook, threading.get_ident()
        self._instrumented: dict[int, types.CodeType] = {}

    def run(self, call: Callable[[], Any]) -> tuple[Any, bool]:
        events = _monitoring.events
        for event, callback in _EVENTS.items():
            _monitoring.register_callback(_TOOL, getattr(events, event), types.MethodType(callback, self))
        _monitoring.restart_events()  # those that the last watch has disabled
        try:
            _monitoring.set_events(_TOOL, events.PY_START | events.PY_RESUME | events.PY_THROW | events.PY_UNWIND)
            return call(), bool(self._thread)
        finally:
            self._thread = 0

    def stop(self) -> None:
        self._thread = 0
        while self._instrumented:
            _monitoring.set_local_events(_TOOL, self._instrumented.popitem()[1], 0)

    def on_start(self, code: types.CodeType, offset: int, error: BaseException | None = None) -> Any:
        if threading.get_ident() != self._thread or (interest := self._tell("call", None)) is None:
            return None
        if (interest.native_calls or interest.returns) and id(code) not in self._instrumented:
            self._instrumented[id(code)], events = code, _monitoring.events
            wanted = interest.native_calls * events.CALL | interest.returns * (events.PY_RETURN | events.PY_YIELD)
            _monitoring.set_local_events(_TOOL, code, wanted)
        return None if interest.starts or error is not None else _monitoring.DISABLE  # a throw cannot be disabled

    def on_return(self, code: types.CodeType, offset: int, value: Any) -> None:
        if threading.get_ident() == self._thread:
            self._tell("return", None)

    def on_call(self, code: types.CodeType, offset: int, function: Any, first: Any) -> None:
        if threading.get_ident() == self._thread:
            if type(function) is types.MethodType:
                function = function.__func__
            if type(function) is types.MethodDescriptorType and issubclass(type(first), function.__objclass__):
                function = function.__get__(first, type(first))
            if issubclass(type(function), types.BuiltinFunctionType):
                self._tell("c_call", function)

    def _tell(self, event: str, native: Any) -> Interest | None:
        try:
            return self._hook(sys._getframe(2), event, native)
        except BaseException:
            self._thread = 0
            raise


_EVENTS: dict[str, Callable[..., Any]] = {
    "PY_START": _Monitor.on_start,
    "PY_RESUME": _Monitor.on_start,
    "PY_THROW": _Monitor.on_start,
    "PY_RETURN": _Monitor.on_return,
    "PY_YIELD": _Monitor.on_return,
    "PY_UNWIND": _Monitor.on_return,
    "CALL": _Monitor.on_call,
}
