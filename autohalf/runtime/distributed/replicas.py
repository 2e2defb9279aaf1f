"""The weights of which every rank has a replica: the same values at the start, and a check that they stay so."""

import gc
import itertools
import math
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..casting.context import suspended
from ..core import activity, meetings, ranks, torch_private
from ..core.batch_statistics import is_batch_norm
from ..core.meetings import Business
from ..core.state import ModelState, WeightState, runtime
from ..core.thread_state import thread


class Replicas:
    def __init__(self) -> None:
        self.weights: dict[WeightState, int] = {}  # each with a number, which is the same on every rank
        self._have_looked_for_optimizers = False
        self._optimized: set[WeightState] = set()

    def alive(self) -> list[Tensor]:
        return [weight for state in self.weights if (weight := state.weight()) is not None]

    def alive_everywhere(self) -> list[Tensor]:
        """A discarded model may be collected sooner on one rank than on another."""
        held = [state.weight() for state in self.weights]
        for state in (state for state, weight in zip(self.weights, held, strict=True) if weight is None):
            state.copy = state.grad = None  # the state stays, as it keeps the others' numbers alike on all ranks
        everywhere = torch.tensor([weight is not None for weight in held], dtype=torch.int32, device="cpu")
        dist.all_reduce(everywhere, dist.ReduceOp.MIN)
        return [weight for weight in itertools.compress(held, everywhere.tolist()) if weight is not None]

    def unknown_among(self, leaves: list[Tensor]) -> list[Tensor]:
        """Weights that belong to no model. A plain tensor is one if an optimizer has it, and otherwise an input."""
        new = [leaf for leaf in leaves if runtime.weights.get(leaf) not in self.weights]
        if not self._have_looked_for_optimizers and not all(isinstance(leaf, nn.Parameter) for leaf in new):
            self._have_looked_for_optimizers = True
            for optimizer in (each for each in gc.get_objects() if issubclass(type(each), torch.optim.Optimizer)):
                for group in getattr(optimizer, "param_groups", ()):
                    self._optimized.update(runtime.weight_states(group["params"]))
        return [leaf for leaf in new if isinstance(leaf, nn.Parameter) or runtime.weights.get(leaf) in self._optimized]

    def adopt(self, weights: Iterable[Tensor]) -> None:
        new = [w for w in weights if runtime.weights.get(w) not in self.weights and not nn.parameter.is_lazy(w)]
        take_rank_0s(new)
        for state in runtime.weight_states(new):
            self.weights.setdefault(state, len(self.weights))


def adopt_model(model: ModelState, module: nn.Module) -> bool:
    """Before its first pass with gradients that all ranks take. True if it is new."""
    if model.process_group is not None or not thread.in_own_call or meetings.meet(Business.FORWARD) is None:
        return False
    model.process_group = dist.group.WORLD
    runtime.part(Replicas).adopt(module.parameters())
    take_rank_0s(module.buffers())
    for part in module.modules():
        if isinstance(part, nn.modules.lazy.LazyModuleMixin) and part.has_uninitialized_params():  # type: ignore[misc]
            _adopt_once_initialised(part)
    return True


def _adopt_once_initialised(lazy: nn.Module) -> None:
    """It draws its weights in the middle of its first pass, when each rank has random numbers of its own."""

    def adopt(*_: object) -> None:
        hook.remove()
        with suspended(), torch_private.unobserved():
            if meetings.meet(Business.FORWARD) is not None:
                runtime.part(Replicas).adopt(lazy.parameters(recurse=False))

    hook = lazy.register_forward_pre_hook(adopt)


@torch.no_grad()
def take_rank_0s(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided:
            dist.broadcast(copy := tensor.detach().clone(memory_format=torch.contiguous_format), 0)
            if not torch.equal(copy, tensor):  # an expanded tensor cannot be written to
                tensor.data.copy_(copy)


@torch.no_grad()
def check_weights_agree() -> None:
    weights = runtime.part(Replicas).alive_everywhere()
    own = sum(map(_magnitude, weights))
    dist.all_reduce(bounds := torch.tensor([own, -own], dtype=torch.float64, device="cpu"), dist.ReduceOp.MAX)
    if bounds.sum() > 1e-6 * bounds[0]:
        raise RuntimeError(
            "autohalf: the ranks' weights have drifted apart. Does a schedule or a decision depend on a figure that "
            "each rank computes from its own samples?"
        )


@torch.no_grad()
def check_buffers_agree() -> None:
    """No gradient keeps them alike. One whose shape differs is taken for a cache."""
    own = {
        (model.name, f"{path}.{name}".lstrip("."), model.number, tuple(buffer.shape)): _magnitude(buffer)
        for model in runtime.models.values()
        if model.process_group is not None and (module := model.module()) is not None
        for path, part in module.named_modules()
        if not is_batch_norm(part)
        for name, buffer in part.named_buffers(recurse=False)
        if not nn.parameter.is_lazy(buffer) and buffer.layout == torch.strided and buffer.is_floating_point()
    }
    everyones = ranks.from_each_rank(own)
    for key, value in everyones[0].items():
        if not all(math.isclose(other.get(key, value), value, rel_tol=1e-4) for other in everyones):
            return activity.note(
                f"the buffer {key[1]} of {key[0]} differs among the ranks. If it follows the training batches, each "
                "rank has seen only its own part of them, and the script does not train as it does in one process."
            )
    return None


def _magnitude(tensor: Tensor) -> float:
    return float(tensor.detach().flatten()[:256].abs().double().nan_to_num().sum())
