"""All of the runtime's state: one object for the process, one for each model and one for each weight."""

import collections
import itertools
import os
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ...recipe import Recipe
from .owned import ByObject, HasParts
from .patches import Patches

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn


class ModelState(HasParts):
    """What is known of one outermost module. It does not keep the module alive."""

    def __init__(self, module: "nn.Module", recipe: Recipe, device: "torch.device", number: int) -> None:
        super().__init__()
        self.number, self.thread = number, threading.get_ident()  # in the order of first calls, and who made the last
        self.module, self.name = weakref.ref(module), type(module).__name__
        self.recipe, self.device = recipe, device
        self.policy: Any = None  # how it is cast; None in fp32
        self.has_run_in_fp16 = False
        self.retains_graphs = False  # for `autograd.grad` in fp16, which may have to repeat its pass
        self.is_called_by_script = False  # and not only as a part of a model that runs in parts
        self.process_group: Any = None  # if its gradients are exchanged among ranks
        self.is_sharded = False
        self.obstacle_under_ranks: str | None = None  # to graphs and compiling, under --ddp
        self.revision = 0  # counts the changes to how the runtime runs it, which CUDA graphs must follow

    @property
    def may_group_weights(self) -> bool:
        """DistributedDataParallel finds unused weights by walking the graph, where a group would hide them."""
        return self.process_group is None or (bool(runtime.ranks.size) and not self.is_sharded)


class WeightState:
    """What is known of one parameter. It does not keep the parameter alive."""

    __slots__ = (
        "clipping", "copy", "copy_source", "delivered_with", "grad", "grad_factor", "input_verdicts", "is_exposed",
        "model", "only_in_16_bits", "overflowed", "weight",
        "has_own_nans", "has_optimizer", "is_replaced", "static_sums",
    )  # fmt: skip

    def __init__(self, weight: "Tensor") -> None:
        self.weight = weakref.ref(weight)
        self.model: weakref.ref[ModelState] | None = None  # the one in which it last ran in fp16
        self.only_in_16_bits: bool | None = None  # None until a pass has used it
        self.input_verdicts: dict[Any, bool] = {}  # for the weight, or a slice of it: whether its input fits 16 bits
        # At O3; see params/bf16_weights.py.
        self.copy: Tensor | None = None
        self.copy_source: tuple[int, int] | None = None  # the weight's version and address when the copy was made
        self.is_exposed = False
        # See params/grad_store.py.
        self.grad: Tensor | None = None
        self.grad_factor: Tensor | None = None
        self.delivered_with: list[WeightState] = []
        self.clipping: dict[Any, Any] = {}  # the kernel's tables for the parameter lists that start with this one
        self.static_sums: list[Any] = []  # the same, for lists whose gradients all lie in static buffers
        self.overflowed: tuple[weakref.ref, int] | None = None  # the gradient that was emptied, and its version then
        self.has_optimizer = False  # one has taken a step with it since it ran in fp16
        self.is_replaced = False  # by its shard, under --fsdp
        self.has_own_nans = False  # its gradient is not finite at any loss scale, so the original's is not either


@dataclass
class Log:
    """What the runtime did and left alone."""

    # Counting ops costs host time at every call, so it happens only on request.
    counts_ops: bool = field(default_factory=lambda: os.environ.get("AUTOHALF_REPORT", "") not in ("", "0"))
    low_ops: collections.Counter[str] = field(default_factory=collections.Counter)
    fp32_ops: collections.Counter[str] = field(default_factory=collections.Counter)
    events: collections.Counter[Any] = field(default_factory=collections.Counter)
    notes: list[str] = field(default_factory=list)
    refusals: dict[tuple, Any] = field(default_factory=dict)


@dataclass
class Ranks:
    """This process's place among those that `--ddp` has joined."""

    rank: int = 0
    size: int = 0  # 0: not under torchrun
    is_training: bool = False
    is_between_epochs: bool = False  # a divided loader has run out, and none has given a batch since
    share: float = 1.0  # of the current batch, against an even part of it
    has_idle_ones: bool = False  # the current batch has fewer samples than there are ranks
    exchanged_weights: "list[Tensor] | None" = None  # during a backward pass that all ranks take
    sums_afterwards: bool = False  # that pass only replays, and its gradients are taken from the store


class Runtime(HasParts):
    def __init__(self) -> None:
        super().__init__()
        # None means off. That includes a converted helper file imported by a script that was never converted.
        self.recipe: Recipe | None = None
        self.models: ByObject[ModelState] = ByObject()
        self.weights: ByObject[WeightState] = ByObject()
        self.attached: ByObject[bool] = ByObject()
        self.traced_policies: dict[str, Any] = {}  # by device, for models inside the script's own torch.compile
        self.model_numbers = itertools.count()
        self.log, self.patches, self.ranks = Log(), Patches(), Ranks()

    def weight(self, tensor: "Tensor") -> WeightState:
        return self.weights.by_id.get(id(tensor)) or self.weights.set(tensor, WeightState(tensor))

    def weight_states(self, tensors: "Sequence[Tensor]") -> list[WeightState]:
        found: list[Any] = list(map(self.weights.by_id.get, map(id, tensors)))
        return found if all(found) else list(map(self.weight, tensors))

    def reset(self) -> None:
        self.patches.remove_all()
        self.__init__()  # type: ignore[misc]


runtime = Runtime()
