"""The whole numbers that a project gives names to, and the same project with other values for some."""

import ast
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from . import edits
from .analysis.source import Source, last_name


class Constant(NamedTuple):
    key: str  # finds it again after other edits have moved its line
    name: str
    value: int
    source: Source
    node: ast.Constant


def named_integers(source: Source) -> Iterator[Constant]:
    """Variables, attributes, entries of dicts, keywords and defaults."""
    seen: Counter[str] = Counter()
    for node in source.all(ast.Constant):
        if type(node.value) is int and (name := _name_of(source, node)):
            seen[name] += 1
            yield Constant(f"{source.path}:{name}:{seen[name]}", name, node.value, source, node)


def _name_of(source: Source, node: ast.Constant) -> str | None:
    match holder := source.parent[node]:
        case ast.Assign([target]) | ast.AnnAssign(target):
            return last_name(target)
        case ast.keyword(name):
            return name
        case ast.Dict(keys, values) if node in values:
            key = keys[values.index(node)]
            return key.value if isinstance(key, ast.Constant) and isinstance(key.value, str) else None
        case ast.Tuple(items) if isinstance(statement := source.parent[holder], ast.Assign):
            targets = getattr(statement.targets[0], "elts", [])
            return last_name(targets[items.index(node)]) if len(targets) == len(items) else None
        case ast.arguments(positional, more, _, named, named_defaults, _, defaults):
            if node in named_defaults:
                return named[named_defaults.index(node)].arg
            return [*positional, *more][defaults.index(node) - len(defaults)].arg
    return None


def with_values(path: str, text: str, values: Mapping[str, int]) -> str:
    source = Source(path, text)
    changed = (constant for constant in named_integers(source) if constant.key in values)
    return edits.apply(source, [edits.replace(*source.span(c.node), str(values[c.key])) for c in changed])
