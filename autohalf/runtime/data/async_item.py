"""Reads numbers from the GPU without waiting for it. The sums are Python's own, in the script's order."""

import collections
import sys
import threading
from typing import Any

import torch

from ..core import activity
from ..core.origins import Location
from ..core.refusals import FastPath, refuse
from ..core.state import runtime
from ..script_code.needed_waits import why_wait_is_needed
from ..script_code.totals import why_visible
from .pending_number import Pending, plain

MAX_UNREAD = 16


class _Unread(threading.local):
    def __init__(self) -> None:
        self.numbers: collections.deque[Pending] = collections.deque()


_unread = _Unread()


def async_item(source: Any) -> Any:
    """`source.item()`. Where the calling code cannot tell the difference, it arrives when `sync_items` asks for it."""
    is_number = isinstance(source, torch.Tensor) and source.numel() == 1 and (source.is_cuda or source.is_cpu)
    if runtime.recipe is None or not is_number or torch.compiler.is_compiling():
        return source.item()
    caller = sys._getframe(1)
    if reason := why_visible(caller, (int, float, Pending)) or why_wait_is_needed(caller, source.is_cuda):
        where = Location(caller.f_code.co_filename, caller.f_lineno)
        refuse(FastPath.ASYNC_ITEM, f"line {where.line}", f"it waits for the GPU, since {reason}", where=where)
        return source.item()
    copy = source.detach().to("cpu", non_blocking=True, copy=True)
    arrived = torch.cuda.current_stream(source.device).record_event() if source.is_cuda else None

    def read() -> Any:
        if arrived:
            arrived.synchronize()
        return copy.item()

    activity.count(activity.Event.DEFERRED_READ)
    _unread.numbers.append(pending := Pending(read))
    if len(_unread.numbers) > MAX_UNREAD:
        _unread.numbers.popleft().value()
    return pending


def sync_items(total: Any) -> Any:
    """The plain number. A list is settled in place, and returned."""
    if type(total) is list:
        for index, item in enumerate(total):
            if type(item) is Pending:
                total[index] = item.value()
    return plain(total)


# As earlier releases wrote them.
later, settled = async_item, sync_items
