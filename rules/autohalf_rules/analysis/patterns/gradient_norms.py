"""Functions that do nothing but add up the norms of some weights' gradients. The runtime checks the number."""

import ast

from .. import trees
from ..source import last_name

_COMPUTING_CALLS = frozenset(
    {"norm", "vector_norm", "stack", "detach", "to", "item", "sqrt", "pow", "square", "sum", "abs", "max", "tensor"}
    | {"float", "isinstance", "len", "list", "parameters"}
)
_ATTRIBUTES = ("grad", "data", "device", "dtype", "linalg", "Tensor", "inf", "float32")
_STATEMENTS = (ast.Assign, ast.AugAssign, ast.For, ast.If, ast.Return, ast.Continue)
_OUTER_NAMES = frozenset({"torch", "math", "inf", *_COMPUTING_CALLS})


def is_gradient_norm(function: ast.FunctionDef) -> bool:
    parameters = [argument.arg for argument in function.args.args]
    body = function.body[1:] if ast.get_docstring(function) else function.body
    nodes = [node for statement in body for node in trees.walk(statement)]
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    if "grad" not in attributes or attributes.isdisjoint(("norm", "vector_norm")) or parameters[:1] in ([], ["self"]):
        return False
    own = {*parameters, *(node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))}
    return all(_only_computes(node, own, parameters) for node in nodes)


def _only_computes(node: ast.AST, own: set[str], parameters: list[str]) -> bool:
    match node:
        case ast.Name(name):
            return name in own or name in _OUTER_NAMES
        case ast.Call(ast.Name("max"), given):  # of the largest entries, for the infinity norm, and no lower bound
            return len(given) == 1 and isinstance(given[0], ast.GeneratorExp)
        case ast.Call(callee):
            return last_name(callee) in _COMPUTING_CALLS
        case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()) | ast.Slice():
            return False
        case ast.Attribute(_, name):  # any other could pick out a part of the model
            return name in _COMPUTING_CALLS or name in _ATTRIBUTES
        # Any other arithmetic could leave the norm as it is at first, as an epsilon or a factor of one does.
        case ast.AugAssign(_, operator, term) | ast.BinOp(_, ast.Add() as operator, term):
            return isinstance(operator, ast.Add) and isinstance(term, ast.BinOp | ast.Call)
        case ast.BinOp(left, operator):
            return isinstance(operator, ast.Pow) or (isinstance(operator, ast.Div) and getattr(left, "value", 0) == 1)
        case ast.If(test) | ast.IfExp(test):
            return _ignores_values(test, parameters)
        case ast.comprehension(_, _, tests):
            return all(_ignores_values(test, parameters) for test in tests)
    return isinstance(node, _STATEMENTS) or not isinstance(node, ast.stmt | ast.Yield | ast.YieldFrom)


def _ignores_values(test: ast.expr, parameters: list[str]) -> bool:
    """It asks whether there is a gradient, or about the arguments."""
    match test:
        case ast.Compare(ast.Attribute(_, "grad"), [ast.Is() | ast.IsNot()], [ast.Constant(None)]):
            return True
        case ast.Compare(ast.Name(name) | ast.Call(ast.Name("len"), [ast.Name(name)]), [ast.Eq()], [other]):
            return name in parameters and (isinstance(other, ast.Constant) or "inf" in ast.unparse(other))
        case ast.Call(ast.Name("isinstance")):
            return True
    return False
