"""Copies to the GPU on a stream of their own, while the last step is still being computed."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core import torch_private
from ..core.owned import ByObject
from ..core.refusals import FastPath, refuse
from ..core.state import runtime

SMALL_BYTES = 1 << 20


def async_copy(source: Any) -> Any:
    """`source`, for a `.to(...)` or `.cuda(...)` that waits for its own copy at most, and not for earlier work."""
    if runtime.recipe is None or torch.compiler.is_compiling() or type(source) is not Tensor:
        return source
    if not source.is_cpu or source.requires_grad or source.layout != torch.strided:
        refuse(FastPath.ASYNC_COPY, "a batch", "it is on the GPU already, sparse, or needs a gradient", quiet=True)
        return source
    return _Upload(source) if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing() else source


overlapped = async_copy


class _Upload:
    def __init__(self, source: Tensor) -> None:
        self.to, self.cuda = (functools.partial(_aside, source, copy) for copy in (source.to, source.cuda))


def _aside(source: Tensor, copy: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    is_counted = bool(runtime.recipe and runtime.recipe.unpad)
    if source.nbytes < SMALL_BYTES and kwargs.get("non_blocking") and source.is_pinned() and not is_counted:
        return copy(*args, **kwargs)  # nothing waits for it, and it is over sooner than a stream is switched
    main = _current_stream()
    streams = runtime.part(_CopyStreams)
    side = streams.get(main.device) or streams.setdefault(main.device, torch.cuda.Stream(main.device, priority=-1))
    torch.cuda.set_stream(side)
    try:
        result = copy(*args, **kwargs)
    finally:
        torch.cuda.set_stream(main)
    if result.device == main.device:
        if not side.query():  # a blocking copy is over, and asking costs the host less than an event
            main.wait_stream(side)
        result.record_stream(main)  # or the next copy could reuse its memory while a step still reads it
        if is_counted:
            runtime.part(_Copies).set(result, torch_private.version_of(result))
    return result


def _current_stream() -> torch.cuda.Stream:
    return torch.cuda.current_stream(torch.cuda.current_device())  # without a number, it asks for the driver each time


def beside_earlier_work(tensors: Sequence[Tensor]) -> contextlib.AbstractContextManager:
    """For work on these tensors that the host waits for: on the stream of their copies, if none has changed since."""
    copies, wholes = runtime.part(_Copies), list(map(torch_private.base_of, tensors))
    if wholes and all(copies.get(whole) == torch_private.version_of(whole) for whole in wholes):
        return torch.cuda.stream(runtime.part(_CopyStreams)[wholes[0].device])
    return contextlib.nullcontext()


class _Copies(ByObject[int]):
    """The results of the copies on those streams, with their versions then."""


class _CopyStreams(dict[torch.device, torch.cuda.Stream]):
    """One for each GPU."""
