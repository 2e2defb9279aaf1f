"""Walking syntax trees, a few times faster than `ast.walk`, which is most of the cost of a conversion."""

import ast
import functools

# These hold names, numbers, or markers such as `Load` and `Add`.
_WITHOUT_NODES = ("ctx", "op", "ops", "id", "attr", "arg", "asname", "module", "level", "type_comment", "kind")


@functools.cache
def _fields_with_nodes(kind: type[ast.AST]) -> tuple[str, ...]:
    return () if kind is ast.Constant else tuple(field for field in kind._fields if field not in _WITHOUT_NODES)


def children(node: ast.AST) -> list[ast.AST]:
    """Without markers such as `Load` and `Add`."""
    found: list[ast.AST] = []
    kind: type = type(node)
    for field in _fields_with_nodes(kind):
        value = getattr(node, field, None)
        if type(value) is list:
            for item in value:
                if isinstance(item, ast.AST):
                    found.append(item)  # noqa: PERF401  (a comprehension costs a call before Python 3.12)
        elif isinstance(value, ast.AST):
            found.append(value)
    return found


def walk(root: ast.AST) -> list[ast.AST]:
    nodes = [root]
    for node in nodes:
        if type(node) is not ast.Name:
            nodes += children(node)
    return nodes
