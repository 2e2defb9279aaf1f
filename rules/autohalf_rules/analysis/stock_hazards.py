"""What goes wrong under PyTorch's own autocast, which has none of the runtime's guards."""

import ast
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from . import trees
from .hazards import Hazard
from .source import Function, Source, last_name

if TYPE_CHECKING:
    from . import Analysis

_NO_16_BIT_KERNEL = re.compile(
    r"torch\.(fft\.|linalg\.(?!(vector_)?norm)|sparse\.|i?stft|spmm|inverse|svd|cholesky|complex|polar|view_as_complex"
    r"|quantile|cdist|logdet|det$|pinverse)"
)
_EQUAL_DTYPES = (
    "index_add", "index_add_", "index_copy_", "index_put_", "scatter", "scatter_", "scatter_add", "scatter_add_",
    "scatter_reduce", "scatter_reduce_", "masked_scatter", "masked_scatter_", "lerp", "lerp_",
)  # fmt: skip
_PRODUCTS = ("matmul", "mm", "bmm", "einsum", "linear")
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
    found = ((call, what) for name, what in _ANYWHERE.items() for call in analysis.project.calls_by_name.get(name, []))
    return next((Hazard(*call, what) for call, what in found), None)


def _hazards(analysis: "Analysis", source: Source, root: ast.AST) -> Iterator[Hazard]:
    project, nodes = analysis.project, trees.walk(root)
    called = {last_name(node.func) for node in nodes if isinstance(node, ast.Call)}
    has_product = bool(called & set(_PRODUCTS)) or any(isinstance(getattr(n, "op", None), ast.MatMult) for n in nodes)
    for node in nodes:
        what = None
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store) and _is_masked_write(source, node):
            what = "a write through an index needs equal dtypes"
        if not isinstance(node, ast.Call | ast.Subscript):
            continue
        name, text = last_name(getattr(node, "func", node)), ast.unparse(node)
        full = project.full_names(source, node.func) if isinstance(node, ast.Call) else []
        if isinstance(node, ast.Subscript):
            pass
        elif name == "numpy" and ".float()" not in text and not re.search(r"arg(max|min)|long\(\)", text):
            what = "NumPy cannot take bf16 tensors"
        elif any(_NO_16_BIT_KERNEL.match(found) for found in full):
            what = f"{name} has no 16-bit kernel"
        elif name in _EQUAL_DTYPES and not isinstance(
            getattr(node, "args", [node])[-1:] and node.args[-1], ast.Constant
        ):
            what = f"{name} needs equal dtypes"
        elif name == "apply" and _is_function_class(analysis, source, node.func):
            what = "a hand-written autograd Function would get 16-bit inputs"
        elif name in ("backward", "grad") and isinstance(root, Function):
            what = "a backward pass would run under autocast"
        elif name in ("sin", "cos") and (has_product or re.search(r"type_as|\.dtype", ast.unparse(root))):
            what = "angles lose their meaning in 16 bits"
        elif name in ("arange", "linspace") and ".dtype" in text:
            what = "positions would be counted in 16 bits"
        elif any(found.startswith("torch.distributions.") for found in full):
            what = "a distribution would be computed in 16 bits"
        if what:
            yield Hazard(source, node, what)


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


def _is_function_class(analysis: "Analysis", source: Source, callee: ast.expr) -> bool:
    owners = analysis.project.definitions(source, callee.value) if isinstance(callee, ast.Attribute) else []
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
