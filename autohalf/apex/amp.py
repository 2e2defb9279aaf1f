"""apex.amp's calls. The script's `autohalf.configure` line sets the precision, and `autohalf.backward` scales."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..recipe import LEVELS
from ..runtime.core import activity, settings
from ..runtime.core.tensors import recast
from ..runtime.core.thread_state import thread
from ..runtime.precision.policy import call_in_fp32
from ..runtime.precision.policy import suspended as disable_casts
from .fallback import from_apex

__all__ = [
    "disable_casts", "float_function", "half_function", "initialize", "load_state_dict", "master_params",
    "promote_function", "register_float_function", "register_half_function", "register_promote_function",
    "scale_loss", "state_dict",
]  # fmt: skip
__getattr__ = from_apex(__name__)

_state: dict[str, Any] = {}


def initialize(
    models: Any, optimizers: Any = None, enabled: bool = True, opt_level: str = "O1", *args: Any, **options: Any
) -> Any:
    if enabled and opt_level not in LEVELS:
        raise RuntimeError(f"Unexpected optimization level {opt_level}. Options are 'O0', 'O1', 'O2', 'O3'.")
    if enabled and settings.recipe and opt_level != settings.recipe.level:
        activity.note(
            f"opt_level {opt_level} has no effect: the configure line sets the level, {settings.recipe.level}"
        )
    for number in range(options.get("num_losses", 1) * enabled):
        _state.setdefault(f"loss_scaler{number}", {"loss_scale": 65536.0, "unskipped": 0})
    for model in (models if isinstance(models, list) else [models]) if enabled and opt_level != "O0" else ():
        _accept_fp16_inputs(model.float())
    return models if optimizers is None else (models, optimizers)


def _accept_fp16_inputs(model: nn.Module) -> None:
    """apex's model took them. A hook keeps CUDA graphs away, so it stays only where the first batch needs it."""
    if isinstance(model, nn.Module):
        hook = _WidenInputs()
        hook.handle = model.register_forward_pre_hook(hook, with_kwargs=True)


class _WidenInputs:
    handle: Any = None

    def __call__(self, model: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        widened = recast((args, dict(kwargs)), torch.float16, torch.float32)
        if self.handle and widened[0] is args and all(widened[1][name] is kwargs[name] for name in kwargs):
            self.handle.remove()
        self.handle = None
        return widened


@contextlib.contextmanager
def scale_loss(loss: Tensor, *args: Any, **kwargs: Any) -> Iterator[Tensor]:
    yield loss


def master_params(optimizer: Optimizer) -> Iterator[Tensor]:
    return (weight for group in optimizer.param_groups for weight in group["params"])


def state_dict(destination: Any = None) -> dict[str, Any]:
    """In apex's form, so that the unconverted script can load it. autohalf finds its own scale anew."""
    destination = {} if destination is None else destination
    destination.update({name: dict(scaler) for name, scaler in _state.items()})
    return destination


def load_state_dict(state_dict: dict[str, Any]) -> None:
    _state.update(state_dict)


def float_function(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def in_fp32(*args: Any, **kwargs: Any) -> Any:
        return call_in_fp32(thread.mode.low, function, args, kwargs) if thread.mode else function(*args, **kwargs)

    return in_fp32


def half_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """The ops inside it follow the level."""
    return function


def register_float_function(module: Any, name: str) -> None:
    setattr(module, name, float_function(getattr(module, name)))


def register_half_function(module: Any, name: str) -> None:
    """As `half_function`."""


promote_function, register_promote_function = half_function, register_half_function
