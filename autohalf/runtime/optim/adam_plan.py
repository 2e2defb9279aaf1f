"""The launches that update some of an optimizer's parameters, and whether they still fit at a later step."""

import array
import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autohalf_kernels import AdamBatch, AdamSettings, MultiTensorAdam, triton_runs_on

from ...recipe import Recipe
from ..core import activity, torch_private
from ..core.refusals import FastPath, refuse
from ..core.state import WeightState
from ..params import bf16_weights, persistent_alloc, static_grads
from ..params.grad_store import Gradients

_KIND = operator.attrgetter("layout", "dtype")


@dataclass(eq=False)
class Found:
    """Parameters that have gradients at this step."""

    params: list[Tensor]
    states: list[WeightState]
    groups: list[int]
    grads: list[Any]
    factors: list[Tensor | None]
    copies: list[Tensor | None]

    @classmethod
    def of(cls, gradients: Gradients, groups: list[int]) -> "Found":
        copies = bf16_weights.copies_of(gradients.params, gradients.states)
        numbers = groups if len(groups) == len(gradients.places) else [groups[place] for place in gradients.places]
        return cls(gradients.params, gradients.states, numbers, gradients.tensors, gradients.factors, copies)

    def signature(self) -> list[Any]:
        """Of all but the gradients themselves."""
        weights = self.states, list(map(Tensor.data_ptr, self.params)), list(map(Tensor.numel, self.params))
        return [*weights, list(map(id, self.copies)), self.groups, _pattern_of(list(map(id, self.factors)))]

    def forms_of_grads(self) -> list[Any]:
        kinds = list(map(_KIND, self.grads))
        if any(layout != torch.strided for layout, _ in set(kinds)):
            return [object()]  # equal to no other
        return [kinds, list(map(Tensor.stride, self.grads))]


def _pattern_of(values: list[Any]) -> list[int]:
    """For each, where an equal one first stands."""
    are_alike = not values or values.count(values[0]) == len(values)
    return [0] * len(values) if are_alike else list(map(values.index, values))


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
        counter = torch.frombuffer(self.values, dtype=torch.float32, count=1, offset=4 * place).view(()).detach()
        # `load_state_dict` copies nothing, so the dict that it was given counts on, just as its moments move on.
        state["step"] = step.set_(counter) if _can_be_moved(step) else counter
        self._owners.append(state["step"])
        return place

    def start_again(self) -> None:
        """With new memory: an old state dict may still hold the tensors over this one."""
        self.__init__(self.room)  # type: ignore[misc]


def _can_be_moved(step: Any) -> bool:
    if type(step) is not Tensor or step.is_inference():
        return False
    return step.is_cpu and step.dtype == torch.float32 and not step.dim() and not step.is_shared()


def _are_shared(steps: list[Any]) -> bool:
    """In torch's Adam, each of the parameters then adds one to it."""
    addresses = [step.data_ptr() for step in steps if isinstance(step, Tensor)]
    return len(set(addresses)) < len(addresses)


@dataclass
class _Part:
    """Parameters of one group that have taken equally many steps."""

    group: int
    batch: AdamBatch
    members: list[int] = field(default_factory=list)


