"""Checks a rewritten file before anyone sees it."""

import ast
import warnings


class RewriteError(Exception):
    """The rewriter produced something wrong. That is its own fault, never the user's."""


def verify(path: str, before: str, after: str, alias: str) -> None:
    """The result compiles, and without autohalf's additions it is the same program as before."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compile(after, path, "exec", dont_inherit=True)
    except SyntaxError as error:
        raise RewriteError(f"{path} would not compile after conversion (line {error.lineno}: {error.msg})") from error
    if ast.dump(_Plain(alias).visit(ast.parse(before))) != ast.dump(_Plain(alias).visit(ast.parse(after))):
        raise RewriteError(f"converting {path} would change more than it should")


class _Plain(ast.NodeTransformer):
    """Reduces the converted and the unconverted form of each construct to one spelling."""

    def __init__(self, alias: str) -> None:
        self.alias = alias

    def _ours(self, node: ast.AST) -> str | None:
        match node:
            case ast.Call(ast.Attribute(ast.Name(owner), name)) if owner == self.alias:
                return name
        return None

    def visit_Import(self, node: ast.Import) -> ast.AST | None:
        return None if [alias.name for alias in node.names] == ["autohalf"] else node

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if self._ours(node.value) == "configure" else self.generic_visit(node)

    def visit_With(self, node: ast.With) -> ast.AST | list[ast.stmt]:
        self.generic_visit(node)
        return node.body if [self._ours(item.context_expr) for item in node.items] == ["autocast"] else node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.decorator_list = [decorator for decorator in node.decorator_list if not self._ours(decorator)]
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        name = self._ours(node)
        node.keywords = [given for given in node.keywords if given.arg not in ("non_blocking", "set_to_none")]
        if name in ("fuse", "loader") and node.args:
            return node.args[0]
        if name in ("backward", "zero_grad") and node.args:
            node.func, node.args = ast.Attribute(node.args[0], name, ast.Load()), node.args[1:]
        if getattr(node.func, "attr", None) == "zero_grad":
            node.args = []
        elif isinstance(node.func, ast.Name | ast.Attribute) and (name in ("grad", "backward_all") or _may_be_autograd(node)):
            node.func = ast.Name("autograd", ast.Load())
        return node


def _may_be_autograd(call: ast.Call) -> bool:
    """It can be imported under any name, so plain function names are left out of the comparison."""
    return isinstance(call.func, ast.Name) or (
        isinstance(call.func, ast.Attribute) and call.func.attr in ("grad", "backward") and bool(call.args or call.keywords)
    )
