"""Turns the torch calls of a step into recorded ops. Whatever it does not know in full makes the step untraceable."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .obstacles import Untraceable
from .recording import Shape, Symbol, WeightSymbol

_UNARY = "abs neg sqrt rsqrt sign reciprocal exp log log1p tanh sigmoid isnan isinf isfinite logical_not zero"
_BINARY = "add sub mul div maximum minimum atan2 copy fill eq ne lt le gt ge logical_and logical_or"
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC = ("add", "sub", "mul", "div", "pow")
_MAKE_MASKS = {*_COMPARISONS, "isnan", "isinf", "isfinite", "logical_and", "logical_or", "logical_not", "any", "all"}
# Which of an op's tensors may be masks, so that its result is fp32.
_TAKE_MASKS: dict[str, list[list[bool]]] = {
    "mul": [[False], [False, False], [True, False], [False, True]],
    "where": [[True], [True, False], [True, False, False]],
    "masked_fill": [[False, True]],
}
_KEYWORDS = {  # of the operands after the first
    **dict.fromkeys(_UNARY.split(), ()),
    **dict.fromkeys(_BINARY.split(), ("other",)),
    **dict.fromkeys(("addcmul", "addcdiv"), ("tensor1", "tensor2")),
    **dict.fromkeys(("clone", "zeros_like", "ones_like"), ()),
    "pow": ("exponent",),
    "clamp_min": ("min",),
    "clamp_max": ("max",),
    "lerp": ("end", "weight"),
    "full_like": ("fill_value",),
    "masked_fill": ("mask", "value"),
    "where": ("input", "other"),
}
_FACTORS = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}
_SYNONYMS = {
    **{f"__{name}__": name for name in (*_ARITHMETIC, *_COMPARISONS, "neg", "abs")},
    **{f"__i{name}__": f"{name}_" for name in _ARITHMETIC},
    **{"__radd__": "add", "__rmul__": "mul", "__truediv__": "div", "__itruediv__": "div_", "true_divide": "div"},
    **{"__and__": "logical_and", "__or__": "logical_or", "__invert__": "logical_not", "__rtruediv__": "__rdiv__"},
    **{"linalg_vector_norm": "norm", "linalg_norm": "norm"},
    **{"clip": "clamp", "clip_": "clamp_", "sgn": "sign", "sgn_": "sign_"},
}  # fmt: skip
_WITHOUT_TENSORS = ("_set_grad_enabled", "device")
_CONSTANTS = {"is_sparse": False, "layout": torch.strided, "is_complex": False}


class Tracer(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.obstacle: BaseException | None = None  # in case the step swallows it

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__
        if name in _WITHOUT_TENSORS:
            return function(*args, **kwargs or {})
        try:
            if name in ("__get__", "__set__"):
                return (_read if name == "__get__" else _assign)(function.__self__.__name__, *args)
            if name == "where" and function is not torch.where:
                args = args[1], args[0], *args[2:]
            if name in ("__and__", "__or__", "__invert__") and not all(map(_is_mask, args)):
                raise Untraceable(f"its step calls {name} on numbers")
            return _call(_SYNONYMS.get(name, name), list(args), dict(kwargs or {}))
        except BaseException as obstacle:
            self.obstacle = obstacle
            raise


def _is_mask(item: Any) -> bool:
    return isinstance(item, Symbol) and item.value.slot in item.recording.masks


def _usable(item: Any, name: str) -> Symbol:
    if not isinstance(item, Symbol):
        raise Untraceable(f"its step calls {name} on something other than one parameter's tensors")
    if not item.recording.alike.is_fp32:
        raise Untraceable("some of its parameters are not dense fp32 ones")
    return item


def _read(name: str, tensor: Any) -> Any:
    if isinstance(tensor, WeightSymbol) and name in ("grad", "requires_grad"):
        return tensor.recording.gradient if name == "grad" else tensor.recording.fact(name)
    recording = _usable(tensor, name).recording
    if name == "data":
        return recording.symbol(tensor.value, is_counted=False)
    if name in ("shape", "ndim"):
        shape = torch.Size() if tensor.value.is_number else Shape(recording)
        return shape if name == "shape" else len(shape)
    if name in ("device", "is_cuda"):
        return recording.alike.device if name == "device" else recording.alike.device.type == "cuda"
    if name == "dtype":
        return torch.bool if _is_mask(tensor) else torch.float32
    if name not in _CONSTANTS:
        raise Untraceable(f"its step reads a tensor's {name}")
    return _CONSTANTS[name]


def _assign(name: str, tensor: Any, given: Any) -> None:
    """`p.data -= x` assigns what is there already."""
    present, given = _read(name, tensor), _usable(given, f"the assignment of {name}")
    is_own = given.recording is tensor.recording and present is not None
    if is_own and given.value == present.value:
        return
    if not is_own or name != "data" or not isinstance(tensor, WeightSymbol) or given.value.is_number or _is_mask(given):
        raise Untraceable(f"its step assigns a tensor's {name}")
    vars(tensor)["value"] = given.value


def _call(name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if name == "stack" and not kwargs and len(args) == len(args[0]) == 1 and _usable(args[0][0], name).value.is_number:
        return args[0][0]  # as torch's clipping does with one norm
    if name == "div" and len(args) == 2 and not isinstance(args[0], Symbol):
        name, args = "__rdiv__", args[::-1]
    first = _usable(args[0] if args else None, name)
    if (target := kwargs.pop("out", None)) is not None:
        if target is first and name in ("max", "min", "maximum", "minimum"):
            return _call("clamp_min_" if "max" in name else "clamp_max_", args, kwargs)
        return _elementwise("copy_", [_usable(target, name), _call(name, args, kwargs)], {})
    handler = _HANDLERS.get(name)
    try:
        return handler(*args, **kwargs) if handler else _elementwise(name, args, kwargs)
    except TypeError:
        raise Untraceable(f"its step calls {name} with unusual arguments") from None


def _elementwise(name: str, args: list[Any], kwargs: dict[str, Any]) -> Symbol:
    base, first = name.rstrip("_"), args[0]
    if base not in _KEYWORDS:
        raise Untraceable(f"its step calls {name}")
    factor = kwargs.pop(_FACTORS.get(base, ""), 1)
    if base in _FACTORS and len(args) == len(_KEYWORDS[base]) + 2:  # an old signature, with the factor in front
        factor = args.pop(1)
    operands = [*args, *(kwargs.pop(keyword, None) for keyword in _KEYWORDS[base][len(args) - 1 :])]
    if base == "clone" or base.endswith("_like"):
        usual = {"memory_format": torch.preserve_format, "dtype": torch.float32, "device": _read("device", first)}
        kwargs = {key: value for key, value in kwargs.items() if usual.get(key) != value}
    if kwargs or len(operands) != len(_KEYWORDS[base]) + 1:
        raise TypeError
    operands, factor = list(map(_operand, operands)), _operand(factor)
    if base in _FACTORS and factor is not None and (isinstance(factor, Symbol) or factor != 1):
        if isinstance(factor, Symbol) and base.startswith("addc"):
            operands = [first, _elementwise(base.removeprefix("addc"), operands[1:], {})]
            name = name.replace(base, "add")
        if isinstance(factor, Symbol) or not isinstance(operands[1], Symbol):
            left, right = (operands[1], factor) if isinstance(operands[1], Symbol) else (factor, operands[1])
            operands[1] = _elementwise("mul", [left, right], {}) if isinstance(left, Symbol) else left * right
        else:
            kwargs = {_FACTORS[base]: factor}
    return _record(name, operands, kwargs)


def _operand(item: Any) -> Any:
    if isinstance(item, Symbol) or type(item) in (int, float):
        return item
    if not isinstance(item, numbers.Real):
        raise Untraceable(f"its step computes with a {type(item).__name__} that is not a parameter's own")
    return float(item)


def _record(name: str, operands: list[Any], options: dict[str, Any]) -> Symbol:
    base, recording = name.rstrip("_"), operands[0].recording
    symbols = [operand for operand in operands if isinstance(operand, Symbol)]
    masks = list(map(_is_mask, symbols))
    if base not in _MAKE_MASKS and masks not in _TAKE_MASKS.get(base, [[False] * len(masks)]):
        raise Untraceable(f"its step calls {name} on a mask")
    if name != base and (masks[0] or base in _MAKE_MASKS):
        raise Untraceable(f"its step calls {name}")
    if base == "where":
        operands = [operands[0], *(item if isinstance(item, Symbol) else float(item) for item in operands[1:])]
    is_number = all(symbol.value.is_number for symbol in symbols)
    result = recording.record(name, operands, options, is_number=is_number)
    if base in _MAKE_MASKS:
        recording.masks.add(result.value.slot)
    elif base == "abs" or (base == "mul" and len(symbols) == 2 and symbols[0].value == symbols[1].value):
        recording.never_negative.add(result.value.slot)
    return result


def _reduce(name: str, tensor: Symbol, *order: float) -> Symbol:
    recording = tensor.recording
    if _is_mask(tensor) != (name in _MAKE_MASKS):
        raise TypeError
    if tensor.value.is_number:
        return _elementwise("abs", [tensor], {}) if name == "norm" else _copy_of(tensor)
    if name == "sum" and tensor.value.slot in recording.never_negative:  # only a norm takes many tensors at once
        name, order = "norm", (1,)
    result = recording.record(name, [tensor, *order], {}, is_number=True)
    recording.masks |= {result.value.slot} if name in _MAKE_MASKS else set()
    return result


def _copy_of(tensor: Symbol) -> Symbol:
    return _elementwise("logical_or", [tensor, tensor], {}) if _is_mask(tensor) else _elementwise("clone", [tensor], {})


def _norm(tensor: Symbol, p: Any = 2, dim: Any = None, keepdim: bool = False, **others: Any) -> Symbol:
    order = others.pop("ord", p)
    order = 2 if order in ("fro", None) else order
    if dim is not None or keepdim or any(v is not None for v in others.values()) or not float(order) > 0:
        raise TypeError
    return _reduce("norm", tensor, order)


def _extreme(name: str, tensor: Symbol, other: Any = None) -> Symbol:
    if other is not None and not isinstance(other, Symbol):
        raise TypeError  # a dimension
    return _reduce(f"a{name}", tensor) if other is None else _elementwise(f"{name}imum", [tensor, other], {})


def _clamp(suffix: str, tensor: Symbol, min: Any = None, max: Any = None) -> Symbol:  # noqa: A002
    if min is not None:
        tensor = _elementwise(f"clamp_min{suffix}", [tensor, min], {})
    return tensor if max is None else _elementwise(f"clamp_max{suffix}", [tensor, max], {})


def _power(suffix: str, tensor: Symbol, exponent: Any) -> Symbol:
    """With the shortcuts that torch's kernel for one tensor takes."""
    if not isinstance(exponent, Symbol) and exponent in (2, 0.5):
        return (
            _elementwise(f"mul{suffix}", [tensor] * 2, {})
            if exponent == 2
            else _elementwise(f"sqrt{suffix}", [tensor], {})
        )
    return _elementwise(f"pow{suffix}", [tensor, exponent], {})


