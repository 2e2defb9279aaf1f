"""What goes wrong under PyTorch's own autocast, which has none of the runtime's guards."""

import ast
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .. import trees
from ..source import Function, Source, last_name
from .hazards import Hazard

if TYPE_CHECKING:
    from .. import Analysis

_NO_16_BIT_KERNEL = re.compile(
    r"torch\.(fft\.|linalg\.(?!(vector_)?norm)|sparse\.|i?stft|spmm|inverse|svd|cholesky|complex|polar|view_as_complex"
    r"|quantile|cdist|logdet|det$|pinverse)"
)
_EQUAL_DTYPES = (
    "index_add", "index_add_", "index_copy_", "index_put_", "scatter", "scatter_", "scatter_add", "scatter_add_",
    "scatter_reduce", "scatter_reduce_", "masked_scatter", "masked_scatter_", "lerp", "lerp_",
)  # fmt: skip
_NARROWING = re.compile(r" @ |matmul|\bb?mm\(|einsum|[lL]inear|type_as|\.dtype")
_TABLES = ("read_csv", "read_excel", "read_parquet", "loadtxt", "genfromtxt")
_SCALING = re.compile(r"(Standard|MinMax|Robust)Scaler|\.std\(|normali[sz]e|[tT]okenizer|Image")
MOST_TRACED = 2000
_ANYWHERE = {
    "BCELoss": "stock autocast breaks binary cross-entropy on probabilities",
    "binary_cross_entropy": "stock autocast breaks binary cross-entropy on probabilities",
    "register_forward_hook": "a hook would get 16-bit tensors",
}
_FP16_RANGE = (6e-8, 65504)


def code_under_autocast(analysis: "Analysis", calls: list[tuple[Source, ast.Call]]) -> list[tuple[Source, ast.AST]]:
    """The models' methods, the statements of these calls, and the functions that any of them reach."""
    project, models = analysis.project, analysis.models
    inside = [
        (source, call)
        for source, call in project.calls
        if models.in_module_class(source, call)
        and (not analysis.backward_sites or models.is_inside_model(source, call))
        if getattr(source.scope_of(call), "name", "__init__") not in ("__init__", "configure_optimizers")
    ]
    functions = models.reached_from(inside + calls) | {source.scope_of(call) for source, call in inside}
    found: list[tuple[Source, ast.AST]] = [(source, source.statement_of(call)) for source, call in calls]
    return found + [(s, node) for s in project.sources.values() for node in s.all(ast.FunctionDef) if node in functions]


def stock_hazard(analysis: "Analysis", code: list[tuple[Source, ast.AST]]) -> Hazard | None:
    return next((hazard for source, root in code for hazard in _hazards(analysis, source, root)), _anywhere(analysis))


def _anywhere(analysis: "Analysis") -> Hazard | None:
    for source in analysis.project.sources.values():
        for node in (*source.all(ast.Attribute), *source.all(ast.Name), *source.all(ast.Constant)):
            if (last_name(node) or getattr(node, "value", None)) in ("LSTM", "GRU"):  # it may be chosen by name
                return Hazard(source, node, "stock autocast may run a recurrent layer in fp16 unscaled, or fail on it")
    found = ((call, what) for name, what in _ANYWHERE.items() for call in analysis.project.calls_by_name.get(name, []))
    return next((Hazard(*call, what) for call, what in found), None)


def _hazards(analysis: "Analysis", source: Source, root: ast.AST) -> Iterator[Hazard]:
    for node in trees.walk(root):
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store) and _is_masked_write(source, node):
            yield Hazard(source, node, "a write through an index needs equal dtypes")
        elif isinstance(node, ast.Call) and (what := _call_hazard(analysis, source, root, node)):
            yield Hazard(source, node, what)


