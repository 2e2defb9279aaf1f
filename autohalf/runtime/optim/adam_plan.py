"""The launches that update some of an optimizer's parameters, and whether they still fit at a later step."""

import array
import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autohalf_kernels import AdamBatch, AdamSettings, MultiTensorAdam, triton_runs_on

from ...recipe import Recipe
from ..core import activity, torch_private
from ..params import persistent_alloc
from ..params.bf16_weights import StoredParameter
from ..params.grad_store import Bundle, Halves, records_of, torchs_grad


@dataclass(eq=False)
class Found:
    """Parameters that have gradients at this step."""

    params: list[Tensor]
    groups: list[int]
    grads: list[Any]
    records: list[Any]  # Halves, or None for a weight that is not stored
    factors: list[Tensor | None]
    is_fixed: bool = False  # the same object at every step, but for its factors

    @classmethod
    def among(cls, params: list[Tensor], groups: list[int]) -> "Found":
        found = cls([], [], [], [], [])
        for param, group, record in zip(params, groups, records_of(params), strict=True):
            is_kept = record is not None and record.grad is not None
            if (grad := record.grad if record and is_kept else torchs_grad(param)) is not None:
                found.params.append(param)
                found.groups.append(group)
                found.grads.append(grad)
                found.records.append(record)
                found.factors.append(record.grad_factor if record and is_kept else None)
        return found

    @classmethod
    def bundled(cls, bundle: Bundle, groups: list[int]) -> "Found":
        return cls(bundle.weights, groups, bundle.grads, bundle.records, [], is_fixed=True)

    def signature(self) -> list[Any]:
        kinds, factors = list(map(operator.attrgetter("layout", "dtype"), self.grads)), list(map(id, self.factors))
        if any(layout != torch.strided for layout, _ in set(kinds)):
            return [object()]  # equal to no other
        tensors = (
            list(map(id, self.params)),
            list(map(Tensor.data_ptr, self.params)),
            list(map(Tensor.stride, self.grads)),
        )
        return [*tensors, self.groups, kinds, list(map(factors.index, factors))]


class Counters:
    """Each parameter keeps its own `step` tensor, as in torch's Adam, but over one array that counts in one call."""

    def __init__(self, room: int) -> None:
        self.room, self.values = room, array.array("f", [0.0] * max(1, room))
        self.tensor = torch.frombuffer(self.values, dtype=torch.float32)
        self._owners: list[Tensor] = []

    def place_of(self, state: dict[str, Any]) -> int | None:
        """None if there is no room left."""
        step = state["step"]
        place = (step.data_ptr() - self.tensor.data_ptr()) // 4 if isinstance(step, Tensor) else -1
        if 0 <= place < len(self._owners) and self._owners[place] is step:
            return place
        if (place := len(self._owners)) == self.room:
            return None
        self.values[place] = float(step)  # also one that the script has moved to the GPU with the rest of the state
        state["step"] = torch.frombuffer(self.values, dtype=torch.float32, count=1, offset=4 * place).view(()).detach()
        self._owners.append(state["step"])
        return place

    def start_again(self) -> None:
        """With new memory: an old state dict may still hold the tensors over this one."""
        self.__init__(self.room)  # type: ignore[misc]


@dataclass
class _Part:
    """Parameters of one group that have taken equally many steps."""

    group: int
    batch: AdamBatch
    members: list[int] = field(default_factory=list)


