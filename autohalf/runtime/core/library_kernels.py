"""Recognises the autograd Functions that are written for mixed precision, as other libraries' kernels are."""

from ...recipe import Recipe
from . import torch_private

# Their Functions are kernels: each computes in the dtypes that it is given, and is linear in the incoming gradient.
_PACKAGES = frozenset({
    "liger_kernel", "torchao", "xformers", "bitsandbytes", "mamba_ssm", "causal_conv1d", "fla", "cut_cross_entropy",
    "trl",
})  # fmt: skip
_FLASH_ATTENTION = ("flash_attn", "flashattn")  # the names of its packages, its extensions and its ops start so


def is_flash_attention(name: str) -> bool:
    """Given the name of a module, or the namespace of an op."""
    return any(part.lstrip("_").startswith(_FLASH_ATTENTION) for part in name.split("."))


def is_library_kernel(function: type) -> bool:
    module = str(function.__module__)
    return module.partition(".")[0] in _PACKAGES or is_flash_attention(module)


def runs_in_16_bits(function: type, recipe: Recipe | None) -> bool:
    """`custom_fwd` declares a Function fit for autocast, but only a script that has one has tested that."""
    if is_library_kernel(function):
        return True
    return recipe is not None and recipe.takeover and torch_private.has_custom_fwd(function)
