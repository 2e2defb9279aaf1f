"""GPU memory for what lasts as long as the training does: Adam's moments and the halves of stored weights.

They are made when the allocator's cache is full of a first pass's activations. Scattered over those blocks, they would
keep hundreds of megabytes from ever being released. The allocator keeps each stream's blocks apart, so they are
allocated under a stream of their own, on which nothing runs.
"""

import functools

import torch
from torch import Tensor

_largest_request = 0


def make_room(elements: int) -> None:
    """The cached blocks are of no use to that stream. An optimizer that is made anew for each batch finds its own."""
    global _largest_request
    if elements > _largest_request and torch.cuda.is_initialized():
        _largest_request = elements
        torch.cuda.empty_cache()


def empty_like(like: Tensor, dtype: torch.dtype) -> Tensor:
    if like.device.type != "cuda":
        return torch.empty_like(like, dtype=dtype)
    idle, current = _idle_stream(like.device), torch.cuda.current_stream(like.device)
    with torch.cuda.stream(idle):
        made = torch.empty_like(like, dtype=dtype)
    current.wait_stream(idle)  # torch has only so many streams, and may hand this one out again
    made.record_stream(current)
    return made


@functools.cache
def _idle_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
