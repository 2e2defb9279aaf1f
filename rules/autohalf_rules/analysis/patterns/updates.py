"""The runs of lines that make up an update: model calls, backward passes, optimizer steps and loops over weights."""

import ast
import itertools
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, NamedTuple

from .. import trees
from ..backward_sites import BackwardSite
from ..model_calls import Grade
from ..readers import always_assigns, readers
from ..source import Source, last_name
from .host_work import functions_run, is_in_place_op, is_loop_over_weights, leads_to_the_host
from .lifted_lines import in_running_order, inputs, names_in, targets, why_noticed

if TYPE_CHECKING:
    from .. import Analysis

_UPDATING_CALLS = ("backward", "step", "zero_grad")
_SWITCHES = ("train", "eval", "requires_grad_")
_CONTEXTS = ("autocast", "no_grad", "enable_grad")


class Update(NamedTuple):
    source: Source
    statements: list[ast.stmt]
    sites: list[BackwardSite]  # in these lines, or in the functions that they call


def find_updates(analysis: "Analysis", simple: Collection[BackwardSite]) -> Iterator[Update]:
    """`simple` are the passes whose loss can be lifted alone, which is the shorter diff for a step with only one."""
    finder, covered = _Finder(analysis), set[BackwardSite]()
    found = [update for source, block in finder.blocks() for update in finder.updates_in(source, block)]
    for update in sorted(found, key=lambda update: -len(update.sites)):
        is_awkward = len(update.sites) > 1 or update.sites[0] not in simple or finder.has_company(update)
        if is_awkward and covered.isdisjoint(update.sites):
            covered.update(update.sites)
            yield update


def results_of(source: Source, statements: list[ast.stmt]) -> list[str]:
    """The names that these lines assign in any case."""
    names = dict.fromkeys(target.id for target in targets(source, statements))
    return [name for name in names if any(always_assigns(statement, name) for statement in statements)]


