"""Turns a recipe into a handler for each op, and applies it to the ops of a running model."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from ...common.op_names import canonical
from ...recipe import Recipe
from ..casting import cast_rules, layouts
from ..casting import op_tables as ops
from ..casting.context import CastContext, Handler, Op, suspended
from ..casting.lists import lists_of, op_spellings
from ..casting.policy import Policy, low_dtype
from ..core.state import ModelState, runtime
from ..core.tensors import map_nested
from ..core.thread_state import thread
from ..fused_ops import output_layer
from ..fused_ops.attention import Queries, Scores
from . import matmul_ops

# Asked of tensors all the time, and never a matter of precision.
_PLAIN = ("size", "dim", "reshape", "transpose", "permute", "contiguous", "split", "dropout")
_DATA = inspect.getattr_static(Tensor.__base__, "data")  # past the patch of O3


def _handlers(low: torch.dtype, *, low_activations: bool) -> dict[str, Handler]:
    kinds: list[tuple[Any, Handler]] = [
        (ops.LAYERS, matmul_ops.layer),
        (ops.PRODUCTS, matmul_ops.product),
        (ops.ATTENTION, matmul_ops.attention),
        (ops.RECURRENT, matmul_ops.recurrent),
        (ops.ROW_NORMS, matmul_ops.row_norm),
        (ops.FP32 | ops.WIDE_RANGE | ops.OTHER_NORMS | {"softmax"}, cast_rules.in_fp32),
        (ops.EQUAL_DTYPES, cast_rules.equal_dtypes),
        (ops.EQUAL_DTYPES_IN_PLACE, cast_rules.equal_dtypes_in_place),
        (ops.OFFSETS, cast_rules.with_offset),
        (ops.FACTORS, cast_rules.with_factor),
        (ops.FILLS, cast_rules.with_fill),
        ([f"{name}_" for name in ops.OFFSETS | ops.FILLS | {"copy"}], cast_rules.with_constants_in_place),
        ([f"{name}_" for name in ops.FACTORS], cast_rules.with_factor_in_place),
        (["instance_norm"], _instance_norm),
        (["tanh"], cast_rules.tanh),
        (ops.GATHERS, cast_rules.gathered),
        (ops.MADE, cast_rules.made),
        (ops.MADE_LIKE, cast_rules.made_like),
        (["to", "type", "type_as"], cast_rules.converted),
        (["cross_entropy"], output_layer.cross_entropy),
        (["view", "view_as"], layouts.view),
        (["unflatten"], layouts.unflatten),
        (["__setitem__"], cast_rules.assign),
        (["backward", "grad"], _outside_the_model),
        (["__get__", "__set__"], _attribute_access),
    ]
    if low_activations:
        kinds += [
            (ops.LOOKUPS, matmul_ops.lookup),
            (ops.OTHER_NORMS, matmul_ops.then_downcast),
            (["softmax"], matmul_ops.softmax),
        ]
        if low == torch.bfloat16:
            kinds.append((ops.WIDE_RANGE, cast_rules.as_given))
    return {name: handler for names, handler in kinds for name in names}


def _instance_norm(mode: CastContext, op: Op, args: tuple, kwargs: dict) -> Any:
    """Without weights, torch would round the running statistics to the type of the input."""
    has_statistics = (args[1] if len(args) > 1 else kwargs.get("running_mean")) is not None
    return (cast_rules.in_fp32 if has_statistics else cast_rules.unlisted)(mode, op, args, kwargs)


def _outside_the_model(mode: CastContext, op: Op, args: tuple, kwargs: dict) -> Any:
    with suspended():
        return op(*args, **kwargs)


def _attribute_access(mode: CastContext, op: Op, args: tuple, kwargs: dict) -> Any:
    if mode.casts is not None and not torch.compiler.is_compiling() and getattr(op, "__self__", None) is _DATA:
        mode.casts.forget()  # a write through `.data` leaves no trace on the weight
        if len(args) == 2 and isinstance(args[1], Tensor) and args[0].dtype == torch.float32:
            args = args[0], mode.upcast(args[1])  # a weight that is set from activations stays an fp32 master weight
    return op(*args, **kwargs)


def new_policy(
    recipe: Recipe, device: torch.device, model: ModelState | None, low: torch.dtype | None = None
) -> Policy | None:
    """In the recipe's 16-bit type, unless `low` names one. None if the recipe means fp32 on this device."""
    if (low := low or low_dtype(recipe, device)) is None:
        return None
    policy = Policy(recipe, lists := lists_of(recipe), device.type, low, model)
    listed = frozenset(lists.black_ops), frozenset(lists.white_ops)
    policy.handlers, policy.white_handlers = _tables(low, recipe.level != "O1", *listed)
    return policy


