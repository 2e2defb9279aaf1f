"""Walking syntax trees, a few times faster than `ast.walk`, which is most of the cost of a conversion."""

import ast

_MARKERS = frozenset(
    kind
    for base in (ast.expr_context, ast.operator, ast.boolop, ast.unaryop, ast.cmpop)
    for kind in base.__subclasses__()
)


def children(node: ast.AST) -> list[ast.AST]:
    """Without markers such as `Load` and `Add`."""
    found: list[ast.AST] = []
    kind = type(node)
    if kind is not ast.Name and kind is not ast.Constant:
        for field in node._fields:
            value = getattr(node, field, None)
            if type(value) is list:
                found += [item for item in value if isinstance(item, ast.AST) and type(item) not in _MARKERS]
            elif isinstance(value, ast.AST) and type(value) not in _MARKERS:
                found.append(value)
    return found


def walk(root: ast.AST) -> list[ast.AST]:
    nodes = [root]
    for node in nodes:
        nodes += children(node)
    return nodes
