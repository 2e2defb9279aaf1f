"""How a loss treats the samples of its batch."""

import ast
import itertools
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from .. import trees
from ..backward_sites import BackwardSite
from ..model_calls import Grade
from ..origins import origins
from ..readers import assigned_variable, readers
from ..slicing import loss_calls
from ..source import Source, last_name

if TYPE_CHECKING:
    from .. import Analysis

Form = Literal["summed", "coupled", "masked"]
_WRITE_TO_WEIGHT = re.compile(r"\bweight\.data(\.copy_\(|(\[[^]]*\])? = )")
_COUPLING = ("cdist", "pdist", "corrcoef", "cov", "randperm", "roll")


def unusual_forms(analysis: "Analysis", site: BackwardSite) -> Iterator[tuple[Source, ast.expr, Form]]:
    """The places where it is anything but a mean over samples, each on its own."""
    for source, root in _code_of(analysis, site):
        nodes = [node for node in trees.walk(root) if isinstance(node, ast.expr)]
        is_averaged = any(isinstance(getattr(n, "op", None), ast.Div) or last_name(n) == "mean" for n in nodes)
        for node in nodes:
            if _is_summed(node) and not is_averaged:
                yield source, node, "summed"
            if _couples_samples(node):
                yield source, node, "coupled"
            if _is_masked_mean(node):
                yield source, node, "masked"


def finite_differences(analysis: "Analysis") -> list[BackwardSite]:
    """Gradients at two nearby weights whose difference is taken. 16 bits would round the two to the same."""
    named = {s: assigned_variable(s.source, s.call) for s in analysis.backward_sites if s.kind == "grad"}
    found = []
    for site, variable in named.items():
        scope = site.source.scope_of(site.call)
        others = {v.id for s, v in named.items() if v and s is not site and s.source.scope_of(s.call) is scope}
        others -= {variable.id} if variable else set()
        for use in readers(analysis.project, site.source, variable) if variable and others else ():
            nodes = trees.walk(site.source.statement_of(use))
            subtracts = any(
                isinstance(getattr(node, "op", None), ast.Sub) or last_name(node) == "sub" for node in nodes
            )
            found += [site] if subtracts and not others.isdisjoint(map(last_name, nodes)) else []
    return found


def weights_swapped_for_backward(analysis: "Analysis", site: BackwardSite) -> ast.stmt | None:
    """Feedback alignment writes through `.data` between forward and backward, which 16-bit copies would not follow."""
    source, backward = site.source, site.source.statement_of(site.call)
    forward = {
        outer for owner, call in analysis.training_calls[site] if owner is source for outer in source.ancestors(call)
    }
    between: list[ast.AST] = []
    while forward.isdisjoint(earlier := source.earlier_siblings(backward)):
        outer = source.parent[backward]
        if not isinstance(outer, ast.With):
            return None
        between, backward = [*between, *earlier, *(item.context_expr for item in outer.items)], outer
    between += itertools.takewhile(lambda statement: statement not in forward, reversed(earlier))
    calls = [node for root in between for node in trees.walk(root) if isinstance(node, ast.Call)]
    helpers = [found.node for call in calls for found in analysis.project.definitions(source, call.func)]
    is_swapped = any(_WRITE_TO_WEIGHT.search(ast.unparse(node)) for node in (*between, *helpers))
    return backward if is_swapped else None


def difference_quotient(analysis: "Analysis") -> tuple[Source, ast.BinOp] | None:
    """`(f(x + h) - f(x)) / h`, where `f` may be a model. The quotient would be mostly rounding error."""
    for source in analysis.project.sources.values():
        for node in source.all(ast.BinOp):
            is_scaled = isinstance(node.op, ast.Div | ast.Mult) and isinstance(node.left, ast.BinOp)
            if is_scaled and isinstance(node.left.op, ast.Sub):  # type: ignore[attr-defined]
                sides = [list(_calls_behind(analysis, source, side)) for side in (node.left.left, node.left.right)]  # type: ignore[attr-defined]
                if any(_are_nearby(analysis, source, *pair) for pair in itertools.product(*sides)):
                    return source, node
    return None


