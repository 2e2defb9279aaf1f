"""Traces a loss back to the statements that computed it, across functions, attributes and files."""

import ast
from collections.abc import Iterator
from typing import Any

from . import trees
from .backward_sites import BackwardSite
from .model_calls import Grade, ModelCalls
from .origins import instance_calls
from .project import Binding, Project
from .source import Function, Source, calls_run_by

Call = tuple[Source, ast.Call]
_LOOPS = (ast.For, ast.While, ast.AsyncFor)
_BLOCKS = (*_LOOPS, ast.FunctionDef, ast.AsyncFunctionDef, ast.Module, ast.ClassDef)
MAX_STEPS = 5000


def forward_calls(project: Project, models: ModelCalls, site: BackwardSite) -> list[Call]:
    """The calls that may run a model on the way to this backward pass."""
    graded = [(models.grade(source, call), source, call) for source, call in _Slice(project, models, site).calls()]
    threshold = min(max((grade for grade, _, _ in graded), default=Grade.NO), Grade.CALLABLE)
    # Once a model is found, a mere callable far from it, such as an option parser, is not another.
    near = {source.scope_of(call) for grade, source, call in graded if grade is Grade.MODEL}
    return [
        (source, call)
        for grade, source, call in graded
        if grade >= max(threshold, Grade.UNKNOWN_METHOD)
        and (not near or source.scope_of(call) in {*near, site.source.scope_of(site.call)} or call.args)
    ]


def loss_calls(project: Project, models: ModelCalls, site: BackwardSite) -> list[Call]:
    """All the calls on the way to this backward pass, outside the models."""
    return list(_Slice(project, models, site).calls())


class _Slice:
    def __init__(self, project: Project, models: ModelCalls, site: BackwardSite) -> None:
        self._project, self._models, self._site = project, models, site
        self._pending: list[tuple[Source, ast.AST]] = [(site.source, site.loss)]
        self._seen: set[ast.AST] = set()
        loops = [node for node in site.source.enclosing(site.call) if isinstance(node, _LOOPS)]
        self._outer_loop = loops[-1] if loops else None

    def calls(self) -> Iterator[Call]:
        self._follow_side_effects(self._site.source, self._site.call, (ast.Expr,))
        while self._pending and len(self._seen) < MAX_STEPS:
            source, expression = self._pending.pop()
            if expression in self._seen or not self._may_feed_the_loss(source, expression):
                continue
            self._seen.add(expression)
            for call in calls_run_by(expression):
                if isinstance(source.statement_of(call), _LOOPS):  # a block would enclose the whole loop
                    self._follow_results_of(source, call)
                else:
                    yield source, call
                self._follow_attributes_read_by(source, call)
            for value in _values_read(expression):
                if self._is_left_by_a_model(source, value):
                    self._follow_side_effects(source, value, (ast.Expr, ast.Assign))
                for binding in self._in_force(self._project.definitions(source, value)):
                    self._follow(binding)

    def _in_force(self, bindings: list[Binding]) -> list[Binding]:
        """A value assigned after the backward call reaches the next one only if the loop does not replace it."""
        source, line = self._site.source, self._site.call.lineno
        if (loop := self._outer_loop) and len(bindings) > 8:  # a long flat script reuses its names in many loops
            inside = range(loop.lineno, (loop.end_lineno or 0) + 1)
            bindings = [b for b in bindings if b.node.lineno in inside or b.source.scope_of(b.node) is not self._scope]  # type: ignore[attr-defined]
        local = [b for b in bindings if b.source is source and source.scope_of(b.node) is self._scope]
        later = [b for b in local if source.statement_of(b.node).lineno > line]
        replaced = any(b.kind == "value" and b not in later and self._may_feed_the_loss(source, b.node) for b in local)
        return [binding for binding in bindings if not (replaced and binding in later)]

    def _may_feed_the_loss(self, source: Source, node: ast.AST) -> bool:
        if self._models.is_inside_model(source, node) or self._models.gradient_free_region(source, node):
            return False
        scope = source.scope_of(node)
        if isinstance(scope, Function) and scope.name == "__init__" and scope is not self._scope:
            return False
        if scope is self._scope and self._outer_loop:
            return self._outer_loop in source.enclosing(node)  # set-up comes before the loop, evaluation after it
        return (
            scope is not source.tree
            or scope is self._scope
            or any(isinstance(a, _LOOPS) for a in source.enclosing(node))
        )

    @property
    def _scope(self) -> ast.AST:
        return self._site.source.scope_of(self._site.call)

    def _follow(self, binding: Binding) -> None:
        if binding.value is not None:
            self._pending.append((binding.source, binding.value))
        elif binding.kind == "parameter":
            self._pending += self._project.arguments_for(binding, instance_calls(self._project, binding))

    def _follow_results_of(self, source: Source, call: ast.Call) -> None:
        for function in self._models.functions_run_by(source, call):
            results = (node.value for node in trees.walk(function.node) if isinstance(node, ast.Yield | ast.Return))
            self._pending += [(function.source, value) for value in results if value is not None]

    def _follow_attributes_read_by(self, source: Source, call: ast.Call) -> None:
        """`loss = self.compute_loss()` may use what `self.forward()` stored."""
        for function in self._models.functions_run_by(source, call):
            if function.node not in self._seen and not self._models.in_module_class(function.source, function.node):
                self._seen.add(function.node)
                for value in _values_read(function.node):
                    if isinstance(value, ast.Attribute):
                        for binding in self._project.definitions(function.source, value):
                            if binding.source.scope_of(binding.node) is not function.node:
                                self._follow(binding)

    def _is_left_by_a_model(self, source: Source, value: ast.expr) -> bool:
        """As `model.last_loss` is, by the model's `forward`."""
        writes = self._project.definitions(source, value) if isinstance(value, ast.Attribute) else []
        inside = (write for write in writes if self._models.is_inside_model(write.source, write.node))
        return any(getattr(write.source.scope_of(write.node), "name", None) == "forward" for write in inside)

    def _follow_side_effects(self, source: Source, reader: ast.expr, kinds: tuple[Any, ...]) -> None:
        """Models that earlier statements of these kinds call, for what they leave in attributes or through hooks."""
        block = next(node for node in source.enclosing(reader) if isinstance(node, _BLOCKS))
        for earlier in _flattened(block.body):
            call = earlier.value if isinstance(earlier, kinds) and earlier.lineno < reader.lineno else None
            if not isinstance(call, ast.Call) or not self._may_feed_the_loss(source, call):
                continue
            if self._models.grade(source, call, through_functions=False) is Grade.MODEL:
                self._pending.append((source, call))


def _flattened(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in statements:
        yield from _flattened(statement.body) if isinstance(statement, ast.With) else [statement]


def _values_read(root: ast.AST) -> Iterator[ast.expr]:
    """Names and attributes whose values are used, as opposed to called."""
    nodes = trees.walk(root)
    callees = {node.func for node in nodes if isinstance(node, ast.Call)}
    for node in nodes:
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load) and node not in callees:
            yield node
