"""Turns a recipe into a handler for each op, and applies it to the ops of a running model."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...common.op_names import canonical
from ...recipe import Recipe
from ..casting import cast_rules, layouts
from ..casting import op_tables as ops
from ..casting.cast_rules import Handler, Op
from ..casting.lists import Lists, op_spellings
from ..core import activity
from ..core.tensors import map_nested, operands
from ..core.thread_state import thread
from ..fused_ops import output_layer
from ..fused_ops.attention import Queries, Scores
from ..params import bf16_weights, usage_profile
from ..params.weight_casts import WeightCopies
from . import matmul_ops

# Asked of tensors all the time, and never a matter of precision.
_PLAIN = ("size", "dim", "reshape", "transpose", "permute", "contiguous", "__getitem__", "split", "dropout")
_DATA_ACCESS = (Tensor.data.__get__, Tensor.data.__set__)  # type: ignore[attr-defined]


def low_dtype(recipe: Recipe, device: torch.device) -> torch.dtype | None:
    """The 16-bit type that the recipe means on this device, or None for fp32."""
    if recipe.level == "O0" or device.type not in ("cuda", "cpu"):
        return None
    if recipe.dtype != "auto":
        return torch.bfloat16 if recipe.dtype == "bf16" else torch.float16
    if device.type == "cpu":
        return None
    return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16


def _handlers(low: torch.dtype, *, narrow_activations: bool) -> dict[str, Handler]:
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
        (ops.MADE, cast_rules.made),
        (ops.MADE_LIKE, cast_rules.made_like),
        (["to", "type", "type_as"], cast_rules.converted),
        (["cross_entropy"], output_layer.cross_entropy),
        (["view", "view_as"], layouts.view),
        (["__setitem__"], cast_rules.assign),
        (["backward", "grad"], _outside_the_model),
        (["__get__", "__set__"], _attribute_access),
    ]
    if narrow_activations:
        kinds += [
            (ops.LOOKUPS, matmul_ops.lookup),
            (ops.OTHER_NORMS, matmul_ops.then_narrowed),
            (["softmax"], matmul_ops.softmax),
        ]
        if low == torch.bfloat16:
            kinds.append((ops.WIDE_RANGE, cast_rules.as_given))
    return {name: handler for names, handler in kinds for name in names}


def _outside_the_model(mode: "PrecisionMode", op: Op, args: tuple, kwargs: dict) -> Any:
    with suspended():
        return op(*args, **kwargs)


def _attribute_access(mode: "PrecisionMode", op: Op, args: tuple, kwargs: dict) -> Any:
    if mode.copies is not None and op in _DATA_ACCESS:
        mode.copies.forget()  # a write through `.data` leaves no trace on the weight
    return op(*args, **kwargs)


class Policy:
    """What a recipe means for one device type and one 16-bit type."""

    def __init__(self, recipe: Recipe, lists: Lists, device_type: str, low: torch.dtype) -> None:
        self.recipe, self.lists, self.device_type, self.low = recipe, lists, device_type, low
        self.input_verdicts: dict[tuple, bool] = {}
        self.wide_weights: set[int] = set()  # by id, for compiled code: those whose input failed its verdict
        self.only_reads_attention: bool | None = None  # None until a pass has shown it
        self.channels_last = recipe.channels_last
        self.attention_shapes: set[tuple] = set()
        self.handlers = self._with_lists(_handlers(low, narrow_activations=recipe.level != "O1"))
        everything_low = {
            name: cast_rules.in_16_bits if handler in (cast_rules.in_fp32, matmul_ops.softmax) else handler
            for name, handler in _handlers(low, narrow_activations=True).items()
        }
        self.white_handlers = self._with_lists(everything_low | dict.fromkeys(ops.NO_16_BIT_KERNEL, cast_rules.in_fp32))

    def _with_lists(self, handlers: dict[str, Handler]) -> dict[str, Handler | None]:
        chosen: dict[str, Handler | None] = {**dict.fromkeys(_PLAIN), **handlers}
        for name in self.lists.white_ops:
            chosen[name] = matmul_ops.then_narrowed if name in ops.LOOKUPS else cast_rules.in_16_bits
        for name in self.lists.white_ops & ops.RUNNING_STATISTICS:
            chosen[name] = cast_rules.input_in_16_bits
        for name in self.lists.black_ops:
            chosen[name] = cast_rules.in_fp32
        if self.lists.black_ops & ops.ATTENTION_PARTS:
            chosen["multi_head_attention_forward"] = cast_rules.in_fp32
        return chosen | {spelling: chosen[name] for spelling, name in op_spellings().items() if name in chosen}


class PrecisionMode(TorchFunctionMode):
    """Sees every op of one forward pass, on one thread."""

    def __init__(
        self,
        policy: Policy,
        *,
        white: bool = False,
        groups: dict[int, list[Tensor]] | None = None,
        survey: usage_profile.Survey | None = None,
    ) -> None:
        super().__init__()
        self.policy, self.white = policy, white
        self.low, self.device_type = policy.low, policy.device_type
        self.tiny, self.largest = torch.finfo(self.low).tiny, torch.finfo(self.low).max
        self.handlers = policy.white_handlers if white else policy.handlers
        self.narrow_activations = white or policy.recipe.level != "O1"
        self.copies = None if torch.compiler.is_compiling() else WeightCopies(self.low, groups)
        self.survey = survey
        self.compiled: dict[int, Any] = {}  # the modules that run compiled, by id
        self.called: dict[int, nn.Module] = {}
        self.biases: dict[tuple, Any] = {}
        self.copied_views: list[tuple[Tensor, int]] = []
        self.attention_results: list[Tensor] = []
        self.last_input: tuple[Tensor, int, Tensor] | None = None

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if types and (Scores in types or Queries in types):
            with self:  # whatever has to be computed as written needs its guards
                return (Scores if Scores in types else Queries).__torch_function__(func, types, args, kwargs)
        name = getattr(func, "__name__", "")
        handler = self.handlers.get(name, cast_rules.unlisted)
        if handler is None or thread.mode is not self:
            handler, result = None, func(*args, **kwargs)
        elif kwargs and kwargs.get("out") is not None:
            result = cast_rules.into_out(self, handler, func, args, kwargs)
        else:
            result = handler(self, func, args, kwargs)
        if torch.compiler.is_compiling():  # first, or the end of the survey would compile the model again
            return result
        if self.survey is not None:
            self.survey.note(func, args, kwargs, narrowed=self._narrowed_weights(handler, args, kwargs, result))
        if activity.counting_ops and handler not in _UNCOUNTED:
            self._count(canonical(name), result, cast_rules.has_low(self, args, kwargs))
        return result

    def _narrowed_weights(self, handler: Handler | None, args: tuple, kwargs: dict, result: Any) -> bool:
        first = result[0] if isinstance(result, tuple) and result else result
        if not isinstance(first, Tensor) or first.dtype != self.low:
            return False
        if handler is matmul_ops.lookup:
            return matmul_ops.looks_up_in_16_bits(self, args, kwargs)
        return handler in (matmul_ops.layer, matmul_ops.product, matmul_ops.attention, matmul_ops.row_norm)

    def _count(self, name: str, result: Any, given_low: bool) -> None:
        first = result[0] if isinstance(result, tuple) and result else result
        if isinstance(first, Tensor) and first.dtype == self.low:
            activity.low_ops[name] += 1
        elif isinstance(first, Tensor) and first.dtype == torch.float32 and (given_low or name in ops.LAYERS):
            activity.fp32_ops[name] += 1

    def casting(self) -> bool:
        """False inside a black-listed module, and where the model itself switches autocast off."""
        return torch.is_autocast_enabled(self.device_type)

    def autocast_off(self) -> contextlib.AbstractContextManager:
        if torch.compiler.is_compiling():
            return torch.autocast(self.device_type, enabled=False)
        return _AutocastOff(self.device_type)

    def autocast_on(self) -> contextlib.AbstractContextManager:
        # Autocast's own cache goes stale when weights change, and poisons a later pass when filled without gradients.
        return torch.autocast(self.device_type, self.low, cache_enabled=False)

    def widen(self, tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.dtype == self.low else tensor

    def narrow(self, tensor: Tensor) -> Tensor:
        if self.copies is not None and type(tensor) in usage_profile.WEIGHT_TYPES and not torch.compiler.is_compiling():
            return self.copies.of(tensor)
        return tensor.to(self.low) if tensor.dtype == torch.float32 else tensor


_UNCOUNTED = (None, _attribute_access, layouts.view)


class _AutocastOff:
    """Several times cheaper than `torch.autocast(enabled=False)`, which matters once per op."""

    def __init__(self, device_type: str) -> None:
        self.device_type, self.before = device_type, torch.is_autocast_enabled(device_type)

    def __enter__(self) -> None:
        torch.set_autocast_enabled(self.device_type, False)

    def __exit__(self, *error: object) -> None:
        torch.set_autocast_enabled(self.device_type, self.before)


@contextlib.contextmanager
def active(mode: PrecisionMode) -> Iterator[None]:
    before, thread.mode = thread.mode, mode
    try:
        with mode:
            yield
    finally:
        thread.mode = before


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Run as the unconverted script would, although a block or a model is still open."""
    blocks, mode = thread.blocks, thread.mode
    thread.blocks, thread.mode = 0, None
    try:
        with mode.autocast_off() if mode else contextlib.nullcontext():
            yield
    finally:
        thread.blocks, thread.mode = blocks, mode
        if mode and mode.copies is not None:
            mode.copies.forget()  # a backward pass may have been followed by an update


def call_in_fp32(low: torch.dtype, function: Op, args: tuple, kwargs: dict) -> Any:
    def as_in_the_original(tensor: Tensor) -> Tensor:
        tensor = tensor.float() if tensor.dtype == low else tensor
        return layouts.row_major(tensor) if laid_out and not isinstance(tensor, nn.Parameter) else tensor

    laid_out = thread.mode is not None and thread.mode.policy.channels_last
    with suspended():
        for weight in operands(args, kwargs) if not torch.compiler.is_compiling() else ():
            if type(weight) in usage_profile.WEIGHT_TYPES:  # it may go to compiled code, where no op restores it
                usage_profile.note_use(bf16_weights.restore(weight), narrowed=False)
        with torch.enable_grad():  # also inside a Function's forward, whose saved inputs must stay in the graph
            args, kwargs = map_nested(as_in_the_original, (args, kwargs))
        return function(*args, **kwargs)


@functools.cache
def lists_for(recipe: Recipe) -> Lists:
    return Lists(recipe.black_list, recipe.white_list)


@functools.cache
def policy_for(recipe: Recipe, device: torch.device) -> Policy | None:
    low = low_dtype(recipe, device)
    return None if low is None else Policy(recipe, lists_for(recipe), device.type, low)
