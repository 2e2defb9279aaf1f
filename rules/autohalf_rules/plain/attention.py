"""scaled_dot_product_attention in place of an unbroken run of statements that spells it out."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from .. import edits
from ..analysis import trees
from ..analysis.patterns.attention_chains import Chain, attention_chains, layer_kind
from ..analysis.patterns.fixed_masks import is_fixed
from ..analysis.readers import readers
from ..analysis.source import Source, last_name
from ..findings import Finding
from .context import Context


class _Unsuited(Exception):
    pass


@dataclass
class _Call:
    query: str = ""
    key: str = ""
    scale: str = "1.0"
    mask: str | None = None
    dropout: str | None = None
    is_normalised: bool = False


def find(context: Context) -> Iterator[Finding]:
    for source in context.project.sources.values():
        for chain in attention_chains(context.project, source):
            try:
                if reason := min(chain.obstacles)[1] if chain.obstacles else context.analysis.second_derivatives:
                    raise _Unsuited(str(reason))
                planned = (
                    _Reader(context, source, chain).edits()
                    if context.is_on("fused-attention", source, chain.product)
                    else []
                )
            except _Unsuited as problem:
                yield Finding(source, chain.product, f"this attention is not fused: {problem}", declined=True)
            else:
                yield from (
                    Finding(source, chain.product, "this attention runs as one kernel", edit) for edit in planned
                )


class _Reader:
    def __init__(self, context: Context, source: Source, chain: Chain) -> None:
        self._context, self._source, self._chain = context, source, chain
        self._call, self._variable, self._condition = _Call(), "", ""

    def edits(self) -> list[edits.Edit]:
        source, (ending,) = self._source, self._chain.endings
        first, last = source.statement_of(self._chain.product), source.statement_of(ending)
        following = [first, *source.later_siblings(first)]
        if last not in following or not all(map(source.starts_line, following[: following.index(last) + 1])):
            raise _Unsuited("its steps are not statements of one block")
        run = following[: following.index(last)]
        for statement in run:
            self._read_statement(statement)
        weights, values = _operands(ending)
        self._read(weights)
        self._require_no_other_reader(run, last)
        call = self._call
        options = {"attn_mask": call.mask, "dropout_p": call.dropout, "scale": call.scale}
        given = [call.query, call.key, self._text(values), *(f"{k}={v}" for k, v in options.items() if v)]
        fused = f"{self._context.torch(source)}.nn.functional.scaled_dot_product_attention({', '.join(given)})"
        return [
            *(edits.remove_line(source, statement) for statement in run),
            edits.replace(*source.span(ending), fused),
        ]

    def _require_no_other_reader(self, run: list[ast.stmt], last: ast.stmt) -> None:
        inside = {node for statement in [*run, last] for node in trees.walk(statement)}
        targets = [n for s in run for n in trees.walk(s) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
        uses = [use for target in targets for use in readers(self._context.project, self._source, target)]
        call = self._call
        parts = filter(None, (call.query, call.key, call.scale, call.mask, call.dropout))
        named = {node.id for part in parts for node in trees.walk(ast.parse(part)) if isinstance(node, ast.Name)}
        if not inside.issuperset(uses) or not named.isdisjoint(target.id for target in targets):
            raise _Unsuited("its scores are named elsewhere too")

    def _read_statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign([ast.Name(name)], value) if not self._condition or name == self._variable:
                self._read(value)
                self._variable = name
            case ast.AugAssign(ast.Name(name), operator, value) if name == self._variable:
                self._read_arithmetic(operator, value)
            case ast.Expr(ast.Call(ast.Attribute(_, "masked_fill_")) as value):
                self._read(value)
            case ast.If(test, [inner], []) if not self._condition:
                self._condition = self._text(test)
                self._read_statement(inner)
                self._condition = ""
            case _:
                raise _Unsuited(f"line {statement.lineno} is not one of its steps")

    def _read(self, node: ast.expr) -> None:
        if node is self._chain.product:
            self._read_product(*_operands(node))
        elif isinstance(node, ast.BinOp):
            self._read(node.left)
            self._read_arithmetic(node.op, node.right)
        elif isinstance(node, ast.Call):
            self._read_call(node)
        elif not (isinstance(node, ast.Name) and node.id == self._variable):
            raise _Unsuited(f"line {node.lineno} has a form that cannot be written plainly")

    def _read_product(self, query: ast.expr, key: ast.expr) -> None:
        match key:
            case ast.Call(ast.Attribute(plain, "transpose"), axes) if sorted(map(ast.unparse, axes)) == ["-1", "-2"]:
                self._call.key = self._text(plain)
            case _:
                self._call.key = f"{self._atom(key)}.transpose(-2, -1)"
        self._call.query = self._text(query)

    def _read_arithmetic(self, operator: ast.operator, other: ast.expr) -> None:
        call = self._call
        if isinstance(operator, ast.Add):
            self._set_mask(self._text(other))
        elif (
            isinstance(operator, ast.Mult | ast.Div)
            and not (call.mask or call.is_normalised or self._condition)
            and self._is_number(other)
        ):
            is_first = call.scale == "1.0" and isinstance(operator, ast.Mult)
            call.scale = (
                self._text(other)
                if is_first
                else f"{call.scale} {'*' if isinstance(operator, ast.Mult) else '/'} {self._atom(other)}"
            )
        else:
            raise _Unsuited(f"line {other.lineno} may not be a scaling by a number")

    def _is_number(self, node: ast.expr, depth: int = 0) -> bool:
        match node:
            case ast.Constant():
                return True
            case ast.Call(function):
                names = self._context.project.full_names(self._source, function)
                return last_name(function) == "size" or any(
                    n.startswith(("math.", "numpy.sqrt", "builtins.")) for n in names
                )
            case ast.Subscript(ast.Attribute(_, "shape")):
                return True
            case ast.BinOp(left, _, right):
                return self._is_number(left, depth) and self._is_number(right, depth)
            case ast.UnaryOp(_, operand):
                return self._is_number(operand, depth)
        bindings = self._context.project.definitions(self._source, node) if depth < 4 else []
        own = [binding for binding in bindings if binding.source is self._source]
        return (
            bool(own)
            and all(b.kind == "parameter" or (b.value and self._is_number(b.value, depth + 1)) for b in own)
            or (depth > 0 and not own)
        )

    def _set_mask(self, mask: str) -> None:
        if self._call.mask or self._call.is_normalised:
            raise _Unsuited("it has several masks, or one after the softmax")
        self._call.mask = f"{mask} if {self._condition} else None" if self._condition else mask

    def _read_call(self, node: ast.Call) -> None:
        project, source, call = self._context.project, self._source, self._call
        is_method = (
            isinstance(node.func, ast.Attribute)
            and not project.full_names(source, node.func)
            and not layer_kind(project, source, node)
        )
        scores, *others = [node.func.value, *node.args] if is_method else node.args or [node]  # type: ignore[attr-defined]
        if scores is node:
            raise _Unsuited(f"line {node.lineno} has a form that cannot be written plainly")
        self._read(scores)
        given = [*others, *(keyword.value for keyword in node.keywords)]
        kind = last_name(node.func) if is_method else layer_kind(project, source, node)
        is_layer = not is_method and not project.full_names(source, node.func)
        if kind == "softmax" and not self._condition and self._is_over_keys(node, given, is_layer):
            call.is_normalised = True
        elif kind == "dropout" and call.is_normalised and not call.dropout and (is_layer or len(given) == 2):
            layer = self._text(node.func)
            rate, is_on = (
                (f'getattr({layer}, "p", 0.0)' if "Identity" in source.text else f"{layer}.p", f"{layer}.training")
                if is_layer
                else map(self._atom, given)
            )
            if not is_layer and node.keywords[:1] and not others and node.keywords[0].arg == "training":
                rate, is_on = is_on, rate
            call.dropout = f"{rate} if {f'({self._condition}) and ' * bool(self._condition)}{is_on} else 0.0"
        elif kind in ("masked_fill", "masked_fill_") and len(others) == 2:
            self._read_fill(*others)
        elif kind not in ("float", "contiguous", "type_as"):
            raise _Unsuited(f"line {node.lineno} has a form that cannot be written plainly")

    def _is_over_keys(self, node: ast.Call, given: list[ast.expr], is_layer: bool) -> bool:
        if is_layer:
            made = [b.value for b in self._context.project.definitions(self._source, node.func)]
            return bool(made) and all(value and ast.unparse(value).endswith("-1)") for value in made)
        return [ast.unparse(value) for value in given] == ["-1"]

    def _read_fill(self, hidden: ast.expr, fill: ast.expr) -> None:
        text = ast.unparse(fill).lower()
        is_infinite = "inf" in text.replace("finfo", "") and "-" in text
        is_large = text.endswith(".min") or (
            text.startswith("-") and text[1:].replace(".", "").isdecimal() and float(text) <= -1e4
        )
        # A finite fill spreads a wholly masked row evenly, and the kernel gives it zeros. A triangle has no such row.
        if not is_infinite and not (is_large and is_fixed(self._context.project, self._source, hidden)):
            raise _Unsuited("a row that is masked whole would change its result; without --plain it keeps it")
        match hidden:
            case ast.Compare(mask, [ast.Eq()], [ast.Constant(0)]):
                self._set_mask(f"{self._atom(mask)} != 0")
            case _:
                self._set_mask(f"{self._atom(hidden)} == 0")

    def _text(self, node: ast.expr) -> str:
        text = self._source.text[slice(*self._source.span(node))]
        return ast.unparse(node) if "\n" in text or "\r" in text else text

    def _atom(self, node: ast.expr) -> str:
        is_atom = isinstance(node, ast.Name | ast.Attribute | ast.Call | ast.Subscript | ast.Constant)
        return self._text(node) if is_atom else f"({self._text(node)})"


def _operands(product: ast.AST) -> tuple[ast.expr, ast.expr]:
    match product:
        case ast.BinOp(left, _, right) | ast.Call(ast.Attribute(left, "matmul" | "bmm"), [right]):
            return left, right
        case ast.Call(function, [left, right]) if last_name(function) in ("matmul", "bmm"):
            return left, right
    raise _Unsuited("einsum's layout cannot be read from the text; without --plain it is fused")
