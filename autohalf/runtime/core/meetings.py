"""Finds out whether all ranks have come to one place, before a collective that would otherwise wait for ever.

A script that was written for one process may evaluate, save or load on one rank alone, as when it goes by the clock. So
each rank first says what it is about to do. If they differ, those with the least urgent business go on alone, and the
others ask again. The ranks meet on the host, so nothing waits for the GPU.

Under --fsdp, a rank cannot evaluate or save alone. It brings a request, which the others serve before they ask again.
"""

import collections
import enum
import os
import sys
import threading
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from . import torch_private
from .origins import script_location
from .state import runtime


class Business(enum.IntEnum):
    """In rising order of urgency."""

    ASIDE = enum.auto()  # a file, or a call without gradients
    FORWARD = enum.auto()
    READING_GRADIENTS = enum.auto()
    GATHERING = enum.auto()  # of sharded weights
    BACKWARD = enum.auto()
    STEP = enum.auto()
    EPOCH = enum.auto()
    WAITING = enum.auto()  # for rank 0 to be done with a file
    COLLECTIVE = enum.auto()  # one of the script's own
    LEAVING = enum.auto()


class Span(NamedTuple):
    """Of one figure, over the ranks."""

    least: int
    most: int

    @property
    def is_agreed(self) -> bool:
        return self.least == self.most


MAX_FIGURES = 6
_ALWAYS = 1 << 48


class _Place:
    def __init__(self) -> None:
        self.group: Any = None  # None once a rank has left
        self.owner: tuple[int, int] | None = None  # the process and the thread that take part
        self.earlier: collections.Counter[int] = collections.Counter()  # meetings, by their topic
        self.answer: Callable[[int], Callable[[], None] | None] | None = None


def open_place() -> None:
    place = runtime.part(_Place)
    place.group, place.owner = dist.new_group(backend="gloo"), (os.getpid(), threading.get_ident())


def close_place() -> None:
    """Whoever waits for this rank then goes on alone."""
    place = runtime.part(_Place)
    if place.answer is not None and not hasattr(sys, "last_value"):  # which an uncaught error sets
        meet(Business.LEAVING)
    if place.group is not None and dist.is_initialized():
        dist.destroy_process_group(place.group)
    place.group = None


def host_group() -> Any:
    """For tensors on the CPU, which the script's own group may not take."""
    return runtime.part(_Place).group


def takes_part() -> bool:
    """False in other threads, and in a loader's workers."""
    return runtime.part(_Place).owner == (os.getpid(), threading.get_ident())


def serve_with(answer: Callable[[int], Callable[[], None] | None] | None) -> None:
    """`answer` gives what this rank does for another's request, or None if it cannot.

    A rank that serves waits for the others when it leaves. One that has failed must not: they may be in a collective
    which only its end would break off.
    """
    runtime.part(_Place).answer = answer


def meet(business: Business, figures: Sequence[int] = (), *, request: int = 0) -> list[Span] | None:
    """The spans of the ranks' figures, or None if this rank is here alone. With a request: if it is not served."""
    if runtime.ranks.size < 2:
        return [Span(figure, figure) for figure in figures]
    place = runtime.part(_Place)
    if not takes_part():
        return None
    topic = zlib.crc32(f"{business.name} {script_location() if business <= Business.FORWARD else ''}".encode())
    # What may be done alone is the more urgent, the more often all ranks have done it together.
    habit = place.earlier[topic] if business < Business.GATHERING else _ALWAYS
    urgency = habit * len(Business) + business
    own = [urgency, topic, request, *figures, *[0] * (MAX_FIGURES - len(figures))]
    while place.group is not None:
        try:
            urgencies, topics, requests, *spans = _spans(own, place.group)
        except RuntimeError:  # another rank has ended
            place.group = None
            break
        if not requests.is_agreed:
            is_own = request == requests.most
            serve = place.answer(requests.most) if place.answer and not is_own else None
            is_served = _spans([is_own or serve is not None], place.group)[0].least
            if is_own:
                return [] if is_served else None
            if serve and is_served:
                serve()
        elif topics.is_agreed:
            place.earlier[topic] += 1
            return spans[: len(figures)]
        elif urgency == urgencies.least:
            break
    return None


def meet_for_certain(business: Business, figures: Sequence[int] = ()) -> list[Span]:
    if (spans := meet(business, figures)) is None:
        raise RuntimeError(
            f"autohalf: rank {runtime.ranks.rank} trains on alone at {script_location()}. Another rank has failed, or "
            "the script takes a decision by the clock or by a figure that each rank computes from its own samples."
        )
    return spans


def _spans(own: list[int], group: Any) -> list[Span]:
    with torch_private.unobserved():
        bounds = torch.tensor([[-figure, figure] for figure in own], dtype=torch.int64, device="cpu")
        dist.all_reduce(bounds, dist.ReduceOp.MAX, group)
        return [Span(-negated, most) for negated, most in bounds.tolist()]
