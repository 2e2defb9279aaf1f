"""The commonest modules, run without the detour through their `forward` and the mode.

A model that is bound by kernel launches spends a third of its forward pass on that detour.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..casting.context import CastContext
from ..core import torch_private
from ..core.state import runtime
from ..core.thread_state import thread
from ..fused_ops import norms
from . import matmul_ops

_WEIGHT_OR_NONE = (nn.Parameter, type(None))


def call(mode: CastContext, module: nn.Module, args: tuple, kwargs: dict) -> Tensor | None:
    """None where the call is not the usual one."""
    kind = type(module)
    if kind in _BUILT_IN:
        forward, shortcut = _BUILT_IN[kind]
    elif (declared := runtime.part(norms.Verdicts).confirmed.get(module)) is not None:
        forward, shortcut = declared.forward, _declared_norm
    else:
        return None
    if len(args) != 1 or kwargs or type(args[0]) is not Tensor or torch_private.has_hooks(module):
        return None
    if mode.profile is not None or runtime.log.counts_ops or mode.searches_overflow or thread.in_trial_run:
        return None
    if mode.policy.lists.names_modules or not mode.fp32_modules.is_empty:
        return None
    is_patched = "forward" in module.__dict__ or kind.forward is not forward
    if is_patched or not torch_private.is_only_mode(mode) or torch_private.is_compiled(module):
        return None
    with torch_private.unobserved():
        return shortcut(mode, module, args[0])


def _weight_and_bias(module: nn.Module, weight_name: str | None, bias_name: str | None) -> tuple[Tensor, Any] | None:
    """None unless they are the module's own, plain Parameters."""
    table = torch_private.parameter_table(module)
    weight, bias = table.get(weight_name or ""), table.get(bias_name, 0) if bias_name else None
    return (weight, bias) if type(weight) is nn.Parameter and type(bias) in _WEIGHT_OR_NONE else None


def _linear(mode: CastContext, module: nn.Module, x: Tensor) -> Tensor | None:
    if mode.handlers["linear"] is not matmul_ops.layer or not (weights := _weight_and_bias(module, "weight", "bias")):
        return None
    return matmul_ops.layer(mode, F.linear, (x, *weights), {})


def _layer_norm(mode: CastContext, module: Any, x: Tensor) -> Tensor | None:
    handler = mode.handlers["layer_norm"]
    if handler is not matmul_ops.row_norm or not (weights := _weight_and_bias(module, "weight", "bias")):
        return None
    return handler(mode, F.layer_norm, (x, module.normalized_shape, *weights, module.eps), {})


def _declared_norm(mode: CastContext, module: nn.Module, x: Tensor) -> Tensor | None:
    _, _, eps, weight_name, bias_name, centre = runtime.part(norms.Verdicts).confirmed.by_id[id(module)]
    op, epsilon = torch.layer_norm if centre else torch.rms_norm, getattr(module, eps) if isinstance(eps, str) else eps
    handler, weights = mode.handlers[op.__name__], _weight_and_bias(module, weight_name, bias_name)
    if handler is not matmul_ops.row_norm or not weights or not norms.fits(x, *weights, epsilon):
        return None
    return handler(mode, op, (x, x.shape[-1:], *(weights if centre else weights[:1]), epsilon), {})


def _dropout(mode: CastContext, module: Any, x: Tensor) -> Tensor | None:
    return F.dropout(x, module.p, module.training, module.inplace) if mode.handlers["dropout"] is None else None


# With each `forward` as it was at import: a class that has been patched since takes the long way.
_BUILT_IN: dict[type, tuple[Any, Callable[..., Tensor | None]]] = {
    nn.Linear: (nn.Linear.forward, _linear),
    nn.LayerNorm: (nn.LayerNorm.forward, _layer_norm),
    nn.Dropout: (nn.Dropout.forward, _dropout),
}
