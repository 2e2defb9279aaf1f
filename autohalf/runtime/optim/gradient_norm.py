"""The Euclidean norm of many gradients, read where they lie."""

import functools
import operator

import torch
from torch import Tensor

from autohalf_kernels import SumOfSquares, triton_runs_on

from ..params import grad_store

MAX_TABLES = 8
_KIND = operator.attrgetter("__class__", "layout", "dtype", "device")
_PLAIN = ((Tensor, torch.strided, torch.float32), (Tensor, torch.strided, torch.bfloat16))


def in_one_launch(gradients: grad_store.Gradients) -> Tensor | None:
    """One for each dtype and pending factor, that is. None if the kernel cannot read them."""
    kinds = list(zip(map(_KIND, gradients.tensors), map(id, gradients.factors), strict=True))
    distinct = dict(zip(kinds, range(len(kinds)), strict=True))
    if not _suit_the_kernel(gradients, {kind for kind, _ in distinct}):
        return None
    kernels, sums = gradients.states[0].clipping, []
    for kind, member in distinct.items():
        tensors, factor = gradients.tensors, gradients.factors[member]
        if len(distinct) > 1:
            tensors = [tensor for tensor, own in zip(tensors, kinds, strict=True) if own == kind]
        check = grad_store.open_check([gradients.states[member]])  # its gradients have a factor of their own
        if check is not None and check.size == len(tensors):
            squares = check.squares
        else:
            # Unscaling follows the optimizer's groups and clipping the model, and each order needs a table.
            key = kind[0], len(tensors), hash(tuple(map(id, gradients.states)))
            if key not in kernels and len(kernels) >= MAX_TABLES:
                kernels.clear()
            squares = (kernels.get(key) or kernels.setdefault(key, SumOfSquares()))(tensors)
        squares = squares if factor is None else squares * factor * factor
        sums.append(squares if check is None else check.as_if_settled(squares))
    return functools.reduce(torch.add, sums).sqrt_()


def _suit_the_kernel(gradients: grad_store.Gradients, kinds: set[tuple]) -> bool:
    if len({device for *_, device in kinds}) != 1 or len(set(gradients.states)) < len(gradients.states):
        return False
    if not all(kind[:3] in _PLAIN for kind in kinds) or not SumOfSquares.can_read(gradients.tensors):
        return False
    return grad_store.any_in_place(gradients.states) or triton_runs_on(gradients.tensors[0].device)
