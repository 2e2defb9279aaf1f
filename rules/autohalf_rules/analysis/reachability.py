"""The parts of imported files that the script never runs, which the diff should not touch."""

import ast
from collections import defaultdict
from collections.abc import Iterator

from . import trees
from .source import Function, Source, last_name

_HOLD_NO_CODE = ("self", "args", "opt", "cfg", "config", "hparams")  # a class that looks into `self` stays awake


def dormant_calls(sources: list[Source], entry: Source, loaded: set[str]) -> set[ast.AST]:
    """A function, class or method is awake once running code mentions its name, in any way.

    The files that are `loaded` by a computed name are searched by one too, so their top level is awake.
    """
    sleeping: dict[str, list[ast.stmt]] = defaultdict(list)
    awake: list[ast.AST] = [entry.tree]
    guarded: list[ast.stmt] = []
    renamed: dict[str, list[str]] = defaultdict(list)
    methods: set[ast.AST] = set()
    homes: dict[ast.AST, Source] = {entry.tree: entry}
    own_classes = {cls.name: cls for source in sources for cls in source.all(ast.ClassDef)}
    for source in sources:
        for alias in source.all(ast.alias):
            renamed[alias.asname or ""].append(alias.name)
        for statement in source.tree.body if source is not entry else ():
            homes[statement] = source
            if isinstance(statement, ast.If) and "__name__ == '__main__'" in ast.unparse(statement.test):
                guarded += statement.body
            elif (
                isinstance(statement, Function | ast.ClassDef)
                and not _may_be_registered(statement)
                and source.path not in loaded
            ):
                sleeping[statement.name].append(statement)
            else:
                awake.append(statement)
            for method in _methods_called_by_name(statement, own_classes):
                sleeping[method.name].append(method)
                methods.add(method)
                homes[method] = source
    while awake and sleeping:
        root = awake.pop()
        for name in _mentions(homes[root], root, methods):
            if name is None:  # looked up by a computed name, so anything may run
                sleeping.clear()
                continue
            for original in (name, *renamed.get(name, ())):
                awake += sleeping.pop(original, [])
    unused = [*guarded, *(statement for statements in sleeping.values() for statement in statements)]
    return {node for statement in unused for node in trees.walk(statement) if isinstance(node, ast.Call)}


def _methods_called_by_name(cls: ast.stmt, own_classes: dict[str, ast.ClassDef]) -> list[Function]:
    """None of a library's subclass, whose methods the library may call."""
    lineage = [cls] if isinstance(cls, ast.ClassDef) else []
    for ancestor in lineage:
        for base in map(last_name, ancestor.bases):
            if base in own_classes and own_classes[base] not in lineage:
                lineage.append(own_classes[base])
            elif base not in ("object", "ABC", "Module"):
                return []
    if any(isinstance(node, ast.Name) and node.id == "getattr" for node in (trees.walk(cls) if lineage else ())):
        return []
    found = [method for method in (lineage[0].body if lineage else ()) if isinstance(method, Function)]
    return [m for m in found if m.name != "forward" and not m.name.startswith("__") and not _may_be_registered(m)]


def _may_be_registered(definition: Function | ast.ClassDef) -> bool:
    return any(not ast.unparse(d).startswith(("torch.", "dataclass")) for d in definition.decorator_list)


def _global_names(source: Source) -> Iterator[str | None]:
    yield from (None if alias.name == "*" else alias.name for alias in source.all(ast.alias))
    yield from (node.name for node in source.tree.body if isinstance(node, Function | ast.ClassDef))


def _mentions(source: Source, root: ast.AST, methods: set[ast.AST]) -> Iterator[str | None]:
    """Without those in the `methods` below the root, which wake by themselves."""
    nodes = [root]
    for node in nodes:
        nodes += [child for child in trees.children(node) if child not in methods]
        match node:
            case ast.Name("globals"):
                yield from _global_names(source)
            case (
                ast.Name("eval")
                | ast.Attribute(_, "import_module" | "Fire")
                | ast.Subscript(ast.Attribute(_, "__dict__"))
            ):
                yield None
            case ast.Call(ast.Name("getattr"), [ast.Name(owner), name, *_]) if owner not in _HOLD_NO_CODE:
                yield name.value if isinstance(name, ast.Constant) and isinstance(name.value, str) else None
            case ast.Name(name) | ast.Attribute(_, name) | ast.Constant(str() as name):
                yield name
