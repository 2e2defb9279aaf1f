"""Checks a rewritten file before anyone sees it."""

import ast
import warnings
from typing import Any

from .analysis.source import Source
from .constructs import FUNCTIONS, is_wrapper

_ADDED_KEYWORDS = ("non_blocking", "set_to_none")


class RewriteError(Exception):
    """The rewriter produced something wrong. That is its own fault, never the user's."""


def check_compiles(path: str, text: str) -> None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compile(text, path, "exec", dont_inherit=True)
    except SyntaxError as error:
        raise RewriteError(f"{path} would not compile after conversion (line {error.lineno}: {error.msg})") from error


def check_same_program(before: Source, after: Source) -> None:
    """Apart from autohalf's own constructs."""
    if not _Comparison(before, after).same(before.tree, after.tree):
        raise RewriteError(f"converting {before.path} would change more than it should")


class _Comparison:
    def __init__(self, before: Source, after: Source) -> None:
        self.alias, self._before, self._after = before.runtime_alias, before, after

    def same(self, left: Any, right: Any) -> bool:
        if type(left) is ast.Name and type(right) is ast.Name:  # by far the commonest node
            return left.id == right.id
        if isinstance(left, ast.stmt) and type(left) is type(right) and self._is_untouched(left, right):
            return True
        left, right = self._unwrapped(left), self._unwrapped(right)
        if type(left) is list and type(right) is list:
            left, right = self._own_items(left), self._own_items(right)
            return len(left) == len(right) and all(map(self.same, left, right))
        if type(left) is ast.Call and type(right) is ast.Call:
            left, right = self._plain_call(left), self._plain_call(right)
            if {self._ours(left), self._ours(right)} & FUNCTIONS.keys():  # torch's may go by any name
                return self.same([*left.args, *left.keywords], [*right.args, *right.keywords])
        if not isinstance(left, ast.AST) or type(left) is not type(right):
            return bool(left == right)
        return all(self.same(getattr(left, name, None), getattr(right, name, None)) for name in left._fields)

    def _is_untouched(self, left: ast.stmt, right: ast.stmt) -> bool:
        """A statement's span leaves out its decorators, and its indentation matters only if it has a block."""
        if hasattr(left, "body") and left.col_offset != right.col_offset:
            return False
        is_alike = (
            self._before.text[slice(*self._before.span(left))] == self._after.text[slice(*self._after.span(right))]
        )
        return is_alike and self.same(getattr(left, "decorator_list", None), getattr(right, "decorator_list", None))

    def _ours(self, node: ast.AST) -> str | None:
        match node:
            case ast.Call(ast.Attribute(ast.Name(owner), name)) if owner == self.alias:
                return name
        return None

    def _unwrapped(self, node: Any) -> Any:
        while type(node) is ast.Call and node.args and (called := self._ours(node)) and is_wrapper(called):
            node = node.args[0]
        if type(node) is ast.ImportFrom:
            return ast.ImportFrom((node.module or "").removeprefix("autohalf."), node.names, node.level)
        if type(node) is ast.alias and (name := node.name.removeprefix("autohalf.")).partition(".")[0] == "apex":
            return ast.alias(name, node.asname) if node.asname not in (None, "apex") else ast.alias("apex", None)
        return node

    def _own_items(self, items: list[Any]) -> list[Any]:
        """The user's statements, decorators or arguments."""
        kept = []
        for item in items:
            match item:
                case ast.With([ast.withitem(context)]) if self._ours(context) == "autocast":
                    kept += self._own_items(item.body)
                case ast.Expr(value) if self._ours(value) == "configure":
                    pass
                case ast.Assign(_, value) if self._ours(value) == "sync_items":
                    pass
                case ast.Import([ast.alias("autohalf")]):
                    pass
                case ast.keyword(name) if name in _ADDED_KEYWORDS:
                    pass
                case ast.Call() if self._ours(item) in ("layer_norm", "rms_norm"):
                    pass
                case ast.Attribute(ast.Name(self.alias), "graphed" | "grad_norm"):
                    pass
                case _:
                    kept.append(item)
        return kept

    def _plain_call(self, call: Any) -> Any:
        name = self._ours(call)
        if name == "async_item" and call.args:
            return ast.Call(ast.Attribute(call.args[0], "item", ast.Load()), [], [])
        if name in ("backward", "zero_grad") and call.args:
            call = ast.Call(ast.Attribute(call.args[0], name, ast.Load()), call.args[1:], call.keywords)
        return ast.Call(call.func, [], call.keywords) if getattr(call.func, "attr", "") == "zero_grad" else call
