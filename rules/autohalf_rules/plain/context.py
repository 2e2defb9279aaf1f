"""What the plain rules share: the settings, and the lines that go below each file's imports."""

import ast
import itertools
from collections import defaultdict

from ..analysis import Analysis
from ..analysis.source import Source
from ..findings import Options


class Context:
    def __init__(self, analysis: Analysis, options: Options) -> None:
        self.analysis, self.project, self.options = analysis, analysis.project, options
        self.headers: dict[Source, dict[str, None]] = defaultdict(dict)

    def is_on(self, rule: str, source: Source, node: ast.stmt | ast.expr) -> bool:
        return rule in self.options.rules and not source.is_ignored(rule, node)

    def torch(self, source: Source) -> str:
        """The file's name for torch, which is imported if there is none."""
        if name := next((name for name, full in self.project.imports_of(source).items() if full == "torch"), None):
            return name
        self.headers[source]["import torch"] = None
        return "torch"

    def free_name(self, source: Source, wanted: str) -> str:
        taken = {*source.names, *self.project.imports_of(source), *(node.arg for node in source.all(ast.arg))}
        taken |= {node.name for node in source.all(ast.FunctionDef)}
        return next(name for count in itertools.count() if (name := wanted + "_" * count) not in taken)

    def add(self, source: Source, text: str) -> None:
        self.headers[source][text] = None
