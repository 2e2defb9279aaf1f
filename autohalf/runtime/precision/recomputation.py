"""What gradient checkpointing does to a model besides saving memory, which a faster way of running it has to keep."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..core.batch_statistics import is_batch_norm
from ..core.owned import ByObject
from ..core.state import runtime
from ..core.thread_state import thread

UPDATES_TWICE = "a checkpointed segment updates its running statistics or other state again when it is recomputed"
NO_GRADIENTS = "reentrant checkpointing gives a segment no gradients, since none of its inputs needs any"


class Checkpoints:
    """One model's. torch.compile traces `checkpoint` by rules of its own, so only eager passes show these facts."""

    def __init__(self) -> None:
        self.obstacle: str | None = None  # to compiling
        self.are_reentrant = False


class _Verdicts(ByObject[bool]):
    """By module: whether a recomputation has changed its state."""


def changes_state(module: nn.Module) -> bool | None:
    """Whether the second run of a segment moves a running average or a counter again. None until one has shown it."""
    if any(part.training and is_batch_norm(part) for part in module.modules()):
        return True
    return runtime.part(_Verdicts).get(module)


def watching(module: nn.Module, function: Callable[..., Any], checkpoints: Checkpoints) -> Callable[..., Any]:
    """`function`, whose recomputation gives `changes_state` its answer."""
    has_run = False

    @functools.wraps(function, updated=())
    def watched(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_run
        if not has_run:
            has_run = True
            return function(*args, **kwargs)
        before = _state_of(module)
        try:
            return function(*args, **kwargs)
        finally:  # torch ends a recomputation early by an exception
            after, verdicts = _state_of(module), runtime.part(_Verdicts)
            is_same = before.keys() == after.keys() and all(_is_equal(before[key], after[key]) for key in before)
            if verdicts.set(module, bool(verdicts.get(module)) or not is_same):
                checkpoints.obstacle = UPDATES_TWICE

    return watched if thread.in_own_call else function


def _state_of(module: nn.Module) -> dict[tuple[str, str], Any]:
    state: dict[tuple[str, str], Any] = {}
    for path, part in module.named_modules():
        for name, value in (*vars(part).items(), *part.named_buffers(recurse=False)):
            if isinstance(value, Tensor) and value.layout == torch.strided and not value.requires_grad:
                state[path, name] = value.clone()
            elif isinstance(value, int | float):
                state[path, name] = value
            elif isinstance(value, list):
                state[path, name] = len(value)
    return state


def _is_equal(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.device == second.device and torch.equal(first, second)
    return type(first) is type(second) and first == second
