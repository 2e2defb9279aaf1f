"""With --whole-step, puts the loss into the models' CUDA graphs and compiled code.

    @autohalf.whole_step
    def compute_loss(model, x, y):
        ...
        return logits, loss
    logits, loss = compute_loss(model, x, y)

The function holds the plain assignments from the first model call to the loss, and hands back every name that they
assign. The rest of the loop stays Python, so schedulers, clipping, accumulation and logging act as before. The lines
stay in place if a helper or an `except` block could tell that they have moved. If they all stand in a `with` block of
the script's own, such as its autocast, the function goes inside that block. The backward pass may stand under an `if`.

With CUDA graphs, a step that has several backward passes or a loop over the weights, as GANs and actor-critic methods
do, moves into `run_update` whole, up to its last optimizer step.
"""

import ast
import itertools
from collections.abc import Iterator

from .. import lifting
from ..analysis import Analysis, trees
from ..analysis.backward_sites import BackwardSite
from ..analysis.model_calls import Grade
from ..analysis.patterns.flags import flag_of
from ..analysis.patterns.host_work import functions_run
from ..analysis.patterns.lifted_lines import REFLECTING_CALLS, inputs, targets, why_noticed
from ..analysis.patterns.updates import find_updates, results_of
from ..analysis.source import Source, last_name
from ..blocks import is_block
from ..edits import Edit
from ..findings import Finding, Options, Rule

_UNLIFTABLE = (ast.Yield, ast.YieldFrom, ast.Await, ast.NamedExpr, ast.Lambda, ast.comprehension, ast.IfExp, ast.BoolOp)
# A replay would skip them.
_HOST_CALLS = ("item", "tolist", "numpy", "cpu", "next", "print", "time", "backward")


def find(analysis: Analysis, options: Options) -> Iterator[Finding]:
    if not options.whole_step:
        return
    passes = {site: calls for site, calls in analysis.training_calls.items() if not _is_part_of_a_loss(analysis, site)}
    losses = {site: _statements(analysis, site, calls) for site, calls in passes.items()}
    if options.unpad or options.chunk_loss:  # neither works inside a whole update
        losses = {site: lines or _before_a_condition(analysis, site, passes[site]) for site, lines in losses.items()}
    simple = {
        site for site, statements in losses.items() if statements and not why_noticed(analysis, site.source, statements)
    }
    taken: set[ast.stmt] = set()
    names: set[str] = set()
    for update in find_updates(analysis, simple) if options.graphs and not analysis.existing_precision else ():
        for site in update.sites:
            losses.pop(site, None)
        taken.update(update.statements)
        edit = _lift(analysis, update.source, update.statements, _free_name(update.source, "run_update", names))
        yield Finding(update.source, update.statements[0], "the update runs as one, with its backward passes", edit)
    for site, statements in losses.items():
        source = site.source
        statements = statements or _before_a_condition(analysis, site, passes[site])
        if analysis.existing_precision or not statements or not taken.isdisjoint(statements):
            reason: str | None = "the loss does not follow the model calls in plain assignments"
        else:
            reason = why_noticed(analysis, source, statements)
        if reason:
            yield Finding(source, site.call, f"the loss stays outside the models' graphs: {reason}", declined=True)
            continue
        taken.update(statements)
        edit = _lift(analysis, source, statements, _free_name(source, "compute_loss", names))
        yield Finding(source, site.call, "the forward pass and the loss run as one", edit)


def _is_part_of_a_loss(analysis: Analysis, site: BackwardSite) -> bool:
    """As a gradient penalty or a differential equation's residual is."""
    return site.kind == "grad" and bool(flag_of(analysis.project, site.source, site.call, "create_graph"))


def _free_name(source: Source, stem: str, used: set[str]) -> str:
    numbered = (f"{stem}_{count}" for count in itertools.count(2))
    used.add(name := next(n for n in itertools.chain([stem], numbered) if n not in source.text and n not in used))
    return name


