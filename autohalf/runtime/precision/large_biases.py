"""A layer whose bias starts at a large mean, such as 1013 hPa, would lose all that varies around it."""

import torch
from torch import nn

from ..casting.policy import Policy
from ..core import torch_private
from ..core.refusals import FastPath, refuse

LARGE_BIAS = 32.0  # from here up, bf16 has steps of a quarter
FEW_OUTPUTS = 16  # each of so few has a meaning of its own. Among many, a pretrained model has harmless outliers
_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


@torch.no_grad()
def keep_in_fp32(model: nn.Module, policy: Policy) -> None:
    """Before a model's first pass."""
    layers = {path: part for path, part in model.named_modules() if isinstance(part, _LAYERS)}
    biases = {path: torch_private.parameter_table(layer).get("bias") for path, layer in layers.items()}
    plain = {
        path: bias for path, bias in biases.items() if type(bias) is nn.Parameter and bias.numel() and not bias.is_meta
    }
    if not plain:
        return
    device = next(iter(plain.values())).device
    sizes = torch.stack([_size_of(bias).to(device) for bias in plain.values()]).tolist()
    for path, size in zip(plain, sizes, strict=True):
        if size >= LARGE_BIAS:
            policy.fp32_modules.add([layers[path]])
            cause = f"beside its bias of {size:.4g}, its results would lose their detail in 16 bits"
            refuse(
                FastPath.MIXED_PRECISION, f"{policy.name}.{path}".rstrip("."), cause, "Centring the targets would help."
            )


def _size_of(bias: torch.Tensor) -> torch.Tensor:
    return (bias.abs().max() if bias.numel() <= FEW_OUTPUTS else bias.abs().mean()).float()