def _call_hazard(analysis: "Analysis", source: Source, root: ast.AST, call: ast.Call) -> str | None:
    name, text = last_name(call.func) or "", ast.unparse(call)
    full = analysis.project.full_names(source, call.func)
    if name == "numpy" and not re.search(r"arg(max|min)|\.(long|float)\(\)", text):
        return "NumPy cannot take bf16 tensors"
    if any(map(_NO_16_BIT_KERNEL.match, full)):
        return f"{name} has no 16-bit kernel"
    if name in _EQUAL_DTYPES and not (name.startswith("scatter") and re.search(r", [\d.]+\)$", text)):
        return f"{name} needs equal dtypes"
    if _is_custom_function(analysis, source, call.func):
        return "a hand-written autograd Function would get 16-bit inputs"
    if name in ("backward", "grad") and isinstance(root, Function):
        return "a backward pass would run under autocast"
    if name in ("sin", "cos") and _NARROWING.search(ast.unparse(root)):
        return "angles lose their meaning in 16 bits"
    if name in ("arange", "linspace") and ".dtype" in text:
        return "positions would be counted in 16 bits"
    if name == "finfo" and ".dtype" not in text and "16" not in text:
        return "fp32's limits are infinite or zero in 16 bits"
    return "a distribution would be computed in 16 bits" if any("distributions." in n for n in full) else None


def unscaled_input(analysis: "Analysis", calls: list[tuple[Source, ast.Call]]) -> Hazard | None:
    """Years, prices and pressures differ in digits that 16 bits drop. Only the runtime sees real values."""
    project = analysis.project
    seen: set[ast.AST] = set()
    is_scaled = any(_SCALING.search(source.text) for source in project.sources.values())
    pending: list[tuple[Source, ast.AST]] = [(source, given) for source, call in calls for given in call.args]
    while pending and len(seen) < MOST_TRACED:
        source, node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        match node:
            case ast.BinOp(ast.Constant(int() | float() as size), ast.Add(), ast.BinOp() | ast.Call()) if size > 256:
                return Hazard(source, node, "the model's input has a large offset")
            case ast.Call(function) if last_name(function) in _TABLES and not is_scaled:
                return Hazard(source, node, "the model's input comes from a table, and nothing is seen to scale it")
            case ast.Name() | ast.Attribute():
                pending += [(b.source, b.value) for b in project.definitions(source, node) if b.value is not None]
        pending += [(source, child) for child in trees.children(node)]
    return None


def _is_masked_write(source: Source, target: ast.Subscript) -> bool:
    parts = target.slice.elts if isinstance(target.slice, ast.Tuple) else [target.slice]
    statement = source.statement_of(target)
    counters = {
        n.id
        for loop in source.enclosing(target)
        if isinstance(loop, ast.For)
        for n in trees.walk(loop.target)
        if isinstance(n, ast.Name)
    }
    is_plain = all(
        isinstance(p, ast.Slice | ast.Constant | ast.UnaryOp | ast.BinOp) or last_name(p) in counters for p in parts
    )
    return not is_plain and not isinstance(getattr(statement, "value", None), ast.Constant | ast.UnaryOp)


def _is_custom_function(analysis: "Analysis", source: Source, callee: ast.expr) -> bool:
    """`Class.apply`, also under another name."""
    project = analysis.project
    named = [(source, callee), *((b.source, b.value) for b in project.definitions(source, callee))]
    owners = [
        o
        for s, n in named
        if isinstance(n, ast.Attribute) and n.attr == "apply"
        for o in project.definitions(s, n.value)
    ]
    return any(last_name(base) == "Function" for owner in owners for base in getattr(owner.node, "bases", []))


def fp16_hazard(analysis: "Analysis") -> Hazard | None:
    """A number in a model that fp16 turns into zero or infinity. A norm's epsilon is used in fp32."""
    for source in analysis.project.sources.values():
        for node in source.all(ast.Constant):
            size = abs(node.value) if isinstance(node.value, int | float) else 0
            is_in_pass = getattr(source.scope_of(node), "name", "__init__") not in ("__init__", "configure_optimizers")
            if not size or _FP16_RANGE[0] <= size <= _FP16_RANGE[1] or not is_in_pass:
                continue
            if analysis.models.in_module_class(source, node) or "mask" in source.lines[node.lineno - 1]:
                return Hazard(source, node, f"{size:g} is outside fp16's range")
    return None
