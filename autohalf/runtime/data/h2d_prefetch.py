"""Copies to the GPU on a stream of their own, while the last step is still being computed."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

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
    if source.nbytes < SMALL_BYTES and kwargs.get("non_blocking") and source.is_pinned():
        return copy(*args, **kwargs)  # nothing waits for it, and it is over sooner than a stream is switched
    main = torch.cuda.current_stream()
    streams = runtime.part(_CopyStreams)
    side = streams.get(main.device) or streams.setdefault(main.device, torch.cuda.Stream(main.device))
    torch.cuda.set_stream(side)
    try:
        result = copy(*args, **kwargs)
    finally:
        torch.cuda.set_stream(main)
    if result.device == main.device:
        main.wait_stream(side)
        result.record_stream(main)  # or the next copy could reuse its memory while a step still reads it
    return result


class _CopyStreams(dict[torch.device, torch.cuda.Stream]):
    """One for each GPU."""
