"""Lightning and Fabric run each forward pass, backward pass and update through a precision plugin, which is extended.

The plugin keeps its class, under whose name Lightning stores the GradScaler's state in a checkpoint.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..core.state import runtime
from ..entry.models import Shells
from ..optim.clipping import clip_grad_norm_
from . import levels
from .construction import library_base
from .overrides import override, override_inherited
from .stock_precision import StockPrecision
from .training_calls import expect_call, in_block, routed_backward

PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")
SHARDING = ("FSDP", "DeepSpeed", "ModelParallel", "XLA", "SingleDeviceXLA")
SHARE_OF_A_SHELL = 0.9  # of its weights lie in networks that can be called
# Lightning 1 has other names. The plugins for 16 and 64 bits cast the model, which the runtime then leaves as it is.
_PLAIN = ("Precision", "PrecisionPlugin")
_MIXED = ("MixedPrecision", "MixedPrecisionPlugin", "NativeMixedPrecisionPlugin")


def is_sharding(strategy: Any) -> bool:
    if isinstance(strategy, str):
        return strategy.startswith(("fsdp", "deepspeed", "xla", "single_xla"))
    return any(library_base(type(strategy), PACKAGES, f"{name}Strategy") for name in SHARDING)


def connect_trainer(stock: StockPrecision, trainer: Any, asked: Any, *, is_firm: bool) -> None:
    plugin = trainer.precision_plugin
    if _connect(stock, trainer.strategy, plugin, asked, is_firm) is not None:
        override(plugin, "backward", routed_backward)
        override(plugin, "convert_module", _look_for_models_inside)
        override(plugin, "optimizer_step", _step_after_closure, plugin)
        override_inherited(PACKAGES, plugin, "clip_grad_by_norm", _clip_for_trainer, plugin)


def connect_fabric(stock: StockPrecision, fabric: Any, asked: Any, *, is_firm: bool) -> None:
    plugin = fabric.strategy.precision
    if (at_our_level := _connect(stock, fabric.strategy, plugin, asked, is_firm)) is None:
        return
    # Not the plugin's `backward`: Fabric would then forbid a plain `loss.backward()`.
    override(fabric, "backward", routed_backward)
    override_inherited(PACKAGES, fabric.strategy, "clip_gradients_norm", _clip_for_fabric, plugin)
    if at_our_level:
        override(plugin, "convert_module", _expect_call)
        # The level decides which inputs survive 16 bits.
        override_inherited(PACKAGES, plugin, "convert_input", _as_given)


def _connect(stock: StockPrecision, strategy: Any, plugin: Any, asked: Any, is_firm: bool) -> bool | None:
    """Whether the recipe's level applies, or None if the runtime stays out altogether."""
    if is_sharding(strategy):
        stock.refuse_fast_paths("the framework shards it, or runs it on XLA")
        return None
    kind, device = type(plugin), strategy.root_device
    is_stock = kind.__module__.partition(".")[0] in PACKAGES
    is_mixed = any(library_base(kind, PACKAGES, name) for name in _MIXED)
    if is_stock and (is_mixed or kind.__name__ in _PLAIN):
        at_our_level = levels.replaces(plugin.precision if is_mixed or is_firm else asked, device, is_firm=is_firm)
    else:
        levels.keep(
            f"the script asks for {plugin.precision}" if is_stock else "the script has its own precision plugin"
        )
        at_our_level = False
    # Under the plugin's autocast, the runtime sees for itself that a model keeps its precision.
    is_seen = at_our_level or (is_stock and is_mixed)
    override(plugin, "forward_context", in_block, contextlib.nullcontext if is_seen else levels.without_casting)
    return at_our_level


def _look_for_models_inside(convert: Callable[[nn.Module], nn.Module], /, module: nn.Module) -> nn.Module:
    """A LightningModule's metrics and counters change at every step. Its networks are replayed better without it."""

    def size(part: nn.Module) -> int:
        return sum(weight.numel() for weight in part.parameters() if not nn.parameter.is_lazy(weight))

    converted = convert(module)
    networks = [
        part
        for part in converted.children()
        if type(part).forward is not nn.Module.forward and any(True for _ in part.children())
    ]
    if sum(map(size, networks)) >= SHARE_OF_A_SHELL * size(converted):
        runtime.part(Shells).set(converted, True)
    return converted


def _step_after_closure(
    plugin: Any, step: Callable[..., Any], /, optimizer: Any, model: Any, closure: Callable[[], Any], **kwargs: Any
) -> Any:
    """Lightning trains inside the optimizer's closure. The runtime's hooks must see the gradients before the step."""
    is_torchs = type(optimizer).__module__.startswith("torch.optim.") and not isinstance(optimizer, torch.optim.LBFGS)
    if not is_torchs or getattr(plugin, "scaler", None) is not None:  # with a scaler, it runs the closure first itself
        return step(optimizer, model=model, closure=closure, **kwargs)
    with torch.enable_grad():
        loss = closure()
    return step(optimizer, model=model, closure=lambda: loss, **kwargs)


def _clip_for_trainer(plugin: Any, _: Any, /, optimizer: Any, clip_val: float) -> None:
    clip_grad_norm_(plugin.main_params(optimizer), clip_val)


def _clip_for_fabric(
    plugin: Any,
    _: Any,
    /,
    module: nn.Module,
    optimizer: Any,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = True,
) -> Tensor:
    plugin.unscale_gradients(optimizer)
    parameters = list(plugin.main_params(optimizer))
    total = clip_grad_norm_(parameters, max_norm, norm_type)
    if error_if_nonfinite and not total.isfinite():  # torch raises the error that the script expects
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type, error_if_nonfinite=True)
    return total


def _expect_call(convert: Callable[[nn.Module], nn.Module], /, module: nn.Module) -> nn.Module:
    expect_call(converted := convert(module))
    return converted


def _as_given(_: Any, /, data: Any) -> Any:
    return data
