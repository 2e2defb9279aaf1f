"""The kernels, as ops that compiled code can call."""

from collections.abc import Callable
from typing import Any

import torch

from autohalf_kernels import fused_backward as kernels

from ..core import activity

# `torch.library.custom_op` would cost the host more at each call than the launch does.
_library = torch.library.Library("autohalf", "FRAGMENT")


def register(function: Callable[..., Any], empty_results: Callable[..., Any], *, is_kernel: bool = True) -> Any:
    """Torch passes all arguments by position."""

    def counted(*args: Any) -> Any:
        activity.count(activity.Event.FUSED_BACKWARD)
        return function(*args)

    name = function.__name__.lstrip("_")
    _library.define(torch.library.infer_schema(function, mutates_args=(), op_name=name))
    _library.impl(name, counted if is_kernel else function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"autohalf::{name}", empty_results, lib=_library)
    return getattr(torch.ops.autohalf, name).default


BIAS_BACKWARD = register(kernels.bias_backward, kernels.bias_results)
NORM_BACKWARD = register(kernels.norm_backward, kernels.norm_results)
ADD_SHARES = register(kernels.add_shares, kernels.empty_totals)
