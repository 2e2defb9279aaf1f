"""The parts of imported files that the script never runs, which the diff should not touch."""

import ast
from collections import defaultdict
from collections.abc import Iterator

from . import trees
from .source import Function, Source, last_name

_HOLD_NO_CODE = ("self", "args", "opt", "cfg", "config", "hparams")  # a class that looks into `self` stays awake
_DEFINITIONS = Function | ast.ClassDef
ANYTHING = None  # a name that is computed


def dormant_calls(sources: list[Source], entry: Source, loaded: set[str]) -> set[ast.AST]:
    """A function, class or method is awake once running code mentions its name, in any way.

    The files that are `loaded` by a computed name are searched by one too, so their top level is awake.
    """
    if len(sources) == 1:
        return set()
    sleeping: dict[str, list[ast.stmt]] = defaultdict(list)
    awake: list[ast.AST] = []
    renamed: dict[str, list[str]] = defaultdict(list)
    parts = {source: source.derived(_Parts, source is entry) for source in sources}
    mentions: dict[ast.AST, set[str | None]] = {}
    own_classes = {cls.name: cls for source in sources for cls in source.all(ast.ClassDef)}
    for source in sources:
        for alias in source.all(ast.alias):
            renamed[alias.asname or ""].append(alias.name)
        mentions |= parts[source].mentions
        awake.append(source.tree)
        for definition in (statement for statement in source.tree.body if isinstance(statement, _DEFINITIONS)):
            may_sleep = source is not entry and source.path not in loaded and not _may_be_registered(definition)
            (sleeping[definition.name] if may_sleep else awake).append(definition)
            by_name = _methods_called_by_name(definition, own_classes, parts[source]) if source is not entry else []
            for method in by_name:
                sleeping[method.name].append(method)
            with_class = (mentions.get(method, ()) for method in _methods(definition) if method not in by_name)
            mentions[definition] = mentions.get(definition, set()).union(*with_class)
    while awake and sleeping:
        for name in mentions.get(awake.pop(), ()):
            if name is ANYTHING:
                sleeping.clear()
                break
            for original in (name, *renamed.get(name, ())):
                awake += sleeping.pop(original, [])
    unused = [statement for statements in sleeping.values() for statement in statements]
    unused += [method for statement in unused for method in _methods(statement)]
    unused += [statement for found in parts.values() for statement in found.guarded]
    calls = {part: inside for found in parts.values() for part, inside in found.calls.items()}
    return {call for part in unused for call in calls.get(part, ())}


class _Parts:
    """A file's mentions and calls, by the part that they run with.

    A part is a top-level definition, a method, a statement that runs only in the main script, or the rest of the file.
    """

    def __init__(self, source: Source, is_entry: bool) -> None:
        guards = [] if is_entry else filter(_is_main_guard, source.tree.body)
        self.guarded = [statement for guard in guards for statement in guard.body]  # type: ignore[attr-defined]
        self.mentions: dict[ast.AST, set[str | None]] = defaultdict(set)
        self.calls: dict[ast.AST, list[ast.Call]] = defaultdict(list)
        in_guards = {node: statement for statement in self.guarded for node in trees.walk(statement)}
        part_of_scope: dict[ast.AST, ast.AST] = {source.tree: source.tree}
        for definition in (statement for statement in source.tree.body if isinstance(statement, _DEFINITIONS)):
            part_of_scope |= {part: part for part in (definition, *_methods(definition))}

        def part_of(node: ast.AST) -> ast.AST:
            """Not recursive: that would be a cycle, which keeps an outdated tree alive while the collector is off."""
            while node not in in_guards:
                if (node := source.scope_of(node)) in part_of_scope:
                    return part_of_scope[node]
            return in_guards[node]

        for node, name in _mentions(source):
            self.mentions[part_of(node)].add(name)
        for call in source.all(ast.Call):
            self.calls[part_of(call)].append(call)


def _is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__name__ == '__main__'" in ast.unparse(statement.test)


def _methods(cls: ast.stmt) -> list[Function]:
    return [method for method in cls.body if isinstance(method, Function)] if isinstance(cls, ast.ClassDef) else []


def _methods_called_by_name(cls: ast.stmt, own_classes: dict[str, ast.ClassDef], parts: _Parts) -> list[Function]:
    """None of a library's subclass, whose methods the library may call."""
    lineage = [cls] if isinstance(cls, ast.ClassDef) else []
    for ancestor in lineage:
        for base in map(last_name, ancestor.bases):
            if base in own_classes and own_classes[base] not in lineage:
                lineage.append(own_classes[base])
            elif base not in ("object", "ABC", "Module"):
                return []
    found = _methods(cls)
    if any("getattr" in parts.mentions.get(part, ()) for part in (cls, *found)):
        return []
    return [m for m in found if m.name != "forward" and not m.name.startswith("__") and not _may_be_registered(m)]


def _may_be_registered(definition: Function | ast.ClassDef) -> bool:
    return any(not ast.unparse(d).startswith(("torch.", "dataclass")) for d in definition.decorator_list)


def _global_names(source: Source) -> Iterator[str | None]:
    yield from (ANYTHING if alias.name == "*" else alias.name for alias in source.all(ast.alias))
    yield from (node.name for node in source.tree.body if isinstance(node, _DEFINITIONS))


def _mentions(source: Source) -> Iterator[tuple[ast.AST, str | None]]:
    for name in source.all(ast.Name):
        yield name, ANYTHING if name.id == "eval" else name.id
    for attribute in source.all(ast.Attribute):
        is_looked_into = attribute.attr == "__dict__" and isinstance(source.parent[attribute], ast.Subscript)
        yield attribute, ANYTHING if is_looked_into or attribute.attr in ("import_module", "Fire") else attribute.attr
    yield from ((text, text.value) for text in source.all(ast.Constant) if isinstance(text.value, str))
    yield from ((node, name) for node in source.names.get("globals", ()) for name in _global_names(source))
    for node in source.names.get("getattr", ()):
        match source.parent[node]:
            case ast.Call(_, [_, ast.Constant(str()), *_]):
                pass
            case ast.Call(_, [ast.Name(owner), _, *_]) if owner not in _HOLD_NO_CODE:
                yield node, ANYTHING
