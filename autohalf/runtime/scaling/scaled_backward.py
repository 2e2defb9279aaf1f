"""Backward passes with loss scaling inside, so that the script only ever sees true-sized gradients."""

import contextlib
import functools
import itertools
import math
import operator
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from ..core import activity, torch_private
from ..core.autograd_graph import MODELS, SCALED, Ancestry, ancestry, is_upcast
from ..core.patches import Patch
from ..core.refusals import FastPath, refuse
from ..core.state import ModelState, WeightState, runtime
from ..core.thread_state import thread
from ..params import grad_store, short_way
from . import late_check, overflow, running_statistics, scaled_hooks
from .loss_scale import HEADROOM, SMALLEST, LossScale

SEARCH_AFTER, GIVE_UP_AFTER = 5, 30
IDENTIFYING_NODES, SEVERAL = 6, 8

_MODEL = operator.attrgetter("model")


class _Scales(dict[tuple, LossScale]):
    """One for each loss that is kept with a model: a GAN's two losses need not be of one size."""


class _CompiledByTheScript:
    """Whether a model has run in fp16 inside the script's own torch.compile, where the runtime cannot tell which."""

    has_run_in_fp16 = False


def note_fp16_pass(model: ModelState | None, module: torch.nn.Module | None) -> None:
    runtime.patches.install(Patch.GRADIENT_HOOKS, scaled_hooks.install)
    runtime.patches.install(Patch.SKIPPED_STEPS, overflow.watch_steps)
    if model is None or module is None:
        runtime.part(_CompiledByTheScript).has_run_in_fp16 = True
    elif not model.has_run_in_fp16:
        model.has_run_in_fp16 = True
        for state in runtime.weight_states(list(module.parameters())):
            state.model = weakref.ref(model)


class ScaledLoss:
    """A loss that depends on an fp16 model."""

    def __init__(self, outputs: list[Tensor], models: list[ModelState], kind: str) -> None:
        self.outputs, self.models, self.device = outputs, models, outputs[0].device
        self.way: short_way.ShortWay | None = None
        self.group = next((model.process_group for model in models if model.process_group is not None), None)
        fixed = runtime.recipe.loss_scale if runtime.recipe else None
        # A loss is known by its models and by its last few ops, wherever in the script it is differentiated.
        # Ranks calibrate together, and their ops may differ.
        key = kind, fixed, *(model.number for model in models[1:]), *(() if self.group else _last_ops(outputs[0]))
        self.scale = (models[0] if models else runtime).part(_Scales).setdefault(key, LossScale(fixed))

    @classmethod
    def of(cls, outputs: list[Any], kind: str) -> "ScaledLoss | None":
        # Inside a backward pass, as in hand-written checkpointing, the gradients are scaled already.
        if (
            runtime.recipe is None
            or Patch.SKIPPED_STEPS not in runtime.patches.installed
            or torch_private.in_backward()
        ):
            return None
        way = short_way.behind(outputs[0]) if len(outputs) == 1 and isinstance(outputs[0], Tensor) else None
        if way:  # which spares a visit to each weight's node
            nodes, states = way.nodes, [state for edges in way.edges for state in edges.states]
        else:
            graph = ancestry(outputs)
            nodes, states = list(graph.nodes), list(filter(None, map(runtime.weights.get, graph.leaves)))
        if any(SCALED in node.metadata for node in nodes):  # by the script's own GradScaler
            return None
        found = [model for node in nodes for model in node.metadata.get(MODELS, ())]
        found += [model() for model in set(map(_MODEL, states)) if model]
        models = sorted({model for model in found if model and model.has_run_in_fp16}, key=lambda model: model.number)
        if not models and not runtime.part(_CompiledByTheScript).has_run_in_fp16:
            return None
        grad_store.settle()  # the last pass has long ended, and the scale depends on it
        loss = cls(outputs, models, kind)
        if way:
            loss.way = way
        else:
            loss.graph = graph
        return loss

    @functools.cached_property
    def graph(self) -> Ancestry:
        return ancestry(self.outputs)

    def on_any_rank(self, found: bool) -> bool:
        return overflow.on_any_rank(found, self.device, self.group)


def _last_ops(output: Tensor) -> Iterator[str]:
    def first_parents(node: Any) -> Iterator[Any]:
        while node is not None and not is_upcast(node) and not torch_private.function_of(node):
            yield node
            node = next((parent for parent, _ in node.next_functions if parent is not None), None)

    return (node.name() for node in itertools.islice(first_parents(output.grad_fn), IDENTIFYING_NODES))


