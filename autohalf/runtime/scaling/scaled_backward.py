"""`backward` and `grad` with loss scaling inside, so that the script only ever sees true-sized gradients."""

import contextlib
import functools
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..casting.output_casts import is_widening, original_edge
from ..core import activity, ranks, settings, torch_private
from ..core.autograd_graph import Ancestry, ancestry
from ..distributed import grad_sync
from ..executors import replay_gradients
from ..precision.policy import suspended
from . import overflow, scaled_hooks
from .loss_scale import HEADROOM, SMALLEST, LossScale

SEARCH_AFTER, GIVE_UP_AFTER = 5, 30

_scales: dict[tuple, LossScale] = {}


def backward(loss: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`loss.backward(...)`."""
    if not isinstance(loss, Tensor):
        return loss.backward(*args, **kwargs)
    with suspended():
        scale = _scale_of_caller() if _needs_scaling() else None
        if not ranks.size or torch_private.in_backward():
            return _run_backward(scale, loss, args, kwargs)
        _run_backward(scale, term := grad_sync.weighed(loss), args, kwargs)
        return grad_sync.add_up(loss, term)


def _run_backward(scale: LossScale | None, loss: Tensor, args: tuple, kwargs: dict) -> None:
    if scale:
        return _scaled_backward(scale, [loss], *args, **kwargs)
    if settings.recipe is None or args or kwargs or not loss.is_cuda or torch.compiler.is_compiling():
        return loss.backward(*args, **kwargs)
    # With one card, handing the pass to another thread only costs time.
    threaded = torch.autograd.is_multithreading_enabled() and _card_count() > 1
    with torch.autograd.set_multithreading_enabled(threaded), replay_gradients.directly(loss) as inputs:
        return loss.backward(inputs=inputs)


_card_count = functools.cache(torch.cuda.device_count)


def backward_all(
    tensors: Any,
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Any = None,
) -> None:
    """`torch.autograd.backward`."""
    with suspended():
        if _needs_scaling():
            _scaled_backward(_scale_of_caller(), _as_list(tensors), grad_tensors, retain_graph, create_graph, inputs)
        else:
            torch.autograd.backward(tensors, grad_tensors, retain_graph, create_graph, inputs=inputs)


def grad(outputs: Any, inputs: Any, grad_outputs: Any = None, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """`torch.autograd.grad`."""
    if settings.recipe is None or isinstance(inputs, dict):
        return torch.autograd.grad(outputs, inputs, grad_outputs, *args, **kwargs)
    kwargs |= dict(zip(("retain_graph", "create_graph", "only_inputs", "allow_unused"), args, strict=False))
    inputs = _as_list(inputs)
    edges = inputs if kwargs.get("materialize_grads") else [original_edge(tensor) for tensor in inputs]
    with suspended():
        if _needs_scaling():
            found = _scaled_grad(_scale_of_caller(), _as_list(outputs), edges, grad_outputs, kwargs)
        else:
            found = torch.autograd.grad(outputs, edges, grad_outputs, **kwargs)
        return tuple(
            result.to(wanted.dtype) if result is not None and isinstance(wanted, Tensor) else result
            for result, wanted in zip(found, inputs, strict=True)
        )


def _needs_scaling() -> bool:
    # Inside a backward pass, as in hand-written checkpointing, the gradients are scaled already.
    return settings.recipe is not None and overflow.fp16_has_run and not torch_private.in_backward()


def _scale_of_caller() -> LossScale:
    """Each call in the script has its own scale: a GAN's two losses need not be of one size."""
    frame, recipe = sys._getframe(2), settings.recipe
    assert recipe is not None
    key = frame.f_code, frame.f_lineno, recipe.loss_scale
    if key not in _scales:
        _scales[key] = LossScale(recipe.loss_scale)
    return _scales[key]


def _as_list(value: Any) -> list:
    return [value] if isinstance(value, Tensor | torch.autograd.graph.GradientEdge) else list(value)


def _seeds(outputs: Sequence[Tensor], given: Any, scale: float) -> list[Any]:
    seeds = [None] * len(outputs) if given is None else _as_list(given)
    return [
        # An output that needs a seed and has none is left for torch to complain about.
        seed * scale if seed is not None else torch.full_like(output, scale) if output.numel() == 1 else None
        for output, seed in zip(outputs, seeds, strict=True)
    ]


@contextlib.contextmanager
def _scaled_by(scale: float) -> Iterator[None]:
    scaled_hooks.current_scale = scale
    try:
        yield
    finally:
        scaled_hooks.current_scale = None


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
    stretch = ancestry(outputs, stop_at=is_widening)
    edges = [torch.autograd.graph.GradientEdge(node, 0) for node in stretch.nodes if is_widening(node)]
    if not edges or stretch.functions:
        return max(1.0, outputs[0].detach().abs().sum().item())
    with _scaled_by(1.0):
        found = torch.autograd.grad(outputs, edges, _seeds(outputs, given, 1.0), retain_graph=True, allow_unused=True)
    return sum(gradient.abs().sum().item() for gradient in found if gradient is not None)


def _scaled_backward(
    scale: LossScale,
    outputs: list[Tensor],
    gradient: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    graph, device = ancestry(outputs), outputs[0].device
    leaves = graph.leaves
    if graph.functions:  # a reentrant checkpoint hides its parameters from the graph
        known = {id(leaf) for leaf in leaves}
        hidden = {id(weight): weight for model in overflow.models for weight in model.parameters()}
        leaves = leaves + [weight for key, weight in hidden.items() if key not in known and weight.requires_grad]
    scaled_hooks.wrap_existing(leaves)

    def overflows_at(trial: float) -> bool:
        with _scaled_by(trial):
            seeds = _seeds(outputs, gradient, trial)
            found = torch.autograd.grad(outputs, graph.leaves, seeds, retain_graph=True, allow_unused=True)
        return overflow.on_any_rank(_any_overflow(found), device)

    # A line search cannot recover from a dropped evaluation, so a closure is always tried first.
    if (scale.calibrations_left or (overflow.inside_closure() and not scale.fixed)) and _can_run_twice(graph):
        scale.calibrate(overflows_at)
    if not scale.value:
        scale.guess(1.0 if overflow.process_group else _gradient_size(outputs, gradient))
    value = scale.value
    if any(torch_private.has_accumulation_hooks(leaf) for leaf in leaves):
        activity.note("the loss is not scaled: hooks use the gradients during backward. bf16 needs no scaling")
        value = 1.0

    holders = leaves + [tensor for tensor in scaled_hooks.retained if not tensor.is_leaf]
    overflow.before_backward()
    untouched = _rescale(holders, value, differentiable=create_graph)
    with _scaled_by(value):
        seeds = _seeds(outputs, gradient, value)
        torch.autograd.backward(outputs, seeds, retain_graph, create_graph, inputs=inputs)
    # Parameters that were taken along in case a checkpoint hid them must not suffer from this loss's overflow.
    reached = [leaf for leaf in leaves if untouched.get(id(leaf)) != _stamp(leaf)]
    if create_graph:
        _rescale(holders, 1 / value, differentiable=True)
        found = _any_overflow([holder.grad for holder in holders])
    else:
        found = _unscale_and_check([holder.grad for holder in holders], value)
    if overflow.on_any_rank(found, device):
        _handle_overflow(scale, outputs, reached)
    else:
        if scale.overflows_in_a_row >= SEARCH_AFTER:
            overflow.search(False)
        scale.record(overflowed=False)
    overflow.after_backward()


def _stamp(holder: Tensor) -> tuple[int, int] | None:
    return None if holder.grad is None else (id(holder.grad), torch_private.version_of(holder.grad))


def _rescale(holders: list[Tensor], factor: float, *, differentiable: bool) -> dict[int, Any]:
    """Bring what has accumulated so far to the size of what is about to be added. Returns the gradients' stamps."""
    holders = [holder for holder in holders if holder.grad is not None]
    if differentiable:
        for holder in holders:
            holder.grad = holder.grad * factor  # type: ignore[operator,assignment]
    else:
        with torch.no_grad():
            torch_private.multiply_(_dense_parts([holder.grad for holder in holders]), factor)
    return {id(holder): _stamp(holder) for holder in holders}


def _handle_overflow(scale: LossScale, outputs: list[Tensor], leaves: list[Tensor]) -> None:
    activity.events["overflows"] += 1
    scale.record(overflowed=True, loss_was_finite=not overflow.on_any_rank(_any_overflow(outputs), outputs[0].device))
    if scale.overflows_in_a_row == SEARCH_AFTER:
        overflow.search(True)
    if scale.overflows_in_a_row >= GIVE_UP_AFTER:
        remedy = "lower loss_scale, " if scale.fixed else ""
        raise FloatingPointError(
            f"autohalf: fp16 overflowed in {GIVE_UP_AFTER} backward passes in a row: "
            f"{overflow.describe_source(leaves)}. Put that module on the black list, {remedy}use bf16, "
            "or run with AUTOHALF=off to see whether the original fails too."
        )
    overflow.discard(leaves)


def _scaled_grad(scale: LossScale, outputs: list[Tensor], inputs: list, given: Any, options: dict) -> tuple[Any, ...]:
    """The caller uses the result at once and no step can be skipped for it, so an overflow is retried."""
    options = {**options, "retain_graph": True}

    def attempt(trial: float) -> tuple[Any, ...]:
        with _scaled_by(trial):
            return torch.autograd.grad(outputs, inputs, _seeds(outputs, given, trial), **options)

    if scale.calibrations_left:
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
