"""What a call asks of the CPU in the middle of a pass, of the kinds that a CUDA graph can do without."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.tensors import operands
from .op_facts import INDEXING, has_mask

ALIGNMENT = 512  # in bytes, as torch's own allocations have


@dataclass
class HostUse:
    uploaded_bytes: int = 0
    draws: bool = False  # random numbers on the CPU, which only reach the GPU
    checks_arguments: bool = False  # of a distribution
    tests_for_causal_mask: bool = False
    asks_about_capture: bool = False  # a library does, and then spares the host a look at the values


def uploads(name: str, args: tuple, kwargs: dict) -> list[Tensor]:
    """The tensors that this op copies from the CPU to the GPU."""
    sources: list[Tensor] = []
    if name == "_to_copy" and kwargs.get("device") is not None and kwargs["device"].type != "cpu":
        sources = [args[0]]
    elif name == "copy_" and args[0].is_cuda:
        sources = [args[1]]
    elif name in INDEXING and args[0].is_cuda and not has_mask(args[1]):
        sources = list(operands(args[1:], {}))
    on_host = [tensor for tensor in sources if isinstance(tensor, Tensor) and not tensor.is_cuda]
    # A gradient would have to travel back.
    return on_host if all(t.layout is torch.strided and not t.requires_grad for t in on_host) else []


def room_for(tensor: Tensor) -> int:
    return -(-max(tensor.nbytes, 1) // ALIGNMENT) * ALIGNMENT
