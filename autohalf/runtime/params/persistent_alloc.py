"""GPU memory for what lasts as long as the training does: Adam's moments and the weights' bf16 copies.

They are made when the allocator's cache is full of a first pass's activations. Scattered over those blocks, they would
keep hundreds of megabytes from ever being released. The allocator keeps each stream's blocks apart, so they are
allocated under a stream of their own, on which nothing runs.
"""

import torch
from torch import Tensor

from ..core.state import runtime


class _Allocations:
    def __init__(self) -> None:
        self.largest_request = 0
        self.idle_streams: dict[torch.device, torch.cuda.Stream] = {}


def make_room(elements: int) -> None:
    """The cached blocks are of no use to that stream. An optimizer that is made anew for each batch finds its own."""
    allocations = runtime.part(_Allocations)
    if elements > allocations.largest_request and torch.cuda.is_initialized():
        allocations.largest_request = elements
        torch.cuda.empty_cache()


def empty_like(like: Tensor, dtype: torch.dtype) -> Tensor:
    if like.device.type != "cuda":
        return torch.empty_like(like, dtype=dtype)
    streams, current = runtime.part(_Allocations).idle_streams, torch.cuda.current_stream(like.device)
    idle = streams.get(like.device) or streams.setdefault(like.device, torch.cuda.Stream(like.device))
    with torch.cuda.stream(idle):
        made = torch.empty_like(like, dtype=dtype)
    current.wait_stream(idle)  # torch has only so many streams, and may hand this one out again
    made.record_stream(current)
    return made
