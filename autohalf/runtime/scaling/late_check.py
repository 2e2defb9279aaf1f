"""The overflow check of a steady, replayed step, which nothing waits for.

The gradients stay in place, with their unscaling as a pending factor. What the host does about an overflow is done when
somebody looks at one of them, or else at the next backward pass.
"""

import functools
import math
import operator
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from autohalf_kernels import SumOfSquares, triton_runs_on

from ..core import activity, torch_private
from ..core.state import ModelState, runtime
from ..params import grad_store
from ..params.open_check import OpenCheck
from ..params.short_way import ShortWay
from . import overflow, running_statistics
from .loss_scale import LossScale

_HAS_OWN_NANS, _KIND = operator.attrgetter("has_own_nans"), operator.attrgetter("dtype", "device")


class _Kernels(weakref.WeakKeyDictionary[LossScale, SumOfSquares]):
    """Each keeps the table of one loss's gradients."""


def fresh_weights(way: ShortWay) -> list[Tensor] | None:
    """Those behind the replays, if none has a gradient that would have to be scaled too."""
    functions = (torch_private.function_of(node) for node in way.nodes if not hasattr(node, "captured"))
    if not all(f.__module__.startswith("autohalf_kernels") for f in functions if f):
        return None  # it may run a backward pass of its own
    weights = [weight for edges in way.edges for weight in edges.weights]
    states = [state for edges in way.edges for state in edges.states]
    is_shared = len(way.edges) > 1 and len(set(states)) < len(states)
    return None if is_shared or grad_store.has_any(weights, states) or any(map(_HAS_OWN_NANS, states)) else weights


def begin(weights: list[Tensor], loss: Tensor, scale: LossScale, models: list[ModelState]) -> bool:
    """After the backward pass. False, with nothing changed, if the host has to do the check at once."""
    device, recipe = loss.device, runtime.recipe
    if recipe is None or recipe.kernels == "torch" or not (device.type == "cpu" or triton_runs_on(device)):
        return False

    def check_of(gradients: grad_store.Gradients) -> OpenCheck | None:
        tensors = gradients.tensors
        if set(map(_KIND, tensors)) != {(torch.float32, device)} or not SumOfSquares.can_read(tensors):
            return None
        statistics = [running_statistics.guardable(model, device) for model in models]
        if any(buffers is None for buffers in statistics):
            return None
        kernels = runtime.part(_Kernels)
        squares = (kernels.get(scale) or kernels.setdefault(scale, SumOfSquares()))(tensors)
        check = OpenCheck(gradients.states, squares, loss, functools.partial(_conclude, gradients.weakly(), scale))
        for model, buffers in zip(models, statistics, strict=True):
            running_statistics.guard(model, buffers or [], check.is_clean)
        return check

    with torch.no_grad(), torch_private.unobserved():
        factor = torch.full((), 1 / scale.value, dtype=torch.float32, device=device)
        return grad_store.leave_unchecked(weights, factor, check_of)


def _conclude(weights: Callable[[], list[Tensor]], scale: LossScale, overflowed: bool, loss: float) -> None:
    scale.record(overflowed=overflowed, loss_was_finite=math.isfinite(loss))
    if overflowed:
        activity.count(activity.Event.OVERFLOW)
        remaining = [weight for weight in weights() if runtime.weight(weight).grad is not None]
        overflow.discard(remaining, may_be_the_scripts=not math.isfinite(loss))
    scale.follow(abs(loss))
