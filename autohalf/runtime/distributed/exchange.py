"""One backward pass under `--ddp`: the ranks agree on when its gradients are summed, and the buckets sum them.

Usually that overlaps with the pass. It follows the pass where DistributedDataParallel could not tell when a gradient is
complete, and after a replay. It is put off while the script accumulates, until the last pass or until the script uses a
gradient.
"""

import contextlib
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..casting.context import suspended
from ..core import activity, meetings, torch_private
from ..core.autograd_graph import Ancestry, ancestry
from ..core.library_kernels import is_library_kernel
from ..core.meetings import Business
from ..core.patches import Patch, Patcher
from ..core.refusals import FastPath, refuse
from ..core.state import WeightState, runtime
from ..core.thread_state import thread
from ..params import grad_store
from ..params.short_way import ShortWay
from ..scaling import overflow
from . import batch_norm, replayed
from .buckets import Buckets
from .fsdp.gathered import GatheredWeights
from .loss_means import Means
from .replicas import Replicas

_IS_TRAINED = operator.attrgetter("requires_grad")
_NATIVE_DATA: Any = Tensor.data  # O3's own would take the loss for a view of a weight, and cast all of them anew
_REPLAYED = "a replayed backward pass hands over all gradients at its end"


class Exchange:
    def __init__(self) -> None:
        self._buckets: list[Buckets] = []
        self._weights: list[Tensor] = []  # those of the buckets
        self._states: list[WeightState] = []
        self._covered: weakref.WeakSet[Any] = weakref.WeakSet()  # the edges of replays whose weights are all among them
        self._layouts = replayed.Layouts()
        self._is_unsummed = False  # the gradients are this rank's part of the sum
        self._passes, self._earlier_rounds = 0, (1, 1)  # backward passes between two uses of the gradients
        self._has_plain_tensors = False  # whose `.grad` the script could read unseen

    @property
    def wrapper(self) -> torch.nn.Module | None:
        return self._buckets[0].wrapper if self._buckets else None

    def let_go(self) -> None:
        """The buckets hold their weights, and a new model may be meant to take an old one's memory."""
        self._buckets, self._weights, self._states, self._layouts = [], [], [], replayed.Layouts()
        self._covered.clear()

    def backward(self, loss: Tensor, run: Callable[[Tensor], None], *, is_plain: bool) -> None:
        """`run` differentiates what it is given. Afterwards, `loss` holds the whole batch's value."""
        graph, way = replayed.ancestry_and_way(loss) if is_plain else (ancestry([loss]), None)
        means = runtime.part(Means)
        self._passes += 1
        counted = means.among(graph)
        if runtime.part(GatheredWeights).exist:
            return _sharded_backward(loss, graph, counted, run, is_plain)
        overlaps, is_put_off, are_counted_alike = self._agree(graph, way, len(counted), is_plain)
        term = loss * (runtime.ranks.share / runtime.ranks.size)
        weights = self._weights
        with_gradients = _with_gradients(weights, graph) if grad_store.has_any(weights, self._states) else []
        if with_gradients and not self._is_unsummed:  # they are equal on all ranks, and about to be summed again
            with overflow.keeping_marks(with_gradients), torch.no_grad():
                torch_private.multiply_(grad_store.in_fp32(with_gradients).tensors, 1 / runtime.ranks.size)
        self._is_unsummed = is_put_off or not overlaps
        root = term if self._is_unsummed else self._buckets[0].expect(term, with_gradients)
        with (
            means.weighing(counted, are_counted_alike) as corrections,
            _in_backward_together(weights, only_replays=way is not None),
            way.taken() if way else contextlib.nullcontext(),
        ):
            run(root)
        part = sum(corrections, term.detach())
        if is_put_off:
            activity.count(activity.Event.PASS_WITHOUT_EXCHANGE)
        elif self._is_unsummed and self._sum_now(part if part.dtype == loss.dtype else None):
            return _NATIVE_DATA.__set__(loss, part)
        return _give_whole_value(loss, part)

    def _agree(self, graph: Ancestry, way: ShortWay | None, means: int, is_plain: bool) -> tuple[bool, bool, bool]:
        """Whether the exchange overlaps, whether it is put off, and whether all losses have as many means."""
        replicas = runtime.part(Replicas)
        loose = replicas.unknown_among(graph.leaves)
        numbers = [replicas.weights.get(state, -1) for state in map(runtime.weights.get, graph.leaves)]  # type: ignore[arg-type]
        known = frozenset(numbers) - {-1}
        is_outdated = sum(buckets.count_hooked(graph.nodes) for buckets in self._buckets) < len(known)
        is_outdated |= way is not None and self._lacks_weights_of(way)
        obstacle = _REPLAYED if way else _obstacle_to_overlap(graph, is_plain)
        may_wait = self._passes < min(self._earlier_rounds) and not self._has_plain_tensors
        # BatchNorm's collectives fall between the buckets', and have to do so alike on all ranks.
        reached = hash(known) >> 2 if batch_norm.has_shared() else 0
        own = [sum(map(Tensor.numel, loose)), is_outdated, bool(obstacle), may_wait, reached, means]
        new, outdated, obstacles, waits, reach, counts = meetings.meet_for_certain(Business.BACKWARD, own)
        if not new.is_agreed:
            raise RuntimeError("autohalf: the ranks' losses depend on different weights that no model has used before")
        if loose:
            replicas.adopt(loose)
            self._has_plain_tensors |= not all(isinstance(leaf, torch.nn.Parameter) for leaf in loose)
        if loose or outdated.most or not self._buckets:
            self._fill_buckets()
        if obstacle:
            refuse(FastPath.OVERLAPPED_EXCHANGE, "the gradients", obstacle, quiet=True)
        overlaps = not obstacles.most and reach.is_agreed and len(self._buckets) == 1
        return overlaps, bool(waits.least) and not self._has_plain_tensors, counts.is_agreed

    def _lacks_weights_of(self, way: ShortWay) -> bool:
        """They may have been frozen when the buckets were filled."""
        if all(map(self._covered.__contains__, way.edges)):
            return False
        lacking = [weight for edges in way.edges for weight in edges.weights]
        for buckets in self._buckets:
            lacking = buckets.without_own(lacking)
        if not lacking:
            self._covered.update(way.edges)
        known = runtime.part(Replicas).weights
        return any(weight.requires_grad and runtime.weights.get(weight) in known for weight in lacking)

    def _fill_buckets(self) -> None:
        self.let_go()
        by_device: dict[str, list[Tensor]] = {}
        for weight in runtime.part(Replicas).alive_everywhere():
            if weight.requires_grad:
                by_device.setdefault(weight.device.type, []).append(weight)
        self._buckets = list(map(Buckets, by_device.values()))
        self._weights = [weight for buckets in self._buckets for weight in buckets.weights]
        self._states = runtime.weight_states(self._weights)

    def _sum_now(self, loss: Tensor | None = None) -> bool:
        """True if this rank's part of the loss has gone along with the gradients, and now holds the whole."""
        self._is_unsummed = False
        with suspended(), torch.inference_mode(False), torch.no_grad(), torch_private.unobserved():
            gradients = grad_store.Gradients(weights := list(filter(_IS_TRAINED, runtime.part(Replicas).alive())))
            layout = self._layouts.of(gradients)
            own = [layout.fingerprint, _can_go_along(loss, gradients.tensors[0])] if layout else [0, False]
            fingerprints, losses = meetings.meet_for_certain(Business.STEP, own)
            if layout and fingerprints.is_agreed:
                return layout.sum(gradients.tensors, loss if losses.least else None)
        self._sum_in_buckets(weights)
        return False

    def _sum_in_buckets(self, weights: list[Tensor]) -> None:
        """By a backward pass of the runtime's own, which reaches each gradient and adds nothing to it."""
        with suspended(), torch.inference_mode(False), torch.enable_grad(), thread.having(in_trial_run=True):
            with_gradients = grad_store.in_fp32(weights).params
            nodes = [torch.autograd.graph.get_gradient_edge(weight).node for weight in with_gradients]
            is_outdated = sum(buckets.count_hooked(nodes) for buckets in self._buckets) < len(nodes)
            if meetings.meet_for_certain(Business.STEP, [is_outdated])[0].most:
                self._fill_buckets()
            with overflow.keeping_marks(weights):  # a gradient that is marked for a skip stays marked
                for buckets in self._buckets:
                    buckets.expect(torch.zeros((), device=buckets.weights[0].device), with_gradients).backward()

    def before_use(self, business: Business = Business.READING_GRADIENTS) -> None:
        """Of any gradient. A rank that reads one alone, to log it, sees its own part."""
        if not self._passes or torch_private.in_backward() or not thread.in_own_call:
            return
        if business is Business.READING_GRADIENTS and torch_private.is_being_compiled():
            return
        if self._is_unsummed and business is Business.READING_GRADIENTS and meetings.meet(business) is None:
            return
        self._passes, self._earlier_rounds = 0, (self._earlier_rounds[1], self._passes)
        grad_store.call_before_use(None)
        if self._is_unsummed:
            self._sum_now()


