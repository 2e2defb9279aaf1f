"""Clipping that leaves 16-bit gradients as they are, for Adam to scale as it reads them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from . import storage, torch_private


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0, *args: Any, **kwargs: Any
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`."""
    if not storage.halves or args or kwargs or torch.compiler.is_compiling():
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type, *args, **kwargs)
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    with torch.no_grad(), torch_private.unobserved():
        kept = [storage.halves[id(p)] for p in params if type(p) is storage.StoredParameter]
        kept = [stored for stored in kept if stored.grad is not None]
        narrow: list[Any] = [stored.grad for stored in kept]
        wide = [grad for grad in map(storage.torchs_grad, params) if grad is not None]
        plain = all(grad.layout == torch.strided and grad.dtype == torch.float32 for grad in wide)
        clipped_before = any(stored.grad_factor is not None for stored in kept)
        if kept and plain and not clipped_before and len({grad.device for grad in narrow + wide}) == 1:
            norms = torch_private.norms(narrow, float(norm_type)) + torch_private.norms(wide, float(norm_type))
            total = torch.linalg.vector_norm(torch.stack(norms), float(norm_type))
            factor = (float(max_norm) / (total + 1e-6)).clamp_(max=1.0)
            torch_private.multiply_(wide, factor)
            for stored in kept:
                stored.grad_factor = factor
            return total
    return torch.nn.utils.clip_grad_norm_(params, max_norm, norm_type)
