"""A half-size checkpoint for inference."""

from typing import Any

import torch
from torch import nn

from ..core.state import runtime

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention)
_TABLES = (nn.Embedding, nn.EmbeddingBag)


def _is_used_in_16_bits(weight: torch.Tensor, owner: nn.Module) -> bool:
    seen = runtime.weight(weight).only_in_16_bits
    return isinstance(owner, _LAYERS) if seen is None else seen


def inference_state_dict(model: nn.Module, dtype: torch.dtype = torch.bfloat16) -> dict[str, Any]:
    """`model.state_dict()` with the weight matrices in 16 bits. It loads into the fp32 model, converted or not.

    Buffers, norms and biases stay as they are, and so do layers that the runtime was seen to keep in fp32. Training
    that resumes from it has lost the low bits.
    """
    if dtype not in (torch.bfloat16, torch.float16):
        raise ValueError(f"dtype must be torch.bfloat16 or torch.float16, not {dtype!r}")
    chosen = {
        id(weight)
        for part in model.modules()
        for weight in part.parameters(recurse=False)
        if isinstance(part, _TABLES) or _is_used_in_16_bits(weight, part)
    }
    state, copies = model.state_dict(keep_vars=True), {}
    for name, value in state.items():
        if isinstance(value, torch.Tensor):
            if id(value) not in copies:  # tied weights are saved once
                downcasts = id(value) in chosen and value.dim() > 1 and value.dtype == torch.float32
                copy = value.detach().to(dtype if downcasts else value.dtype)
                overflowed = downcasts and (copy.isinf() != value.isinf()).any()
                copies[id(value)] = value, value.detach() if overflowed else copy
            state[name] = copies[id(value)][1]
    return state
