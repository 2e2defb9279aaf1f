"""Recognises the autograd Functions that are written for mixed precision, as other libraries' kernels are."""

import functools

from . import torch_private

# Their Functions are kernels: each computes in the dtypes that it is given, and is linear in the incoming gradient.
_PACKAGES = frozenset({
    "liger_kernel", "torchao", "xformers", "bitsandbytes", "mamba_ssm", "causal_conv1d", "fla", "cut_cross_entropy",
})  # fmt: skip
_FLASH_ATTENTION = ("flash_attn", "flashattn")  # the names of its packages, its extensions and its ops start so


def is_flash_attention(name: str) -> bool:
    """Given the name of a module, or the namespace of an op."""
    return any(part.lstrip("_").startswith(_FLASH_ATTENTION) for part in name.split("."))


@functools.cache
def is_kernel(function: type) -> bool:
    module = str(function.__module__)
    if module.partition(".")[0] in _PACKAGES or is_flash_attention(module):
        return True
    return torch_private.has_custom_fwd(function)