def _sharded_backward(
    loss: Tensor, graph: Ancestry, counted: list[Any], run: Callable[[Tensor], None], is_plain: bool
) -> None:
    """FSDP averages the gradients, and does so at every pass, so that no rank keeps whole ones."""
    (counts,) = meetings.meet_for_certain(Business.BACKWARD, [len(counted)])
    if runtime.part(Replicas).unknown_among([leaf for leaf in graph.leaves if type(leaf) is Tensor]):
        raise RuntimeError("autohalf: with --fsdp, every trained tensor has to be a Parameter of a model")
    term = runtime.part(GatheredWeights).reaching_all_used(loss * runtime.ranks.share, graph, is_plain)
    with runtime.part(Means).weighing(counted, counts.is_agreed) as corrections, _in_backward_together([]):
        run(term)
    if runtime.recipe and not runtime.recipe.own_group:  # the script expects each rank's own loss
        _give_whole_value(loss, sum(corrections, term.detach()) / runtime.ranks.size)


def _can_go_along(loss: Tensor | None, gradient: Tensor) -> bool:
    return loss is not None and loss.numel() == 1 and loss.dtype == torch.float32 and loss.device == gradient.device


def _give_whole_value(loss: Tensor, part: Tensor) -> None:
    if loss.numel() == 1:
        dist.all_reduce(whole := part.to(loss.dtype))
        _NATIVE_DATA.__set__(loss, whole)


