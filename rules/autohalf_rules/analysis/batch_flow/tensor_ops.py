"""What PyTorch's ops make of values that depend on the batch. An op without a rule treats each sample by itself."""

import ast
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..patterns.hazards import Hazard
from ..source import Source
from .values import SHARED, UNKNOWN, VARIES, Form, Value, either, flattened, many, size_along

SUMMED = "its loss sums over the batch, and ranks average their gradients"
COUPLED = "its loss compares the samples of a batch with each other"
MASKED = "its loss divides by a count over the whole batch"
STATISTIC = "its loss depends on a statistic of the whole batch, and a rank would take that of its own part"
SIZED = "its loss is scaled by the size of the batch, and a rank's batch is smaller"
KEPT = "it keeps results of earlier batches for its loss, and a rank would have only those of its own samples"

_UNCHANGED = frozenset({
    "to", "cuda", "cpu", "float", "double", "half", "long", "type", "type_as", "contiguous", "clone", "detach", "item",
    "numpy", "tolist", "tensor", "as_tensor", "from_numpy", "array", "requires_grad", "Variable", "neg", "nan_to_num",
    "async_item", "sync_items", "async_copy",
})  # fmt: skip
_OF_NO_SAMPLE = frozenset({"dim", "isinstance", "hasattr", "range", "str", "format", "any", "all", "allclose"})
_MAKERS = re.compile(r"(new_)?(zeros|ones|empty|full)|rand|randn|randint|normal|uniform|(Float|Long)?Tensor")
_MOVING = frozenset({
    "permute", "movedim", "swapaxes", "rearrange", "repeat", "expand", "expand_as", "view_as", "broadcast_to", "tile",
    "unflatten", "select", "unbind", "diag", "diagonal", "pad_sequence", "pack_padded_sequence", "pad_packed_sequence",
})  # fmt: skip
_TESTS = frozenset({"isnan", "isfinite", "isinf", "bool", "eq", "ne", "gt", "ge", "lt", "le", "nonzero", "logical_not"})
_STATISTICS = frozenset({
    "std", "var", "std_mean", "var_mean", "max", "min", "amax", "amin", "median", "quantile", "norm", "vector_norm",
    "logsumexp", "prod", "nanmean", "bincount", "histc",
})  # fmt: skip
_ALONG_A_DIMENSION = frozenset({"softmax", "log_softmax", "logcumsumexp", "flip", "roll", "normalize"})
_OPERATORS: dict[str, type[ast.operator]] = {
    "add": ast.Add, "sub": ast.Sub, "lerp": ast.Add, "mul": ast.Mult, "div": ast.Div,
    "matmul": ast.MatMult, "mm": ast.MatMult,
}  # fmt: skip
_COMPUTES_WITH_ALL = re.compile(r"(?i)loss$|entropy|^(where|clamp|clip|maximum|minimum|pow|addc\w+|linear)$")
_COUNTED_AT_RUN_TIME = ("cross_entropy", "nll_loss", "CrossEntropyLoss", "NLLLoss")


@dataclass
class Op:
    """One use of a function or an operator. A method's object is its first argument."""

    source: Source
    node: ast.expr | ast.stmt
    name: str = ""
    args: list[Value] = field(default_factory=list)
    options: dict[str, Value] = field(default_factory=dict)

    def hazard(self, what: str) -> Hazard:
        return Hazard(self.source, self.node, what)

    def spoil(self, value: Value, what: str) -> Value:
        return value.but(flaw=value.flaw or self.hazard(what), has_mean=False)

    def constant(self, place: int, *names: str, default: Any = None) -> Any:
        given = [*self.args[place : place + 1], *(self.options[name] for name in names if name in self.options)]
        if given and given[0].items is not None:
            return VARIES if given[0].is_open else tuple(item.constant for item in given[0].items)
        return given[0].constant if given else default

    @property
    def operands(self) -> list[Value]:
        return [flattened(value) for value in (*self.args, *self.options.values())]


def apply(op: Op) -> Value:
    first = flattened(op.args[0]) if op.args else SHARED
    if op.name in _OF_NO_SAMPLE or not any(value.is_own or value.growth is None for value in op.operands):
        return SHARED
    if op.name in _UNCHANGED:
        return first.but()
    if op.name in _OPERATORS and len(op.args) > 1:
        return arithmetic(op, _OPERATORS[op.name], first, flattened(op.args[1]))
    if op.name == "addmm" and len(op.args) > 2:
        return arithmetic(op, ast.Add, first, arithmetic(op, ast.MatMult, op.args[1], op.args[2]))
    if _MAKERS.fullmatch(op.name) and (op.name.startswith("new_") or not first.has_samples):
        return _made(op)
    if op.name.endswith("_like"):
        return Value(has_samples=first.has_samples, axis=first.axis, is_picked=first.is_picked)
    if op.name in _RULES:
        return _RULES[op.name](op, first)
    if op.name in _STATISTICS:
        return _statistic(op, first)
    if op.name in _TESTS:
        return each_by_itself(op).but(form=Form.MASK) if first.has_samples else SHARED
    result = each_by_itself(op)
    if op.name in _ALONG_A_DIMENSION:
        dimensions = op.constant(1 + (op.name in ("roll", "normalize")), "dim", "dims", default=VARIES)
        return op.spoil(result, COUPLED) if _covers_samples(first, dimensions) else result
    return result.but(axis=None) if op.name in _MOVING else result


