"""What happens after fp16 overflows: steps are skipped, and if that never ends, the module at fault is named."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..core import activity, torch_private
from ..core.owned import ByObject
from ..core.patches import Patcher
from ..core.state import ModelState, WeightState, runtime
from ..core.tensors import operands
from ..core.thread_state import thread
from ..params import grad_store


class _Search:
    """Overflow has gone on for a while, so one model's forward passes look for its source."""

    def __init__(self) -> None:
        self.is_on = False
        self.source: weakref.ref[nn.Module] | None = None


class _HiddenGradients(ByObject[list[tuple[Tensor, Tensor]]]):
    """For each optimizer that is skipping a step."""


class SkipsByItself(ByObject[bool]):
    """The optimizers whose step can skip on the GPU, and otherwise calls `skip_after_overflow` itself."""


def on_any_rank(found: bool, device: torch.device, group: Any) -> bool:
    if group is None or not torch.distributed.is_initialized():
        return found
    flag = torch.tensor(float(found), device=device)
    torch.distributed.all_reduce(flag, group=group)
    return bool(flag)


@torch.no_grad()
def discard(leaves: list[Tensor], *, may_be_the_scripts: bool) -> None:
    """Mark the gradients for a skip, and empty them, so that clipping and hand-written updates meet no inf.

    A NaN loss may be the script's own, which it looks for in the gradients. They stay if an optimizer takes the step.
    """
    gradients = grad_store.in_fp32(leaves)
    keeps = may_be_the_scripts and all(state.has_optimizer for state in gradients.states)
    if gradients.states and not keeps:
        activity.note(
            "a backward pass has overflowed in fp16. After such a pass the gradients and their norm read as zero, and "
            "the optimizer's step is skipped. --dtype bf16 does not overflow"
        )
    for state, gradient in zip(gradients.states, gradients.tensors, strict=True):
        state.overflowed = weakref.ref(gradient if keeps else gradient.zero_()), torch_private.version_of(gradient)


@contextmanager
def keeping_marks(leaves: list[Tensor]) -> Iterator[None]:
    """Around the runtime's own writes to gradients.

    One that the script has zeroed since starts afresh: another loss's overflow must not cost its step.
    """
    states = runtime.weight_states(leaves)
    for state in states:
        if state.overflowed is not None:
            gradient, version = state.overflowed[0](), state.overflowed[1]
            if gradient is None or torch_private.version_of(gradient) != version:
                state.overflowed = None
    yield
    for state in states:
        if state.overflowed is not None and (gradient := state.overflowed[0]()) is not None:
            state.overflowed = state.overflowed[0], torch_private.version_of(gradient)


def watch_steps(patcher: Patcher) -> None:
    patcher.hook(register_optimizer_step_pre_hook(_before_step))
    patcher.hook(register_optimizer_step_post_hook(_after_step))


@torch_private.outside_the_compiler
def _before_step(optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
    thread.in_closure |= any(callable(value) for value in (*args[1:], *kwargs.values()))
    skip_after_overflow(optimizer, waits=thread.in_closure or optimizer not in runtime.part(SkipsByItself))


def skip_after_overflow(optimizer: Optimizer, *, waits: bool) -> None:
    params, has_overflowed = grad_store.parameters_of(optimizer), False
    states = runtime.weight_states(params)
    if waits:
        grad_store.settle(states)
    for param, state in zip(params, states, strict=True):
        state.has_optimizer = True
        if state.overflowed is not None:
            has_overflowed |= param.grad is not None and param.grad is state.overflowed[0]()
            state.overflowed = None
    if has_overflowed:
        activity.count(activity.Event.SKIPPED_STEP)
        _skip(optimizer, grad_store.in_fp32(params))
        forget_marks(states)  # an open check has been settled just now


def forget_marks(states: list[WeightState]) -> None:
    """The step that they were to cost has been skipped."""
    for state in states:
        state.overflowed = None


def _skip(optimizer: Optimizer, gradients: grad_store.Gradients) -> None:
    """torch's optimizers pass over a parameter without a gradient. Others may not, and get zeros."""
    if type(optimizer).step.__module__.startswith("torch.optim"):
        runtime.part(_HiddenGradients).set(optimizer, list(zip(gradients.params, gradients.tensors, strict=True)))
        grad_store.zero(gradients.params)
    else:
        for gradient in gradients.tensors:
            gradient.detach().zero_()


@torch_private.outside_the_compiler
def _after_step(optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
    thread.in_closure, hidden = False, runtime.part(_HiddenGradients).get(optimizer)
    while hidden:
        grad_store.assign(*hidden.pop())


def is_searched(model: ModelState) -> bool:
    return model.has_run_in_fp16 and model.part(_Search).is_on


def search(models: Iterable[ModelState], *, on: bool) -> None:
    for model in models:
        model.part(_Search).is_on, model.part(_Search).source = on, None


def inspect(model: Any, module: nn.Module, result: Any) -> None:
    if model.part(_Search).source is None:
        floats = (tensor for tensor in operands((result,), {}) if tensor.is_floating_point() and not tensor.is_sparse)
        if any(not tensor.isfinite().all() for tensor in floats):
            model.part(_Search).source = weakref.ref(module)


def describe_source(models: list[ModelState], leaves: list[Tensor]) -> str:
    """The first module whose output was not finite, or else the one nearest the loss whose gradient is not."""
    sources = [source() for model in models if (source := model.part(_Search).source)]
    parts = [named for model in models if (module := model.module()) is not None for named in module.named_modules()]
    spoiled = {id(leaf) for leaf in leaves if leaf.grad is not None and not leaf.grad.to_dense().isfinite().all()}
    for path, part in reversed(parts):
        if part in sources if sources else any(id(weight) in spoiled for weight in part.parameters(recurse=False)):
            what = "output" if sources else "gradient"
            return f"the {what} of {path or 'the model'} ({type(part).__name__}) is not finite"
    return "the loss is not finite, although the models' outputs are"
