"""The Euclidean norm of many gradients, read where they lie."""

import functools
import math
import operator

import torch
from torch import Tensor

from autohalf_kernels import SumOfSquares, triton_runs_on

from ..params import grad_store, static_grads
from ..small_graphs import SmallGraph

MAX_TABLES = 8
_KIND = operator.attrgetter("__class__", "layout", "dtype", "device")
_PLAIN = ((Tensor, torch.strided, torch.float32), (Tensor, torch.strided, torch.bfloat16))


class _StaticSum:
    """The launches for one list of static buffers, whose tables never change."""

    def __init__(self, buffers: list[Tensor]) -> None:
        self.buffers = static_grads.Remembered(buffers)
        by_dtype: dict[torch.dtype, list[int]] = {}
        for place, buffer in enumerate(buffers):
            by_dtype.setdefault(buffer.dtype, []).append(place)
        self._launches = [(SumOfSquares(), places) for places in by_dtype.values()]
        self._clipping = math.nan, SmallGraph()  # for the latest limit

    def norm(self, buffers: list[Tensor]) -> Tensor:
        sums = [kernel([buffers[at] for at in places], may_have_moved=False) for kernel, places in self._launches]
        return functools.reduce(torch.add, sums).sqrt_()

    def for_clipping(self, buffers: list[Tensor], limit: float) -> tuple[Tensor, Tensor]:
        """The factor may be overwritten at the next call. By then it has been applied, or the gradients are gone."""
        if self._clipping[0] != limit:
            self._clipping = limit, SmallGraph()
        norm, factor = self._clipping[1].run(lambda: _with_factor(self.norm(buffers), limit), buffers[0])
        return norm.clone(), factor


def for_clipping(gradients: grad_store.Gradients, limit: float) -> tuple[Tensor, Tensor] | None:
    """The norm, and the factor that brings it down to the limit. None if the kernel cannot read the gradients."""
    if static := _static_sum_for(gradients):
        return static.for_clipping(gradients.tensors, limit)
    return None if (norm := _norm_of_any(gradients)) is None else _with_factor(norm, limit)


def _with_factor(norm: Tensor, limit: float) -> tuple[Tensor, Tensor]:
    return norm, (norm + 1e-6).reciprocal_().mul_(limit).clamp_(max=1.0)


def in_one_launch(gradients: grad_store.Gradients) -> Tensor | None:
    """One for each dtype and pending factor, that is. None if the kernel cannot read them."""
    static = _static_sum_for(gradients)
    return static.norm(gradients.tensors) if static else _norm_of_any(gradients)


def _static_sum_for(gradients: grad_store.Gradients) -> _StaticSum | None:
    """Only for gradients without a factor. Those that wait for an overflow check have one."""
    if not gradients.states or [factor for factor in gradients.factors if factor is not None]:
        return None
    known, tensors = gradients.states[0].static_sums, gradients.tensors
    for static in known:
        if static.buffers.are(tensors):
            return static
    if not static_grads.are_all(tensors) or not _suit_the_kernel(gradients, set(map(_KIND, tensors))):
        return None
    known[:] = [_StaticSum(tensors), *known[: MAX_TABLES - 1]]
    return known[0]


def _norm_of_any(gradients: grad_store.Gradients) -> Tensor | None:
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
