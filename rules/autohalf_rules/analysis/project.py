"""The script with its local files, and what each name in them may refer to."""

import ast
import builtins
import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from .reachability import dormant_calls
from .runtime_names import current_name
from .source import Function, Result, Source, last_name

# (importing file, module as written, with its leading dots) -> imported file
ImportLinks = Mapping[tuple[str, str], str]
DYNAMIC = "?"  # starts the "module" of a file that is loaded by a computed name

_NOTHING: list[Any] = []  # shared, since most callees have no meaning and no name
MAX_HOPS = 6
MAX_FAN_OUT = 24  # keeps the analysis linear where a name such as `model` is bound all over a large project


@dataclass(eq=False, slots=True)  # a frozen one takes three times as long to make
class Binding:
    """One place that gives a variable or an attribute a value."""

    source: Source
    kind: Literal["import", "function", "class", "parameter", "value", "element"]
    node: ast.AST  # the target, definition, parameter or alias
    value: ast.expr | None = None  # for "element": what is unpacked, iterated over or added to the variable
    dotted: str = ""  # for "import"


Meaning = Binding | Source | str  # a string is the full name of something outside the project


class Project:
    def __init__(self, sources: dict[str, Source], entry: str, links: ImportLinks) -> None:
        self.sources = sources
        self.entry, self.links = self.sources[entry], links
        self.attributes: dict[str, list[Binding]] = defaultdict(list)
        self.methods: dict[str, list[Binding]] = defaultdict(list)
        self.calls_by_name: dict[str | None, list[tuple[Source, ast.Call]]] = defaultdict(list)
        self._variables: dict[ast.AST, dict[str, list[Binding]]] = defaultdict(lambda: defaultdict(list))
        self._declared_outside: set[tuple[ast.AST, str]] = set()
        self._meanings: dict[ast.AST, list[Meaning]] = {}
        self._variable_meanings: dict[int, list[Meaning]] = {}
        self._full_names: dict[ast.AST, list[str]] = {}
        self._derived: dict[tuple, Any] = {}
        self._by_source: dict[int, dict[Source, list[Binding]]] = {}
        self._stars: dict[Source, list[str]] = defaultdict(list)
        self.calls: list[tuple[Source, ast.Call]] = []  # without those that this script never reaches
        loaded = {path for (_, module), path in links.items() if module.startswith(DYNAMIC)}
        dormant = dormant_calls(list(self.sources.values()), self.entry, loaded)
        for source in self.sources.values():
            self._index(source, dormant)
        if any(self._stars.values()):  # `import *` carries names from file to file, ours among them
            shared = {name for source in self.sources.values() for name in source.names_like_ours}
            for source in self.sources.values():
                source.names_from_elsewhere = shared

    def _index(self, source: Source, dormant: set[ast.AST]) -> None:
        for declaration in (*source.all(ast.Global), *source.all(ast.Nonlocal)):
            self._declared_outside |= {(source.scope_of(declaration), n) for n in declaration.names}  # type: ignore[attr-defined]
        for alias in source.all(ast.alias):
            self._index_import(source, alias)
        functions: list[Function] = [*source.all(ast.FunctionDef), *source.all(ast.AsyncFunctionDef)]
        for function in functions:
            self._bind(function.name, binding := Binding(source, "function", function))
            if isinstance(source.scope_of(function), ast.ClassDef):
                self.methods[function.name].append(binding)
        for cls in source.all(ast.ClassDef):
            self._bind(cls.name, Binding(source, "class", cls))
        for parameter in source.all(ast.arg):
            self._bind(parameter.arg, Binding(source, "parameter", parameter))
        for target in (*source.all(ast.Name), *source.all(ast.Attribute), *source.all(ast.Subscript)):
            if isinstance(target.ctx, ast.Store):  # type: ignore[attr-defined]
                self._bind_target(source, target, *_assigned(source, target))  # type: ignore[arg-type]
        for call in source.all(ast.Call):
            if call not in dormant:
                self.calls.append((source, call))
                self.calls_by_name[last_name(call.func)].append((source, call))
            if isinstance(call.func, ast.Attribute) and call.func.attr in ("append", "extend", "update") and call.args:
                self._bind_target(source, call.func.value, "element", call.args[0])

    def _index_import(self, source: Source, alias: ast.alias) -> None:
        statement = source.parent[alias]
        if isinstance(statement, ast.ImportFrom):
            module = "." * statement.level + (statement.module or "")
            if alias.name == "*":
                self._stars[source].append(module)
            name, dotted = alias.asname or alias.name, module + ("." if statement.module else "") + alias.name
        else:
            name = alias.asname or alias.name.partition(".")[0]
            dotted = alias.name if alias.asname else name
        self._bind(name, Binding(source, "import", alias, dotted=dotted))

    def _bind_target(
        self, source: Source, target: ast.expr, kind: Literal["value", "element"], value: ast.expr | None
    ) -> None:
        while isinstance(target, ast.Subscript):
            target, kind = target.value, "element"
        if isinstance(target, ast.Name):
            self._bind(target.id, Binding(source, kind, target, value))
        elif isinstance(target, ast.Attribute):
            self.attributes[target.attr].append(Binding(source, kind, target, value))

    def _bind(self, name: str, binding: Binding) -> None:
        source = binding.source
        scope = source.scope_of(binding.node)
        only_modifies = isinstance(binding.node, ast.Name) and isinstance(binding.node.ctx, ast.Load)
        while scope is not source.tree and (
            (scope, name) in self._declared_outside or (only_modifies and name not in self._variables[scope])
        ):
            scope = source.scope_of(scope)
        self._variables[scope][name].append(binding)

    def bindings(self, source: Source, name: ast.Name) -> list[Binding]:
        scope = first = source.scope_of(name)
        while scope is not source.tree:
            if name.id in self._variables[scope] and (scope is first or not isinstance(scope, ast.ClassDef)):
                return self._variables[scope][name.id]
            scope = source.scope_of(scope)
        return self._variables[scope].get(name.id, [])

    def is_local(self, scope: ast.AST, name: str) -> bool:
        """Not declared global or nonlocal."""
        return (scope, name) not in self._declared_outside

    def imports_of(self, source: Source) -> dict[str, str]:
        """The file's top-level imports: full name by local name."""
        found = self._variables[source.tree].items()
        return {name: binding.dotted for name, bindings in found for binding in bindings if binding.kind == "import"}

    def meanings(self, source: Source, expression: ast.expr) -> list[Meaning]:
        """What a name or a dotted name stands for, through imports and aliases. Empty for an object's attribute."""
        if (found := self._meanings.get(expression)) is None:
            self._meanings[expression] = _NOTHING  # an alias may lead back to itself
            found = self._meanings[expression] = self._resolve(source, expression) or _NOTHING
        return found

    def full_names(self, source: Source, expression: ast.expr) -> list[str]:
        if (names := self._full_names.get(expression)) is None:
            names = [current_name(meaning) for meaning in self.meanings(source, expression) if isinstance(meaning, str)]
            names = self._full_names[expression] = names or _NOTHING
        return names

    def is_call_to(self, source: Source, node: ast.AST | None, *names: str) -> bool:
        return (
            isinstance(node, ast.Call)
            and bool(found := self.full_names(source, node.func))
            and any(map(names.__contains__, found))
        )

    def calls_to(self, *names: str) -> Iterator[tuple[Source, ast.Call]]:
        return (self.calls[place] for place in sorted({p for name in names for p in self._places.get(name, ())}))

    @functools.cached_property
    def _places(self) -> dict[str, list[int]]:
        """Among the `calls`, by the full name of what is called."""
        found = defaultdict(list)
        for place, (source, call) in enumerate(self.calls):
            for name in self.full_names(source, call.func):
                found[name].append(place)
        return found

    def derived(self, compute: Callable[..., Result], *arguments: Hashable) -> Result:
        """`compute(self, *arguments)`, worked out once."""
        if (key := (compute, *arguments)) not in self._derived:
            self._derived[key] = compute(self, *arguments)
        return self._derived[key]

    def _resolve(self, source: Source, expression: ast.expr) -> list[Meaning]:
        found: list[Meaning] = []
        if type(expression) is ast.Name:
            if bindings := self.bindings(source, expression):
                if (key := id(bindings)) not in self._variable_meanings:
                    self._variable_meanings[key] = _NOTHING
                    self._variable_meanings[key] = list(dict.fromkeys(self._follow(bindings, 0)))
                return self._variable_meanings[key]
            found += self._member(source, expression.id, 0)
            if hasattr(builtins, expression.id):
                found.append(f"builtins.{expression.id}")
        elif type(expression) is ast.Attribute:
            for owner in self.meanings(source, expression.value):
                if type(owner) is str:
                    found.append(f"{owner}.{expression.attr}")
                elif type(owner) is Source:
                    found += self._member(owner, expression.attr, 0)
        return found if len(found) < 2 else list(dict.fromkeys(found))

    def _follow(self, bindings: list[Binding], hops: int) -> Iterator[Meaning]:
        for binding in bindings:
            if binding.kind == "import":
                yield from self._imported(binding.source, binding.dotted, hops)
            elif binding.kind == "value" and isinstance(binding.value, ast.Name | ast.Attribute):
                aliased = self.meanings(binding.source, binding.value)
                static = [m for m in aliased if not isinstance(m, Binding) or m.kind in ("function", "class")]
                yield from static or [binding]
            else:
                yield binding

    def _imported(self, source: Source, dotted: str, hops: int) -> Iterator[Meaning]:
        stem = dotted.lstrip(".")
        package, _, name = stem.rpartition(".")
        package = dotted[: len(dotted) - len(stem)] + package
        members = list(self._member(owner, name, hops + 1)) if (owner := self._linked(source, package)) else []
        if linked := self._linked(source, dotted):
            yield linked
        yield from members or ([] if linked else [dotted])

    def _linked(self, source: Source, module: str) -> Source | None:
        return self.sources.get(self.links.get((source.path, module), ""))

    def _member(self, module: Source, name: str, hops: int) -> Iterator[Meaning]:
        if hops > MAX_HOPS:
            return
        if bindings := self._variables[module.tree].get(name):
            yield from self._follow(bindings, hops)
            return
        if submodule := self.sources.get(module.path.removesuffix("__init__.py") + name + ".py"):
            yield submodule
        stars = {star: self._linked(module, star) for star in self._stars[module]}
        local = [found for linked in stars.values() if linked for found in self._member(linked, name, hops + 1)]
        outside = [f"{star}.{name}" for star, linked in stars.items() if not linked]
        own: list[Meaning] = [found for found in local if not isinstance(found, str)]
        yield from own or [*local, *outside]

    def definitions(self, source: Source, expression: ast.expr) -> list[Binding]:
        """Where a variable or an attribute gets its values. Attributes are matched by name alone."""
        found = [meaning for meaning in self.meanings(source, expression) if isinstance(meaning, Binding)]
        if found or not isinstance(expression, ast.Attribute) or self.meanings(source, expression):
            return found
        return self._nearest(source, self.attributes.get(expression.attr, []))

    def _nearest(self, source: Source, bindings: list[Binding]) -> list[Binding]:
        """`bindings` is one of this project's own lists."""
        if len(bindings) <= MAX_FAN_OUT:
            return bindings
        if (by_source := self._by_source.get(id(bindings))) is None:
            by_source = self._by_source[id(bindings)] = defaultdict(list)
            for binding in bindings:
                by_source[binding.source].append(binding)
        return by_source.get(source, bindings)[:MAX_FAN_OUT]

    def methods_named(self, source: Source, name: str) -> list[Binding]:
        return self._nearest(source, self.methods.get(name, []))

    def arguments_for(
        self, parameter: Binding, callers: list[tuple[Source, ast.Call]] | None = None
    ) -> Iterator[tuple[Source, ast.expr]]:
        """What the project's calls pass for a parameter. The `callers` are by default those that name the function."""
        source, function = parameter.source, parameter.source.scope_of(parameter.node)
        if not isinstance(function, Function) or not isinstance(parameter.node, ast.arg):
            return
        positional, name = [*function.args.posonlyargs, *function.args.args], function.name
        if isinstance(owner := source.scope_of(function), ast.ClassDef):
            is_static = any(last_name(decorator) == "staticmethod" for decorator in function.decorator_list)
            positional, name = positional[not is_static :], owner.name if name == "__init__" else name
        index = positional.index(parameter.node) if parameter.node in positional else None
        signature = function.args
        defaults = [
            *zip(reversed(positional), reversed(signature.defaults), strict=False),
            *zip(signature.kwonlyargs, signature.kw_defaults, strict=True),
        ]
        yield from (
            (source, value)
            for owner, value in defaults
            if owner is parameter.node and isinstance(value, ast.Name | ast.Attribute)
        )
        for caller, call in (callers or self.calls_by_name.get(name, []))[:MAX_FAN_OUT]:
            if index is not None and index < len(call.args):
                yield caller, call.args[index]
            yield from ((caller, given.value) for given in call.keywords if given.arg == parameter.node.arg)


def _assigned(source: Source, target: ast.expr) -> tuple[Literal["value", "element"], ast.expr | None]:
    holder = source.parent[target]
    if isinstance(holder, ast.Assign | ast.AnnAssign | ast.NamedExpr):
        return "value", holder.value
    if isinstance(holder, ast.Tuple | ast.List | ast.Starred):
        kind, value = _assigned(source, holder)
        targets = getattr(holder, "elts", [])
        if kind == "value" and isinstance(value, ast.Tuple) and len(value.elts) == len(targets) > 0:
            return "value", value.elts[targets.index(target)]
        return "element", value
    fields = (getattr(holder, field, None) for field in ("iter", "context_expr", "value"))
    return "element", next((value for value in fields if isinstance(value, ast.expr)), None)
