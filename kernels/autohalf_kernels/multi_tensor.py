"""Elementwise ops and reductions on lists of tensors, through torch's foreach kernels where it has them."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

_UNARY = ("abs", "neg", "sqrt", "rsqrt", "sign", "reciprocal", "exp", "log", "log1p", "tanh", "sigmoid", "zero")
_BINARY = ("add", "sub", "mul", "div", "pow", "maximum", "minimum", "clamp_min", "clamp_max")
# For each op, the forms that a foreach kernel takes: whether each operand is a list.
_FORMS = {
    **dict.fromkeys(_UNARY, ((True,),)),
    **dict.fromkeys(_BINARY, ((True, True), (True, False))),
    **dict.fromkeys(("addcmul", "addcdiv"), ((True, True, True),)),
    "lerp": ((True, True, False),),
    "copy": ((True, True),),
}


def _foreach(name: str) -> Any:
    """The one place that names these kernels of torch's. None if this torch lacks it."""
    return getattr(torch, f"_foreach_{name}", None)


def elementwise(name: str, operands: list[Any], options: dict[str, Any]) -> list[Tensor]:
    """`name` is a tensor's method or torch's function. Each operand is a list of tensors, or one number for all."""
    if name == "clone" and operands[0][0].is_floating_point():
        name, operands = "mul", [*operands, 1]
    form = tuple(type(operand) is list for operand in operands)
    kernel = _foreach(name) if form in _FORMS.get(name.rstrip("_"), ()) else None
    if kernel is not None:
        results = kernel(*operands, **options)
        return operands[0] if name.endswith("_") else list(results)
    op = getattr(Tensor, name) if name.endswith("_") else getattr(torch, name)
    columns = (
        operand if is_list else itertools.repeat(operand) for operand, is_list in zip(operands, form, strict=True)
    )
    return [op(*row, **options) for row in zip(*columns, strict=False)]


def reduce_each(name: str, tensors: list[Tensor], order: float = 2) -> Tensor:
    """A vector with one number for each tensor. `order` is a norm's."""
    if name != "norm":
        return torch.stack(list(map(getattr(torch, name), tensors)))
    if order in (1, 2, math.inf) and _foreach("norm"):
        return torch.stack(_foreach("norm")(tensors, order))
    return torch.stack([torch.linalg.vector_norm(tensor, order) for tensor in tensors])
