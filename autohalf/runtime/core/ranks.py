"""The process group of a one-process script under torchrun, and what only its first rank does."""

import atexit
import functools
import logging
import os
import random
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from . import launchers, meetings
from .meetings import Business
from .state import runtime


def join() -> None:
    if runtime.ranks.size or "AUTOHALF_RANK_JOINED" in os.environ or not launchers.is_launched():
        return  # the second: a loader's spawned worker
    if runtime.recipe is not None and runtime.recipe.own_group:
        return
    backend = launchers.take_own_card()
    os.environ["AUTOHALF_RANK_JOINED"] = "1"
    if not dist.is_initialized():
        dist.init_process_group(backend)
    enter_group()
    share_random_state()
    if runtime.ranks.rank:
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
        logging.disable(logging.INFO)
        os.environ.update(WANDB_MODE="disabled", TQDM_DISABLE="1")


def enter_group() -> None:
    if not runtime.ranks.size:
        atexit.register(_leave)
        runtime.ranks.rank, runtime.ranks.size = dist.get_rank(), dist.get_world_size()
        meetings.open_place()


def _leave() -> None:
    meetings.close_place()
    if dist.is_initialized():
        dist.destroy_process_group()


def from_rank_0(value: Any) -> Any:
    held = [value]
    dist.broadcast_object_list(held, 0, device=torch.device("cpu"))
    return held[0]


def from_each_rank(value: Any) -> list[Any]:
    """In the order of the ranks."""
    gathered: list[Any] = [None] * runtime.ranks.size
    dist.all_gather_object(gathered, value, meetings.host_group())
    return gathered


def share_random_state() -> None:
    """So that a script without a seed makes the same data, splits and weights on every rank."""
    try:
        from numpy import random as numpy_random
    except ImportError:
        numpy_random = None
    python, own, numpy = from_rank_0(
        (random.getstate(), torch.get_rng_state(), numpy_random and numpy_random.get_state())
    )
    random.setstate(python)
    torch.set_rng_state(own)
    if numpy_random:
        numpy_random.set_state(numpy)


class _Nothing:
    """What the other ranks get in place of a writer: it takes any use."""

    def __getattr__(self, name: str) -> "_Nothing":
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> "_Nothing":
        return self

    def __enter__(self) -> "_Nothing":
        return self

    def __exit__(self, *error: object) -> None:
        pass


def on_rank_0(write: Callable[..., Any]) -> Callable[..., Any]:
    """`write`, but the other ranks change no file."""
    if runtime.ranks.size < 2:
        return write

    def call(*args: Any, **kwargs: Any) -> Any:
        # While the script sets up, all ranks take one path, and may test for what is made here. Later a save may
        # depend on a rank's own clock, and the others have better things to do than to wait.
        is_together = not runtime.ranks.is_training and meetings.meet(Business.ASIDE) is not None
        try:
            if runtime.ranks.rank == 0:
                return write(*args, **kwargs)
            if getattr(write, "__name__", "") == "open" and args:
                return open(os.devnull, *args[1:], **kwargs)
            return _Nothing()
        finally:
            if is_together:
                meetings.meet(Business.WAITING)

    return call


def after_rank_0(read: Callable[..., Any]) -> Callable[..., Any]:
    """`read`, once rank 0 has been through it: what that saved or downloaded is then complete."""
    if runtime.ranks.size < 2:
        return read

    @functools.wraps(read, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if meetings.meet(Business.ASIDE) is None:
            return read(*args, **kwargs)
        if runtime.ranks.rank:
            meetings.meet(Business.WAITING)
        try:
            return read(*args, **kwargs)
        finally:
            if runtime.ranks.rank == 0:
                meetings.meet(Business.WAITING)
            meetings.meet(Business.WAITING)  # rank 0 may go on to remove or overwrite the file

    return call
