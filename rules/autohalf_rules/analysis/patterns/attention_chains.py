"""Follows a product through scaling, masks, softmax and dropout to its product with the values."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..callers import is_returned_for_nothing, values_given_for
from ..origins import origins
from ..project import Project
from ..readers import LOOPS, assigned_variable, readers
from ..source import Source, last_name

_PRODUCTS = ("matmul", "bmm", "einsum")
_METADATA = ("shape", "size", "dim", "dtype", "device", "new_tensor", "new_ones", "new_zeros", "new_full")
_METHODS = (
    "add", "sub", "mul", "div", "add_", "mul_", "div_", "masked_fill", "masked_fill_", "float", "to", "type", "type_as",
    "contiguous",
)  # fmt: skip
_FUNCTIONS = ("add", "sub", "mul", "div", "masked_fill", "where", "dropout")
_LAYERS = {"torch.nn.Softmax": "softmax", "torch.nn.Dropout": "dropout", "torch.nn.Identity": "dropout"}
_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.Div)
_REPEATING = (*LOOPS, ast.Lambda, ast.ListComp, ast.GeneratorExp, ast.DictComp, ast.SetComp)


@dataclass
class Chain:
    product: ast.expr
    first_operand: ast.expr
    masks: list[ast.expr] = field(default_factory=list)
    endings: set[ast.expr] = field(default_factory=set)  # the products with the values
    obstacles: list[tuple[int, str]] = field(default_factory=list)


def attention_chains(project: Project, source: Source) -> Iterator[Chain]:
    if "softmax" not in source.text.lower():
        return
    for node in (*source.all(ast.BinOp), *source.all(ast.Call)):
        if operand := _first_operand(project, source, node):  # type: ignore[arg-type]
            chain = Chain(node, operand)  # type: ignore[arg-type]
            _Follower(project, source, chain).follow(chain.product, normalised=False)
            if len(chain.endings) > 1:
                chain.obstacles.append((chain.product.lineno, "its weights enter several products"))
            if chain.endings:
                yield chain


def _torch_name(project: Project, source: Source, call: ast.Call) -> str | None:
    return next((n.rpartition(".")[2] for n in project.full_names(source, call.func) if n.startswith("torch.")), None)


def _first_operand(project: Project, source: Source, node: ast.AST) -> ast.expr | None:
    """Of a product of two tensors."""
    if isinstance(node, ast.BinOp):
        return node.left if isinstance(node.op, ast.MatMult) else None
    if not isinstance(node, ast.Call) or node.keywords or any(isinstance(arg, ast.Starred) for arg in node.args):
        return None
    equation = getattr(node.args[0], "value", None) if node.args else None
    if isinstance(equation, str) and len({len(part) for part in re.split(",|->", equation.replace(" ", ""))}) > 1:
        return None  # it mixes heads or projects: attention's products keep their rank
    match _torch_name(project, source, node), node.func, node.args:
        case "einsum", _, [_, ast.List([first, _]) | ast.Tuple([first, _])]:
            return first
        case ("einsum", _, [_, first, _]) | ("matmul" | "bmm", _, [first, _]):
            return first
        case None, ast.Attribute(owner, "matmul" | "bmm"), [_] if not project.meanings(source, node.func):
            return owner
    return None


def layer_kind(project: Project, source: Source, call: ast.Call) -> str | None:
    if name := _torch_name(project, source, call):
        return name if name in (*_FUNCTIONS, "softmax") else None
    parameters = [b.node for b in project.definitions(source, call.func) if isinstance(b.node, ast.arg)]
    given = [value for parameter in parameters for value in values_given_for(project, source, parameter)]
    layers = [layer for value in given or [(source, call.func)] for layer in origins(project, *value)]
    kinds = {
        next((kind for name, kind in _LAYERS.items() if project.is_call_to(owner, layer, name)), None)
        for owner, layer in layers
        if not (isinstance(layer, ast.Constant) and layer.value is None)
    }
    return kinds.pop() if len(kinds) == 1 else None


class _Follower:
    def __init__(self, project: Project, source: Source, chain: Chain) -> None:
        self.project, self.source, self.chain = project, source, chain
        self.seen: set[tuple[ast.AST, bool]] = set()
        self.repeats = self._repeating(chain.product)

    def _repeating(self, node: ast.AST) -> list[ast.AST]:
        return [ancestor for ancestor in self.source.ancestors(node) if isinstance(ancestor, _REPEATING)]

    def block(self, node: ast.expr, normalised: bool, how: str = "used") -> None:
        what = "weights" if normalised else "scores"
        self.chain.obstacles.append((node.lineno, f"its {what} are also {how} on line {node.lineno}"))

    def follow(self, node: ast.expr, *, normalised: bool) -> None:
        if (node, normalised) in self.seen or len(self.seen) > 200:
            return
        self.seen.add((node, normalised))
        source, user = self.source, self.source.parent[node]
        if source.scope_of(node) is not source.scope_of(self.chain.product) or self._repeating(node) != self.repeats:
            self.block(node, normalised)
        if variable := assigned_variable(source, node):
            for reader in readers(self.project, source, variable):
                self.follow(reader, normalised=normalised)
        elif isinstance(user, ast.AugAssign) and user.target is node and isinstance(user.op, _OPERATORS):
            self._note_arithmetic(user.op, user.value)
        elif isinstance(user, ast.Attribute):
            self._follow_attribute(node, user, normalised)
        elif isinstance(user, ast.BinOp | ast.Call | ast.List | ast.Tuple) and (product := self._product_of(node)):
            if normalised:
                self.chain.endings.add(product)
            if not normalised or _first_operand(self.project, source, product) is not node:
                self.block(node, normalised)
        elif isinstance(user, ast.BinOp):
            if isinstance(user.op, _OPERATORS if user.left is node else (ast.Add, ast.Mult)):
                self._note_arithmetic(user.op, user.right if user.left is node else user.left)
            else:
                self.block(node, normalised)
            self.follow(user, normalised=normalised)
        elif isinstance(user, ast.Call) and last_name(user.func) == "type_as":
            pass
        elif isinstance(user, ast.Call) and node in user.args:
            self._follow_call(
                node, user, layer_kind(self.project, source, user), [a for a in user.args if a is not node], normalised
            )
        elif isinstance(user, ast.IfExp) and user.test is not node:
            self.follow(user, normalised=normalised)
        elif not isinstance(user, ast.Expr) and not is_returned_for_nothing(self.project, source, node):
            self.block(node, normalised, "returned" if isinstance(source.statement_of(node), ast.Return) else "used")

    def _product_of(self, node: ast.expr) -> ast.expr | None:
        user = self.source.parent[node]
        user = self.source.parent[user] if isinstance(user, ast.List | ast.Tuple) else user
        return user if isinstance(user, ast.expr) and _first_operand(self.project, self.source, user) else None

    def _note_arithmetic(self, operator: ast.operator, other: ast.expr) -> None:
        if isinstance(operator, ast.Add | ast.Sub):
            self.chain.masks.append(other)

    def _follow_attribute(self, node: ast.expr, attribute: ast.Attribute, normalised: bool) -> None:
        call = self.source.parent[attribute]
        if attribute.attr in _METADATA:
            return
        if not isinstance(call, ast.Call) or call.func is not attribute:
            self.block(node, normalised)
        elif attribute.attr in _PRODUCTS and normalised:
            self.chain.endings.add(call)
        elif attribute.attr not in _PRODUCTS:
            kind = attribute.attr if attribute.attr in (*_METHODS, "softmax") else None
            self._follow_call(node, call, kind, call.args, normalised)

    def _follow_call(
        self, node: ast.expr, call: ast.Call, kind: str | None, others: list[ast.expr], normalised: bool
    ) -> None:
        if kind is None:
            self.block(node, normalised, f"given to {last_name(call.func) or 'a call'}")
        elif kind.rstrip("_") in ("masked_fill", "where", "add", "sub"):
            self.chain.masks += [*others, *(given.value for given in call.keywords)][:1]
        elif kind == "softmax":
            dims = [*others[:1], *(given.value for given in call.keywords if given.arg == "dim")]
            if any(ast.unparse(dim) in ("0", "-2") for dim in dims):
                self.chain.obstacles.append((call.lineno, "its softmax is not over the keys"))
        self.follow(call, normalised=normalised or kind == "softmax")
