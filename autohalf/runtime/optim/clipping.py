"""Clipping by norm in one launch. 16-bit gradients are left as they are, for Adam to scale as it reads them."""

import collections
import functools
import inspect
import operator
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from autohalf_kernels import SumOfSquares, triton_runs_on

from ..core import settings, torch_private
from ..params.grad_store import Split, parameters_of, records_of, torchs_grad


class _Site:
    """What one call in the script keeps from step to step."""

    def __init__(self) -> None:
        self.split = Split()
        self.kernels: collections.defaultdict[tuple, SumOfSquares] = collections.defaultdict(SumOfSquares)


_sites: collections.defaultdict[tuple, _Site] = collections.defaultdict(_Site)


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0, *args: Any, **kwargs: Any
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`."""
    recipe = settings.recipe
    if recipe is None or recipe.kernels == "torch" or norm_type != 2 or args or kwargs or torch.compiler.is_compiling():
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type, *args, **kwargs)
    params, caller = _as_list(parameters), sys._getframe(1)
    site = _sites[caller.f_code, caller.f_lineno]
    with torch.no_grad(), torch_private.unobserved():
        bundle = site.split.of(params)
        single = [params[place] for place in site.split.others] if bundle else params
        kept = [record for record in records_of(single) if record is not None and record.grad is not None]
        narrow: list[Any] = [record.grad for record in kept]
        wide = [grad for grad in map(torchs_grad, single) if grad is not None]
        is_clipped = (bundle and bundle.factor is not None) or any(record.grad_factor is not None for record in kept)
        if not is_clipped and _suit_the_kernel(narrow + (bundle.grads[:1] if bundle else []), wide):
            sums = [
                site.kernels[name, part[0].device](part) for name, part in (("narrow", narrow), ("wide", wide)) if part
            ]
            if bundle:
                sums.append(bundle.sum_of_squares(bundle.grads, may_have_moved=False))
            total = functools.reduce(torch.add, sums).sqrt_()
            factor = (total + 1e-6).reciprocal_().mul_(float(max_norm)).clamp_(max=1.0)
            torch_private.multiply_(wide, factor)
            for record in kept:
                record.grad_factor = factor
            if bundle:
                bundle.factor = factor
            return total
    return torch.nn.utils.clip_grad_norm_(params, max_norm)


def _as_list(parameters: Any) -> list[Tensor]:
    """Running `model.parameters()` to its end takes the host longer than clipping takes the GPU."""
    if getattr(parameters, "gi_code", None) is nn.Module.parameters.__code__:
        given = inspect.getgeneratorlocals(parameters)
        if inspect.getgeneratorstate(parameters) == inspect.GEN_CREATED and given["recurse"]:
            return parameters_of(given["self"])
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)


def _suit_the_kernel(narrow: list[Tensor], wide: list[Tensor]) -> bool:
    if set(map(operator.attrgetter("__class__", "layout", "dtype"), wide)) - {(Tensor, torch.strided, torch.float32)}:
        return False
    if len(set(map(Tensor.get_device, narrow + wide))) != 1 or not all(map(Tensor.is_contiguous, wide)):
        return False
    return bool(narrow) or triton_runs_on(wide[0].device)
