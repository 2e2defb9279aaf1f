"""apex.amp's calls. The script's `autohalf.configure` line sets the precision, and `autohalf.backward` scales."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..recipe import LEVELS
from ..runtime.casting.context import suspended as disable_casts
from ..runtime.core import activity
from ..runtime.core.state import runtime
from ..runtime.core.tensors import recast
from ..runtime.core.thread_state import thread
from ..runtime.precision.mode import call_in_fp32
from .amp_state import AmpState
from .fallback import from_apex

__all__ = [
    "_amp_state", "disable_casts", "float_function", "half_function", "initialize", "load_state_dict", "master_params",
    "promote_function", "register_float_function", "register_half_function", "register_promote_function",
    "scale_loss", "state_dict",
]  # fmt: skip
__getattr__ = from_apex(__name__)

_amp_state = AmpState()
sys.modules[f"{__name__}._amp_state"] = sys.modules[__name__]  # in apex, a module has that name too


def initialize(
    models: Any,
    optimizers: Any = None,
    enabled: bool = True,
    opt_level: str = "O1",
    cast_model_type: Any = None,
    patch_torch_functions: Any = None,
    keep_batchnorm_fp32: Any = None,
    master_weights: Any = None,
    loss_scale: Any = None,
    cast_model_outputs: Any = None,
    num_losses: int = 1,
    verbosity: int = 1,
    *more: Any,
    **options: Any,
) -> Any:
    if enabled and opt_level not in LEVELS:
        raise RuntimeError(f"Unexpected optimization level {opt_level}. Options are 'O0', 'O1', 'O2', 'O3'.")
    if enabled and runtime.recipe and opt_level != runtime.recipe.level:
        activity.note(f"opt_level {opt_level} has no effect: the configure line sets the level, {runtime.recipe.level}")
    # The properties describe what the script gets: an fp32 model that is its own master, and an unscaled loss.
    _amp_state.start(
        num_losses if enabled else 0,
        verbosity,
        enabled=enabled,
        opt_level=opt_level,
        cast_model_type=None,
        patch_torch_functions=False,
        keep_batchnorm_fp32=None,
        master_weights=False,
        loss_scale=1.0,
    )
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
def scale_loss(loss: Tensor, optimizers: Any = None, loss_id: int = 0, *args: Any, **kwargs: Any) -> Iterator[Tensor]:
    yield loss
    for scaler in _amp_state.loss_scalers[loss_id : loss_id + 1]:
        scaler.count_step()


def master_params(optimizer: Optimizer) -> Iterator[Tensor]:
    return (weight for group in optimizer.param_groups for weight in group["params"])


def state_dict(destination: Any = None) -> dict[str, Any]:
    """In apex's form, so that the unconverted script can load it. autohalf finds its own scale anew."""
    destination = {} if destination is None else destination
    for number, scaler in enumerate(_amp_state.loss_scalers):
        destination[f"loss_scaler{number}"] = {"loss_scale": scaler._loss_scale, "unskipped": scaler._unskipped}
    return destination


def load_state_dict(state_dict: dict[str, Any]) -> None:
    _amp_state.have_scalers(len(state_dict))
    for scaler, saved in zip(_amp_state.loss_scalers, state_dict.values(), strict=False):
        scaler._loss_scale, scaler._unskipped = saved["loss_scale"], saved["unskipped"]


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
