"""Whether a graph is compiled with the fused backward kernels, and from which size on."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import autohalf_kernels
from autohalf_kernels.gelu import gelu

from ..core import torch_private
from ..core.refusals import FastPath, refuse
from ..core.state import runtime

# In elements. A smaller tensor stays in the GPU's cache, where Inductor's further passes over it cost little. Without a
# CUDA graph, the kernels also have to pay for their launches from Python.
SMALLEST, SMALLEST_WITHOUT_GRAPHS = 1 << 20, 1 << 22


def fused_backward_for(inputs: list[Any]) -> torch_private.JointRewrite | None:
    recipe = runtime.recipe
    if recipe is None or not recipe.fuse_backward or recipe.kernels == "torch":
        return None
    devices = {given.device for given in inputs if isinstance(given, Tensor) and given.requires_grad}
    if len(devices) != 1 or not autohalf_kernels.triton_runs_on(device := devices.pop()):
        return None
    if not torch_private.may_rewrite_joint_graphs():
        cause = "they need torch 2.11, and Inductor's `joint_custom_pre_pass` to themselves"
        refuse(FastPath.FUSED_BACKWARD, "compiled code", cause, quiet=True)
        return None
    from . import marks, rewrite  # they import parts of torch's compiler

    smallest = SMALLEST if recipe.graphs else SMALLEST_WITHOUT_GRAPHS
    decompositions = marks.marking_decompositions(device, smallest) | {torch.ops.aten.gelu.default: _quick_gelu}
    fuse = functools.partial(rewrite.fuse, smallest=smallest)
    return torch_private.JointRewrite(decompositions, fuse, f"{smallest} {_digest_of_source()}")


def _quick_gelu(usual: Callable[..., Tensor], x: Tensor, **options: str) -> Tensor:
    """Its error is far below the rounding to 16 bits."""
    return gelu(x, **options) if x.dtype in (torch.bfloat16, torch.float16) else usual(x, **options)


@functools.cache
def _digest_of_source() -> str:
    folders = Path(__file__).parent, Path(autohalf_kernels.__file__).parent
    files = [path for folder in folders for path in sorted(folder.glob("*.py"))]
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