def each_by_itself(op: Op, operands: list[Value] | None = None) -> Value:
    """An op that need not be linear. Beside the samples, a figure such as `lengths.max()` is mostly just a size."""
    operands = op.operands if operands is None else operands
    samples = [value for value in operands if value.has_samples]
    used = operands if not samples or _COMPUTES_WITH_ALL.search(op.name) else samples
    result = Value(flaw=next((value.flaw for value in used if value.flaw), None))
    if samples:
        axes, forms = {value.axis for value in samples}, {value.form for value in samples}
        axis = samples[0].axis if len(axes) == 1 else None
        result = result.but(has_samples=True, axis=axis, is_picked=all(value.is_picked for value in samples))
        if {Form.ROW, Form.COLUMN} <= forms:
            return op.spoil(result, COUPLED)
    elif any(value.growth != 0 for value in operands):
        result = result.but(growth=None)
    return op.spoil(result, STATISTIC) if any(value.has_mean for value in used) else result


def arithmetic(op: Op, operator: type[ast.AST], a: Value, b: Value) -> Value:
    if operator is ast.Mult and 0 in (a.constant, b.constant):
        return SHARED
    is_sum, is_quotient = operator in (ast.Add, ast.Sub), operator in (ast.Div, ast.FloorDiv)
    result = each_by_itself(op, [a.but(has_mean=False), b.but(has_mean=False)])
    result = result.but(flaw=a.flaw or b.flaw or result.flaw, has_mean=a.has_mean or b.has_mean)
    result = result.but(counted=(a if a.growth else b).counted)
    if operator in (ast.BitAnd, ast.BitOr):
        return result.but(form=Form.MASK if Form.MASK in (a.form, b.form) else None)
    if operator is ast.Mod and a.is_count:
        return a
    if is_sum:
        return _with_growth_of_sum(result, a, b)
    if not is_quotient and operator not in (ast.Mult, ast.MatMult):
        return op.spoil(result, STATISTIC) if result.has_mean else result
    is_known = a.growth is not None and b.growth is not None
    result = result.but(growth=a.growth + (-b.growth if is_quotient else b.growth) if is_known else None)  # type: ignore[operator]
    if is_quotient and b.has_mean:
        return op.spoil(result, MASKED if b.growth else STATISTIC)
    if (a.has_mean and (b.has_mean or b.has_samples)) or (b.has_mean and a.has_samples):
        return op.spoil(result, STATISTIC)
    if operator is ast.MatMult and a.has_samples and b.has_samples and Form.TRANSPOSED in (a.form, b.form):
        return op.spoil(result, COUPLED)
    return result


def _with_growth_of_sum(result: Value, a: Value, b: Value) -> Value:
    if a.growth is None or b.growth is None:
        return result.but(growth=None)
    if a.growth != b.growth and a.has_mean and b.has_mean:
        return result.but(growth=None, flaw=result.flaw or result.counted)
    forms = {value.form for value in (a, b) if value.is_own}
    return result.but(growth=a.growth or b.growth, form=Form.NUMBERING if forms == {Form.NUMBERING} else None)


def loss(op: Op, reduction: Any) -> Value:
    """One of torch's own."""
    result = each_by_itself(op)
    if op.name in _COUNTED_AT_RUN_TIME:
        is_contrastive = any(value.form is Form.NUMBERING for value in op.operands)
        result = op.spoil(result, COUPLED) if is_contrastive else result
        if reduction == "none":
            return result.but(form=Form.FLAT)
        result = result.but(is_picked=False)
    if result.has_samples and reduction in ("mean", "batchmean", "sum"):
        return _over_samples(op, result, is_sum=reduction == "sum")
    return result if reduction == "none" or not result.has_samples else UNKNOWN.but(flaw=result.flaw)


