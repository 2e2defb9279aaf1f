"""The Euclidean norm of many gradients, read where they lie."""

import functools
import operator

import torch
from torch import Tensor

from autohalf_kernels import SumOfSquares, triton_runs_on

from ..params import grad_store

_KIND = operator.attrgetter("__class__", "layout", "dtype", "device")
_PLAIN = ((Tensor, torch.strided, torch.float32), (Tensor, torch.strided, torch.bfloat16))


def in_one_launch(gradients: grad_store.Gradients) -> Tensor | None:
    """One for each dtype and pending factor, that is. None if the kernel cannot read them."""
    factors = gradients.factors
    kinds = list(zip(map(_KIND, gradients.tensors), map(id, factors), strict=True))
    distinct = dict(zip(kinds, factors, strict=True))
    if not _suit_the_kernel(gradients, {kind for kind, _ in distinct}):
        return None
    kernels, sums = gradients.states[0].clipping, []
    for kind, factor in distinct.items():
        tensors = [tensor for tensor, own in zip(gradients.tensors, kinds, strict=True) if own == kind]
        key = kind[0], len(tensors)
        squares = (kernels.get(key) or kernels.setdefault(key, SumOfSquares()))(tensors)
        sums.append(squares if factor is None else squares * factor * factor)
    return functools.reduce(torch.add, sums).sqrt_()


def _suit_the_kernel(gradients: grad_store.Gradients, kinds: set[tuple]) -> bool:
    if len({device for *_, device in kinds}) != 1 or len(set(gradients.states)) < len(gradients.states):
        return False
    if not all(kind[:3] in _PLAIN for kind in kinds) or not all(map(Tensor.is_contiguous, gradients.tensors)):
        return False
    return grad_store.any_in_place(gradients.states) or triton_runs_on(gradients.tensors[0].device)
