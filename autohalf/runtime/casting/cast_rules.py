"""How each kind of op runs inside a model. A handler takes the mode, the op and its arguments."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor, nn

from ..core import activity, torch_private
from ..core.tensors import map_operands, operands
from .context import CastContext, Handler, Op

TINY = torch.finfo(torch.float16).tiny
# Adding this much rounds away what the activation had after the second decimal.
SWAMPING = 32.0
FEW_REPEATS = 8
SMALLEST = {torch.float16: 2.0**-24, torch.bfloat16: torch.finfo(torch.bfloat16).tiny}


def has_low(mode: CastContext, args: tuple, kwargs: dict) -> bool:
    return mode.low in [tensor.dtype for tensor in operands(args, kwargs)]


def both_low(mode: CastContext, args: tuple) -> bool:
    if len(args) != 2 or type(args[0]) is not Tensor or type(args[1]) is not Tensor:
        return False
    return args[0].dtype == mode.low and args[1].dtype == mode.low


def into_out(mode: CastContext, handler: Handler, op: Op, args: tuple, kwargs: dict) -> Any:
    """Casting `out=` like an operand would send the result to a copy."""
    out = kwargs["out"]
    result = handler(mode, op, args, {name: value for name, value in kwargs.items() if name != "out"})
    for target, value in [(out, result)] if isinstance(out, Tensor) else zip(out, result, strict=True):
        (target if target.shape == value.shape else target.resize_(value.shape)).copy_(value)
    return out


def in_fp32(mode: CastContext, op: Op, args: tuple, kwargs: dict) -> Any:
    if kwargs.get("inplace") and args[0].dtype == mode.low:
        return in_place_via_fp32(mode, op, args, kwargs)
    args, kwargs = map_operands(mode.upcast, args, kwargs)
    if kwargs.get("dtype") == mode.low:
        kwargs["dtype"] = torch.float32
    with mode.autocast_off():
        return op(*args, **kwargs)


def in_16_bits(mode: CastContext, op: Op, args: tuple, kwargs: dict) -> Any:
    if not mode.casting():
        return in_fp32(mode, op, args, kwargs)
    if kwargs.get("inplace"):
        return op(*args, **kwargs)
    downcast = map_operands(mode.downcast, args, kwargs)
    try:
        with mode.autocast_off():
            return op(*downcast[0], **downcast[1])
    except RuntimeError as error:
        return retry_in_fp32(mode, op, *downcast, error)


def input_in_16_bits(mode: CastContext, op: Op, args: tuple, kwargs: dict) -> Any:
    """For ops that update their other operands: running statistics must not be replaced by copies."""
    return unlisted(mode, op, (mode.downcast(args[0]), *args[1:]) if args and mode.casting() else args, kwargs)


def as_given(mode: CastContext, op: Op, args: tuple, kwargs: dict) -> Any:
    """In its operands' dtype, where autocast would upcast them."""
    with mode.autocast_off():
        return unlisted(mode, op, args, kwargs)


def unlisted(mode: CastContext, op: Op, args: tuple, kwargs: dict) -> Any:
    try:
        return op(*args, **kwargs)
    except (RuntimeError, TypeError) as error:
        return retry_in_fp32(mode, op, args, kwargs, error)


def retry_in_fp32(mode: CastContext, op: Op, args: tuple, kwargs: dict, error: Exception) -> Any:
    """The net under the tables: the original ran this op in fp32, so an op that refuses 16 bits gets that."""
    if isinstance(error, torch.OutOfMemoryError) or not has_low(mode, args, kwargs):
        raise error
    name = getattr(op, "__name__", "")
    mutates = name == "__setitem__" or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace")
    result = in_place_via_fp32(mode, op, args, kwargs) if mutates else in_fp32(mode, op, args, kwargs)
    if not torch.compiler.is_compiling():
        activity.count(activity.Event.OP_RETRIED_IN_FP32, name)
    return result


def in_place_via_fp32(mode: CastContext, op: Op, args: tuple, kwargs: dict) -> Any:
    """The target keeps its dtype, since other names may refer to it. What is too large for it saturates."""
    target = args[0]
    if target.dtype != mode.low:
        return in_fp32(mode, op, args, kwargs)
    wide = target.float()
    in_fp32(mode, op, (wide, *args[1:]), kwargs)
    return target.copy_(saturate(wide, mode.low))


def saturate(tensor: Tensor, low: torch.dtype) -> Tensor:
    """A mask of -1e9 must stay finite: a row of -inf gives NaN where the original gave equal weights."""
    limit = torch.finfo(low).max / 2  # leaves room to add a score or a second mask
    overflows = tensor.isfinite() & (tensor.abs() > 2 * limit)
    return torch.where(overflows, tensor.sign() * limit, tensor).to(low)


