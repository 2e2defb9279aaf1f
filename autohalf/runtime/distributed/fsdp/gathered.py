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
from ...core.state import ModelState, runtime
from ...core.tensors import is_shard
from ...core.thread_state import thread
from ...params import grad_store
from .requests import Requests, ask


class GatheredWeights:
    """The whole weights that stand in a block during its passes. They keep their identity, but not their memory."""

    def __init__(self) -> None:
        self._numbers: ByObject[int] = ByObject()
        self._weights: list[weakref.ref[Tensor] | None] = []
        self._shards: list[weakref.ref[Tensor]] = []  # at the same places
        self._units = 0

    @property
    def exist(self) -> bool:
        return self._units > 0

    def watch(self, model: ModelState, unit: nn.Module, slots: list[tuple[dict[str, Any], str, Tensor]]) -> None:
        first, places, versions = len(self._weights), [(table, name) for table, name, _ in slots], list[int]()
        self._weights += [None] * len(slots)
        self._shards += [weakref.ref(table[name]) for table, name in places]
        self._units, owner = self._units + 1, weakref.ref(model)
        request = runtime.part(Requests).add(unit, _serve_pass, functools.partial(_is_at_rest, _path_of(unit, places)))

        def note_weights(*_: object) -> None:
            for number, (table, name) in enumerate(places, first):
                if table[name] not in self._numbers:
                    self._weights[self._numbers.set(table[name], number)] = weakref.ref(table[name])
                    runtime.weight(table[name]).model = owner  # by which loss scaling finds the shards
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
        unit.register_forward_pre_hook(functools.partial(_require_same_unit, request), prepend=True)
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
        dist.all_reduce(anywhere := own.clone(), dist.ReduceOp.MAX, meetings.host_group())
        unused = [weight() for weight in itertools.compress(self._weights, (anywhere - own).tolist()) if weight]
        return _WithZeros.apply(loss, list(itertools.compress(self._shards, anywhere.tolist())), *unused)


class _WithZeros(torch.autograd.Function):
    """It is not `repeatable`, so no loss scale is found by trial passes, each of which would reduce the gradients."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, shards: list[weakref.ref[Tensor]], *weights: Tensor) -> Tensor:
        ctx.shards = shards
        ctx.kinds = [(weight.shape, weight.dtype, weight.device) for weight in weights]
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if thread.loss_scale:  # it tells by the versions which gradients a pass has added to, and FSDP leaves them
            shards = [shard for reference in ctx.shards if (shard := reference()) is not None]
            torch.autograd.graph.increment_version(grad_store.Gradients(shards).tensors)
        return gradient, None, *(torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in ctx.kinds)


def _require_same_unit(number: int, unit: nn.Module, _: object) -> None:
    if torch_private.in_backward():
        return None
    name = type(unit).__name__.removeprefix("FSDP")
    with suspended():
        if not torch.is_grad_enabled():
            return ask(number, f"calls {name}")
        spans = meetings.meet(Business.GATHERING, [number])
    if spans is None or not spans[0].is_agreed:
        raise RuntimeError(
            f"autohalf: rank {runtime.ranks.rank} calls {name} alone with gradients, and holds only a shard of it. "
            "With --fsdp, the choice of blocks in training cannot depend on the samples or on random draws, and a rank "
            "that evaluates alone needs torch.no_grad()."
        )
    return None


def _serve_pass(unit: Any) -> None:
    unit.unshard()
    unit.reshard()


def _path_of(unit: nn.Module, places: list[tuple[dict[str, Any], str]]) -> str | None:
    """Of one of the weights that it gathers itself. A table would keep the weights alive."""
    own = {id(table[name]) for table, name in places}
    return next((path for path, weight in unit.named_parameters() if id(weight) in own), None)


def _is_at_rest(path: str | None, unit: nn.Module) -> bool:
    """During its own pass a unit has its whole weights, and would not gather them again."""
    return path is None or is_shard(unit.get_parameter(path))