class Plan:
    def __init__(self, found: Found, counters: Counters, places: list[int]) -> None:
        self._made_for, self._forms_of_grads = found.signature(), found.forms_of_grads()
        copied = [at for at, copy in enumerate(found.copies) if copy is not None]
        self._copied, self._copied_states = [found.params[at] for at in copied], [found.states[at] for at in copied]
        self._copied_addresses = list(map(Tensor.data_ptr, self._copied))
        self._values, self._tensor, self._places = counters.values, counters.tensor, places
        self._counted = torch.zeros_like(counters.tensor).index_fill_(0, torch.tensor(places, device="cpu"), 1)
        self._pattern = self._step_pattern()
        self._launches: dict[tuple, dict[tuple, _Part]] = {}
        self._kernels: dict[tuple, MultiTensorAdam] = {}
        self._latest_grads = static_grads.Remembered([])
        self._with_current_tables: set[tuple] = set()  # the launches whose tables are for those gradients

    @classmethod
    def of(cls, optimizer: Optimizer, found: Found, counters: Counters) -> "Plan | None":
        name = type(optimizer).__name__
        if len(set(map(id, found.params))) < len(found.params):
            refuse(FastPath.FUSED_OPTIMIZER, name, "a parameter is listed twice, and is updated twice", quiet=True)
            return None
        states = [optimizer.state[param] for param in found.params]
        persistent_alloc.make_room(
            sum(param.numel() for param, state in zip(found.params, states, strict=True) if not state)
        )
        if not all(map(_fits, found.params, found.grads, states)):
            refuse(FastPath.FUSED_OPTIMIZER, name, "a gradient is sparse, not fp32, or laid out unlike its parameter")
            return None
        if _are_shared([state["step"] for state in states]):
            refuse(FastPath.FUSED_OPTIMIZER, name, "its parameters share one `step` tensor")
            return None
        places: list[Any] = list(map(counters.place_of, states))
        if None in places:
            counters.start_again()
            places = list(map(counters.place_of, states))
        plan, factors = cls(found, counters, places), list(map(id, found.factors))
        for index, (param, state, copy) in enumerate(zip(found.params, states, found.copies, strict=True)):
            kind = param.device, copy is not None, found.grads[index].dtype, factors.index(factors[index])
            parts, group = plan._launches.setdefault(kind, {}), found.groups[index]
            if (key := (group, plan._pattern[index])) not in parts:
                parts[key] = _Part(group, AdamBatch(_settings(optimizer.param_groups[group], 1)))
            parts[key].members.append(index)
            batch = parts[key].batch
            batch.params.append(param)
            batch.exp_avgs.append(state["exp_avg"])
            batch.exp_avg_sqs.append(state["exp_avg_sq"])
            batch.copies += [] if copy is None else [copy]
        return plan

    def _step_pattern(self) -> list[int]:
        steps = self._values.tolist()
        return _pattern_of([steps[place] for place in self._places])

    def holds_for(self, found: Found) -> bool:
        if not self._latest_grads.are(found.grads) and self._forms_of_grads != found.forms_of_grads():
            return False
        return self._made_for == found.signature() and self._pattern == self._step_pattern()

    def suits_a_skip(self, device: torch.device) -> bool:
        """By a flag on that device. A bf16 copy would count as written."""
        return not self._copied and all(kind[0] == device for kind in self._launches)

    def uncounting(self) -> Callable[[], Any]:
        """What takes one step out of the counters. It does not keep the weights alive."""
        return functools.partial(self._tensor.sub_, self._counted)

    def run(self, groups: list[dict[str, Any]], found: Found, recipe: Recipe, go_ahead: Tensor | None = None) -> None:
        """The plan holds for `found`, and the optimizer's state lies where it did. So only gradients may have moved."""
        if not self._latest_grads.are(found.grads):
            self._with_current_tables.clear()
            self._latest_grads = static_grads.Remembered(found.grads)
        self._tensor.add_(self._counted)
        used = set()
        for kind, parts in self._launches.items():
            device, has_copies, dtype, clipping = kind
            for part in parts.values():
                part.batch.settings = _settings(groups[part.group], self._values[self._places[part.members[0]]])
                part.batch.grads = [found.grads[member] for member in part.members]
            batches, factor = [part.batch for part in parts.values()], found.factors[clipping]
            needs_ours = has_copies or dtype != torch.float32 or factor is not None or go_ahead is not None
            if needs_ours or (recipe.kernels != "torch" and triton_runs_on(device)):
                kernel = self._kernels.get(kind) or self._kernels.setdefault(kind, MultiTensorAdam())
                kernel.step(batches, factor, may_have_moved=kind not in self._with_current_tables, go_ahead=go_ahead)
                self._with_current_tables.add(kind)
                used.add(activity.Event.OWN_ADAM_STEP)
            else:
                for batch in batches:
                    torch_private.fused_adam_(batch)
                used.add(activity.Event.TORCH_ADAM_STEP)
            for batch in batches:
                batch.grads = []  # or `zero_grad` could not free them
        bf16_weights.mark_current(self._copied, self._copied_states, self._copied_addresses)
        for event in used:
            activity.count(event)


def _fits(param: Tensor, grad: Tensor, state: dict[str, Tensor]) -> bool:
    if not (param.is_cuda or param.is_cpu) or not laid_out_alike(param):
        return False
    is_bf16 = grad.dtype == torch.bfloat16 and grad.layout == torch.strided
    if not (grad.is_contiguous() and param.is_contiguous() if is_bf16 else laid_out_alike(param, grad)):
        return False
    if not state:
        state["step"] = torch.tensor(0.0, dtype=torch.float32, device="cpu")
        for name in ("exp_avg", "exp_avg_sq"):
            state[name] = persistent_alloc.empty_like(param, torch.float32).zero_()
    moments = state["exp_avg"], state["exp_avg_sq"]
    fit = all(moment.device == param.device and moment.shape == param.shape for moment in moments)
    return fit and laid_out_alike(param, *moments)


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