def _lift(analysis: Analysis, source: Source, statements: list[ast.stmt], name: str) -> Edit:
    given = [variable.id for variable in inputs(analysis, source, statements)]
    return lifting.lift(source, statements, name, given, results_of(source, statements))


def _before_a_condition(analysis: Analysis, site: BackwardSite, calls: list[tuple[Source, ast.Call]]) -> list[ast.stmt]:
    """As in `if is_training: loss.backward()`."""
    holder = site.source.parent[site.source.statement_of(site.call)]
    if not isinstance(holder, ast.If) or any(holder in source.ancestors(call) for source, call in calls):
        return []
    return _statements(analysis, site, calls, holder)


def _statements(
    analysis: Analysis, site: BackwardSite, calls: list[tuple[Source, ast.Call]], holder: ast.stmt | None = None
) -> list[ast.stmt]:
    source, backward = site.source, holder or site.source.statement_of(site.call)
    earlier = source.earlier_siblings(backward)
    own = [call for owner, call in calls if owner is source]
    surest = [call for call in own if analysis.models.grade(source, call) is Grade.MODEL]  # a sampler is called too
    feeding = {ancestor for call in surest or own for ancestor in source.ancestors(call)}
    inner = {
        other.source.scope_of(other.call) for other in analysis.backward_sites if _is_part_of_a_loss(analysis, other)
    }
    feeding |= {line for line in earlier if inner and not inner.isdisjoint(functions_run(analysis, source, line))}
    losses = {node.id for node in trees.walk(site.loss) if isinstance(node, ast.Name)}
    plain = _up_to_the_loss(analysis, source, earlier, feeding, losses)
    following = source.next_sibling(plain[-1]) if plain else None
    whole_lines = plain and source.starts_line(plain[0]) and (following is None or source.starts_line(following))
    return plain if whole_lines and not isinstance(source.scope_of(backward), ast.ClassDef) else []


def _up_to_the_loss(
    analysis: Analysis, source: Source, body: list[ast.stmt], feeding: set[ast.AST], losses: set[str]
) -> list[ast.stmt]:
    """From the first model call. A `with` of the script's own around them all, such as its autocast, stays outside."""
    rest = list(itertools.dropwhile(lambda statement: statement not in feeding, body))
    if (
        rest
        and isinstance(rest[0], ast.With)
        and not is_block(analysis, source, rest[0])
        and feeding.isdisjoint(rest[1:])
    ):
        return _up_to_the_loss(analysis, source, rest[0].body, feeding, losses)
    plain = list(itertools.takewhile(lambda statement: _is_plain(analysis, source, statement), rest))
    while plain and losses.isdisjoint(target.id for target in targets(source, plain[-1:])):
        plain.pop()
    return plain


def _is_plain(analysis: Analysis, source: Source, statement: ast.stmt) -> bool:
    if isinstance(statement, ast.With):
        ours = len(statement.items) == 1 and is_block(analysis, source, statement)
        return ours and all(_is_plain(analysis, source, inner) for inner in statement.body)
    if not isinstance(statement, ast.Assign | ast.AugAssign):
        return False
    for node in trees.walk(statement):
        if isinstance(node, _UNLIFTABLE) or (
            isinstance(node, ast.Call) and last_name(node.func) in _HOST_CALLS + REFLECTING_CALLS
        ):
            return False
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            return False
    if isinstance(statement, ast.AugAssign):  # in place, so it has to be on something that the step has made
        made = targets(source, source.earlier_siblings(statement))
        if all(target.id != last_name(statement.target) for target in made) or not _is_loss_term(analysis, statement):
            return False
    scope = source.scope_of(statement)
    return all(analysis.project.is_local(scope, target.id) for target in targets(source, [statement]))


def _is_loss_term(analysis: Analysis, statement: ast.AugAssign) -> bool:
    return any(ast.unparse(statement.target) == ast.unparse(site.loss) for site in analysis.backward_sites)


RULE = Rule("whole-step", __doc__, find, comes_last=True)
