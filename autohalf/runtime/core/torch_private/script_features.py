"""Sees into a script's own autocast, torch.compile, RNNs and activation checkpointing."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn

from ..patches import Patcher
from .modules import has_input_hooks

_IN_AUTOCAST = torch.autocast("cpu", enabled=False)(len).__code__
_CUSTOM_FWD = torch.amp.custom_fwd(len, device_type="cpu").__code__  # type: ignore[attr-defined]


def _wrapper_with(code: Any, function: Any) -> Any:
    """The one among a function's wrappers that has this code, if any."""
    found = inspect.unwrap(function, stop=lambda wrapper: getattr(wrapper, "__code__", None) is code)
    return found if getattr(found, "__code__", None) is code else None


def has_custom_fwd(function: Any) -> bool:
    """Whether an autograd Function's forward is decorated with `torch.amp.custom_fwd`."""
    return _wrapper_with(_CUSTOM_FWD, function.forward) is not None


def autocast_around(function: Any, device_type: str) -> torch.dtype | None:
    """The dtype of the enabled `torch.autocast` that decorates a function, as Accelerate's does a model's forward."""
    if (wrapper := _wrapper_with(_IN_AUTOCAST, function)) is None:
        return None
    autocast = wrapper.__closure__[_IN_AUTOCAST.co_freevars.index("autocast_instance")].cell_contents
    return autocast.fast_dtype if autocast._enabled and autocast.device == device_type else None


def autocast_depth() -> int:
    """How many of torch's autocast blocks are open, switched on or off."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


@contextlib.contextmanager
def at_autocast_depth(depth: int) -> Iterator[None]:
    """As if this many blocks were open."""
    before = autocast_depth()
    try:
        set_autocast_depth(depth)
        yield
    finally:
        set_autocast_depth(before)


def set_autocast_depth(depth: int) -> None:
    while (found := autocast_depth()) != depth:
        torch.autocast_increment_nesting() if found < depth else torch.autocast_decrement_nesting()


def before_compiling(module: nn.Module) -> nn.Module:
    """The module that was given to torch.compile, if this one is what that returned."""
    return module._modules.get("_orig_mod", module)  # type: ignore[return-value]


def compiles_to_cuda_graphs(module: nn.Module) -> bool:
    """Of a module that the script has compiled, as with `mode="reduce-overhead"`."""
    compiled: Any = module._compiled_call_impl or module
    config = compiled.get_compiler_config() if hasattr(compiled, "get_compiler_config") else None
    return bool(config and config.get("triton.cudagraphs"))


def intercept_causal_test(patcher: Patcher, may_skip: Callable[[], bool]) -> None:
    """nn.Transformer compares a mask with a triangle, for a hint. Its own layers compute the same without the hint."""
    home: Any = nn.modules.transformer
    plain = home._detect_is_causal_mask

    def detect(mask: Any, is_causal: bool | None = None, size: int | None = None) -> bool:
        if is_causal is None and mask is not None:
            layers = getattr(sys._getframe(1).f_locals.get("self"), "layers", None)
            if layers and all(map(_is_stock_layer, layers)) and may_skip():
                return False
        return plain(mask, is_causal, size)

    patcher.replace(home, "_detect_is_causal_mask", detect)


def trace_without_causal_test(patcher: Patcher, parts: list[nn.Module]) -> None:
    """That test reads the mask's values, which traced code cannot."""
    home: Any = nn.modules.transformer
    plain = home._detect_is_causal_mask
    stacks = [part for part in parts if isinstance(part, nn.TransformerEncoder | nn.TransformerDecoder)]

    def detect(mask: Any, is_causal: bool | None = None, size: int | None = None) -> bool:
        return is_causal is True if torch.compiler.is_compiling() else plain(mask, is_causal, size)

    if stacks and all(_is_stock_layer(layer) for stack in stacks for layer in stack.layers):
        patcher.replace(home, "_detect_is_causal_mask", detect)


def _is_stock_layer(layer: nn.Module) -> bool:
    """Nothing else is given the hint, and its attention has no extra key, which only the hint would hide."""
    if type(layer) not in (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer):
        return False
    attention: Any = layer.self_attn
    if type(attention) is not nn.MultiheadAttention or attention.bias_k is not None or attention.add_zero_attn:
        return False
    functions = layer.forward, layer._sa_block, attention.forward, nn.functional.multi_head_attention_forward
    homes = (getattr(function, "__globals__", {}).get("__name__", "") for function in functions)
    has_hooks = has_input_hooks(layer) or has_input_hooks(attention)
    is_native = inspect.isbuiltin(nn.functional.scaled_dot_product_attention)
    return is_native and not has_hooks and all(home.startswith("torch.nn.") for home in homes)


def intercept_rnns(patcher: Patcher, around: Callable[..., Any], is_wanted: Callable[[], bool]) -> None:
    """Route each RNN module's op through `around`, which is given the op first. TorchScript needs the op itself."""
    kind: Any = type(torch._VF)
    plain = kind.__getattr__

    def look_up(ops: Any, name: str) -> Any:
        is_rnn = name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
        return functools.partial(around, plain(ops, name)) if is_rnn and is_wanted() else plain(ops, name)

    patcher.replace(kind, "__getattr__", look_up)


def intercept_checkpoints(patcher: Patcher, around: Callable[..., Any]) -> None:
    """Route `checkpoint` through `around`, under whatever name the script holds it. `around` is given torch's first."""
    public: Any = torch.utils.checkpoint.checkpoint
    while public.__code__.co_filename != torch._compile.__file__:  # type: ignore[attr-defined]
        public = public.__wrapped__  # another library has wrapped it
    cell = next(cell for cell in public.__closure__ if cell.cell_contents is public.__wrapped__)

    @functools.wraps(plain := cell.cell_contents, updated=())
    def checkpoint(*args: Any, **kwargs: Any) -> Any:
        return around(plain, *args, **kwargs)

    patcher.replace(cell, "cell_contents", checkpoint)
