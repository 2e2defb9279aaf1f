"""Runs a call while watching which code it runs, what it does to tensors, and what it does to the world outside.

The call is stopped before it does anything that could not be taken back.
"""

import collections
import contextlib
import contextvars
import functools
import gc
import inspect
import os
import random
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import core
from ..core import torch_private
from ..core.library_kernels import is_flash_attention
from ..core.origins import Location, Origin, origin_of_class, origin_of_namespace, script_location
from ..core.patches import Patcher, SharedSwitch
from ..core.state import runtime
from ..core.thread_state import thread
from . import call_events, object_kinds, places
from .bindings import Bindings
from .call_events import Interest
from .code_names import writes_of
from .snapshot import Snapshot
from .tensor_access import DRAWS_ON_THE_CPU, TensorAccess

# Native functions of these modules only compute. One of any other part of Python's library may act on the world.
_COMPUTING_MODULES = frozenset({
    "builtins", "math", "cmath", "_operator", "itertools", "_functools", "_collections", "_abc", "_warnings", "sys",
    "_sre", "_struct", "_weakref", "_bisect", "_heapq", "_contextvars", "_thread", "_typing", "_ast", "_codecs",
    "_json", "_string", "_statistics", "_opcode", "unicodedata",
})  # fmt: skip
_COMPUTING_FUNCTIONS = ("fspath", "getpid", "acquire_lock", "release_lock")
_ACTING_BUILTINS = ("print", "input", "open", "exec", "eval", "breakpoint")
_COMPUTING_TYPES: tuple[type, ...] = (
    *places.SCALARS, *object_kinds.LOCKS, dict, list, tuple, set, frozenset, collections.deque, bytearray, slice, type,
    re.Pattern, re.Match, contextvars.ContextVar, types.MappingProxyType, types.GeneratorType, types.CodeType,
    BaseException, Tensor, type({}.keys()), type({}.items()),
)  # fmt: skip
_READING_METHODS = ("get", "keys", "values", "items", "copy", "index", "count")
_READS_VARIABLE = type(os.environ).__getitem__.__code__
_GAUSS, _GLOBAL_RANDOM = random.Random.gauss.__code__, random.random.__self__  # type: ignore[attr-defined]
_MUTING, _NO_INTEREST = Interest(starts=True, returns=True), Interest()
_INTERESTS = {
    Origin.USER: Interest(native_calls=True),
    Origin.LIBRARY: Interest(native_calls=True),
    Origin.STANDARD: Interest(starts=True, native_calls=True),  # who calls it, and with what, differs from call to call
    Origin.TORCH: _NO_INTEREST,
    Origin.OURS: _NO_INTEREST,
    Origin.KERNEL: _MUTING,
}


class Hazard(NamedTuple):
    """Something that a replay would not do."""

    cause: str
    where: Location | None
    is_irreversible: bool = False  # nor may a trial run do it, since it could not be taken back


class Stopped(BaseException):
    """Ends a trial run before it does what cannot be undone. The script's `except Exception` lets it through."""


@contextlib.contextmanager
def _seeming_to_capture() -> Iterator[None]:
    plain = torch.cuda.is_current_stream_capturing

    def is_capturing() -> bool:
        origin = origin_of_namespace(sys._getframe(1).f_globals)
        if origin is Origin.LIBRARY and (thread.rehearses_capture or thread.prepares_capture):
            if thread.watcher is not None:
                thread.watcher.access.host_use.asks_about_capture = True
            return True
        return (thread.rehearses_capture and origin is Origin.USER) or plain()

    with contextlib.ExitStack() as undo:
        Patcher(undo).replace(torch.cuda, "is_current_stream_capturing", is_capturing)
        yield


@contextlib.contextmanager
def _intercepting_causal_test() -> Iterator[None]:
    def may_skip() -> bool:
        if thread.skips_causal_test and thread.watcher is not None:
            thread.watcher.access.host_use.tests_for_causal_mask = True
        return thread.skips_causal_test

    with contextlib.ExitStack() as undo:
        torch_private.intercept_causal_test(Patcher(undo), may_skip)
        yield


class _Switches:
    """Compiled code would hide the Python that it stands for, and a collection would run finalizers in the call."""

    def __init__(self) -> None:
        self.eager, self.rehearsal = SharedSwitch(self._eager_without_collections), SharedSwitch(_seeming_to_capture)
        self.causal_test = SharedSwitch(_intercepting_causal_test)

    @staticmethod
    @contextlib.contextmanager
    def _eager_without_collections() -> Iterator[None]:
        collects = gc.isenabled()
        try:
            gc.disable()
            with torch.compiler.set_stance("force_eager"):
                yield
        finally:
            if collects:
                gc.enable()


