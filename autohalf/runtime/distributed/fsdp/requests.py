"""A rank that evaluates or saves alone needs the others' shards. They hand them over at their next meeting."""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ...casting.context import suspended
from ...core import meetings, torch_private
from ...core.meetings import Business
from ...core.origins import script_location
from ...core.patches import Patch, Patcher
from ...core.state import runtime

Gather = Callable[[Any], None]


class Requests:
    """What a rank can ask for. All ranks add to them together, so a number means the same to each."""

    def __init__(self) -> None:
        self._known: list[tuple[weakref.ref, Gather, Callable[[Any], bool]]] = []
        # A rank that has left the script's `main` may still be asked. They are let go when another model is sharded.
        self.kept_alive: list[Any] = []
        meetings.serve_with(self._answer)
        runtime.patches.install(Patch.SHARDED_STATE, _watch_exit, target=sys)

    def add(self, owner: Any, gather: Gather, can_gather: Callable[[Any], bool] = lambda _: True) -> int:
        """`gather(owner)` makes the collectives that the asking rank makes."""
        self._known.append((weakref.ref(owner), gather, can_gather))
        self.kept_alive.append(owner)
        return len(self._known)

    def _answer(self, request: int) -> Callable[[], None] | None:
        reference, gather, can_gather = self._known[request - 1]
        owner = reference()
        return functools.partial(_unseen, gather, owner) if owner is not None and can_gather(owner) else None


def _watch_exit(patcher: Patcher) -> None:
    """torch.multiprocessing.spawn catches a rank's error, and exits with a status."""
    plain = sys.exit

    def exit(status: Any = None) -> None:
        if status:
            meetings.serve_with(None)
        plain(status)

    patcher.replace(sys, "exit", exit)


def _unseen(gather: Gather, owner: Any) -> None:
    with suspended(), torch_private.unobserved(), torch.inference_mode(False), torch.no_grad():
        gather(owner)


def ask(request: int, what: str) -> None:
    """When it returns, all ranks are about to make the request's collectives."""
    if meetings.meet(Business.GATHERING, request=request) is None:
        raise RuntimeError(
            f"autohalf: rank {runtime.ranks.rank} {what} alone at {script_location()}, and holds only a shard of it. "
            "The other ranks have ended, or are in the middle of a pass."
        )