def as_list(value: Any) -> list:
    return [value] if isinstance(value, Tensor | torch.autograd.graph.GradientEdge) else list(value)


def _seeds(outputs: Sequence[Tensor], given: Any, scale: float) -> list[Any]:
    seeds = [None] * len(outputs) if given is None else as_list(given)
    return [
        # An output that needs a seed and has none is left for torch to complain about.
        seed * scale if seed is not None else torch.full_like(output, scale) if output.numel() == 1 else None
        for output, seed in zip(outputs, seeds, strict=True)
    ]


@contextlib.contextmanager
def _scaled_by(scale: float) -> Iterator[None]:
    """The pass stays on this thread, where its hooks find its own scale, whatever other threads are training."""
    with thread.having(loss_scale=scale), torch.autograd.set_multithreading_enabled(False):
        yield


def _dense_parts(gradients: Sequence[Tensor | None]) -> list[Tensor]:
    """Real, dense views of the numbers in any gradients."""
    parts = [torch_private.stored_values(g) if g.is_sparse else g for g in gradients if g is not None]
    return [torch.view_as_real(part) if part.is_complex() else part for part in parts]


@torch.no_grad()
def _unscale_and_check(gradients: Sequence[Tensor | None], scale: float) -> bool:
    by_kind: dict[tuple, list[Tensor]] = {}
    for part in _dense_parts(gradients):
        by_kind.setdefault((part.device, part.dtype), []).append(part)
    flags = [torch_private.unscale_(parts, 1 / scale) for parts in by_kind.values()]
    return any(map(bool, flags))


@torch.no_grad()
def _any_overflow(gradients: Sequence[Tensor | None]) -> bool:
    flags = [part.isfinite().all() for part in _dense_parts(gradients)]
    return bool(flags) and not torch.stack([flag.to(flags[0].device) for flag in flags]).all()


def _can_run_twice(graph: Ancestry) -> bool:
    """Reentrant checkpoints, compiled and captured graphs and hand-written Functions may each allow one pass only."""
    return bool(graph.leaves) and all(getattr(function, "repeatable", False) for function in graph.functions)


def _gradient_size(outputs: list[Tensor], given: Any) -> float:
    """Of what enters the models from the loss. That last stretch of the graph can usually be run twice."""
    stretch = ancestry(outputs, stop_at=is_upcast)
    edges = [torch.autograd.graph.GradientEdge(node, 0) for node in stretch.nodes if is_upcast(node)]
    if not edges or stretch.functions:
        return max(1.0, outputs[0].detach().abs().sum().item())
    with _scaled_by(1.0), thread.having(is_calibrating=True):
        found = torch.autograd.grad(outputs, edges, _seeds(outputs, given, 1.0), retain_graph=True, allow_unused=True)
    return sum(gradient.abs().sum().item() for gradient in found if gradient is not None)


