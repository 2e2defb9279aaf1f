"""Clipping by norm in one launch. Gradients that were left in place get only a factor, which Adam applies."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from autohalf_kernels import SumOfSquares, triton_runs_on

from ..core import torch_private
from ..core.refusals import FastPath, refuse
from ..core.state import runtime
from ..params import grad_store

_KIND = operator.attrgetter("__class__", "layout", "dtype", "device")


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0, *args: Any, **kwargs: Any
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`."""
    recipe = runtime.recipe
    if recipe is None or torch.compiler.is_compiling():
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type, *args, **kwargs)
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    with torch.no_grad(), torch_private.unobserved():
        gradients = grad_store.Gradients(params)
        kinds = list(map(_KIND, gradients.tensors))
        is_usual = recipe.kernels != "torch" and norm_type == 2 and not args and not kwargs
        if is_usual and _suit_the_kernel(gradients, set(kinds)):
            total = _norm(gradients, kinds)
            gradients.scale_((total + 1e-6).reciprocal_().mul_(float(max_norm)).clamp_(max=1.0))
            return total
    refuse(FastPath.FUSED_CLIPPING, "the gradients", "their options, layout or device rule the kernel out", quiet=True)
    grad_store.in_fp32(params)
    return torch.nn.utils.clip_grad_norm_(params, max_norm, norm_type, *args, **kwargs)


def _norm(gradients: grad_store.Gradients, kinds: list[tuple]) -> Tensor:
    kernels, sums = gradients.states[0].clipping, []
    for kind in dict.fromkeys(kinds):
        tensors = [tensor for tensor, own in zip(gradients.tensors, kinds, strict=True) if own == kind]
        key = kind, len(tensors)
        sums.append((kernels.get(key) or kernels.setdefault(key, SumOfSquares()))(tensors))
    return functools.reduce(torch.add, sums).sqrt_()


def _suit_the_kernel(gradients: grad_store.Gradients, kinds: set[tuple]) -> bool:
    if len({device for *_, device in kinds}) != 1 or len(set(gradients.states)) < len(gradients.states):
        return False
    plain = ((Tensor, torch.strided, torch.float32), (Tensor, torch.strided, torch.bfloat16))
    if not all(kind[:3] in plain for kind in kinds) or not all(map(Tensor.is_contiguous, gradients.tensors)):
        return False
    if any(factor is not None for factor in gradients.factors):
        return False
    return grad_store.any_in_place(gradients.states) or triton_runs_on(gradients.tensors[0].device)