class Plan:
    def __init__(self, found: Found, counters: Counters, places: list[int]) -> None:
        self._made_for: Any = found if found.is_fixed else found.signature()
        self._values, self._tensor, self._places = counters.values, counters.tensor, places
        self._counted = torch.zeros_like(counters.tensor).index_fill_(0, torch.tensor(places, device="cpu"), 1)
        self._pattern = self._step_pattern()
        self._launches: dict[tuple, dict[tuple, _Part]] = {}
        self._kernels: dict[tuple, MultiTensorAdam] = {}

    @classmethod
    def of(cls, optimizer: Optimizer, found: Found, counters: Counters) -> "Plan | None":
        if len(set(map(id, found.params))) < len(found.params):
            return None  # a parameter that is listed twice is updated twice, one after the other
        states = [optimizer.state[param] for param in found.params]
        persistent_alloc.make_room(
            sum(param.numel() for param, state in zip(found.params, states, strict=True) if not state)
        )
        if not all(map(_fits, found.params, found.grads, states, found.records)):
            activity.note("Adam is not fused: a gradient is sparse, not fp32, or laid out unlike its parameter")
            return None
        places: list[Any] = list(map(counters.place_of, states))
        if None in places:
            counters.start_again()
            places = list(map(counters.place_of, states))
        plan, factors = cls(found, counters, places), list(map(id, found.factors))
        for index, (param, state, record) in enumerate(zip(found.params, states, found.records, strict=True)):
            kind = param.device, record is not None, found.grads[index].dtype, factors.index(factors[index])
            parts, group = plan._launches.setdefault(kind, {}), found.groups[index]
            if (key := (group, plan._pattern[index])) not in parts:
                parts[key] = _Part(group, AdamBatch(_settings(optimizer.param_groups[group], 1)))
            parts[key].members.append(index)
            batch = parts[key].batch
            batch.params.append(param if record is None else record.high)
            batch.exp_avgs.append(state["exp_avg"])
            batch.exp_avg_sqs.append(state["exp_avg_sq"])
            batch.lows += [] if record is None else [record.low]
        return plan

    def _step_pattern(self) -> list[int]:
        steps = list(map(self._values.__getitem__, self._places))
        return list(map(steps.index, steps))

    def holds_for(self, found: Found) -> bool:
        same = self._made_for is found if found.is_fixed else self._made_for == found.signature()
        return same and self._pattern == self._step_pattern()

    def run(self, groups: list[dict[str, Any]], found: Found, recipe: Recipe) -> set[str]:
        """Returns whose kernels ran, as the report words it."""
        self._tensor.add_(self._counted)
        used = set()
        for kind, parts in self._launches.items():
            device, is_stored, _, clipping = kind
            for part in parts.values():
                part.batch.settings = _settings(groups[part.group], self._values[self._places[part.members[0]]])
                part.batch.grads = list(map(found.grads.__getitem__, part.members))
            batches = [part.batch for part in parts.values()]
            if is_stored or (recipe.kernels != "torch" and triton_runs_on(device)):
                kernel = self._kernels.get(kind) or self._kernels.setdefault(kind, MultiTensorAdam())
                kernel.step(batches, found.factors[clipping], may_have_moved=not found.is_fixed)
                used.add("Adam steps in autohalf's kernel")
            else:
                for batch in batches:
                    torch_private.fused_adam_(batch)
                used.add("Adam steps in torch's fused kernel")
            for batch in batches:
                batch.grads = []  # or `zero_grad` could not free them
        return used


def _fits(param: Tensor, grad: Tensor, state: dict[str, Tensor], record: Halves | None) -> bool:
    if type(param) not in (nn.Parameter, StoredParameter, Tensor) or not (param.is_cuda or param.is_cpu):
        return False
    if record is None and not laid_out_alike(param, grad):
        return False
    if not state:
        like = param if record is None else record.high
        state["step"] = torch.tensor(0.0, dtype=torch.float32, device="cpu")
        state["exp_avg"], state["exp_avg_sq"] = (
            persistent_alloc.empty_like(like, torch.float32).zero_() for _ in range(2)
        )
    moments = state["exp_avg"], state["exp_avg_sq"]
    if any(moment.device != param.device or moment.shape != param.shape for moment in moments):
        return False
    if record is None:
        return laid_out_alike(param, *moments)
    is_dense = grad.layout == torch.strided and grad.is_contiguous()
    return is_dense and moments[0].is_contiguous() and laid_out_alike(*moments)


def _settings(group: dict[str, Any], step: float) -> AdamSettings:
    numbers = map(float, (step, group["lr"], *group["betas"], group["eps"], group["weight_decay"]))
    return AdamSettings._make((*numbers, group["decoupled_weight_decay"], group["maximize"]))


def laid_out_alike(param: Tensor, *others: Tensor) -> bool:
    """Fused kernels walk memory in order, and are silently wrong when strides differ."""
    if type(param) not in (nn.Parameter, Tensor) or param.dtype != torch.float32 or param.layout != torch.strided:
        return False
    for other in others:
        if other.layout != torch.strided or other.dtype != torch.float32:
            return False
    if param.is_contiguous():
        return all(map(Tensor.is_contiguous, others))
    dense = param.permute(sorted(range(param.dim()), key=param.stride, reverse=True)).is_contiguous()
    return dense and all(other.stride() == param.stride() for other in others)