def equal_dtypes(mode: CastContext, op: Op, args: tuple, kwargs: dict) -> Any:
    if torch.float32 in [tensor.dtype for tensor in operands(args, kwargs)]:
        return in_fp32(mode, op, args, kwargs)
    return with_fill(mode, op, args, kwargs)


def equal_dtypes_in_place(mode: CastContext, op: Op, args: tuple, kwargs: dict) -> Any:
    if args[0].dtype == mode.low and torch.float32 in [tensor.dtype for tensor in operands(args, kwargs)]:
        return in_place_via_fp32(mode, op, args, kwargs)
    if args[0].dtype == torch.float32:
        return in_fp32(mode, op, args, kwargs)
    return with_constants_in_place(mode, op, args, kwargs)


def tanh(mode: CastContext, op: Op, args: tuple, kwargs: dict) -> Any:
    result = unlisted(mode, op, args, kwargs)
    return note_squashed(mode, result, args[0], None) if len(args) == 1 else result


def note_squashed(mode: CastContext, result: Tensor, source: Tensor, dim: int | None) -> Tensor:
    """`result` is the tanh of `source`, or its softmax along `dim`."""
    if result.dtype == mode.low:
        version = 0 if torch.compiler.is_compiling() else torch_private.version_of(source)
        mode.last_squashed = source, result, dim, version
    return result


def squashed_exactly(mode: CastContext, result: Any) -> Any:
    """For a model's result. In 16 bits, tanh rounds to 1 from 3 up, and probabilities do not add up to 1."""
    if mode.last_squashed is None or not isinstance(result, Tensor) or result is not mode.last_squashed[1]:
        return result
    source, _, dim, version = mode.last_squashed

    def squash(values: Tensor) -> Tensor:
        return values.tanh() if dim is None else values.softmax(dim)

    if torch.compiler.is_compiling():  # it may have been written to since
        return torch.where(result == squash(source).to(mode.low), squash(source.float()), result)
    is_untouched = torch_private.version_of(result) == 0 and torch_private.version_of(source) == version
    return squash(source.float()) if is_untouched else result


def gathered(mode: CastContext, op: Op, args: tuple, kwargs: dict) -> Any:
    """The backward pass adds each row's gradients up one by one, and a sum in bf16 stops growing after some 256."""
    source, index = (args[0], args[-1]) if args else (None, None)
    if type(index) is not Tensor and kwargs:
        index = kwargs.get("index", kwargs.get("indices"))
    if type(index) is not Tensor or type(source) is not Tensor or source.dtype != mode.low or not source.requires_grad:
        return op(*args, **kwargs)
    result = op(*args, **kwargs)
    if index.dtype == torch.bool or result.numel() <= FEW_REPEATS * source.numel():
        return result
    return op(source.float(), *args[1:], **kwargs).to(mode.low)


def assign(mode: CastContext, op: Op, args: tuple, kwargs: dict) -> Any:
    target, index, value = args
    if not isinstance(value, Tensor):
        value = _fitted(value, mode.low) if target.dtype == mode.low else value
    elif target.dtype == mode.low and value.dtype == torch.float32:
        value = saturate(value, mode.low)
    elif value.dtype == mode.low:
        value = value.to(target.dtype)
    return op(target, index, value)


def _out_of_range(value: Any, mode: CastContext) -> bool:
    if isinstance(value, Tensor):  # a 0-dimensional operand does not promote, and reading it would wait for the GPU
        return mode.low == torch.float16 and value.dim() == 0 and value.dtype in (torch.float32, torch.float64)
    return isinstance(value, (int, float)) and (0 < abs(value) < mode.tiny or mode.largest < abs(value) < math.inf)


def _delicate_offset(value: Any, mode: CastContext) -> bool:
    if isinstance(value, (int, float)):
        size = abs(value)
        return 0 < size < TINY or SWAMPING <= size < math.inf or 0 < abs(1 - size) < 2.0**-8
    # A tensor without dimensions does not promote, and may be a mean in the thousands.
    return isinstance(value, Tensor) and value.dim() == 0 and value.dtype in (torch.float32, torch.float64)


def with_offset(mode: CastContext, op: Op, args: tuple, kwargs: dict) -> Any:
    if not kwargs and both_low(mode, args):
        return op(*args)
    for value in (*args, *kwargs.values()):
        if _delicate_offset(value, mode):
            return in_fp32(mode, op, args, kwargs)
    return _pointwise(mode, op, args, kwargs)


