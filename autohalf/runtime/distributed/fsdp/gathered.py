"""Holds the ranks to what `fully_shard` assumes: they gather the same blocks in turn, and train the same weights."""

import functools
import itertools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from ...casting.context import suspended
from ...core import meetings, torch_private
from ...core.autograd_graph import Ancestry
from ...core.meetings import Business
from ...core.owned import ByObject
from ...core.state import runtime


class GatheredWeights:
    """The whole weights that stand in a block during its passes. They keep their identity, but not their memory."""

    def __init__(self) -> None:
        self._numbers: ByObject[int] = ByObject()
        self._weights: list[weakref.ref[Tensor] | None] = []
        self._units = 0

    @property
    def exist(self) -> bool:
        return self._units > 0

    def watch(self, unit: nn.Module, slots: list[tuple[dict[str, Any], str, Tensor]]) -> None:
        first, places, versions = len(self._weights), [(table, name) for table, name, _ in slots], list[int]()
        self._weights += [None] * len(slots)
        self._units += 1

        def note_weights(*_: object) -> None:
            for number, (table, name) in enumerate(places, first):
                if table[name] not in self._numbers:
                    self._weights[self._numbers.set(table[name], number)] = weakref.ref(table[name])
            versions[:] = current_versions()

        def current_versions() -> list[int]:
            with torch_private.unobserved():
                return [torch_private.version_of(table[name]) for table, name in places]

        def check_for_writes(*_: object) -> None:
            if current_versions() != versions:
                raise RuntimeError(
                    f"autohalf: {kind} writes to its weights in forward, and their shards would not follow"
                )

        kind = type(unit).__name__.removeprefix("FSDP")
        unit.register_forward_pre_hook(functools.partial(_require_same_unit, self._units), prepend=True)
        unit.register_forward_pre_hook(note_weights)
        unit.register_forward_hook(check_for_writes, prepend=True)

    def reaching_all_used(self, loss: Tensor, graph: Ancestry, is_plain: bool) -> Tensor:
        """A block's gradients are reduced as one piece, of those weights that have one. Some may need zeros for it."""
        if not is_plain or CheckpointFunction in graph.functions:
            cause = "use_reentrant=True" if is_plain else "a backward pass with `inputs` or `create_graph`"
            raise RuntimeError(f"autohalf: {cause} cannot be used with --fsdp")
        if any(leaf not in self._numbers and type(leaf) is not Tensor for leaf in graph.leaves):
            raise RuntimeError("autohalf: with --fsdp, a loss can reach weights only through calls of sharded models")
        own = torch.zeros(len(self._weights), dtype=torch.int32, device="cpu")
        own[[number for number in map(self._numbers.get, graph.leaves) if number is not None]] = 1
        dist.all_reduce(anywhere := own.clone(), dist.ReduceOp.MAX)
        unused = [weight() for weight in itertools.compress(self._weights, (anywhere - own).tolist()) if weight]
        return _WithZeros.apply(loss, *unused) if unused else loss


class _WithZeros(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, *weights: Tensor) -> Tensor:
        ctx.kinds = [(weight.shape, weight.dtype, weight.device) for weight in weights]
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient, *(torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in ctx.kinds)


def _require_same_unit(number: int, unit: nn.Module, _: object) -> None:
    if torch_private.in_backward():
        return
    with suspended():
        spans = meetings.meet(Business.GATHERING, [number])
    if spans is None or not spans[0].is_agreed:
        raise RuntimeError(
            f"autohalf: rank {runtime.ranks.rank} calls {type(unit).__name__.removeprefix('FSDP')} alone, and holds "
            "only a shard of it. With --fsdp, all ranks have to evaluate at the same steps, and the choice of blocks "
            "cannot depend on the samples or on random draws."
        )