def indexed(op: Op, value: Value, index: Value, first: ast.expr, rest: list[ast.expr]) -> Value:
    """`value[first, *rest]`, where `index` stands for all of the indices."""
    if index.has_samples:
        result = each_by_itself(op, [value, index])
        if index.form is Form.MASK or re.search("mask", ast.unparse(first)):
            return result.but(is_picked=True, axis=0, growth=value.growth)
        return result.but(flaw=result.flaw or value.flaw, axis=result.axis if value.has_samples else index.axis)
    if not value.has_samples:
        return value.but(constant=VARIES, form=None)
    if isinstance(first, ast.Slice):
        is_shifted = value.axis == 0 and value.form is not Form.BATCH and ast.unparse(first) in ("1:", ":-1")
        if is_shifted or (value.form is Form.RANKING and (first.lower or first.upper)):
            return op.spoil(value, COUPLED)
        is_column = value.axis == 0 and bool(rest) and ast.unparse(rest[0]) == "None"
        kept = value.form if value.form is Form.MASK else None
        return value.but(form=Form.COLUMN if is_column else kept, axis=0 if value.axis == 0 else None)
    if ast.unparse(first) == "None":
        return _unsqueezed(value, 0)
    if value.form is Form.BATCH or isinstance(getattr(first, "value", None), str) or ast.unparse(first) == "...":
        return value.but(form=None)
    return value.but(form=None, axis=None) if isinstance(first, ast.Constant | ast.UnaryOp) else UNKNOWN


def attribute(op: Op, value: Value) -> Value:
    if op.name == "shape":
        return _shape(op, value)
    if op.name in ("device", "dtype", "ndim"):
        return SHARED
    if not value.is_own:
        return UNKNOWN if value.growth is None else SHARED
    if op.name == "loss" and value.has_samples:  # as a Hugging Face model returns it
        return Value(has_mean=True, flaw=value.flaw)
    return (
        _transposed(op, value) if op.name == "T" else value.but(form=None if value.form is Form.BATCH else value.form)
    )


def _covers_samples(value: Value, dimensions: Any) -> bool:
    listed = dimensions if isinstance(dimensions, tuple) else (dimensions,)
    return value.has_samples and (dimensions is None or (value.axis is not None and value.axis in listed))


def _without(value: Value, dimensions: Any) -> Value:
    """After a reduction within each sample."""
    listed = dimensions if isinstance(dimensions, tuple) else (dimensions,)
    if value.has_samples and (VARIES in listed or (value.axis is None and 0 in listed)):
        return UNKNOWN.but(flaw=value.flaw)  # it may have been over the samples after all
    return value.but(form=None, axis=0 if value.axis == 0 else None)


def _over_samples(op: Op, value: Value, *, is_sum: bool) -> Value:
    result = Value(has_mean=True, growth=value.growth, counted=value.counted, flaw=value.flaw)
    if not is_sum:
        return op.spoil(result, MASKED) if value.is_picked else result
    return result.but(growth=None if value.growth is None else value.growth + 1, counted=op.hazard(SUMMED))


def _mean_or_sum(op: Op, value: Value) -> Value:
    if _covers_samples(value, dimensions := op.constant(1, "dim", "axis")):
        return _over_samples(op, value, is_sum=op.name != "mean")
    return _without(value, dimensions)


def _statistic(op: Op, value: Value) -> Value:
    if value.growth and not value.has_samples and op.name in ("max", "min"):
        return value.but()  # `max(count, 1)`
    place = 1 + (op.name in ("norm", "vector_norm", "quantile"))
    dimensions = None if op.name in ("bincount", "histc") else op.constant(place, "dim", "axis")
    result = each_by_itself(op)
    if _covers_samples(value, None if isinstance(dimensions, bool) else dimensions):
        return op.spoil(Value(flaw=result.flaw), STATISTIC)
    counts = [operand for operand in op.operands if operand.growth and not operand.has_samples]
    return counts[0].but() if counts and not result.has_samples else _without(result, dimensions)


def _ranked(op: Op, value: Value) -> Value:
    """Sorting alone only reorders the samples."""
    dimension, result = op.constant(1 + (op.name == "topk"), "dim", default=-1), each_by_itself(op)
    takes_a_share = op.name == "topk" and any(operand.is_count for operand in op.operands[1:])
    if not (takes_a_share or _covers_samples(value, dimension) or (value.form is Form.FLAT and dimension == -1)):
        return result
    result = op.spoil(result, COUPLED) if op.name == "topk" else result.but(form=Form.RANKING)
    return result if op.name == "argsort" else result.but(items=(result, result))


def _shape(op: Op, value: Value) -> Value:
    if not value.has_samples:
        return UNKNOWN if value.growth is None else SHARED
    shape = Value(form=Form.SHAPE, axis=value.axis, is_picked=value.is_picked, counted=op.hazard(SIZED))
    if op.name in ("numel", "nelement"):
        return size_along(shape.but(axis=0), 0)
    dimension = 0 if op.name == "len" else op.constant(1, "dim")
    return shape if dimension is None else size_along(shape, dimension)


