"""One file: its text, syntax tree, positions and `# autohalf: ignore` comments."""

import ast
import functools
import io
import itertools
import re
import tokenize
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

from . import trees

Node = TypeVar("Node", bound=ast.AST)
Result = TypeVar("Result")
Function = ast.FunctionDef | ast.AsyncFunctionDef
Located = ast.stmt | ast.expr

_SCOPES = frozenset({ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef})
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")  # str.splitlines also splits at form feeds; Python does not
_IGNORE = re.compile(r"#\s*autohalf:\s*(?:ignore|off|skip)(?:\s*\[([^\]]*)\])?")
REMINDER = "# For autohalf undo: "


class Source:
    def __init__(self, path: str, text: str, tree: ast.Module | None = None) -> None:
        self.path, self.text = path, text
        self.tree = tree or ast.parse(text, path)
        self.lines = _LINE.findall(text)
        self._starts = [0, *itertools.accumulate(map(len, self.lines))]
        ending = re.search(r"\r\n|\r|\n", text)
        self.newline = ending.group() if ending else "\n"
        self.names_from_elsewhere: set[str] = set()  # that `import *` may bring in or carry off
        self.parent: dict[ast.AST, ast.AST] = {}
        self._owner: dict[ast.AST, ast.AST] = {self.tree: self.tree}
        self._by_type: dict[type, list] = defaultdict(list)
        self._places: dict[ast.stmt, tuple[list[ast.stmt], int]] = {}
        self._derived: dict[tuple, Any] = {}
        pending: list[ast.AST] = [self.tree]
        by_type, parents, owners = self._by_type, self.parent, self._owner
        while pending:
            node = pending.pop()
            by_type[kind := type(node)].append(node)
            if kind is not ast.Name and kind is not ast.Constant:
                owner = node if kind in _SCOPES else owners[node]
                for child in reversed(trees.children(node)):
                    parents[child], owners[child] = node, owner
                    pending.append(child)

    def derived(self, compute: Callable[..., Result], *arguments: Hashable) -> Result:
        """`compute(self, *arguments)`, worked out once. Most files pass unchanged from one analysis to the next."""
        if (key := (compute, *arguments)) not in self._derived:
            self._derived[key] = compute(self, *arguments)
        return self._derived[key]

    def all(self, kind: type[Node]) -> list[Node]:
        return self._by_type.get(kind, [])

    def scope_of(self, node: ast.AST) -> ast.AST:
        """The function, class or module whose code the node is part of."""
        return self._owner[node]

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parent:
            node = self.parent[node]
            yield node

    def enclosing(self, node: ast.AST) -> Iterator[ast.AST]:
        """Ancestors up to, and including, the node's scope."""
        scope = self.scope_of(node)
        while node is not scope:
            node = self.parent[node]
            yield node

    def statement_of(self, node: ast.AST) -> ast.stmt:
        while not isinstance(node, ast.stmt):
            node = self.parent[node]
        return node

    def _offset(self, line: int, byte_column: int) -> int:
        text = self.lines[line - 1]
        return self._starts[line - 1] + (byte_column if text.isascii() else len(text.encode()[:byte_column].decode()))

    def span(self, node: Located) -> tuple[int, int]:
        assert node.end_lineno is not None and node.end_col_offset is not None
        return self._offset(node.lineno, node.col_offset), self._offset(node.end_lineno, node.end_col_offset)

    def start_of_line(self, line: int) -> int:
        return self._starts[line - 1]

    def end_of_line(self, node: Located) -> int:
        return self._starts[node.end_lineno or node.lineno]

    def _before(self, node: Located) -> str:
        return self.text[self._starts[node.lineno - 1] : self.span(node)[0]]

    def indent_of(self, statement: ast.stmt) -> str:
        return self._before(statement).rpartition("\f")[2]

    def starts_line(self, statement: ast.stmt) -> bool:
        is_elif = isinstance(statement, ast.If) and self.text.startswith("elif", self.span(statement)[0])
        return not is_elif and not self._before(statement).strip() and not self._continues_line(statement)

    def _continues_line(self, statement: ast.stmt) -> bool:
        above = self.lines[statement.lineno - 2].rstrip("\r\n") if statement.lineno > 1 else ""
        return above.endswith("\\") and "#" not in above

    def indent_step(self, statement: ast.stmt) -> str:
        """One level of indentation, as the nearest block has it."""
        for block in itertools.chain(self.ancestors(statement), self.tree.body):
            body = getattr(block, "body", None)
            if isinstance(block, ast.stmt) and body and not self._before(body[0]).strip():
                return self.indent_of(body[0]).removeprefix(self.indent_of(block)) or "    "
        return "    "

    def _place(self, statement: ast.stmt) -> tuple[list[ast.stmt], int]:
        if statement not in self._places:
            for field in ("body", "orelse", "finalbody"):
                siblings = getattr(self.parent[statement], field, [])
                self._places.update({sibling: (siblings, index) for index, sibling in enumerate(siblings)})
        return self._places[statement]

    def next_sibling(self, statement: ast.stmt) -> ast.stmt | None:
        siblings, index = self._place(statement)
        return siblings[index + 1] if index + 1 < len(siblings) else None

    def earlier_siblings(self, statement: ast.stmt) -> list[ast.stmt]:
        siblings, index = self._place(statement)
        return siblings[:index]

    def later_siblings(self, statement: ast.stmt) -> list[ast.stmt]:
        siblings, index = self._place(statement)
        return siblings[index + 1 :]

    @functools.cached_property
    def names(self) -> dict[str, list[ast.Name]]:
        found = defaultdict(list)
        for name in self.all(ast.Name):
            found[name.id].append(name)
        return found

    @functools.cached_property
    def attributes(self) -> dict[str, list[ast.Attribute]]:
        found = defaultdict(list)
        for attribute in self.all(ast.Attribute):
            found[attribute.attr].append(attribute)
        return found

    def statements_on_line(self, first: ast.stmt) -> list[ast.stmt]:
        """`first` and the statements that follow it after semicolons."""
        line = [first]
        while (following := self.next_sibling(line[-1])) and not self.starts_line(following):
            line.append(following)
        return line

    def line_leader(self, node: ast.AST) -> ast.stmt:
        """The smallest statement around or before `node` that a new line can be put in front of."""
        statement = self.statement_of(node)
        while not self.starts_line(statement):
            siblings, index = self._place(statement)
            statement = siblings[index - 1] if index else self.statement_of(self.parent[statement])
        return statement

    @functools.cached_property
    def imports_runtime(self) -> bool:
        return any(alias.name == "autohalf" for statement in self.all(ast.Import) for alias in statement.names)

    @functools.cached_property
    def reminders(self) -> dict[str, tuple[int, str]]:
        """The comments that are kept for `undo`: by what each is about, its line and what that was before."""
        found = {}
        for number, line in enumerate(self.lines, 1) if REMINDER in self.text else ():
            if line.startswith(REMINDER) and not any(s.lineno <= number <= (s.end_lineno or 0) for s in self.tree.body):
                kind, _, earlier = line.removeprefix(REMINDER).rstrip("\r\n").partition(" was ")
                found[kind] = number, earlier
        return found

    @functools.cached_property
    def runtime_alias(self) -> str:
        """The name under which this file imports, or will import, autohalf."""
        for statement in self.all(ast.Import):
            for alias in statement.names:
                if alias.name == "autohalf":
                    return alias.asname or alias.name
        taken = {*self.names_like_ours, *self.names_from_elsewhere} | {
            n for n in self.names if n.startswith("autohalf")
        }
        return next(name for count in itertools.count() if (name := "autohalf" + "_" * count) not in taken)

    @functools.cached_property
    def names_like_ours(self) -> dict[str, ast.AST]:
        """The file's variables, in any scope, whose name starts with "autohalf", each with a place that binds it."""
        nodes = (node for found in self._by_type.values() for node in found) if "autohalf" in self.text else ()
        return {name: node for node in nodes if (name := _name_bound_by(self, node)) and name.startswith("autohalf")}

    @functools.cached_property
    def ignore_comments(self) -> dict[int, list[str]]:
        """By line, the rules that a comment switches off. An empty list means all."""
        found = {}
        if _IGNORE.search(self.text):
            for token in tokenize.generate_tokens(io.StringIO(self.text, newline=None).readline):
                if token.type == tokenize.COMMENT and (match := _IGNORE.search(token.string)):
                    found[token.start[0]] = (match.group(1) or "").replace(",", " ").split()
        return found

    def is_ignored(self, rule: str, node: Located) -> bool:
        """By a comment on the node's own statement, or on the first line of a block around it."""
        if not self.ignore_comments:
            return False
        statement = self.statement_of(node)
        last = statement.lineno if hasattr(statement, "body") else statement.end_lineno or 0
        lines = {*range(statement.lineno, last + 1), node.lineno}
        lines |= {ancestor.lineno for ancestor in self.ancestors(statement) if isinstance(ancestor, ast.stmt)}
        return any(not (rules := self.ignore_comments[n]) or rule in rules for n in lines & self.ignore_comments.keys())


