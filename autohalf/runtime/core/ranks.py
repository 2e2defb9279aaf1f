"""The process group of a one-process script under torchrun, and what only its first rank does."""

import atexit
import contextlib
import functools
import logging
import os
import random
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .state import runtime


def join() -> None:
    """Each rank sees only its own card, so that "cuda", `.cuda()` and DataParallel all mean that one."""
    if runtime.ranks.size or "WORLD_SIZE" not in os.environ or "AUTOHALF_RANK_JOINED" in os.environ:
        return  # the last: a loader's spawned worker
    os.environ["AUTOHALF_RANK_JOINED"] = "1"
    local = int(os.environ.get("LOCAL_RANK", "0"))
    if (cards := torch.cuda.device_count()) and local >= cards:
        raise RuntimeError(f"autohalf: local rank {local} has no GPU of its own, as there are only {cards}")
    if cards > 1:
        if torch.cuda.is_initialized():
            raise RuntimeError("autohalf: the script uses the GPU before autohalf.configure; move that line up")
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[local] if visible else str(local)
    dist.init_process_group("cpu:gloo,cuda:nccl" if cards else "gloo")
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    runtime.ranks.rank, runtime.ranks.size = dist.get_rank(), dist.get_world_size()
    share_random_state()
    if runtime.ranks.rank:
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
        logging.disable(logging.INFO)
        os.environ.update(WANDB_MODE="disabled", TQDM_DISABLE="1")


def from_rank_0(value: Any) -> Any:
    held = [value]
    dist.broadcast_object_list(held, 0, device=torch.device("cpu"))
    return held[0]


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


def wait_for_all() -> None:
    dist.all_reduce(torch.zeros(1))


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
        # depend on a rank's own clock, and waiting for the others could last for ever.
        with _in_step() if not runtime.ranks.is_training else contextlib.nullcontext():
            if runtime.ranks.rank == 0:
                return write(*args, **kwargs)
            if getattr(write, "__name__", "") == "open" and args:
                return open(os.devnull, *args[1:], **kwargs)
            return _Nothing()

    return call


@contextlib.contextmanager
def _in_step() -> Any:
    wait_for_all()
    try:
        yield
    finally:
        wait_for_all()


def after_rank_0(read: Callable[..., Any]) -> Callable[..., Any]:
    """`read`, once rank 0 has been through it: what that saved or downloaded is then complete."""
    if runtime.ranks.size < 2:
        return read

    @functools.wraps(read, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if runtime.ranks.rank:
            wait_for_all()
        try:
            return read(*args, **kwargs)
        finally:
            if runtime.ranks.rank == 0:
                wait_for_all()

    return call
