"""Evaluates a `forward` symbolically, to tell whether its arithmetic is exactly LayerNorm or RMSNorm."""

import ast
from typing import Any, NamedTuple

from ..project import Project
from ..source import Source

Term = tuple  # (operation, *operands), in a canonical form so that equal arithmetic compares equal
X: Term = ("x",)
DTYPE: Term = ("dtype",)


class Norm(NamedTuple):
    centre: bool
    eps: str | float  # a string is the name of an attribute
    weight: str | None
    bias: str | None


class _Unknown(Exception):
    pass


def recognise(project: Project, source: Source, cls: ast.ClassDef, forward: ast.FunctionDef) -> Norm | None:
    try:
        result = _Evaluator(project, source, cls).run(forward, X, depth=0)
    except _Unknown:
        return None
    bias, result = _split_attribute(result, "add")
    weight, result = _split_attribute(result, "mul")
    centred = _sub(X, ("mean", X))
    variances = ("mean", _mul(centred, centred)), _sub(("mean", _mul(X, X)), _mul(("mean", X), ("mean", X)))
    forms = [(True, centred, variance) for variance in variances] + [(False, X, ("mean", _mul(X, X)))]
    for eps in _leaves(result):
        for centre, numerator, variance in forms:
            if result == _mul(numerator, ("inv", ("sqrt", _add(variance, eps)))) and (centre or bias is None):
                return Norm(centre, eps[1], weight, bias)
    return None


def _split_attribute(term: Term, operation: str) -> tuple[str | None, Term]:
    attributes = [part for part in term[1:] if part[0] == "attribute"] if term[0] == operation else []
    if len(attributes) != 1:
        return None, term
    rest = [part for part in term[1:] if part != attributes[0]]
    return attributes[0][1], rest[0] if len(rest) == 1 else (operation, *rest)


def _leaves(term: Term) -> set[Term]:
    if term[0] in ("attribute", "number"):
        return {term}
    return {leaf for part in term[1:] for leaf in _leaves(part)}


def _flat(operation: str, terms: tuple[Term, ...]) -> Term:
    parts = [part for term in terms for part in (term[1:] if term[0] == operation else [term])]
    parts = [part for part in parts if operation != "mul" or part != ("number", 1.0)] or [("number", 1.0)]
    if len(repr(parts)) > 2000:
        raise _Unknown  # repeated squaring would grow without bound
    return parts[0] if len(parts) == 1 else (operation, *sorted(parts, key=repr))


def _add(*terms: Term) -> Term:
    return _flat("add", terms)


def _mul(*terms: Term) -> Term:
    return _flat("mul", terms)


def _sub(left: Term, right: Term) -> Term:
    return _add(left, ("neg", right))


def _div(left: Term, right: Term) -> Term:
    return _mul(left, ("inv", right))


def _pow(base: Term, exponent: Term) -> Term:
    powers = {2.0: _mul(base, base), 0.5: ("sqrt", base), -0.5: ("inv", ("sqrt", base))}
    if exponent[0] != "number" or exponent[1] not in powers:
        raise _Unknown
    return powers[exponent[1]]


_BINARY = {"add": _add, "sub": _sub, "mul": _mul, "div": _div, "pow": _pow}
_OPERATORS = {ast.Add: _add, ast.Sub: _sub, ast.Mult: _mul, ast.Div: _div, ast.Pow: _pow}
_POWERS = {"square": 2.0, "sqrt": 0.5, "rsqrt": -0.5}


class _Evaluator:
    def __init__(self, project: Project, source: Source, cls: ast.ClassDef) -> None:
        self.project, self.source = project, source
        self.methods = {node.name: node for node in cls.body if isinstance(node, ast.FunctionDef)}

    def run(self, function: ast.FunctionDef, argument: Term, depth: int) -> Term:
        signature = function.args
        if len(signature.args) != 2 or signature.vararg or signature.kwarg or signature.kwonlyargs or depth > 2:
            raise _Unknown
        names: dict[str, Any] = {signature.args[0].arg: ("self", depth), signature.args[1].arg: argument}
        for statement in function.body:
            match statement:
                case ast.Expr(ast.Constant()):
                    pass
                case ast.Assign([ast.Name(name)], value):
                    names[name] = self.term(value, names)
                case ast.Assign([ast.Tuple([ast.Name(first), ast.Name(second)])], ast.Call() as call) if (
                    self.project.is_call_to(self.source, call, "torch.var_mean") and call.args
                ):
                    x = self.term(call.args[0], names)
                    names[first], names[second] = _statistic("var", x, call.args[1:], call.keywords), ("mean", x)
                case ast.Return(ast.expr() as value):
                    return self.term(value, names)
                case _:
                    raise _Unknown
        raise _Unknown

    def term(self, node: ast.expr, names: dict[str, Any]) -> Term:
        match node:
            case ast.Name(name) if name in names:
                return names[name]
            case ast.Constant(int() | float() as value):
                return "number", float(value)
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as value)):
                return "number", -float(value)
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                return _OPERATORS[type(operator)](self.term(left, names), self.term(right, names))  # type: ignore[operator]
            case ast.Attribute(_, "dtype"):
                return DTYPE
            case ast.Attribute() if {"torch.float32", "torch.float"} & set(self.project.full_names(self.source, node)):
                return DTYPE
            case ast.Attribute(ast.Name(owner), name) if names.get(owner, X)[0] == "self":
                return "attribute", name
            case ast.Call():
                return self.call(node, names)
        raise _Unknown

    def call(self, call: ast.Call, names: dict[str, Any]) -> Term:
        library = [name for name in self.project.full_names(self.source, call.func) if name.startswith("torch.")]
        if library and call.args:
            name, operand, rest = library[0].removeprefix("torch."), self.term(call.args[0], names), call.args[1:]
        elif isinstance(call.func, ast.Attribute):
            name, operand, rest = call.func.attr, self.term(call.func.value, names), call.args
        else:
            raise _Unknown
        if operand[0] == "self":
            if name not in self.methods or len(rest) != 1 or self.methods[name].decorator_list:
                raise _Unknown
            return self.run(self.methods[name], self.term(rest[0], names), operand[1] + 1)
        if name in ("mean", "var"):
            return _statistic(name, operand, rest, call.keywords)
        given = [self.term(value, names) for value in (*rest, *(keyword.value for keyword in call.keywords))]
        if name in _BINARY and len(rest) == len(given) == 1:
            return _BINARY[name](operand, given[0])  # type: ignore[operator]
        if name in _POWERS and not given:
            return _pow(operand, ("number", _POWERS[name]))
        if (name in ("float", "contiguous") and not given) or name == "type_as" or (name == "to" and given == [DTYPE]):
            return operand
        raise _Unknown


def _statistic(name: str, x: Term, positional: list[ast.expr], keywords: list[ast.keyword]) -> Term:
    order = ("dim", "keepdim") if name == "mean" else ("dim", "unbiased", "keepdim")
    given: dict[str | None, str] = {key: ast.unparse(value) for key, value in zip(order, positional, strict=False)}
    given |= {keyword.arg: ast.unparse(keyword.value) for keyword in keywords}
    last_dimension = given.pop("dim", given.pop("axis", None)) in ("-1", "[-1]", "(-1,)")
    if not last_dimension or given.pop("keepdim", given.pop("keepdims", None)) != "True":
        raise _Unknown
    if name == "mean" and not given:
        return "mean", x
    if name == "var" and given in ({"unbiased": "False"}, {"correction": "0"}):
        centred = _sub(x, ("mean", x))
        return "mean", _mul(centred, centred)
    raise _Unknown