def _spelled_out(analysis: "Analysis", source: Source, node: ast.expr) -> list[ast.expr]:
    definitions = analysis.project.definitions(source, node) if isinstance(node, ast.Name) else []
    return [node, *(found.value for found in definitions if found.value and found.source is source)]


def _calls_behind(analysis: "Analysis", source: Source, node: ast.expr) -> Iterator[ast.Call]:
    nodes = (inner for value in _spelled_out(analysis, source, node) for inner in trees.walk(value))
    return (inner for inner in nodes if isinstance(inner, ast.Call) and inner.args)


def _are_nearby(analysis: "Analysis", source: Source, first: ast.Call, second: ast.Call) -> bool:
    """One model, at a point and at that point with something added or taken away."""
    if ast.dump(first.func) != ast.dump(second.func) or ast.dump(first) == ast.dump(second):
        return False

    def points(call: ast.Call) -> set[str]:
        values = [value for argument in call.args for value in _spelled_out(analysis, source, argument)]
        shifted = (v for v in values if isinstance(v, ast.BinOp) and isinstance(v.op, ast.Add | ast.Sub))
        return {ast.dump(value.left) for value in shifted}

    def is_near(one: ast.Call, other: ast.Call) -> bool:
        return not points(one).isdisjoint(points(other) | set(map(ast.dump, other.args)))

    return (is_near(first, second) or is_near(second, first)) and analysis.models.grade(source, first) >= Grade.CALLABLE


def _code_of(analysis: "Analysis", site: BackwardSite) -> list[tuple[Source, ast.AST]]:
    project, models = analysis.project, analysis.models
    code: list[tuple[Source, ast.AST]] = []
    for source, call in loss_calls(project, models, site):
        code.append((source, source.statement_of(call)))
        helpers = models.functions_run_by(source, call)
        code += [
            (found.source, found.node) for found in helpers if not models.in_module_class(found.source, found.node)
        ]
        for owner, made in origins(project, source, call.func):
            if isinstance(made, ast.Call) and _is_loss(made):
                code += [
                    (owner, made),
                    *((found.source, found.node) for found in project.definitions(owner, made.func)),
                ]
    own = ((source, call) for source, call in project.calls if _is_loss(call) and models.is_inside_model(source, call))
    return code + [(source, source.statement_of(call)) for source, call in own]


def _is_loss(call: ast.Call) -> bool:
    return bool(re.search(r"loss|entropy", (last_name(call.func) or "").lower()))


def _sums_everything(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Attribute(owner, "sum"), given, []):
            return len(given) == (last_name(owner) == "torch")
    return False


def _is_summed(node: ast.expr) -> bool:
    """A penalty on the weights is the same on every rank."""
    options = {ast.unparse(given) for given in getattr(node, "keywords", [])}
    is_sum = _sums_everything(node) or not options.isdisjoint(("reduction='sum'", "size_average=False"))
    return is_sum and not re.search(r"param|\.weight", ast.unparse(node))


def _couples_samples(node: ast.expr) -> bool:
    name = last_name(node.func) if isinstance(node, ast.Call) else None
    if isinstance(getattr(node, "op", None), ast.MatMult) or name in ("mm", "matmul"):
        return bool(re.search(r"\.(T\b|t\(\)|transpose\(0)", text := ast.unparse(node))) and "weight" not in text
    return name in _COUPLING


def _is_masked_mean(node: ast.expr) -> bool:
    match node:
        case ast.BinOp(_, ast.Div(), count):
            return any(map(_sums_everything, trees.walk(count)))
        case ast.Call(ast.Attribute(values, "mean")):
            picks = [part.slice for part in trees.walk(values) if isinstance(part, ast.Subscript)]
            return any(isinstance(pick, ast.Compare) or "mask" in (last_name(pick) or "") for pick in picks)
    return False