def scaled_backward(
    loss: ScaledLoss,
    gradient: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    is_plain = gradient is None and not retain_graph and not create_graph and inputs is None
    if is_plain and loss.way and _is_steady(loss) and (weights := late_check.fresh_weights(loss.way)):
        _replay_backward(loss, loss.way, weights)
        return
    leaves = _leaves_of(loss)
    scaled_hooks.wrap_existing(leaves)
    retained = scaled_hooks.retained_tensors()
    earlier = list(map(scaled_hooks.grad_of, retained))
    value = _choose_scale(loss, leaves, gradient)
    for tensor, kept in zip(retained, earlier, strict=True):  # the trial passes have added to them
        tensor.grad = kept
    with overflow.keeping_marks(leaves):
        _rescale(leaves, retained, value, differentiable=create_graph)
        untouched = _stamps(leaves)
        with _scaled_by(value), scaled_hooks.unscaling_functions(loss.graph.nodes):
            seeds = _seeds(loss.outputs, gradient, value)
            torch.autograd.backward(loss.outputs, seeds, retain_graph, create_graph, inputs=inputs)
        # Parameters that were taken along in case a checkpoint hid them must not suffer from this loss's overflow.
        reached = [leaf for leaf, old, new in zip(leaves, untouched, _stamps(leaves), strict=True) if old != new]
        if create_graph:
            _rescale(leaves, retained, 1 / value, differentiable=True)
            found = _any_overflow(_gradients(leaves, retained))
        else:
            found = _unscale_and_check(_gradients(leaves, retained), value)
        if found and any(state.has_own_nans for state in runtime.weight_states(leaves)):
            found = _any_overflow(_gradients([leaf for leaf in leaves if not runtime.weight(leaf).has_own_nans], []))
        _conclude(loss, reached, found)


def _is_steady(loss: ScaledLoss) -> bool:
    """No trial, other rank or retained gradient has a say in this pass."""
    if not loss.scale.value or loss.scale.overflows_in_a_row or loss.outputs[0].numel() != 1:
        return False
    return not (loss.group or runtime.ranks.size or thread.in_closure or scaled_hooks.retained_tensors())


def _replay_backward(loss: ScaledLoss, way: short_way.ShortWay, weights: list[Tensor]) -> None:
    value = loss.scale.value
    with _scaled_by(value), way.taken() as inputs:
        torch.autograd.backward(loss.outputs, _seeds(loss.outputs, None, value), inputs=inputs)
    if not late_check.begin(weights, loss.outputs[0], loss.scale, loss.models):
        _conclude(loss, weights, _unscale_and_check(_gradients(weights, []), value))


def _conclude(loss: ScaledLoss, reached: list[Tensor], overflowed: bool) -> None:
    scale = loss.scale
    if loss.on_any_rank(overflowed):
        _handle_overflow(loss, reached)
    else:
        if scale.overflows_in_a_row >= SEARCH_AFTER:
            overflow.search(loss.models, on=False)
        scale.record(overflowed=False)
        for model in loss.models:
            running_statistics.remember(model)
    if loss.group is None and loss.outputs[0].numel() == 1:  # the GPU has been waited for already
        scale.follow(abs(loss.outputs[0].item()))


def _leaves_of(loss: ScaledLoss) -> list[Tensor]:
    # A weight that only another rank has used gets a scaled gradient here too.
    leaves = {id(leaf): leaf for leaf in (*loss.graph.leaves, *(runtime.ranks.exchanged_weights or ()))}
    if not _can_run_twice(loss.graph):  # a reentrant checkpoint hides its parameters from the graph
        modules = (
            module for model in runtime.models.values() if _may_be_hidden(model, loss) for module in [model.module()]
        )
        weights = (w for module in modules if module is not None for w in torch_private.listed(module.parameters()))
        leaves |= {id(weight): weight for weight in weights if weight.requires_grad}
    return list(leaves.values())


def _may_be_hidden(model: ModelState, loss: ScaledLoss) -> bool:
    return model in loss.models or (
        CheckpointFunction in loss.graph.functions and model.thread == threading.get_ident()
    )


def _choose_scale(loss: ScaledLoss, leaves: list[Tensor], gradient: Any) -> float:
    scale = loss.scale
    # A line search cannot recover from a dropped evaluation, so a closure is always tried first.
    is_due = scale.calibrations_left or (thread.in_closure and not scale.fixed)
    if is_due and not loss.on_any_rank(not _can_run_twice(loss.graph)):  # one rank may replay, and another not
        with thread.having(is_calibrating=True), running_statistics.kept_as_they_are(loss.models):
            _calibrate(loss, gradient)
    if not scale.value:
        scale.guess(1.0 if loss.group else _gradient_size(loss.outputs, gradient))
    if any(map(torch_private.has_accumulation_hooks, leaves)):
        refuse(FastPath.LOSS_SCALING, "the loss", "hooks use the gradients during backward", "bf16 needs no scaling.")
        return 1.0
    return scale.value


def _calibrate(loss: ScaledLoss, given: Any) -> None:
    scale, leaves, is_first = loss.scale, loss.graph.leaves, not loss.scale.value
    states, nonzero = runtime.weight_states(leaves), set[int]()

    def gradients_at(trial: float) -> tuple[Any, ...]:
        with _scaled_by(trial):
            seeds = _seeds(loss.outputs, given, trial)
            return torch.autograd.grad(loss.outputs, leaves, seeds, retain_graph=True, allow_unused=True)

    def overflows_at(trial: float) -> bool:
        found = gradients_at(trial)
        nonzero.update(_finite_and_not_zero(found) if is_first else ())
        return loss.on_any_rank(_any_overflow([g for g, s in zip(found, states, strict=True) if not s.has_own_nans]))

    if scale.calibrate(overflows_at):
        if nonzero and nonzero - _finite_and_not_zero(gradients_at(scale.value)):
            _leave_fp16(loss.models)
    elif loss.group is None and not _any_overflow(loss.outputs):
        _note_own_nans(states, gradients_at(SMALLEST))
        scale.calibrate(overflows_at)


def _finite_and_not_zero(gradients: tuple[Any, ...]) -> set[int]:
    """The places of those with many numbers. One number can be zero by chance."""
    dense = {at: g for at, g in enumerate(gradients) if g is not None and not g.is_sparse and g.numel() >= SEVERAL}
    device = next(iter(dense.values())).device if dense else None
    sizes = torch.stack([g.abs().max().float().to(device) for g in dense.values()]).tolist() if dense else []
    return {place for place, size in zip(dense, sizes, strict=True) if 0 < size < math.inf}


def _leave_fp16(models: list[ModelState]) -> None:
    for model in models:
        model.policy.fp32_modules = model.policy.fp32_modules.plus(None)
        model.policy.note_change()
        cause = "its gradients differ so much in size that no loss scale keeps them all within fp16's range"
        refuse(FastPath.MIXED_PRECISION, model.name, cause, "bf16 has the range.")


def _note_own_nans(states: list[WeightState], gradients: tuple[Any, ...]) -> None:
    """The loss is finite, and no scale helps. Where that spoils only some weights, fp16 is not the cause."""
    spoiled = [state for state, gradient in zip(states, gradients, strict=True) if _any_overflow([gradient])]
    for state in spoiled if 2 * len(spoiled) < len(states) else ():
        state.has_own_nans = True
        refuse(FastPath.LOSS_SCALING, "a weight", "its gradient is not finite at any scale, and is handed on as it is")


def _gradients(leaves: list[Tensor], retained: list[Tensor]) -> list[Tensor | None]:
    return [*grad_store.in_fp32(leaves, own_memory=False).tensors, *map(scaled_hooks.grad_of, retained)]


def _stamps(leaves: list[Tensor]) -> list[Any]:
    gradients, stamps = grad_store.Gradients(leaves), list[Any]([None] * len(leaves))
    for place, gradient in zip(gradients.places, gradients.tensors, strict=True):
        stamps[place] = id(gradient), torch_private.version_of(gradient)
    return stamps


def _rescale(leaves: list[Tensor], retained: list[Tensor], factor: float, *, differentiable: bool) -> None:
    """Bring what has accumulated so far to the size of what is about to be added."""
    earlier = grad_store.in_fp32(leaves)
    if differentiable:
        for holder in (holder for holder in (*earlier.params, *retained) if holder.grad is not None):
            holder.grad = holder.grad * factor  # type: ignore[operator,assignment]
    else:
        with torch.no_grad():
            torch_private.multiply_(_dense_parts([*earlier.tensors, *map(scaled_hooks.grad_of, retained)]), factor)


def _handle_overflow(loss: ScaledLoss, leaves: list[Tensor]) -> None:
    scale = loss.scale
    activity.count(activity.Event.OVERFLOW)
    loss_was_finite = not loss.on_any_rank(_any_overflow(loss.outputs))
    scale.record(overflowed=True, loss_was_finite=loss_was_finite)
    for model in loss.models:
        running_statistics.restore(model)
    if scale.overflows_in_a_row == SEARCH_AFTER:
        overflow.search(loss.models, on=True)
    if scale.overflows_in_a_row >= GIVE_UP_AFTER:
        remedy = "lower loss_scale, " if scale.fixed else ""
        raise FloatingPointError(
            f"autohalf: fp16 overflowed in {GIVE_UP_AFTER} backward passes in a row: "
            f"{overflow.describe_source(loss.models, leaves)}. Put that module on the black list, {remedy}use bf16, "
            "or run with AUTOHALF=off to see whether the original fails too."
        )
    overflow.discard(leaves, may_be_the_scripts=not loss_was_finite)


def scaled_grad(loss: ScaledLoss, inputs: list, given: Any, options: dict) -> tuple[Any, ...]:
    """The caller uses the result at once and no step can be skipped for it, so an overflow is retried."""
    scale, outputs, options = loss.scale, loss.outputs, {**options, "retain_graph": True}
    for model in loss.models:
        model.retains_graphs = True

    def attempt(trial: float) -> tuple[Any, ...]:
        with _scaled_by(trial), scaled_hooks.unscaling_functions(loss.graph.nodes):
            return torch.autograd.grad(outputs, inputs, _seeds(outputs, given, trial), **options)

    if scale.calibrations_left:
        with thread.having(is_calibrating=True), running_statistics.kept_as_they_are(loss.models):
            scale.calibrate(lambda trial: _any_overflow(attempt(trial)))
    scale.guess(1.0)
    value = scale.value
    if options.get("create_graph") and value > 1:
        # The second backward runs through this graph divided by the scale, so the two passes share the range.
        value = 2.0 ** (math.log2(value) // 2)
    found = attempt(value)
    while _any_overflow(found) and value > SMALLEST:
        scale.record(overflowed=True)
        value /= HEADROOM
        found = attempt(value)
    scale.record(overflowed=False)
    return tuple(None if g is None else g.to(torch.promote_types(g.dtype, torch.float32)) / value for g in found)
