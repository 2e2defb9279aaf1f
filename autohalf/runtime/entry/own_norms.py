"""A function of the script's that adds up the gradients' norm, weight by weight, gets the norm in one launch."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from ..audit.schedule import Schedule
from ..core import activity, torch_private
from ..core.refusals import FastPath, refuse
from ..core.state import runtime
from ..core.thread_state import thread
from ..optim import gradient_norm
from ..params import grad_store

AnyFunction = TypeVar("AnyFunction", bound=Callable[..., Any])
SAME = 1e-3  # sums in another order


class _Known:
    """Of one function with one set of options."""

    def __init__(self) -> None:
        self.calls, self.schedule = 0, Schedule(first=0)
        self.kind: type | None = None  # of its result, once that has been seen to be the Euclidean norm
        self.places: list[int] = []  # of the weights that had gradients then
        self.is_refused = False


class _Functions(dict[tuple, _Known]):
    pass


def grad_norm(function: AnyFunction) -> AnyFunction:
    """Its first argument is a model or parameters. It runs itself until it has given the same number as the kernel."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        options = (*args[1:], *kwargs.items())
        if torch.compiler.is_compiling() or not runtime.recipe or not thread.in_own_call or not args:
            return function(*args, **kwargs)
        if runtime.recipe.kernels == "torch" or not all(type(v) in (int, float) for v in (*args[1:], *kwargs.values())):
            return function(*args, **kwargs)
        known = runtime.part(_Functions).setdefault((function.__code__, options), _Known())
        if known.is_refused or isinstance(args[0], Tensor):
            return function(*args, **kwargs)
        is_model = isinstance(args[0], nn.Module)
        weights = torch_private.listed(args[0].parameters() if is_model else args[0])
        return _run(known, weights, functools.partial(function, args[0] if is_model else weights, *args[1:], **kwargs))

    return cast(AnyFunction, call)


def _run(known: _Known, weights: list[Tensor], as_written: functools.partial) -> Any:
    known.calls += 1
    if not all(type(weight) is nn.Parameter for weight in weights):
        return as_written()
    with torch.no_grad(), torch_private.unobserved():
        norm = gradient_norm.in_one_launch(gradients := grad_store.Gradients(weights))
    if norm is None:
        return as_written()
    if known.kind and gradients.places == known.places and not known.schedule.is_due(known.calls):
        activity.count(activity.Event.FUSED_GRADIENT_NORM)
        return norm if known.kind is Tensor else norm.item()
    result = as_written()
    is_number = type(result) is float or (type(result) is Tensor and _describe(result) == _describe(norm))
    if is_number and (not math.isfinite(norm) or not norm):  # as after an overflow, which shows nothing
        return result
    if is_number and math.isclose(result, norm, rel_tol=SAME):
        known.kind, known.places = type(result), gradients.places
        known.schedule.passed(known.calls)
    else:
        known.is_refused, affected = True, known.schedule.affected(known.calls) if known.kind else None
        cause = "it does not give the Euclidean norm of all the gradients"
        refuse(FastPath.FUSED_CLIPPING, as_written.func.__name__, cause, quiet=not affected, affected_calls=affected)
    return result


def _describe(tensor: Tensor) -> tuple:
    return tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad
