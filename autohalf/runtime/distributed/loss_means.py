"""With ignored targets or class weights, the mean of the ranks' cross-entropies is not the whole batch's.

The loss itself only notes how many targets it has counted. The counts are summed before the backward pass, which all
ranks take, and each mean's gradient is weighed by them.
"""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ..core import activity, torch_private
from ..core.autograd_graph import Ancestry
from ..core.origins import Location, script_location
from ..core.patches import Patch, Patcher
from ..core.state import ModelState, runtime
from ..core.thread_state import thread
from ..params.usage_profile import PROFILED_PASSES
from .patching import replace_also_where_imported

_OPTIONS = ("weight", "size_average", "ignore_index", "reduce", "reduction", "label_smoothing")
_MEAN = "autohalf mean"  # a key in the metadata of an autograd node
_UNWEIGHED = "a cross-entropy in a graph or in compiled code counts as if each rank had ignored as many targets"


class _Mean(NamedTuple):
    number: int
    total: Tensor
    divisor: Tensor
    model: ModelState | None  # that computed it
    is_in_step: bool  # computed by a `whole_step` function
    place: tuple[Location, int | None]  # its line, and its model's number

    @property
    def may_be_replayed(self) -> bool:
        recipe = runtime.recipe
        is_rerun = recipe and (recipe.graphs or recipe.compile != "off" or recipe.rewrites_graph)
        return bool(is_rerun and (self.model or self.is_in_step))


class Means:
    def __init__(self) -> None:
        self.numbers = itertools.count()
        self.stay_out_of_steps = False  # a `whole_step` function is then left to its models
        self._judged: collections.Counter[tuple] = collections.Counter()  # passes, by the place of a mean

    def among(self, graph: Ancestry) -> list[Any]:
        """The autograd nodes of the means that are to be weighed, in the order in which they were made."""
        if runtime.ranks.size < 2:
            return []
        nodes = [node for node in graph.nodes if node.name() == "DivBackward0" and _MEAN in node.metadata]
        # One rank may replay a call that another runs eagerly.
        nodes = [n for n in nodes if self._is_on_trial(n.metadata[_MEAN]) or self._is_always_eager(n.metadata[_MEAN])]
        return sorted(nodes, key=lambda node: node.metadata[_MEAN].number)

    def _is_on_trial(self, mean: _Mean) -> bool:
        """A region's first passes are eager on every rank."""
        return mean.may_be_replayed and self._judged[mean.place] < PROFILED_PASSES

    def _is_always_eager(self, mean: _Mean) -> bool:
        if mean.model is not None and mean.may_be_replayed:
            return mean.model.obstacle_under_ranks is not None
        return not mean.may_be_replayed or self.stay_out_of_steps

    @contextlib.contextmanager
    def weighing(self, nodes: list[Any], are_alike: bool) -> Iterator[list[Tensor]]:
        """Around the backward pass. The list then holds what the weighing adds to this rank's part of the loss."""
        corrections: list[Tensor] = []
        with contextlib.ExitStack() as hooks:
            if not are_alike:
                activity.note("the ranks' losses hold different numbers of cross-entropies, so each is its rank's mean")
            elif nodes:
                means = [node.metadata[_MEAN] for node in nodes]
                for node, mean, factor in zip(nodes, means, self._factors(means), strict=True):
                    hooks.callback(node.register_prehook(functools.partial(_weigh, mean, factor, corrections)).remove)
            yield corrections

    def _factors(self, means: list[_Mean]) -> Tensor:
        share, device = runtime.ranks.share, means[0].divisor.device
        own = torch.stack([mean.divisor.to(device) for mean in means]) * bool(share)
        dist.all_reduce(total := own.clone())
        factors = (own * runtime.ranks.size / (total * (share or 1))).nan_to_num(1.0)
        if on_trial := list(filter(self._is_on_trial, means)):
            self._judged.update({mean.place for mean in on_trial})
            dist.all_reduce(unevenness := (factors - 1).abs() * bool(share), dist.ReduceOp.MAX)
            self._keep_eager([mean for mean, by in zip(means, unevenness.tolist(), strict=True) if by > 1e-4])
            if not all(self._is_on_trial(mean) or self._is_always_eager(mean) for mean in on_trial):
                activity.note(f"{_UNWEIGHED}, as they did in the first batches")
        return factors

    def _keep_eager(self, uneven: list[_Mean]) -> None:
        """A replay or compiled code would not note its counts."""
        for mean in (mean for mean in uneven if mean.may_be_replayed):
            self.stay_out_of_steps |= mean.is_in_step
            if mean.model is not None:
                cause = "the ranks weigh its loss by how many targets each has counted"
                mean.model.obstacle_under_ranks = cause
                activity.note(f"{mean.model.name} runs eagerly: {cause}. A loss outside the model would allow graphs.")


def _weigh(mean: _Mean, factor: Tensor, corrections: list[Tensor], gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    if (gradient := gradients[0]) is None:
        return gradients
    factor = factor.to(gradient.device)
    if not thread.is_calibrating:
        value = mean.total / _or_one(mean.divisor)
        corrections.append(gradient.detach() / (thread.loss_scale or 1) * (factor - 1) * value)
    return ((gradient * factor).to(gradient.dtype),)


def _or_one(count: Tensor) -> Tensor:
    """All of one rank's targets may be ignored ones."""
    return count + (count == 0)


def note_counts() -> None:
    runtime.patches.install(Patch.LOSS_MEANS, _replace_losses)


def _replace_losses(patcher: Patcher) -> None:
    replace_also_where_imported(patcher, F, {"cross_entropy": _counting, "nll_loss": _counting})


def _counting(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(loss)
    def counting(input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        options = {**dict(zip(_OPTIONS, args, strict=False)), **kwargs}
        is_outdated = options.get("size_average") is not None or options.get("reduce") is not None
        is_mean = options.get("reduction", "mean") == "mean" and not is_outdated
        if not is_mean or not input.requires_grad or target.is_floating_point():
            return loss(input, target, *args, **kwargs)
        counted, weights = target != options.get("ignore_index", -100), options.get("weight")
        count = counted.sum().float() if weights is None else (weights[target * counted] * counted).sum().float()
        total = loss(input, target, **{**options, "reduction": "sum"})
        if torch.compiler.is_compiling() and thread.compiled_models is not None:
            return total / _or_one(count)
        return _noted_mean(total, count)

    return counting


@torch_private.outside_the_compiler  # the script's own torch.compile breaks its graph here
def _noted_mean(total: Tensor, count: Tensor) -> Tensor:
    with torch_private.unobserved():
        mean, model = total / _or_one(count), thread.running_model
        if thread.in_own_call and mean.grad_fn is not None:
            number, is_in_step = next(runtime.part(Means).numbers), thread.called_models is not None
            place = script_location(), model and model.number
            mean.grad_fn.metadata[_MEAN] = _Mean(number, total.detach(), count, model, is_in_step, place)  # type: ignore[index]
        return mean
