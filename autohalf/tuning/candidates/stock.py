"""The stock recipe: PyTorch's own autocast, fused optimizer and torch.compile, or a framework's options for them."""

import copy
import dataclasses

from ...common.errors import CommandError
from ...convert.conversion import Converter
from ...recipe import Recipe
from ..measurement import Measurement
from ..request import Request
from .trials import Candidate

_RULES = {
    "cast-training", "cast-inference", "loss-scaling", "fused-optimizer", "compile", "cuda-graphs", "framework-options"
}  # fmt: skip


def converter(ours: Converter) -> Converter:
    """It shares the analysis of the project."""
    stock = copy.copy(ours)
    stock.plain, stock.rules = True, ours.rules & _RULES
    return stock


def candidate(ours: Converter, request: Request, original: Measurement) -> Candidate | str:
    """Or why there is none. It could win, so it has to respect what the user has pinned."""
    base, on_cuda = request.base, original.on_cuda
    if base.black_list or base.white_list or base.ddp:
        return f"stock PyTorch cannot express {'--ddp' if base.ddp else 'a black or white list'}"
    dtype = base.dtype if base.dtype != "auto" else "fp16" if on_cuda and not original.native_bf16 else "bf16"
    pins = {name: getattr(base, name) for name in request.pinned}
    try:
        usual = Recipe(dtype=dtype, compile="whole" if on_cuda else "off", graphs=on_cuda)
        conversion = converter(ours).convert(dataclasses.replace(usual, **pins))
    except (CommandError, ValueError) as error:
        return str(error)
    if broken := [name for name, value in pins.items() if getattr(conversion.recipe, name) != value]:
        return f"stock PyTorch cannot express the pinned {broken[0]}"
    if needs_runtime := [name for name in ("workers", "kernels") if getattr(base, name) != getattr(usual, name)]:
        return f"it has no place for the pinned {needs_runtime[0]}"
    if not conversion.changes:
        declined = next((f" ({n.path}:{n.line}: {n.message})" for n in conversion.notes if not n.applied), "")
        return f"it would change nothing in this script{declined}"
    return Candidate(conversion.recipe, is_stock=True)