def _sizes(op: Op) -> list[Value]:
    return [size for given in op.args for size in (given.items or [given]) if not size.has_samples]


def _made(op: Op) -> Value:
    counts = [size.is_count for size in _sizes(op)]
    if True not in counts:
        return SHARED
    listed = next((given.items for given in op.args if given.items), None) or _sizes(op)
    return Value(has_samples=True, axis=0 if listed[0].is_count else None)


def _reshaped(op: Op, value: Value) -> Value:
    sizes = _sizes(op)
    if not value.has_samples or (op.name == "flatten" and op.constant(1, "start_dim", default=0) != 0):
        return value.but(form=None)
    if len(op.args) == 1 or [size.constant for size in sizes] == [-1]:
        return value.but(axis=0, form=value.form if value.form is Form.MASK else Form.FLAT)
    if sizes and sizes[0].is_count:
        return value.but(axis=0, form=None, is_picked=value.is_picked and sizes[0].has_mean)
    is_first = value.axis == 0 and bool(sizes) and sizes[0].constant == (0 if op.name == "flatten" else -1)
    return value.but(axis=0 if is_first and not any(size.is_count for size in sizes) else None, form=None)


def _unsqueezed(value: Value, dimension: Any) -> Value:
    if value.axis != 0 or not isinstance(dimension, int):
        return value.but(axis=None, form=None)
    return value.but(axis=int(dimension == 0), form={0: Form.ROW, 1: Form.COLUMN}.get(dimension))


def _transposed(op: Op, value: Value) -> Value:
    dimensions = {op.constant(1, default=0), op.constant(2, default=1)}
    if dimensions == {0, 1} and (value.axis is not None or op.name != "transpose"):
        return value.but(axis=None if value.axis is None else 1 - value.axis, form=Form.TRANSPOSED)
    return value.but(axis=0 if value.axis == 0 and not dimensions & {0, VARIES} else None, form=None)


def _joined(op: Op, value: Value) -> Value:
    parts = [part for part in map(flattened, op.args[0].items or ()) if part.has_samples] if op.args else []
    dimension = op.constant(1, "dim", "axis", default=0)
    value = value.but(form=value.form if value.form is Form.NUMBERING else None, is_carried=False)
    if op.name == "stack":
        return value.but(axis=0 if value.axis == 0 and dimension not in (0, VARIES) else None)
    is_queue = dimension == value.axis and len({part.is_carried for part in parts}) == 2
    return op.spoil(value, KEPT) if is_queue else value


def _einsum(op: Op, _: Value) -> Value:
    result, equation = each_by_itself(op), op.constant(0)
    if not isinstance(equation, str) or "." in equation:
        return result.but(axis=None)
    inputs, _arrow, output = equation.replace(" ", "").partition("->")
    operands = op.args[1].items if len(op.args) == 2 and op.args[1].items else op.args[1:]
    letters = {term[:1] for term, value in zip(inputs.split(","), operands, strict=False) if value.axis == 0}
    return op.spoil(result, COUPLED) if len(letters) > 1 else result.but(axis=0 if letters == {output[:1]} else None)


def _of_all_samples(op: Op, size: Value) -> Value:
    if not size.is_count:
        return SHARED
    result = Value(has_samples=True, axis=0, form=Form.NUMBERING)
    return result if op.name == "arange" else op.spoil(result.but(form=None), COUPLED)


_RULES: dict[str, Callable[[Op, Value], Value]] = {
    **dict.fromkeys(("mean", "sum", "nansum"), _mean_or_sum),
    **dict.fromkeys(("sort", "argsort", "topk"), _ranked),
    **dict.fromkeys(("size", "len", "numel", "nelement"), _shape),
    **dict.fromkeys(("view", "reshape", "flatten"), _reshaped),
    **dict.fromkeys(("t", "transpose"), _transposed),
    **dict.fromkeys(("cat", "concat", "stack"), _joined),
    **dict.fromkeys(("arange", "eye", "randperm", "permutation"), _of_all_samples),
    **dict.fromkeys(("int", "round"), lambda op, value: value.but() if value.growth else each_by_itself(op)),
    **dict.fromkeys(("chunk", "split"), lambda op, value: many(value.but(form=None))),
    "einsum": _einsum,
    "unsqueeze": lambda op, value: _unsqueezed(value, op.constant(1, "dim")),
    "squeeze": lambda op, value: _without(value, ()),
    "masked_select": lambda op, value: each_by_itself(op).but(is_picked=True, axis=0),
    "copy": lambda op, value: either(op.operands[-1:]).but(),
}