@contextlib.contextmanager
def as_the_runtimes_own_use() -> Iterator[None]:
    """Around a backward pass and what follows from it."""
    runtime.patches.install(Patch.SUMMED_GRADIENTS, _watch_steps)
    grad_store.call_before_use(None)
    yield
    grad_store.call_before_use(runtime.part(Exchange).before_use)


def _watch_steps(patcher: Patcher) -> None:
    @torch_private.outside_the_compiler
    def before_step(*_: Any) -> None:
        runtime.part(Exchange).before_use(Business.STEP)

    patcher.hook(register_optimizer_step_pre_hook(before_step))


def _with_gradients(weights: list[Tensor], graph: Ancestry) -> list[Tensor]:
    """Without the frozen ones that the pass leaves alone."""
    found = grad_store.Gradients(weights).params
    reached = set(map(id, graph.leaves)) if found else ()
    return [weight for weight in found if weight.requires_grad or id(weight) in reached]


@contextlib.contextmanager
def _in_backward_together(weights: list[Tensor], *, only_replays: bool = False) -> Iterator[None]:
    runtime.ranks.exchanged_weights, runtime.ranks.sums_afterwards = weights, only_replays
    try:
        yield
    finally:
        runtime.ranks.exchanged_weights, runtime.ranks.sums_afterwards = None, False


def _obstacle_to_overlap(graph: Ancestry, is_plain: bool) -> str | None:
    if not is_plain:
        return "the backward pass has `inputs` or `create_graph`"
    for function in graph.functions:
        is_known = function.__module__.startswith(("autohalf", "torch.nn.")) or is_library_kernel(function)
        if not is_known and not torch_private.is_compiled_function(function):
            return f"{function.__name__} may run a backward pass of its own"
    return None
