"""Finds, in a function's source, the loops that do the same arithmetic on each weight and nothing else."""

import ast
import functools
import linecache
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

_PLACEHOLDER = "<autohalf: the rows of a loop>"
_WITH_A_NUMBER, _WITH_A_WEIGHT = ("mul_",), ("add_", "sub_", "copy_")


class Helpers(NamedTuple):
    rows: Callable[..., Any]  # given the loop's iterable, `_Body.attached`, and the numbers that its body reads
    listed: Callable[[Any], Any]  # given the result of a call of `parameters`


@functools.lru_cache(maxsize=256)
def with_loops_handed_to(helpers: Helpers, code: types.CodeType, filename: str) -> types.CodeType | None:
    """None if it has no such loop, or if its file no longer compiles to this code."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the script has had them already
            tree = ast.parse("".join(linecache.getlines(filename)))
            if _compiled(tree, code) != code or not _mark_loops(tree, code):
                return None
            marked: Any = _compiled(ast.fix_missing_locations(tree), code)
    except (SyntaxError, ValueError):
        return None
    constants = (helpers if type(item) is str and item == _PLACEHOLDER else item for item in marked.co_consts)
    return marked.replace(co_consts=tuple(constants))


def _compiled(tree: ast.Module, like: types.CodeType) -> types.CodeType | None:
    pending = [compile(tree, like.co_filename, "exec", dont_inherit=True)]
    for code in pending:
        if (code.co_name, code.co_firstlineno) == (like.co_name, like.co_firstlineno):
            return code
        pending += [item for item in code.co_consts if isinstance(item, types.CodeType)]
    return None


def _mark_loops(tree: ast.Module, code: types.CodeType) -> bool:
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == code.co_name)
    function = next((f for f in functions if _first_line(f) == code.co_firstlineno), None)
    if function is None or {"locals", "vars", "eval", "exec"} & set(code.co_names):
        return False
    loops = [(loop, _Body(loop)) for loop in _loops_in(function.body)]
    loops = [(loop, body) for loop, body in loops if body.is_arithmetic and body.variables <= set(code.co_varnames)]
    inside = {node for loop, _ in loops for part in (loop.target, *loop.body) for node in ast.walk(part)}
    variables = {name for _, body in loops for name in body.variables}
    names = (node for node in ast.walk(function) if isinstance(node, ast.Name) and node not in inside)
    if any(name.id in variables for name in names) or any(_shared(body, variables) for _, body in loops):
        return False  # it would see the last weight
    for loop, body in loops:
        if isinstance(loop.iter, ast.Call) and ast.unparse(loop.iter.func) == "zip":
            loop.iter.args = [_helper("listed", part) if _lists_weights(part) else part for part in loop.iter.args]
        loop.iter = _helper("rows", loop.iter, ast.Constant(body.attached), *body.numbers)
    return bool(loops)


def _first_line(function: ast.FunctionDef) -> int:
    return min([function.lineno, *(decorator.lineno for decorator in function.decorator_list)])


def _shared(body: "_Body", variables: set[str]) -> bool:
    return any(node.id in variables for read in body.numbers for node in ast.walk(read) if isinstance(node, ast.Name))


def _loops_in(block: list[ast.stmt]) -> Iterator[ast.For]:
    for statement in block:
        if isinstance(statement, ast.For):
            yield statement
        elif isinstance(statement, ast.With | ast.If):
            yield from _loops_in([*statement.body, *getattr(statement, "orelse", ())])


def _lists_weights(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "parameters"


def _helper(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Constant(_PLACEHOLDER), name, ast.Load()), list(arguments), [])


class _Body:
    def __init__(self, loop: ast.For) -> None:
        targets = loop.target.elts if isinstance(loop.target, ast.Tuple) else []
        self.variables = {target.id for target in targets if isinstance(target, ast.Name)}
        self.numbers: list[ast.expr] = []  # each a tuple of a variable and the attributes that lead on from it
        self.is_arithmetic = 0 < len(targets) == len(self.variables) and all(
            isinstance(line, ast.Expr) and self._is_weight(line.value) for line in loop.body
        )
        nodes = [node for line in loop.body for node in ast.walk(line)]
        detached = {node.value for node in nodes if isinstance(node, ast.Attribute) and node.attr in ("data", "detach")}
        used = {node.id for node in nodes if isinstance(node, ast.Name) and node not in detached}
        self.attached: Any = tuple(ast.unparse(target) in used for target in targets)  # whether autograd may see each

    def _is_weight(self, node: ast.expr) -> bool:
        match node:
            case ast.Name(name):
                return name in self.variables
            case ast.Attribute(owner, "data") | ast.Call(ast.Attribute(owner, "detach"), [], []):
                return self._is_weight(owner)
            case ast.Call(ast.Attribute(owner, method), [other], []) if method in _WITH_A_NUMBER:
                return self._is_weight(owner) and self._is_number(other)
            case ast.Call(ast.Attribute(owner, method), [other], []) if method in _WITH_A_WEIGHT:
                return self._is_weight(owner) and self._is_weight(other)
            case (
                ast.Call(ast.Attribute(owner, "add_" | "sub_"), [other], [ast.keyword("alpha", number)])
                | ast.Call(ast.Attribute(owner, "lerp_"), [other, number], [])
                | ast.Call(ast.Attribute(owner, "lerp_"), [other], [ast.keyword("weight", number)])
            ):
                return self._is_weight(owner) and self._is_weight(other) and self._is_number(number)
            case ast.BinOp(left, ast.Add() | ast.Sub(), right):
                return self._is_weight(left) and self._is_weight(right)
            case ast.BinOp(left, ast.Mult(), right):
                return (
                    self._is_number(right)
                    if self._is_weight(left)
                    else self._is_weight(right) and self._is_number(left)
                )
        return False

    def _is_number(self, node: ast.expr, attributes: tuple[str, ...] = ()) -> bool:
        match node:
            case ast.Name(name) if name not in self.variables:
                self.numbers.append(ast.Tuple([ast.Name(name, ast.Load()), *map(ast.Constant, attributes)], ast.Load()))
                return True
            case ast.Attribute(owner, name):
                return self._is_number(owner, (name, *attributes))
            case ast.Constant(int() | float()) if not attributes:
                return True
            case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.Div(), right) if not attributes:
                return self._is_number(left) and self._is_number(right)
        return False
