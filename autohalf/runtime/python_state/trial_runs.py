"""Runs a call again for the runtime's own purposes, and then takes back all that it did."""

import contextlib
import random
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch

from ..core import torch_private
from ..core.autocast_state import with_own_weight_cache
from ..core.origins import Location
from ..core.refusals import first_line
from ..core.thread_state import thread
from . import other_threads
from .places import Change
from .snapshot import Reads, Snapshot
from .watcher import Stopped, Watcher, all_eager, numpy_random_state


class NoTrial(Exception):
    """The call cannot be run an extra time. Nothing has changed."""

    def __init__(self, cause: str, where: Location | None = None, *, error: type | None = None) -> None:
        super().__init__(cause)
        self.cause, self.where = cause, where
        self.is_out_of_memory = error is torch.OutOfMemoryError
        self.has_failed = error is not None and not self.is_out_of_memory


class TrialRuns:
    """Any number of runs from one state. The first is watched, which shows what each of them has to take back."""

    def __init__(
        self, roots: Iterable[Any], reads: Reads | None = None, skipped: Collection = (), *, judges_ops: bool = True
    ) -> None:
        """Without `judges_ops` the watch is cheaper, and does not tell whether a CUDA graph could hold the ops."""
        self._roots, self._reads, self._skipped, self._judges_ops = list(roots), reads, skipped, judges_ops
        self._watchers: dict[tuple, Watcher] = {}
        self.watcher: Watcher  # these two are of the latest run
        self.changes: list[Change] = []

    @torch_private.outside_the_compiler
    def run(self, call: Callable[[], Any], *, eager: bool = True) -> Any:
        """The result must not hold on to the call's tensors. The first run has to be eager."""
        kind = torch.is_grad_enabled(), thread.probe is None  # under each, the code may take other branches
        watcher = self._watchers.get(kind)
        try:
            with thread.having(in_trial_run=True, has_graph_owner=True, eager_only=eager), with_own_weight_cache():
                if watcher is None:
                    watcher = Watcher(Snapshot(self._roots, self._reads, self._skipped), judges_ops=self._judges_ops)
                    with self._taken_back(watcher):
                        result = watcher.run(call)
                    self._watchers[kind] = watcher
                    return result
                with self._taken_back(watcher), all_eager() if eager else contextlib.nullcontext():
                    return call()
        except Stopped:
            hazard = next(hazard for hazard in watcher.hazards if hazard.is_irreversible)  # type: ignore[union-attr]
            problem = NoTrial(hazard.cause, hazard.where)
        except torch.OutOfMemoryError:
            problem = NoTrial("there is too little free GPU memory for an extra pass", error=torch.OutOfMemoryError)
        except Exception as error:
            problem = NoTrial(f"an extra pass fails ({type(error).__name__}: {first_line(error)})", error=type(error))
        raise problem  # outside the handler, whose traceback holds the pass's tensors

    @contextlib.contextmanager
    def _taken_back(self, watcher: Watcher) -> Iterator[None]:
        python, numpy, host = random.getstate(), numpy_random_state(), torch.get_rng_state()
        gpus = {gpu: torch.cuda.get_rng_state(gpu) for gpu in _gpus_in_use()}
        try:
            yield
        finally:
            # Only what this thread drew from: another one may be sampling the next batch.
            if watcher.draws_in_python:
                random.setstate(python)
            if numpy and watcher.may_draw_in_numpy:
                sys.modules["numpy.random"].set_state(numpy)
            for device in watcher.access.random_devices:
                if device.type == "cpu":
                    torch.set_rng_state(host)
                elif device in gpus:
                    torch.cuda.set_rng_state(gpus[device], device)
            watcher.access.undo_writes()
            if watcher.bindings.restore():
                watcher.note_hazard("it replaces the memory or the shape of a tensor that it did not make", False)
            if watcher.snapshot.clear_spoiled_caches(all_that_grew=bool(thread.probe and thread.probe.disturbance)):
                watcher.note_hazard("it keeps activations in a cache", False)
            self.watcher = watcher
            self.changes = other_threads.own_changes(watcher.snapshot.changes(), watcher.snapshot, watcher.handled)
            watcher.snapshot.restore(self.changes)
            if (reordered := watcher.snapshot.restore_order()) is not None:
                watcher.note_hazard(f"it changes the order of `{reordered}`", False)


def without_saved_tensors(trials: TrialRuns, call: Callable[[], Any]) -> Any:
    """An eager run with gradients enabled, in the memory of one without."""

    def discarding() -> Any:
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, _refuse_to_unpack):
            return call()

    try:
        return trials.run(discarding)
    except NoTrial as problem:
        if not problem.has_failed:
            raise
    return trials.run(call)  # the call may differentiate something itself


def _refuse_to_unpack(_: None) -> torch.Tensor:
    raise RuntimeError("this pass keeps no activations")


def _gpus_in_use() -> list[torch.device]:
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return [torch.device("cuda", index) for index in range(count)]
