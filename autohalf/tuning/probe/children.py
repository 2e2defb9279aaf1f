"""Follows training into the processes that a script starts with `mp.spawn` or `mp.Process`."""

import contextlib
import multiprocessing.process
import multiprocessing.spawn
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...common.after_import import patch
from ..measurement import Measurement, Plan, own_rank, set_own_rank

if TYPE_CHECKING:
    from .process import Probe

_NEVER_TRAIN = ("torch.", "multiprocessing", "concurrent")  # such as loader workers, and those of the compiler
_LAUNCHERS = ("torch.multiprocessing", "torch.distributed")
SEATS_A_PROCESS = 100


class Children:
    """A child that is started before its parent has trained gets a seat: a number that is the same in every run."""

    def __init__(self, probe: "Probe") -> None:
        self._probe, self._started, self._starting = probe, 0, 0
        patch(multiprocessing.process.BaseProcess, "start", self._on_start)
        patch(multiprocessing.process.BaseProcess, "run", self._on_run)
        patch(multiprocessing.spawn, "get_preparation_data", self._on_preparation)
        os.register_at_fork(after_in_child=self._on_fork)

    def _on_start(self, start: Callable[..., None], process: Any) -> None:
        home = getattr(getattr(process, "_target", None), "__module__", None) or ""
        may_train = home.startswith(_LAUNCHERS) or not home.startswith(_NEVER_TRAIN)
        if self._probe.is_here and not self._probe.has_trained and may_train:
            self._started += 1
            self._starting = SEATS_A_PROCESS * self._probe.found.seat + self._started
        try:
            start(process)
        finally:
            self._starting = 0

    def _on_fork(self) -> None:
        if seat := self._starting:
            self._started = self._starting = 0
            self._probe.go_on_in_child(seat)

    def _on_preparation(self, prepare: Callable[..., dict], name: str) -> dict:
        """A spawned child unpickles this before it imports the script."""
        return prepare(name) | ({"autohalf": _NewProbe(self._probe, self._starting)} if self._starting else {})

    def _on_run(self, run: Callable[..., None], process: Any) -> None:
        return self._probe.watch(lambda: run(process), must_train=False) if self._probe.is_here else run(process)


class _NewProbe:
    def __init__(self, parent: "Probe", seat: int) -> None:
        self._parent, self._seat = parent, seat

    def __reduce__(self) -> tuple:
        found = self._parent.found
        return type(self._parent), (
            self._parent.plan,
            Measurement(seat=self._seat, seeds=found.seeds, flags=found.flags),
        )


def take_rank(plan: Plan, found: Measurement) -> None:
    """As a process begins to train. Rank 0 is measured, and decides when all stop."""
    import torch.distributed as dist

    if dist.is_available() and dist.is_initialized():
        found.ranks = dist.get_world_size()
        set_own_rank(dist.get_rank())
    elif not own_rank() and not _leads(plan, found.seat):
        set_own_rank(found.seat + 1)


def _leads(plan: Plan, seat: int) -> bool:
    if plan.leader is not None:
        return seat == plan.leader
    with contextlib.suppress(FileExistsError):
        Path(plan.folder, "leader").touch(exist_ok=False)
        return True
    return False
