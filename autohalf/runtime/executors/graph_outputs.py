"""Outputs that lie in the script's own memory. It may go on to write to them, so a replay must not copy them."""

from typing import Any, NamedTuple

from torch import Tensor

from ..core import torch_private
from .graph_pool import Uncapturable

MAX_SPREAD, FREE_BYTES = 4, 1 << 24  # the room that the gaps in an argument may take in its copy


class _Lasting(NamedTuple):
    tensor: Tensor


class _OfAnArgument(NamedTuple):
    place: int
    view: tuple | None  # its shape, strides and offset, unless it is the argument itself


def copy_of_argument(tensor: Tensor) -> Tensor:
    """A slice keeps its gaps, so that the same ops give views of it, and the code that was compiled for it fits."""
    source, span = tensor.detach(), 1
    for stride, size in sorted(zip(source.stride(), source.shape, strict=True)):
        if size > 1 and stride < span:  # some elements share their memory, so nothing could be copied there
            return source.clone()
        span += stride * (size - 1)
    if not source.numel() < span <= max(MAX_SPREAD * source.numel(), FREE_BYTES // source.itemsize):
        return source.clone()
    return source.new_empty_strided(source.shape, source.stride()).copy_(source)


def with_aliases_marked(outputs: list[Any], lasting: list[Tensor], static: list[Tensor], given: list[Tensor]) -> list:
    """`static` are the graph's copies of the `given` arguments."""
    with torch_private.subclasses_unobserved():
        kept = set(map(torch_private.storage_key, lasting))
        places = {torch_private.storage_key(tensor): place for place, tensor in enumerate(static)}

        def marked(output: Any) -> Any:
            if not isinstance(output, Tensor) or output.requires_grad:
                return output
            if (place := places.get(key := torch_private.storage_key(output))) is None:
                return _Lasting(output) if key in kept else output
            if output is static[place]:
                return _OfAnArgument(place, None)
            if static[place].stride() != given[place].stride() or output.dtype != given[place].dtype:
                raise Uncapturable("it returns a view of an argument that is not contiguous, or has another dtype")
            return _OfAnArgument(place, (output.shape, output.stride(), output.storage_offset()))

        return list(map(marked, outputs))


def resolved(output: Any, given: list[Tensor]) -> Any:
    if type(output) is not _OfAnArgument:
        return output.tensor if type(output) is _Lasting else output
    argument = given[output.place]
    if output.view is None:
        return argument
    shape, strides, offset = output.view
    return argument.detach().as_strided(shape, strides, argument.storage_offset() + offset)