def _name_bound_by(source: Source, node: ast.AST) -> str | None:
    match node:
        case ast.Name(name, ast.Store() | ast.Del()) | ast.arg(name):
            return name
        case ast.alias(name, alias):
            is_ours = name == "autohalf" or (name.startswith("autohalf.") and not alias)
            is_ours &= isinstance(source.parent[node], ast.Import)
            return None if is_ours else alias or name.partition(".")[0]
    # Definitions, `except ... as`, the captures of `case`, and type parameters.
    bound = getattr(node, "name", None) or getattr(node, "rest", None)
    return bound if isinstance(bound, str) else None


def calls_run_by(node: ast.AST) -> Iterator[ast.Call]:
    """The calls that running `node` makes itself: not those in the functions that it defines, or in nested blocks."""
    pending = [node]
    while pending:
        item = pending.pop()
        if isinstance(item, ast.Call):
            yield item
        pending += [child for child in trees.children(item) if not isinstance(child, ast.stmt | ast.Lambda)]


def last_name(expression: ast.AST) -> str | None:
    """`net` for `net`, `self.net` and `self.net[0]`."""
    while isinstance(expression, ast.Subscript):
        expression = expression.value
    if isinstance(expression, ast.Attribute):
        return expression.attr
    return expression.id if isinstance(expression, ast.Name) else None