class _Finder:
    def __init__(self, analysis: "Analysis") -> None:
        self._analysis = analysis
        self._sites = [site for site in analysis.backward_sites if site.kind != "grad"]
        self._derivatives = [site for site in analysis.backward_sites if site.kind == "grad"]
        self._differentiating = {site.source.scope_of(site.call) for site in self._derivatives}
        self._feeding = {call for calls in analysis.training_calls.values() for _, call in calls}

    def blocks(self) -> Iterator[tuple[Source, list[ast.stmt]]]:
        """Those of the training loops, and of the functions that they run."""
        roots = self._analysis.training_loops | self._analysis.functions_in_steps
        holders = {
            node: source for root, source in roots.items() for node in trees.walk(root) if isinstance(node, ast.stmt)
        }
        for holder, source in holders.items():
            for block in (getattr(holder, "body", []), getattr(holder, "orelse", [])):
                if len(block) > 1 and not isinstance(holder, ast.ClassDef):
                    yield source, block

    def updates_in(self, source: Source, block: list[ast.stmt]) -> Iterator[Update]:
        if not any(self._sites_in(source, statement) for statement in block):
            return
        for can_move, group in itertools.groupby(block, lambda statement: self._can_move(source, statement)):
            lines = self._trimmed(source, list(group)) if can_move else []
            sites = list(dict.fromkeys(site for statement in lines for site in self._sites_in(source, statement)))
            if sites and self._is_whole(source, lines, sites) and self._keeps_its_meaning(source, lines):
                yield Update(source, lines, sites)

    def has_company(self, update: Update) -> bool:
        """A loop over the weights, a derivative, or another backward pass in the same function."""
        source, scope = update.source, update.source.scope_of(update.statements[0])
        loop = next((n for n in source.enclosing(update.statements[0]) if n in self._analysis.training_loops), scope)
        others = [site for site in self._sites if site not in update.sites and site.source is source]
        nodes = [node for statement in update.statements for node in trees.walk(statement)]
        run = {function for line in update.statements for function in functions_run(self._analysis, source, line)}
        if any(site.call in nodes for site in self._derivatives) or not self._differentiating.isdisjoint(run):
            return True  # the points of a differential equation need gradients, which only an update's graph gives
        has_loop = any(is_loop_over_weights(self._analysis, source, node) for node in nodes)
        return has_loop or any(loop in source.ancestors(site.call) for site in others)

    def _sites_in(self, source: Source, statement: ast.stmt) -> list[BackwardSite]:
        roots = {statement, *functions_run(self._analysis, source, statement)}
        return [site for site in self._sites if not roots.isdisjoint(site.source.ancestors(site.call))]

    def _can_move(self, source: Source, statement: ast.stmt) -> bool:
        project, scope = self._analysis.project, source.scope_of(statement)
        if not self._is_of_a_movable_kind(source, statement) or leads_to_the_host(self._analysis, source, statement):
            return False
        if any(isinstance(node, ast.Lambda | ast.NamedExpr) or _is_an_upload(node) for node in trees.walk(statement)):
            return False
        loops = (loop for loop in self._analysis.training_loops if loop in trees.walk(statement))
        if any(loops) or any(self._trains_in_a_loop(site, statement) for site in self._sites_in(source, statement)):
            return False
        is_local = all(project.is_local(scope, target.id) for target in targets(source, [statement]))
        return is_local and all(self._is_bound(source, name) for name in _read_only_sometimes(source, statement))

    def _trains_in_a_loop(self, site: BackwardSite, statement: ast.stmt) -> bool:
        """Of a pass in a function that the statement calls."""
        around = list(site.source.enclosing(site.call))
        return statement not in around and any(node in self._analysis.training_loops for node in around)

    def _is_of_a_movable_kind(self, source: Source, statement: ast.stmt) -> bool:
        inner = [*getattr(statement, "body", []), *getattr(statement, "orelse", [])]
        if not all(self._is_of_a_movable_kind(source, part) for part in inner):
            return False
        match statement:
            case ast.Assign([ast.Name(name)], ast.BinOp(ast.Name(left), ast.Add())) if name == left:
                return _is_made_earlier(source, statement, name)
            case ast.Assign():
                return True
            case ast.AugAssign(ast.Name(name)):
                return _is_made_earlier(source, statement, name)
            case ast.Expr(ast.Call(callee) as call):
                is_known = last_name(callee) in (*_UPDATING_CALLS, *_SWITCHES) or is_in_place_op(call)
                return is_known or self._updates(source, statement) or self._only_switches(source, call)
            case ast.With(items):
                return all(
                    last_name(getattr(i.context_expr, "func", i)) in _CONTEXTS and not i.optional_vars for i in items
                )
            case ast.For():
                return is_loop_over_weights(self._analysis, source, statement) or _sets_requires_grad(statement)
            case ast.If():
                return not targets(source, [statement])
        return False

    def _only_switches(self, source: Source, call: ast.Call) -> bool:
        """As `set_requires_grad(net, False)` does."""
        return any(_sets_requires_grad(f.node) for f in self._analysis.models.functions_run_by(source, call))

    def _is_bound(self, source: Source, name: ast.Name) -> bool:
        """For sure, since an argument is read even where the lines would not have read it."""
        bindings = self._analysis.project.bindings(source, name)
        scope = source.scope_of(name)
        own = [b for b in bindings if b.kind in ("value", "element") and source.scope_of(b.node) is scope]
        if not own or any(binding.kind == "parameter" for binding in bindings):
            return True
        for outer in source.enclosing(name):
            earlier = source.earlier_siblings(outer) if isinstance(outer, ast.stmt) and outer is not scope else []
            is_loops = isinstance(outer, ast.For) and name.id in [own.id for own in names_in(source, outer.target)]
            if is_loops or any(always_assigns(statement, name.id) for statement in earlier):
                return True
        return False

    def _trimmed(self, source: Source, run: list[ast.stmt]) -> list[ast.stmt]:
        """From the first model call to the last change of a weight."""
        first = next(
            (at for at, s in enumerate(run) if self._runs_a_model(source, s) or self._sites_in(source, s)), len(run)
        )
        while first and first < len(run) and _makes_an_empty_container(run[first - 1]):  # for the lines to fill
            first -= 1
        last = max((at for at, statement in enumerate(run) if self._updates(source, statement)), default=-1)
        return run[first : last + 1]

    def _runs_a_model(self, source: Source, statement: ast.stmt) -> bool:
        calls = (node for node in trees.walk(statement) if isinstance(node, ast.Call))
        is_called = any(self._analysis.models.grade(source, call) >= Grade.CALLABLE for call in calls)
        return is_called or not self._differentiating.isdisjoint(functions_run(self._analysis, source, statement))

    def _updates(self, source: Source, statement: ast.stmt) -> bool:
        roots = {statement: source} | functions_run(self._analysis, source, statement)
        return any(
            (isinstance(node, ast.Call) and last_name(node.func) in _UPDATING_CALLS)
            or is_loop_over_weights(self._analysis, owner, node)
            or (isinstance(node, ast.For) and _sets_requires_grad(node))
            for root, owner in roots.items()
            for node in trees.walk(root)
        )

    def _is_whole(self, source: Source, lines: list[ast.stmt], sites: list[BackwardSite]) -> bool:
        """Each backward pass stays within these lines, and one call of a function that has it all gains nothing."""
        own = [
            site for site in sites if site.source is source and not set(lines).isdisjoint(source.ancestors(site.call))
        ]
        if any(site.kind != "backward" for site in sites) or (
            not own and sum(bool(self._sites_in(source, s)) for s in lines) < 2
        ):
            return False
        made_before = {
            t.id
            for s in source.earlier_siblings(lines[0])
            if self._has_gradients(source, s)
            for t in targets(source, [s])
        }
        return made_before.isdisjoint(name.id for name in inputs(self._analysis, source, lines))

    def _has_gradients(self, source: Source, statement: ast.stmt) -> bool:
        models, calls = self._analysis.models, (node for node in trees.walk(statement) if isinstance(node, ast.Call))
        return any(call in self._feeding and models.grade(source, call) is Grade.MODEL for call in calls)

    def _keeps_its_meaning(self, source: Source, lines: list[ast.stmt]) -> bool:
        following, returned = source.next_sibling(lines[-1]), results_of(source, lines)
        if not returned or not source.starts_line(lines[0]) or (following and not source.starts_line(following)):
            return False
        for target in (target for target in targets(source, lines) if target.id not in returned):
            holder = next(line for line in lines if line in source.ancestors(target))
            if any(holder not in source.ancestors(use) for use in readers(self._analysis.project, source, target)):
                return False
        return not why_noticed(self._analysis, source, lines)