@functools.cache
def _tables(low: torch.dtype, low_activations: bool, black: frozenset[str], white: frozenset[str]) -> tuple[dict, dict]:
    """The usual handlers, and those inside a white-listed module."""
    everything_low = {
        name: cast_rules.in_16_bits if handler in (cast_rules.in_fp32, matmul_ops.softmax) else handler
        for name, handler in _handlers(low, low_activations=True).items()
    }
    everything_low |= dict.fromkeys(ops.NO_16_BIT_KERNEL, cast_rules.in_fp32)
    usual = _handlers(low, low_activations=low_activations)
    return _with_lists(usual, black, white), _with_lists(everything_low, black, white)


def _with_lists(
    handlers: dict[str, Handler], black: frozenset[str], white: frozenset[str]
) -> dict[str, Handler | None]:
    chosen: dict[str, Handler | None] = {**dict.fromkeys(_PLAIN), **handlers}
    for name in white:
        chosen[name] = matmul_ops.then_downcast if name in ops.LOOKUPS else cast_rules.in_16_bits
    for name in white & ops.RUNNING_STATISTICS:
        chosen[name] = cast_rules.input_in_16_bits
    for name in black:
        chosen[name] = cast_rules.in_fp32
    if black & ops.ATTENTION_PARTS:
        chosen["multi_head_attention_forward"] = cast_rules.in_fp32
    return chosen | {spelling: chosen[name] for spelling, name in op_spellings().items() if name in chosen}


class PrecisionMode(CastContext):
    """Sees every op of one forward pass, on one thread."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name = getattr(func, "__name__", "")
        args, kwargs = ops.by_position(name, args, kwargs) if kwargs else (args, {})
        if types and (Scores in types or Queries in types):
            with self:  # whatever has to be computed as written needs its cast rules
                return (Scores if Scores in types else Queries).__torch_function__(func, types, args, kwargs)
        if torch.compiler.is_compiling():  # first, or the end of the profile would compile the model again
            if thread.mode is self and self.is_overruled():
                stays_in_fp32 = self.in_fp32_module or self.is_black_listed  # dynamo cannot trace a mode's properties
                with self.autocast_off() if stays_in_fp32 else self.autocast_on():
                    return self._run(self._handler(name), func, args, kwargs)
            return self._run(self._handler(name), func, args, kwargs)
        handler, origins = self._handler(name), self.mask_origins
        if handler is not None:
            self.reclaim_autocast()
        if origins is not None and name in ops.MASK_MAKING:
            origin = origins.before(name, args, kwargs)
            origins.after(origin, result := self._run(handler, func, args, kwargs))
        else:
            result = func(*args, **kwargs) if handler is None else self._run(handler, func, args, kwargs)
        if self.profile is not None:
            self.profile.note(func, args, kwargs, downcast=self._has_downcast_weights(handler, args, kwargs, result))
        if runtime.log.counts_ops and handler not in _UNCOUNTED and not thread.in_trial_run:
            self._count(canonical(name), result, cast_rules.has_low(self, args, kwargs))
        return result

    def _handler(self, name: str) -> Handler | None:
        return self.handlers.get(name, cast_rules.unlisted) if thread.mode is self else None

    def _run(self, handler: Handler | None, func: Op, args: tuple, kwargs: dict) -> Any:
        if handler is None:
            return func(*args, **kwargs)
        if kwargs and kwargs.get("out") is not None:
            return cast_rules.into_out(self, handler, func, args, kwargs)
        return handler(self, func, args, kwargs)

    def _has_downcast_weights(self, handler: Handler | None, args: tuple, kwargs: dict, result: Any) -> bool:
        first = result[0] if isinstance(result, tuple) and result else result
        if not isinstance(first, Tensor) or first.dtype != self.low:
            return False
        if handler is matmul_ops.lookup:
            return matmul_ops.looks_up_in_16_bits(self, args, kwargs)
        return handler in (matmul_ops.layer, matmul_ops.product, matmul_ops.attention, matmul_ops.row_norm)

    def _count(self, name: str, result: Any, given_low: bool) -> None:
        first = result[0] if isinstance(result, tuple) and result else result
        if isinstance(first, Tensor) and first.dtype == self.low:
            runtime.log.low_ops[name] += 1
        elif isinstance(first, Tensor) and first.dtype == torch.float32 and (given_low or name in ops.LAYERS):
            runtime.log.fp32_ops[name] += 1


_UNCOUNTED = (None, _attribute_access, layouts.view, layouts.unflatten, cast_rules.gathered)


def call_in_fp32(low: torch.dtype, function: Op, args: tuple, kwargs: dict) -> Any:
    def as_in_the_original(tensor: Tensor) -> Tensor:
        tensor = tensor.float() if tensor.dtype == low else tensor
        return layouts.row_major(tensor) if laid_out and not isinstance(tensor, nn.Parameter) else tensor

    laid_out = thread.mode is not None and thread.mode.policy.channels_last
    with suspended():
        with torch.enable_grad():  # also inside a Function's forward, whose saved inputs must stay in the graph
            args, kwargs = map_nested(as_in_the_original, (args, kwargs))
        return function(*args, **kwargs)
