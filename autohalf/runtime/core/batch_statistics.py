"""Recognises the layers whose result for one sample depends on the rest of the batch."""

from torch import nn


def is_batch_norm(module: nn.Module) -> bool:
    """torch's and other libraries', their subclasses under any name, and hand-written ones that keep a running mean."""
    is_named_so = any("BatchNorm" in kind.__name__ for kind in type(module).__mro__)
    return is_named_so or any(name == "running_mean" for name, _ in module.named_buffers(recurse=False))
