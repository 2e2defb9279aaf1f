"""Each mention of the runtime in a file, and the edit that takes it out."""

import ast
from collections.abc import Collection

from .. import edits, lifting
from ..analysis import Analysis
from ..analysis.runtime_names import RENAMED
from ..analysis.source import Source
from ..constructs import FUNCTIONS, HAND_WRITTEN, METHODS, is_wrapper
from ..spellings import earlier_spelling


def uses_in(source: Source) -> list["Use"]:
    names = source.names.get(source.runtime_alias, []) if source.imports_runtime else []
    return [Use(source, name) for name in names]


class Use:
    """One mention of the runtime: `autohalf.NAME`, with its arguments if it is called."""

    def __init__(self, source: Source, alias: ast.Name) -> None:
        self.source, self.name = source, ""
        self.node: ast.expr = alias
        if isinstance(attribute := source.parent[alias], ast.Attribute):
            call = source.parent[attribute]
            self.node = call if isinstance(call, ast.Call) and call.func is attribute else attribute
            self.name = RENAMED.get(attribute.attr, attribute.attr)
        self.holder, self.statement = source.parent[self.node], source.statement_of(alias)

    def __str__(self) -> str:
        return ast.unparse(getattr(self.node, "func", self.node))

    @property
    def is_decorator(self) -> bool:
        return self.node in getattr(self.holder, "decorator_list", ())

    @property
    def is_lifted(self) -> bool:
        return self.is_decorator and self.name == lifting.DECORATOR

    @property
    def is_whole_statement(self) -> bool:
        match self.holder, self.node:
            case ast.Expr(), ast.Call():
                return self.name == "configure"
            case ast.Assign([ast.Name(total)]), ast.Call(_, [ast.Name(given)]):
                return self.name == "sync_items" and total == given
        return False

    def removal(self, analysis: Analysis, going: Collection[ast.stmt] = ()) -> edits.Edit | None:
        """`going` are all the statements that are removed. None if this is nothing that a rule writes."""
        source, node, name = self.source, self.node, self.name
        if not name or name in HAND_WRITTEN:
            return None
        if self.is_decorator:
            return edits.remove_decorator(source, node)
        if name in FUNCTIONS:
            spelling = earlier_spelling(analysis.project, source, node, name) or FUNCTIONS[name]
            return edits.replace(*source.span(getattr(node, "func", node)), spelling)
        if not isinstance(node, ast.Call):
            return None
        if self.is_whole_statement:
            return edits.remove_statement(source, self.statement, going=going, blank_above=name == "configure")
        if isinstance(self.holder, ast.withitem) and (name == "autocast" or not node.args):
            return None if self.holder.optional_vars else _without_context(source, self.holder)
        if not node.args or isinstance(node.args[0], ast.Starred):
            return None
        if name == "zero_grad":
            return edits.restore_zeroing(analysis.project, source, node)
        if name in METHODS:
            return edits.rewrite_call(source, node, lambda call: edits.function_to_method(call, METHODS[name]))
        wraps = is_wrapper(name) or name == "sync_items" or name == lifting.DECORATOR
        return edits.unwrap_expression(source, node) if wraps else None


def _without_context(source: Source, item: ast.withitem) -> edits.Edit:
    block: ast.With = source.parent[item]  # type: ignore[assignment]
    if len(block.items) == 1:
        return edits.unenclose(source, block)
    index, (start, end) = block.items.index(item), source.span(item.context_expr)
    if index + 1 < len(block.items):
        return edits.replace(start, len(source.text) - len(source.text[end:].lstrip().removeprefix(",").lstrip()), "")
    return edits.replace(len(source.text[:start].rstrip().removesuffix(",")), end, "")