def _convert(tensor: Symbol, *targets: Any, **named: Any) -> Symbol:
    """To what it is already, or from a mask to fp32. torch's clipping takes the device from the stand-in itself."""
    here = torch.device("meta"), tensor.recording.alike.device
    wanted = [_read("dtype", t) if isinstance(t, Symbol) else t for t in (*targets, *named.values())]
    if not all(target is torch.float32 or (isinstance(target, torch.device) and target in here) for target in wanted):
        raise TypeError
    return _elementwise("where", [tensor, 1, 0], {}) if _is_mask(tensor) and torch.float32 in wanted else tensor


def _size(tensor: Symbol, dim: int | None = None) -> Any:
    return _read("shape", tensor) if dim is None else _read("shape", tensor)[dim]


_HANDLERS: dict[str, Callable[..., Any]] = {
    **{name: lambda tensor, *, name=name: _reduce(name, tensor) for name in ("sum", "mean", "any", "all")},
    **{name: functools.partial(_extreme, name) for name in ("max", "min")},
    **{f"clamp{suffix}": functools.partial(_clamp, suffix) for suffix in ("", "_")},
    **{f"pow{suffix}": functools.partial(_power, suffix) for suffix in ("", "_")},
    **{f"square{suffix}": functools.partial(_power, suffix, exponent=2) for suffix in ("", "_")},
    **dict.fromkeys(("to", "type_as"), _convert),
    **dict.fromkeys(("dim", "ndimension"), functools.partial(_read, "ndim")),
    "norm": _norm,
    "size": _size,
    "numel": lambda tensor: _read("shape", tensor).numel(),
    "is_complex": functools.partial(_read, "is_complex"),
    "is_floating_point": lambda tensor: not _is_mask(tensor),
    "float": lambda tensor: _convert(tensor, torch.float32),
    "detach": lambda tensor: tensor.recording.symbol(tensor.value, is_counted=tensor.is_counted),
    "__bool__": lambda tensor: tensor.recording.branch(tensor),
    "__rsub__": lambda tensor, other: _elementwise("add", [_elementwise("neg", [tensor], {}), other], {}),
    "__rdiv__": lambda tensor, other: _elementwise("mul", [_elementwise("reciprocal", [tensor], {}), other], {}),
}
