"""A few numbers that stand for a gradient: two sketches are about as far apart as their tensors."""

import torch
from torch import Tensor

from ...runtime.core.tensors import is_shard

LENGTH = 37  # a prime, so that a matrix's columns spread over all places


def sketch(gradient: Tensor) -> list[float]:
    """Sums with random signs, at the size of one entry.

    Picked entries would not do: among an embedding's, one may outweigh the rest, and dropout may remove just that one.
    """
    if is_shard(gradient):
        from ...runtime.distributed.fsdp.checkpoints import gathered  # importing torch's FSDP takes a second

        gradient = gathered(gradient)  # type: ignore[arg-type]
    entries = gradient.detach().flatten().real.float()
    if not (rows := len(entries) // LENGTH):
        return entries.tolist()
    signs = torch.randint(2, (rows,), generator=torch.Generator().manual_seed(0), device="cpu") * 2.0 - 1
    with torch.autocast(entries.device.type, enabled=False):
        sums = entries[: rows * LENGTH].view(rows, LENGTH).T.mv(signs.to(entries))
    rest = entries[rows * LENGTH :]
    sums[: len(rest)] += rest
    return (sums / rows**0.5).tolist()