def _is_made_earlier(source: Source, statement: ast.stmt, name: str) -> bool:
    """In the same step, and so no running total."""
    return any(always_assigns(earlier, name) for earlier in source.earlier_siblings(statement))


def _read_only_sometimes(source: Source, statement: ast.stmt) -> Iterator[ast.Name]:
    for part in in_running_order([statement]):
        for name in (name for name in names_in(source, part) if isinstance(name.ctx, ast.Load)):
            inside = itertools.takewhile(lambda outer: outer is not source.parent[statement], source.ancestors(name))
            yield from [name] if any(isinstance(outer, ast.If | ast.IfExp | ast.BoolOp) for outer in inside) else []


def _is_an_upload(node: ast.AST) -> bool:
    """Of a batch, which is on the CPU until then."""
    match node:
        case ast.Call(ast.Attribute(ast.Name() | ast.Subscript(), "cuda")):
            return True
        case ast.Call(
            ast.Attribute(ast.Name() | ast.Subscript(), "to"),
            [ast.Name() | ast.Attribute() | ast.Constant() as goal, *_],
        ):
            return not ast.unparse(goal).startswith("torch.") and last_name(goal) != "dtype"
    return False


def _makes_an_empty_container(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Assign) and ast.unparse(statement.value) in ("{}", "[]", "dict()", "list()")


def _sets_requires_grad(node: ast.AST) -> bool:
    marked = (part for part in trees.walk(node) if isinstance(part, ast.Attribute))
    return any(
        p.attr == "requires_grad_" or (p.attr == "requires_grad" and isinstance(p.ctx, ast.Store)) for p in marked
    )
