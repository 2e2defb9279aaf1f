"""The commonest modules, run without the detour through their `forward` and the mode.

A model that is bound by kernel launches spends a third of its forward pass on that detour.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import activity, overflow, products, torch_private
from .policy import PrecisionMode

# As they were at import: a class that has been patched since takes the long way.
_FORWARDS: dict[type, Any] = {kind: kind.forward for kind in (nn.Linear, nn.Dropout)}


def _is_plain_call(mode: PrecisionMode, module: nn.Module, args: tuple, kwargs: dict) -> bool:
    if len(args) != 1 or kwargs or type(args[0]) is not Tensor or torch_private.has_hooks(module):
        return False
    if mode.survey is not None or mode.policy.lists.names_modules or activity.counting_ops or overflow.searching:
        return False
    is_patched = "forward" in module.__dict__ or type(module).forward is not _FORWARDS[type(module)]
    return not is_patched and torch_private.is_only_mode(mode) and not torch_private.is_compiled(module)


def _linear(mode: PrecisionMode, module: nn.Module, args: tuple, kwargs: dict) -> Tensor | None:
    if mode.handlers["linear"] is not products.layer or not _is_plain_call(mode, module, args, kwargs):
        return None
    table = torch_private.parameter_table(module)
    weight = table.get("weight")
    if type(weight) is not nn.Parameter or type(table.get("bias", 0)) not in (nn.Parameter, type(None)):
        return None
    with torch_private.unobserved():
        return products.layer(mode, F.linear, (args[0], weight, table["bias"]), kwargs)


def _dropout(mode: PrecisionMode, module: Any, args: tuple, kwargs: dict) -> Tensor | None:
    if mode.handlers["dropout"] is not None or not _is_plain_call(mode, module, args, kwargs):
        return None
    with torch_private.unobserved():
        return F.dropout(args[0], module.p, module.training, module.inplace)


# Each returns None where the call is not the usual one.
SHORTCUTS: dict[type, Callable[..., torch.Tensor | None]] = {nn.Linear: _linear, nn.Dropout: _dropout}
