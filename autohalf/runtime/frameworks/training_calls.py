"""Hands a framework's model calls and backward passes to the runtime."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..core.state import runtime
from ..entry import scope
from ..entry.backward import backward, backward_all

Context = Callable[[], contextlib.AbstractContextManager]
_DEFAULTS = {"gradient": None, "retain_graph": None, "create_graph": False, "inputs": None}


class _NotYetCalled(weakref.WeakSet[nn.Module]):
    """The models that were prepared since the last backward pass."""


class _RoutedBackward(TorchFunctionMode):
    """The framework's code, and the script's overrides of it, run as they are, up to the call that starts the pass."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.backward:
            return backward(*args, **{name: value for name, value in kwargs.items() if value is not _DEFAULTS[name]})
        if func is torch.autograd.backward:
            return backward_all(*args, **{name: value for name, value in kwargs.items() if value is not None})
        return func(*args, **kwargs)


def routed_backward(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For `override`: the method's `loss.backward()` becomes `autohalf.backward(loss)`."""
    with _RoutedBackward():
        result = method(*args, **kwargs)
    if waiting := runtime.part(_NotYetCalled):
        for model in list(waiting):
            _offer_parts_if_bypassed(model, waiting)
    return result


def expect_call(model: nn.Module) -> None:
    """A script may train this model without calling it, through `forward` or another of its methods."""
    if any(weight.requires_grad for weight in model.parameters()):
        runtime.part(_NotYetCalled).add(model)


def _offer_parts_if_bypassed(model: nn.Module, waiting: _NotYetCalled) -> None:
    if any(part in runtime.models for part in model.modules()):
        waiting.discard(model)
    elif any(weight.grad is not None for weight in model.parameters()):
        waiting.discard(model)
        for part in model.modules():
            scope.attach(part)


@contextlib.contextmanager
def in_block(extra: Context, context: Context, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    """For `override`: an `autohalf.autocast()` block opens inside the framework's own context."""
    with context(*args, **kwargs) as entered, extra(), scope.autocast():
        yield entered
