"""The parts of imported files that the script never runs, which the diff should not touch."""

import ast
from collections import defaultdict
from collections.abc import Iterator

from . import trees
from .source import Function, Source


def dormant_calls(sources: list[Source], entry: Source) -> set[ast.AST]:
    """A top-level function or class is awake once running code mentions its name, in any way."""
    sleeping: dict[str, list[ast.stmt]] = defaultdict(list)
    awake: list[ast.AST] = [entry.tree]
    guarded: list[ast.stmt] = []
    renamed: dict[str, list[str]] = defaultdict(list)
    for source in sources:
        for alias in source.all(ast.alias):
            renamed[alias.asname or ""].append(alias.name)
        for statement in source.tree.body if source is not entry else ():
            if isinstance(statement, ast.If) and "__name__ == '__main__'" in ast.unparse(statement.test):
                guarded += statement.body
            elif isinstance(statement, Function | ast.ClassDef) and not _may_be_registered(statement):
                sleeping[statement.name].append(statement)
            else:
                awake.append(statement)
    while awake and sleeping:
        for name in _mentions(awake.pop()):
            if name is None:  # looked up by a computed name, so anything may run
                sleeping.clear()
                continue
            for original in (name, *renamed.get(name, ())):
                awake += sleeping.pop(original, [])
    unused = [*guarded, *(statement for statements in sleeping.values() for statement in statements)]
    return {node for statement in unused for node in trees.walk(statement) if isinstance(node, ast.Call)}


def _may_be_registered(definition: Function | ast.ClassDef) -> bool:
    return any(not ast.unparse(d).startswith(("torch.", "dataclass")) for d in definition.decorator_list)


def _mentions(root: ast.AST) -> Iterator[str | None]:
    for node in trees.walk(root):
        match node:
            case (
                ast.Name("globals" | "eval")
                | ast.Attribute(_, "import_module")
                | ast.Subscript(ast.Attribute(_, "__dict__"))
            ):
                yield None
            case ast.Call(ast.Name("getattr"), [ast.Name(owner), name, *_]) if owner != "self":
                yield name.value if isinstance(name, ast.Constant) and isinstance(name.value, str) else None
            case ast.Name(name) | ast.Attribute(_, name) | ast.Constant(str() as name):
                yield name
