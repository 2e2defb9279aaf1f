"""Whether a mask's values follow from its shape, as a triangle's do and a padding mask's do not."""

import ast

from ..project import Project
from ..source import Source, last_name
from ..trees import walk

_MAKERS = ("ones", "zeros", "ones_like", "zeros_like", "new_ones", "new_zeros", "empty")
# Their arguments say how to arrange or store the values.
_ARRANGING = (
    "view", "reshape", "unsqueeze", "squeeze", "expand", "expand_as", "repeat", "t", "transpose", "contiguous", "clone",
    "bool", "byte", "int", "long", "float", "to", "type", "type_as", "cuda", "from_numpy", "astype",
)  # fmt: skip
# Their arguments go into the values.
_COMPUTING = (
    "tril",
    "triu",
    "tril_",
    "triu_",
    "logical_not",
    "eq",
    "ne",
    "masked_fill",
    "masked_fill_",
    "where",
    "log",
)
MAX_DEPTH = 24


def is_fixed(project: Project, source: Source, node: ast.expr, depth: int = 0) -> bool:
    def fixed(*parts: ast.expr) -> bool:
        return all(is_fixed(project, source, part, depth + 1) for part in parts)

    if depth > MAX_DEPTH:
        return False
    match node:
        case ast.Constant() | ast.Call(ast.Name("float"), [ast.Constant()]) | ast.Attribute(_, "inf"):
            return True
        case ast.UnaryOp(_, operand):
            return fixed(operand)
        case ast.BinOp(left, _, right) | ast.Compare(left, _, [right]):
            return fixed(left, right)
        case ast.Subscript(value, index):
            return fixed(value) and all(map(_starts_at_zero, getattr(index, "elts", [index])))
        case ast.Name() | ast.Attribute():
            values = _values_of(project, source, node)
            return bool(values) and all(v is not None and is_fixed(project, s, v, depth + 1) for s, v in values)
        case ast.Call():
            return _call_is_fixed(project, source, node, depth)
    return False


def _starts_at_zero(index: ast.expr) -> bool:
    return isinstance(index, ast.Constant) or (isinstance(index, ast.Slice) and not index.lower and not index.step)


def _call_is_fixed(project: Project, source: Source, call: ast.Call, depth: int) -> bool:
    name, in_library = last_name(call.func), bool(project.full_names(source, call.func))
    operands = [*([call.func.value] if isinstance(call.func, ast.Attribute) and not in_library else []), *call.args]
    functions = [b for b in project.definitions(source, call.func) if b.kind == "function"]
    if functions or (not in_library and (functions := project.methods_named(source, name or ""))):
        results = [(f.source, n.value) for f in functions for n in walk(f.node) if isinstance(n, ast.Return)]
        return bool(results) and all(value and is_fixed(project, s, value, depth + 1) for s, value in results)
    if name in (*_MAKERS, "generate_square_subsequent_mask") or (name == "arange" and len(call.args) == 1):
        return True
    if name in ("full", "full_like", "new_full"):
        inputs = call.args[1:2] or [given.value for given in call.keywords if given.arg == "fill_value"]
    elif name in _COMPUTING:
        inputs = [*operands, *(given.value for given in call.keywords)]
    else:
        inputs = operands[:1] if name in _ARRANGING else []
    return bool(inputs) and all(is_fixed(project, source, value, depth + 1) for value in inputs)


def _values_of(project: Project, source: Source, node: ast.expr) -> list[tuple[Source, ast.expr | None]]:
    """None stands for a value that cannot be known."""
    bindings = project.definitions(source, node)
    values: list[tuple[Source, ast.expr | None]] = []
    if isinstance(node, ast.Attribute) and not project.meanings(source, node):
        cls = next((a for a in source.ancestors(node) if isinstance(a, ast.ClassDef)), None)
        if cls is None or last_name(node.value) != "self":
            return []
        bindings = [
            b
            for b in bindings
            if last_name(getattr(b.node, "value", b.node)) != "self" or cls in b.source.ancestors(b.node)
        ]
        for owner, call in project.calls_by_name.get("register_buffer", []):
            if cls in owner.ancestors(call) and call.args and getattr(call.args[0], "value", None) == node.attr:
                values.append((owner, call.args[1] if len(call.args) > 1 else None))
    return values + [(binding.source, binding.value if binding.kind == "value" else None) for binding in bindings]