def all_eager() -> contextlib.AbstractContextManager:
    return runtime.part(_Switches).eager.held()


@contextlib.contextmanager
def rehearsing_capture() -> Iterator[None]:
    """Libraries such as Transformers leave out their checks of values during a capture, and so must its trial run."""
    with runtime.part(_Switches).rehearsal.held(), thread.having(rehearses_capture=True), skipping_causal_test():
        yield


@contextlib.contextmanager
def preparing_capture() -> Iterator[None]:
    """Around an ordinary call. Transformers builds a mask only for a capture, in which no block could be compiled."""
    if runtime.recipe is None or runtime.recipe.compile == "off":
        yield
        return
    with runtime.part(_Switches).rehearsal.held(), thread.having(prepares_capture=True):
        yield


@contextlib.contextmanager
def skipping_causal_test() -> Iterator[None]:
    with runtime.part(_Switches).causal_test.held(), thread.having(skips_causal_test=True):
        yield


def _seeing_uploads() -> contextlib.AbstractContextManager:
    return torch_private.visible_uploads() if thread.rehearses_capture else contextlib.nullcontext()


def recover() -> None:
    """From a Ctrl-C that struck while a watch was being started or ended."""
    if isinstance(getattr(sys.getprofile(), "__self__", None), Watcher):
        sys.setprofile(None)
    call_events.release_tool()
    for switch in vars(runtime.part(_Switches)).values():
        switch.release()


class Watcher:
    def __init__(self, snapshot: Snapshot, *, judges_ops: bool = True) -> None:
        self.snapshot = snapshot
        self.hazards: list[Hazard] = []
        # A cycle would keep the script's objects, and GPU memory, until the next collection.
        self.access = TensorAccess(functools.partial(Watcher.note_hazard, weakref.proxy(self)), judges_ops=judges_ops)
        self.bindings = Bindings()
        self.bindings.note(snapshot.tensors)
        self.handled: set[int] = set()  # the objects whose methods may have changed them
        self.by_version: list[Tensor] = []  # the tensors whose values have decided which kernels run
        self.draws_in_python = self.draws_outside_torch = False
        self._met: dict[int, tuple[Interest, types.CodeType]] = {}  # by the id of each code that has run
        self._muted_by: types.FrameType | None = None

    def run(self, call: Callable[[], Any]) -> Any:
        if sys.getprofile() is not None or thread.watcher is not None:
            self.note_hazard("a Python profiler is running", True)
        numpy_state = numpy_random_state()
        with all_eager(), thread.having(watcher=self, eager_only=True), self.access, _seeing_uploads():
            self._stop_at_blind_spot()
            result, was_complete = call_events.run_reporting(call, self._on_event)
        if not was_complete:
            self.note_hazard("it could not be watched to its end", True)
        if self.may_draw_in_numpy and numpy_state != numpy_random_state():
            self.draws_outside_torch = True
            self.hazards.append(Hazard(DRAWS_ON_THE_CPU, self.snapshot.reads.location_of("random")))
        return result

    @property
    def may_draw_in_numpy(self) -> bool:
        """NumPy's functions cannot be seen being called, and another thread may be the one that draws."""
        if threading.active_count() == 1 or "random" in self.snapshot.loaded_names:
            return True
        return any(id(generator) in self.snapshot.objects for generator in object_kinds.global_generators())

    def reads_earlier_graph(self) -> bool:
        """Whether the call has read a lasting tensor with an autograd history, such as an RNN's state."""
        with torch_private.unobserved():
            return any(t.grad_fn and torch_private.storage_key(t) in self.access.read for t in self.snapshot.tensors)

    def note_hazard(self, cause: str, is_irreversible: bool, where: Location | None = None) -> None:
        if is_irreversible or len(self.hazards) < 8:
            self.hazards.append(Hazard(cause, where or script_location(), is_irreversible))
        if is_irreversible:
            raise Stopped

    def _stop_at_blind_spot(self) -> None:
        if blind_spot := self.snapshot.blind_spot():
            self.note_hazard(blind_spot[0], True, self.snapshot.reads.location_of(blind_spot[1]))

    def _on_event(self, frame: types.FrameType, event: str, native: Any) -> Interest | None:
        if self._muted_by is not None:
            if event == "return" and frame is self._muted_by:
                self._muted_by = None
            elif event == "call" and frame.f_globals.get("__package__") in _HELPING_PACKAGES:
                return None if frame.f_code is _DISPATCH else _NO_INTEREST
        elif event == "call":
            interest = (self._met.get(id(frame.f_code)) or self._meet(frame))[0]
            if interest is _MUTING:
                self._muted_by = frame
            elif interest.starts:
                self._check_standard(frame)
            return interest
        elif event == "c_call":
            known = self._met.get(id(frame.f_code))
            if known is not None and known[0].native_calls:
                self._check_native(frame, native)
        return None

    def _check_standard(self, frame: types.FrameType) -> None:
        if frame.f_code is _GAUSS and frame.f_locals["self"] is _GLOBAL_RANDOM:  # it keeps every second value back
            self.draws_in_python = self.draws_outside_torch = True
            self.note_hazard(DRAWS_ON_THE_CPU, False)
        elif frame.f_code is _READS_VARIABLE and self._is_the_scripts(frame):
            self.snapshot.learn_variable(frame.f_locals["key"])
        elif self._is_the_scripts(frame):
            for given in list(frame.f_locals.values()):
                self.handled.update(map(id, (given, *(own := object_kinds.attributes_of(given) or {}).values(), own)))

    def _meet(self, frame: types.FrameType) -> tuple[Interest, types.CodeType]:
        code, origin = frame.f_code, origin_of_namespace(frame.f_globals)
        known = self._met[id(code)] = _MUTING if code is _DISPATCH else _INTERESTS[origin], code
        if origin in (Origin.OURS, Origin.KERNEL):
            return known
        with torch_private.unobserved(), thread.having(in_bookkeeping=True):
            self.snapshot.learn(code, frame.f_globals)
            self.bindings.note(self.snapshot.tensors)
            self._stop_at_blind_spot()
        if origin is Origin.USER and "grad" in writes_of(code).keys:
            self.note_hazard("it assigns to `.grad`", True, script_location(frame))
        if origin is Origin.TORCH and (hazard := torch_private.action_of(code)):
            self.note_hazard(*hazard, script_location(frame))
        return known

    def _is_the_scripts(self, frame: Any) -> bool:
        """Python's library also works for torch and for the runtime."""
        while frame is not None and origin_of_namespace(frame.f_globals) is Origin.STANDARD:
            frame = frame.f_back
        return frame is not None and origin_of_namespace(frame.f_globals) in (Origin.USER, Origin.LIBRARY)

    def _check_native(self, frame: types.FrameType, native: Any) -> None:
        owner = native.__self__
        if native.__name__ not in _READING_METHODS:
            sorts_a_list = isinstance(owner, types.ModuleType) and owner.__name__ in ("_heapq", "_bisect")
            self.handled |= set(self.snapshot.objects) if sorts_a_list else {id(owner)}
        if (verdict := _judge(native, owner)) is not None and self._is_the_scripts(frame):
            self.draws_in_python |= owner is _GLOBAL_RANDOM
            self.draws_outside_torch |= self.draws_in_python
            self.note_hazard(*verdict, script_location(frame))


