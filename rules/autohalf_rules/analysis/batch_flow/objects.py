"""The things that a script can call, as far as they matter to a batch."""

import ast
from typing import Any, NamedTuple

from ..project import Project
from ..source import Function, Source
from .values import Value


class Class(NamedTuple):
    source: Source
    node: ast.ClassDef

    def bases(self, project: Project) -> list["Class"]:
        found = (binding for base in self.node.bases for binding in project.definitions(self.source, base))
        return [Class(b.source, b.node) for b in found if isinstance(b.node, ast.ClassDef) and b.node is not self.node]


class Instance(NamedTuple):
    """All that one place in the script makes."""

    cls: Class
    made_at: ast.AST


class Routine(NamedTuple):
    source: Source
    node: Function | ast.Lambda
    owner: Instance | None = None

    def is_decorated(self, name: str) -> bool:
        return name in map(ast.unparse, getattr(self.node, "decorator_list", ()))


class Criterion(NamedTuple):
    """One of the losses in `torch.nn`."""

    name: str
    reduction: Any
    weights: tuple[Value, ...]  # those of its options that depend on the batch


def method(project: Project, classes: list[Class], name: str, owner: Instance) -> Routine | None:
    pending, seen = list(classes), set()
    while pending:
        if (cls := pending.pop(0)) not in seen:
            seen.add(cls)
            for node in cls.node.body:
                if isinstance(node, Function) and node.name == name:
                    return Routine(cls.source, node, owner)
            pending[:0] = cls.bases(project)
    return None
