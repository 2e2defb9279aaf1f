"""A region runs on the first of its executors that accepts a call, and eagerly if none does."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch

from ..core.origins import Location, script_location
from ..core.refusals import FastPath, refuse
from ..core.thread_state import thread
from .call import Call

Rest = Callable[[Call], Any]


class Region:
    """It keeps none of the script's objects, which each call brings along, so a discarded model frees its graphs."""

    def __init__(
        self, name: str, kinds: Iterable[Callable[["Region"], "Executor"]], where: Location | None = None
    ) -> None:
        self.name, self.where = name, where or script_location()
        self.training_calls = self.other_calls = 0  # before the present one
        self.executors = [kind(self) for kind in kinds]

    def __call__(self, call: Call) -> Any:
        if thread.in_trial_run and thread.eager_only:
            return call.run()
        is_own = thread.in_own_call
        result = self._offer(0, call)
        if is_own and torch.is_grad_enabled():
            self.training_calls += 1
        elif is_own:
            self.other_calls += 1
        return result

    def _offer(self, start: int, call: Call) -> Any:
        for place in range(start, len(self.executors)):
            if self.executors[place].is_enabled:
                return self.executors[place].run(call, functools.partial(self._offer, place + 1))
        return call.run()


class ModelRegion:
    """The part of a model's state that holds its region."""

    region: Region | None = None


class Executor:
    """One way to run a region. `run` returns the call's result, and hands what it does not take on to `rest`."""

    path: FastPath

    def __init__(self, region: Region) -> None:
        # A cycle would keep GPU memory until the next collection.
        self.region = cast(Region, region if isinstance(region, weakref.ProxyTypes) else weakref.proxy(region))
        self.is_enabled = True

    def run(self, call: Call, rest: Rest) -> Any:
        raise NotImplementedError

    def skip(self, cause: str, call: Call, rest: Rest, *, quiet: bool = True) -> Any:
        """Refuse this call alone."""
        refuse(self.path, self.region.name, cause, where=self.region.where, quiet=quiet)
        return rest(call)

    def give_up(
        self,
        cause: str,
        remedy: str = "",
        where: Location | None = None,
        affected_calls: tuple[int, int] | None = None,
        *,
        quiet: bool = False,
    ) -> None:
        """Refuse all calls from now on."""
        self.is_enabled = False
        refuse(
            self.path,
            self.region.name,
            cause,
            remedy,
            where=where or self.region.where,
            quiet=quiet,
            affected_calls=affected_calls,
        )
