"""Runs a script on `Value`s, through both sides of each branch, and notes where a flaw reaches the training.

A figure that is only logged is no obstacle. Where nothing is known, as inside a library, nothing is reported.
"""

import ast
import re
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any

from .. import trees
from ..patterns.hazards import Hazard
from ..source import Function, Source, last_name
from . import calls, tensor_ops
from .objects import Class, Instance, Routine, method
from .tensor_ops import KEPT, Op
from .values import SHARED, UNKNOWN, VARIES, Form, Value, either, element, flattened, keyed, many, size_along, unpacked

if TYPE_CHECKING:
    from .. import Analysis

MAX_DEPTH, MAX_EXPRESSIONS = 16, 200_000
_DECIDED = (
    "it steers training by a figure that each rank would count from its own samples; "
    "a loss holds the whole batch's value only after its backward call"
)
_STEERING = re.compile(r"step|save\w*|(load_)?state_dict|deepcopy")


class Flow:
    def __init__(self, analysis: "Analysis", loaders: Iterable[ast.expr], *, judges_decisions: bool) -> None:
        self.project, self._training_loops = analysis.project, analysis.training_loops
        self.backward_sites = {site.call: site for site in analysis.backward_sites if site.kind == "backward"}
        self.store: dict[Any, Value] = {}  # by scope or instance, and name
        self._loaders, self._judges_decisions = set(loaders), judges_decisions
        pads = self.project.calls_by_name.get("pad_sequence", ())
        is_batch_first = all("batch_first=True" in ast.unparse(call) for _, call in pads)
        self._batch = Value(has_samples=True, axis=0 if is_batch_first else None, form=Form.BATCH)
        self._running: list[tuple[Routine, list[Value]]] = []  # each with what it has returned
        self._visited: set[ast.AST] = set()
        self._made_in_step: set[Hashable] | None = None
        self._expressions, self._found = 0, dict[Hazard, None]()

    def hazards(self) -> list[Hazard]:
        self._block(self.project.entry, self.project.entry.tree.body)
        for loop, source in self._training_loops.items():
            if loop not in self._visited:
                self._start_at(source, source.scope_of(loop))
        return list(self._found)

    def _start_at(self, source: Source, scope: ast.AST) -> None:
        """A library calls it, as one that parses the command line does."""
        self._expressions = 0
        if not isinstance(scope, Function):
            return self._block(source, scope.body)  # type: ignore[attr-defined]
        op, cls, owner = Op(source, scope, options={"**": SHARED}), source.scope_of(scope), None
        if isinstance(cls, ast.ClassDef):
            (owner,) = calls.construct(self, Class(source, cls), op).objects
        calls.run(self, Routine(source, scope, owner), op)
        return None

    def backward(self, loss: Value) -> Value:
        is_scaled = loss.growth and loss.has_mean and not loss.has_samples  # a library's loss may be a sum itself
        if hazard := loss.flaw or (loss.counted if is_scaled else None):
            self._found[hazard] = None
        if loss.is_own:  # from here on, it holds the whole batch's value
            self.store = {key: _replaced(value, loss) for key, value in self.store.items()}
        return SHARED

    def decide(self, op: Op, *figures: Value) -> None:
        if self._judges_decisions and any(figure.is_own and not figure.has_samples for figure in figures):
            self._found[op.hazard(_DECIDED)] = None

    def may_enter(self, function: ast.AST) -> bool:
        is_running = any(routine.node is function for routine, _ in self._running)
        return not is_running and len(self._running) < MAX_DEPTH and self._expressions < MAX_EXPRESSIONS

    def enter(self, routine: Routine, arguments: dict[str, Value]) -> Value:
        source, node = routine.source, routine.node
        if isinstance(node, ast.Lambda):
            keys = {(source.scope_of(node), name): value for name, value in arguments.items()}
            outer = {key: self.store[key] for key in keys if key in self.store}
        else:
            keys, outer = {(node, name): value for name, value in arguments.items()}, {}
        self.store.update(keys)
        if self._made_in_step is not None:
            self._made_in_step.update(keys)
        self._running.append((routine, results := []))
        if isinstance(node, ast.Lambda):
            results.append(self.value_of(source, node.body))
        else:
            self._block(source, node.body)
        self._running.pop()
        self.store.update(outer)
        return either(results)

    def _block(self, source: Source, statements: list[ast.stmt]) -> None:
        for statement in statements:
            if self._statement(source, statement):
                break

    def _statement(self, source: Source, node: ast.stmt) -> bool:
        """True if the statements after it cannot run."""
        match node:
            case ast.Assign(targets, value):
                result = self.value_of(source, value)
                for target in targets:
                    self.assign(source, target, result)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self.assign(source, target, self.value_of(source, value))
            case ast.AugAssign(target, operator, value):
                self.assign(source, target, self._combined(source, node, operator, target, value))
            case ast.Expr(value):
                self.value_of(source, value)
            case ast.Return(ast.expr() as value) if self._running:
                self._running[-1][1].append(self.value_of(source, value))
            case ast.If():
                return self._branch(source, node)
            case ast.For() | ast.While():
                self._loop(source, node)
            case ast.With(items, body):
                for item in items:
                    value_given = self.value_of(source, item.context_expr)
                    if item.optional_vars:
                        self.assign(source, item.optional_vars, value_given)
                self._block(source, body)
            case ast.Try(body, _, orelse, finalbody):
                self._block(source, [*body, *orelse, *finalbody])
        return isinstance(node, ast.Return)

    def _branch(self, source: Source, node: ast.If) -> bool:
        if (test := self._test(source, node)) is not VARIES:
            return any(self._statement(source, statement) for statement in (node.body if test else node.orelse))
        before = dict(self.store)
        self._block(source, node.body)
        taken, self.store = self.store, before
        self._block(source, node.orelse)
        if not isinstance(node.body[-1], ast.Continue | ast.Raise):
            for key, value in taken.items():
                if (other := self.store.get(key)) is not value:
                    self.store[key] = value if other is None else either([value, other])
        return False

    def _test(self, source: Source, node: ast.If | ast.While) -> Any:
        for part in trees.walk(node.test):
            if (
                isinstance(part, ast.Compare)
                and ast.unparse(part.comparators[0]) != "0"
                and source.derived(_steers, node)
            ):
                sides = (self.value_of(source, side) for side in (part.left, *part.comparators))
                self.decide(Op(source, part), *sides)
        return self.value_of(source, node.test).constant

    def _loop(self, source: Source, node: ast.For | ast.While) -> None:
        self._visited.add(node)
        each = element(self.value_of(source, node.iter)) if isinstance(node, ast.For) else SHARED
        trains, outer = node in self._training_loops, self._made_in_step
        self._forget_constants(source, node)
        for step in range(2 if trains else 1):  # the second sees what the first has left
            if trains and outer is None:
                self._made_in_step = set()
            if step and outer is None:
                self.store |= {key: held.but(is_carried=True) for key, held in self.store.items() if held.has_samples}
            if isinstance(node, ast.For):
                self.assign(source, node.target, each)
            self._block(source, node.body)
        self._made_in_step = outer
        if isinstance(node, ast.While):
            self._test(source, node)

    def _forget_constants(self, source: Source, loop: ast.AST) -> None:
        for target in source.derived(_assigned_in, loop):
            if (value := self.store.get(key := self._key(source, target))) and value.constant is not VARIES:
                self.store[key] = value.but(constant=VARIES)

    def _key(self, source: Source, node: ast.Name) -> tuple[Hashable, str]:
        bindings = self.project.bindings(source, node)
        scopes = [binding.source.scope_of(binding.node) for binding in bindings]
        return (source.tree if source.tree in scopes or not scopes else scopes[0]), node.id

    def _keys(self, source: Source, target: ast.expr) -> list[tuple[Hashable, str]]:
        if isinstance(target, ast.Name):
            return [self._key(source, target)]
        if isinstance(target, ast.Attribute):
            return [(each, target.attr) for each in self.value_of(source, target.value).objects]
        return []

    def assign(self, source: Source, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Tuple(parts) | ast.List(parts):
                for place, part in enumerate(parts):
                    is_nested = value.form is Form.BATCH and isinstance(part, ast.Tuple | ast.List)
                    self.assign(source, part, value if is_nested else unpacked(value, place, len(parts)))
            case ast.Starred(inner):
                self.assign(source, inner, many(value))
            case ast.Subscript(inner, index):
                if getattr(index, "value", None) == "lr":
                    self.decide(Op(source, target), value)
                self._set_item(Op(source, target), inner, self.value_of(source, index).constant, value)
            case ast.Attribute(inner, "data"):
                self.write(Op(source, target), inner, value)
            case _:
                for key in self._keys(source, target):
                    self.store[key] = value
                    if self._made_in_step is not None:
                        self._made_in_step.add(key)

    def _set_item(self, op: Op, container: ast.expr, key: Any, value: Value) -> None:
        if (held := self.value_of(op.source, container)).keys is not None:
            self.assign(op.source, container, keyed(held.entries | {key: value}))
        elif held.items is not None:
            self.assign(op.source, container, many(either([*held.items, value]).but(constant=VARIES)))
        elif value.is_own and held.form is not Form.BATCH:
            self.write(op, container, either([held, value.but(is_picked=False, axis=held.axis, form=None)]))

    def write(self, op: Op, target: ast.expr, value: Value) -> None:
        """Into a tensor's memory."""
        while isinstance(target, ast.Call | ast.Subscript) or getattr(target, "attr", None) == "data":
            target = getattr(target.func, "value", None) if isinstance(target, ast.Call) else target.value  # type: ignore[assignment,attr-defined]
        for key in self._keys(op.source, target):
            outlasts_the_step = self._made_in_step is not None and key not in self._made_in_step
            is_memory = outlasts_the_step and not self.store.get(key, SHARED).has_samples
            self.store[key] = op.spoil(value, KEPT) if value.has_samples and is_memory else value

    def value_of(self, source: Source, node: ast.expr) -> Value:
        self._expressions += 1
        if node in self._loaders:
            return many(self._batch)
        match node:
            case ast.Constant(constant):
                return Value(constant=constant)
            case ast.Name():
                return self.store.get(self._key(source, node)) or self._defined(source, node)
            case ast.Attribute(owner) if not self.project.meanings(source, node):
                return self.member(source, node, self.value_of(source, owner))
            case ast.Attribute():
                return self._defined(source, node)
            case ast.Call():
                return calls.evaluate_call(self, source, node)
            case ast.BinOp(left, operator, right):
                return self._combined(source, node, operator, left, right)
            case ast.UnaryOp(operator, operand):
                return _negated(operator, self.value_of(source, operand))
            case ast.Compare(left, [operator], [right]):
                return _compared(Op(source, node), operator, self.value_of(source, left), self.value_of(source, right))
            case ast.Subscript():
                return self._item(source, node)
            case ast.Tuple(parts) | ast.List(parts):
                listed = Value(items=tuple(self.value_of(source, part) for part in parts))
                return many(flattened(listed)) if any(isinstance(part, ast.Starred) for part in parts) else listed
            case ast.Dict(keys, parts):
                known = [self.value_of(source, key).constant if key else VARIES for key in keys]
                return keyed({key: self.value_of(source, part) for key, part in zip(known, parts, strict=True)})
            case ast.ListComp(result, loops) | ast.GeneratorExp(result, loops) | ast.DictComp(_, result, loops):
                return self._comprehension(source, result, loops)
            case ast.IfExp(test, yes, no):
                chosen = self.value_of(source, test).constant
                return either(
                    self.value_of(source, side) for side in ([yes, no] if chosen is VARIES else [yes if chosen else no])
                )
            case ast.BoolOp(_, parts):
                return either([self.value_of(source, part) for part in parts]).but(constant=VARIES)
            case ast.NamedExpr(target, inner):
                self.assign(source, target, value := self.value_of(source, inner))
                return value
            case ast.Starred(inner):
                return self.value_of(source, inner)
            case ast.Lambda():
                return Value(objects=(Routine(source, node),))
        return SHARED

    def _defined(self, source: Source, node: ast.expr) -> Value:
        found = [(binding.source, binding.node) for binding in self.project.definitions(source, node)]
        classes = [Class(owner, each) for owner, each in found if isinstance(each, ast.ClassDef)]
        return Value(objects=(*classes, *(Routine(owner, each) for owner, each in found if isinstance(each, Function))))

    def member(self, source: Source, node: ast.Attribute, owner: Value) -> Value:
        instances, found = [each for each in owner.objects if isinstance(each, Instance)], []
        if isinstance(node.value, ast.Call) and last_name(node.value.func) == "super" and self._running:
            routine = self._running[-1][0]
            if routine.owner and isinstance(cls := source.scope_of(routine.node), ast.ClassDef):
                inherited = method(self.project, Class(source, cls).bases(self.project), node.attr, routine.owner)
                return Value(objects=(inherited,)) if inherited else SHARED
        for instance in instances:
            if (instance, node.attr) in self.store:
                found.append(self.store[instance, node.attr])
            elif own := method(self.project, [instance.cls], node.attr, instance):
                is_property = own.is_decorated("property")
                found.append(calls.run(self, own, Op(source, node)) if is_property else Value(objects=(own,)))
        if node.attr in owner.entries:
            return owner.entries[node.attr]
        if instances:
            return owner if node.attr == "module" and not found else either(found)
        return tensor_ops.attribute(Op(source, node, node.attr), flattened(owner)).but(objects=())

    def _combined(self, source: Source, node: Any, operator: ast.operator, left: ast.expr, right: ast.expr) -> Value:
        a, b = self.value_of(source, left), self.value_of(source, right)
        if a.items and b.items and isinstance(operator, ast.Add) and not a.is_open and not b.is_open:
            return Value(items=a.items + b.items)
        if a.items is not None or b.items is not None:
            return many(either([*(a.items or ()), *(b.items or ())]).but(constant=VARIES))
        return tensor_ops.arithmetic(Op(source, node), type(operator), a, b)

    def _item(self, source: Source, node: ast.Subscript) -> Value:
        value = self.value_of(source, node.value)
        first, *rest = node.slice.elts if isinstance(node.slice, ast.Tuple) and node.slice.elts else [node.slice]
        indices = [self.value_of(source, each) for each in (first, *rest)]
        place = indices[0].constant
        if value.keys is not None and isinstance(place, str):
            return value.entries.get(place, UNKNOWN)
        if value.items is not None:
            if isinstance(first, ast.Slice):
                return many(element(value).but(constant=VARIES))
            is_exact = not value.is_open and isinstance(place, int) and -len(value.items) <= place < len(value.items)
            return value.items[place] if is_exact else element(value).but(constant=VARIES)
        if value.form is Form.SHAPE:
            return value if isinstance(first, ast.Slice) and not first.lower else size_along(value, place)
        if place == "loss":
            return tensor_ops.attribute(Op(source, node, place), value)
        index = next((each for each in indices if each.has_samples), SHARED)
        return tensor_ops.indexed(Op(source, node), value, index, first, rest)

    def _comprehension(self, source: Source, result: ast.expr, loops: list[ast.comprehension]) -> Value:
        names = [name for loop in loops for name in trees.walk(loop.target) if isinstance(name, ast.Name)]
        outer = {key: self.store[key] for key in (self._key(source, name) for name in names) if key in self.store}
        for loop in loops:
            self.assign(source, loop.target, element(self.value_of(source, loop.iter)).but(constant=VARIES))
        value = self.value_of(source, result)
        self.store.update(outer)
        return many(value)


def _replaced(value: Value, loss: Value) -> Value:
    if value.items and any(item is loss for item in value.items):
        return value.but(items=tuple(UNKNOWN if item is loss else item for item in value.items))
    return UNKNOWN if value is loss else value


def _negated(operator: ast.unaryop, value: Value) -> Value:
    if isinstance(operator, ast.Not):
        return SHARED if value.constant is VARIES else Value(constant=not value.constant)
    is_negative = isinstance(operator, ast.USub) and isinstance(value.constant, int | float)
    return value.but(constant=-value.constant if is_negative else VARIES)


def _compared(op: Op, operator: ast.cmpop, a: Value, b: Value) -> Value:
    is_equality = isinstance(operator, ast.Eq | ast.Is)
    if VARIES not in (a.constant, b.constant) and (is_equality or isinstance(operator, ast.NotEq | ast.IsNot)):
        return Value(constant=(a.constant == b.constant) == is_equality)
    if isinstance(operator, ast.Is | ast.IsNot | ast.In | ast.NotIn) or not (a.has_samples or b.has_samples):
        return SHARED
    result = tensor_ops.each_by_itself(op, [a, b]).but(form=Form.MASK)
    return op.spoil(result, tensor_ops.STATISTIC) if a.has_mean or b.has_mean or a.flaw or b.flaw else result


def _assigned_in(source: Source, loop: ast.AST) -> list[ast.Name]:
    return [node for node in trees.walk(loop) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def _steers(source: Source, branch: ast.If | ast.While) -> bool:
    """Whether it ends training, counts towards that, takes a step, or keeps or loads weights."""
    for node in (node for statement in (*branch.body, *branch.orelse) for node in trees.walk(statement)):
        match node:
            case (
                ast.Break()
                | ast.AugAssign(_, ast.Add(), ast.Constant(1))
                | ast.Subscript(_, ast.Constant("lr"), ast.Store())
            ):
                return True
            case ast.Name(name) | ast.Attribute(_, name) if _STEERING.fullmatch(name):
                if isinstance(source.parent[node], ast.Call) and (name != "step" or isinstance(node, ast.Attribute)):
                    return True
    return False
