"""In an epoch, each rank draws its own dropout and noise. Between epochs all split and evaluate alike."""

import zlib
from typing import NamedTuple

import torch

from ..core import ranks
from ..core.state import runtime


class _Parting(NamedTuple):
    epoch: object
    common: torch.Tensor  # the state that all ranks had
    own: torch.Tensor  # the one that this rank went on with
    seed: int


class _Streams:
    parting: _Parting | None = None


def part(epoch: object) -> None:
    """Rank 0 keeps the stream of the one process."""
    common = torch.get_rng_state()
    if runtime.ranks.rank:
        torch.manual_seed(int(torch.randint(1 << 48, (), device="cpu")) + runtime.ranks.rank)
    runtime.part(_Streams).parting = _Parting(epoch, common, torch.get_rng_state(), torch.initial_seed())


def join() -> None:
    runtime.part(_Streams).parting = None
    ranks.share_random_state()
    on_gpu = ranks.from_rank_0(torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None)
    if on_gpu is not None and runtime.ranks.rank and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(on_gpu)


def join_in_silence(epoch: object) -> None:
    """The host's stream, without a collective: an error on one rank alone may be what has ended the epoch."""
    parting = runtime.part(_Streams).parting
    if parting is None or parting.epoch is not epoch or parting.seed != torch.initial_seed():
        return
    if torch.equal(torch.get_rng_state(), parting.own):
        torch.set_rng_state(parting.common)
    else:  # going back would repeat this epoch's draws
        torch.default_generator.manual_seed(zlib.crc32(bytes(parting.common.tolist())))
