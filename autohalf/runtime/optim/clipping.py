"""Clipping by norm in one launch. Gradients that were left in place get only a factor, which Adam applies."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..core import torch_private
from ..core.refusals import FastPath, refuse
from ..core.state import runtime
from ..core.tensors import is_shard
from ..params import grad_store
from . import gradient_norm


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0, *args: Any, **kwargs: Any
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`."""
    recipe = runtime.recipe
    if recipe is None or torch.compiler.is_compiling():
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type, *args, **kwargs)
    params = [parameters] if isinstance(parameters, Tensor) else torch_private.listed(parameters)
    if recipe.fsdp and grad_store.has_shards(params):
        total: Any = torch.nn.utils.clip_grad_norm_(params, max_norm, norm_type, *args, **kwargs)
        return total.full_tensor() if is_shard(total) else total
    with torch.no_grad(), torch_private.unobserved():
        gradients = grad_store.Gradients(params)
        is_usual = recipe.kernels != "torch" and norm_type == 2 and not args and not kwargs
        if is_usual and (found := gradient_norm.for_clipping(gradients, float(max_norm))):
            gradients.scale_(found[1])
            return found[0]
    refuse(FastPath.FUSED_CLIPPING, "the gradients", "their options, layout or device rule the kernel out", quiet=True)
    grad_store.in_fp32(params)
    return torch.nn.utils.clip_grad_norm_(params, max_norm, norm_type, *args, **kwargs)