_HELPING_PACKAGES = (__package__, core.__name__, torch_private.__name__)  # TensorAccess calls into these at every op
_DISPATCH = inspect.unwrap(TensorAccess.__torch_dispatch__).__code__


def _judge(native: Any, owner: Any) -> tuple[str, bool] | None:
    """The cause and whether it is irreversible, or None for a function that only computes."""
    name = native.__name__
    if owner is None or isinstance(owner, types.ModuleType):
        module = getattr(owner, "__name__", None) or native.__module__ or "builtins"
        if module == "builtins" and name in _ACTING_BUILTINS:
            return f"it calls {name}, which a replay would skip", True
        if module in _COMPUTING_MODULES or name in _COMPUTING_FUNCTIONS or module.startswith(("torch", "numpy")):
            return None
        if is_flash_attention(module):
            return None
        acts = module != "time" and module.partition(".")[0] in sys.stdlib_module_names
        return f"it calls {module.lstrip('_')}.{name}, which a replay would skip", acts
    if isinstance(owner, random.Random | torch.Generator):
        return DRAWS_ON_THE_CPU, False
    if name in ("tofile", "dump"):
        return "it writes a file", True
    if name == "retain_grad":
        return "it keeps the gradient of an intermediate result", False
    kind: Any = type(owner)
    if kind.__name__ == "PyCapsule" or kind.__name__.startswith("pybind11_detail"):  # a C++ extension's function
        computes = str(native.__module__).startswith("torch") or is_flash_attention(str(native.__module__))
        return None if computes else (f"it calls {native.__module__}.{name}, which a replay would skip", False)
    if isinstance(owner, _COMPUTING_TYPES) or object_kinds.is_readable(kind) or object_kinds.is_array(owner):
        return None
    if origin_of_class(kind) is Origin.TORCH or str(kind.__module__).startswith(("numpy", "functools")):
        return None
    return f"it calls {kind.__name__}.{name}, which a replay would skip", True


def numpy_random_state() -> Any:
    if "numpy.random" not in sys.modules:
        return None
    name, keys, *rest = sys.modules["numpy.random"].get_state()
    return name, keys.tolist(), *rest