def with_factor(mode: CastContext, op: Op, args: tuple, kwargs: dict) -> Any:
    for value in (*args, *kwargs.values()):
        if _out_of_range(value, mode):
            return in_fp32(mode, op, args, kwargs)
    if mode.low == torch.float16 and len(args) == 2 and args[0] is args[1]:  # a square overflows from 256 up
        return in_fp32(mode, op, args, kwargs)
    return _pointwise(mode, op, args, kwargs)


def with_fill(mode: CastContext, op: Op, args: tuple, kwargs: dict) -> Any:
    for value in (*args, *kwargs.values()):
        if _out_of_range(value, mode):
            return in_fp32(mode, op, args, kwargs)
    return unlisted(mode, op, args, kwargs)


def _pointwise(mode: CastContext, op: Op, args: tuple, kwargs: dict) -> Any:
    if mode.low_activations and len(args) == 2 and isinstance(args[0], Tensor) and isinstance(args[1], Tensor):
        # A learned bias or gain must not promote the stream that it joins. Inputs and buffers are never downcast.
        left, right = args
        if left.dtype == mode.low and isinstance(right, nn.Parameter) and _may_downcast(mode, right):
            args = left, mode.downcast(right)
        elif right.dtype == mode.low and isinstance(left, nn.Parameter) and _may_downcast(mode, left):
            args = mode.downcast(left), right
    return op(*args, **kwargs)


def _may_downcast(mode: CastContext, weight: Tensor) -> bool:
    """Once in a pass. Applied again and again, as a decay of 0.999 is, its rounding error would add up."""
    applied = mode.applied_weights
    if torch.compiler.is_compiling():  # an id would tie the compiled code to one block's weight
        is_first, applied[len(applied)] = True not in [other is weight for other in applied.values()], weight
    else:
        is_first, applied[id(weight)] = id(weight) not in applied, weight
    return is_first and weight.requires_grad and mode.casting()


def _fitted(value: Any, low: torch.dtype) -> Any:
    if not isinstance(value, (int, float)) or value == 0 or abs(value) == math.inf:
        return value
    size = max(abs(value), SMALLEST[low]) if abs(value) <= torch.finfo(low).max else torch.finfo(low).max / 2
    return value if size == abs(value) else math.copysign(size, value)


def with_constants_in_place(mode: CastContext, op: Op, args: tuple, kwargs: dict) -> Any:
    """An epsilon or a fill value is moved to the nearest number that the target can hold."""
    if not args or not isinstance(args[0], Tensor) or args[0].dtype != mode.low:
        return op(*args, **kwargs)
    if torch.float32 in [tensor.dtype for tensor in operands(args, kwargs)]:
        return in_place_via_fp32(mode, op, args, kwargs)
    fitted = {name: _fitted(value, mode.low) for name, value in kwargs.items()}
    return op(*[_fitted(value, mode.low) for value in args], **fitted)


def with_factor_in_place(mode: CastContext, op: Op, args: tuple, kwargs: dict) -> Any:
    if any([_out_of_range(value, mode) for value in args[1:]]):  # noqa: C419 (dynamo wants a list)
        return in_place_via_fp32(mode, op, args, kwargs)
    return op(*args, **kwargs)


def made(mode: CastContext, op: Op, args: tuple, kwargs: dict) -> Any:
    """`torch.arange(n, dtype=x.dtype)` was fp32 in the original, and bf16 cannot count past 256."""
    if kwargs.get("dtype") == mode.low:
        kwargs = {**kwargs, "dtype": torch.float32}
    if not torch.compiler.is_compiling() and op in _FROM_DATA and args and type(args[-1]) in (bool, int, float):
        # Copying one number from the host waits for the GPU, and rules CUDA graphs out. Filling does neither.
        with contextlib.suppress(RuntimeError, TypeError):  # it is too large for the type, say
            return _FROM_DATA[op](*args[:-1], (), args[-1], **kwargs)
    return op(*args, **kwargs)


_FROM_DATA: dict[Op, Op] = {torch.tensor: torch.full, torch.as_tensor: torch.full, Tensor.new_tensor: Tensor.new_full}


def made_like(mode: CastContext, op: Op, args: tuple, kwargs: dict) -> Any:
    if args and kwargs.get("dtype") is None:
        kwargs = {**kwargs, "dtype": args[0].dtype}
    return made(mode, op, args, kwargs)


def converted(mode: CastContext, op: Op, args: tuple, kwargs: dict) -> Any:
    """`t.to(x.dtype)` and `t.type_as(x)` may downcast an activation, but no input, buffer or mask."""
    result = op(*args, **kwargs)
    source = args[0]
    if isinstance(result, Tensor) and result.dtype == mode.low and source.dtype != mode.low:
        learned = source.requires_grad and (isinstance(source, nn.Parameter) or not source.is_leaf)
        if not (learned and mode.low_activations):
            return source.to(result.device, torch.float32)
    return result
