"""What the script's other threads may do while a call of ours is watched or captured."""

import sys
import threading
import time
import types
from collections.abc import Iterator

from ..core.origins import Origin, origin_of_namespace
from . import places
from .code_names import names_in, writes_of
from .places import Change
from .snapshot import Snapshot

WAKING_S = 0.005  # a pool's idle worker takes up a job that was just submitted
_THE_SCRIPTS = (Origin.USER, Origin.LIBRARY)
_DRAWING = frozenset({
    "rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "normal", "normal_", "uniform_",
    "random_", "exponential_", "bernoulli", "bernoulli_", "multinomial", "poisson", "dropout", "Dropout", "sample",
    "rsample", "generate", "gumbel_softmax",
})  # fmt: skip


def own_changes(changes: list[Change], snapshot: Snapshot, handled: set[int]) -> list[Change]:
    """Without those that the call's code cannot have made. `handled` are objects that it gave to other code."""
    if not changes or threading.active_count() == 1:
        return changes
    run = (code for code, space in snapshot.reads.code.values() if origin_of_namespace(space) in _THE_SCRIPTS)
    writes = list(map(writes_of, run))

    def is_possible(change: Change) -> bool:
        place = change.place
        if id(place.target) in handled or any(own.computes_names or change.key in own.keys for own in writes):
            return True
        if isinstance(place, places.Attributes | places.Slots):
            return False
        if type(place) not in (places.Entries, places.Items, places.Members) or place.label.startswith("_"):
            return True  # torch fills a module's own tables
        return any(own.computes_keys or (own.augments and type(place) is not places.Entries) for own in writes)

    return list(filter(is_possible, changes))


def may_draw_random_numbers() -> bool:
    """Whether another thread is running code that can. On the GPU, its draws would fail during a capture."""
    if threading.active_count() == 1:
        return False
    time.sleep(WAKING_S)
    for ident, innermost in sys._current_frames().items():
        if ident != threading.get_ident() and (frames := list(_scripts_frames(innermost))):
            code = [(frame.f_code, frame.f_globals) for frame in frames]
            named = (frame.f_locals.get(name) for frame in frames for name in frame.f_code.co_varnames)
            reach = Snapshot([item for item in named if callable(item)], for_dataset=True)
            for function, namespace in code:
                reach.learn(function, namespace)
            if any(not _DRAWING.isdisjoint(names_in(function).loaded) for function, _ in reach.reads.code.values()):
                return True
    return False


def _scripts_frames(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    while frame is not None:
        if origin_of_namespace(frame.f_globals) is Origin.USER:
            yield frame
        frame = frame.f_back
