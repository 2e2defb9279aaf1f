"""With --whole-step, puts the loss into the models' CUDA graphs and compiled code.

    @autohalf.whole_step
    def compute_loss(model, x, y):
        ...
        return logits, loss
    logits, loss = compute_loss(model, x, y)

The function holds the plain assignments from the first model call to the loss, and hands back every name that they
assign. The rest of the loop stays Python, so schedulers, clipping, accumulation and logging act as before. The lines
stay in place if a helper or an `except` block could tell that they have moved.
"""

import ast
import itertools
from collections.abc import Iterator

from .. import lifting
from ..analysis import Analysis, shared_variables, trees
from ..analysis.backward_sites import BackwardSite
from ..analysis.patterns.hazards import asked_for_gradients
from ..analysis.readers import LOOPS
from ..analysis.source import Source, last_name
from ..blocks import is_block
from ..findings import Finding, Options, Rule

_UNLIFTABLE = (ast.Yield, ast.YieldFrom, ast.Await, ast.NamedExpr, ast.Lambda, ast.comprehension, ast.IfExp, ast.BoolOp)
# A replay would skip them, or they look at the caller's frame.
_HOST_CALLS = ("item", "tolist", "numpy", "cpu", "next", "print", "time", "super", "backward")
_REFLECTING_CALLS = ("locals", "globals", "vars", "dir", "eval", "exec", "_getframe", "currentframe")


def find(analysis: Analysis, options: Options) -> Iterator[Finding]:
    taken: set[ast.stmt] = set()
    names: set[str] = set()
    for site, calls in analysis.training_calls.items() if options.whole_step else ():
        source, statements = site.source, _statements(analysis, site, calls)
        if analysis.existing_precision or not statements or not taken.isdisjoint(statements):
            reason: str | None = "the loss does not follow the model calls in plain assignments"
        else:
            reason = _why_noticed(analysis, source, statements)
        if reason:
            yield Finding(source, site.call, f"the loss stays outside the models' graphs: {reason}", declined=True)
            continue
        taken.update(statements)
        numbered = (f"compute_loss_{count}" for count in itertools.count(2))
        name = next(n for n in itertools.chain(["compute_loss"], numbered) if n not in source.text and n not in names)
        names.add(name)
        inputs = [variable.id for variable in _inputs(analysis, source, statements)]
        outputs = list(dict.fromkeys(target.id for target in _targets(statements)))
        edit = lifting.lift(source, statements, name, inputs, outputs)
        yield Finding(source, site.call, "the forward pass and the loss run as one", edit)


def _statements(analysis: Analysis, site: BackwardSite, calls: list[tuple[Source, ast.Call]]) -> list[ast.stmt]:
    source, backward = site.source, site.source.statement_of(site.call)
    earlier = source.earlier_siblings(backward)
    feeding = {ancestor for owner, call in calls if owner is source for ancestor in source.ancestors(call)}
    first = next((index for index, statement in enumerate(earlier) if statement in feeding), len(earlier))
    plain = list(itertools.takewhile(lambda statement: _is_plain(analysis, source, statement), earlier[first:]))
    losses = {node.id for node in trees.walk(site.loss) if isinstance(node, ast.Name)}
    while plain and losses.isdisjoint(target.id for target in _targets(plain[-1:])):
        plain.pop()
    following = source.next_sibling(plain[-1]) if plain else None
    whole_lines = following and source.starts_line(plain[0]) and source.starts_line(following)
    return plain if whole_lines and not isinstance(source.scope_of(backward), ast.ClassDef) else []


def _is_plain(analysis: Analysis, source: Source, statement: ast.stmt) -> bool:
    if isinstance(statement, ast.With):
        ours = len(statement.items) == 1 and is_block(analysis, source, statement)
        return ours and all(_is_plain(analysis, source, inner) for inner in statement.body)
    if not isinstance(statement, ast.Assign | ast.AugAssign):
        return False
    for node in trees.walk(statement):
        if isinstance(node, _UNLIFTABLE) or (
            isinstance(node, ast.Call) and last_name(node.func) in _HOST_CALLS + _REFLECTING_CALLS
        ):
            return False
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            return False
    if isinstance(statement, ast.AugAssign):  # in place, so it has to be on something that the step has made
        made = _targets(source.earlier_siblings(statement))
        if all(target.id != last_name(statement.target) for target in made) or not _is_loss_term(analysis, statement):
            return False
    scope = source.scope_of(statement)
    return all(analysis.project.is_local(scope, target.id) for target in _targets([statement]))


def _is_loss_term(analysis: Analysis, statement: ast.AugAssign) -> bool:
    return any(ast.unparse(statement.target) == ast.unparse(site.loss) for site in analysis.backward_sites)


def _targets(statements: list[ast.stmt]) -> list[ast.Name]:
    names = (node for statement in statements for node in trees.walk(statement) if isinstance(node, ast.Name))
    return sorted((n for n in names if isinstance(n.ctx, ast.Store)), key=lambda name: (name.lineno, name.col_offset))


def _assignments(statements: list[ast.stmt]) -> list[ast.stmt]:
    """Without our blocks around them."""
    return [inner for outer in statements for inner in getattr(outer, "body", [outer])]


def _inputs(analysis: Analysis, source: Source, statements: list[ast.stmt]) -> list[ast.Name]:
    """Variables come in as arguments. A function's globals stay globals, which the runtime watches."""
    scope, own = source.scope_of(statements[0]), {target.id for target in _targets(statements)}
    assigned: set[str] = set()
    found: dict[str, ast.Name] = {}
    for statement in _assignments(statements):
        names = [node for node in trees.walk(statement) if isinstance(node, ast.Name)]
        for name in sorted(names, key=lambda name: (name.lineno, name.col_offset)):
            is_read = isinstance(name.ctx, ast.Load) or isinstance(statement, ast.AugAssign)
            for binding in analysis.project.bindings(source, name)[:1] if is_read and name.id not in assigned else ():
                is_variable = binding.kind in ("value", "element") and scope is source.tree
                if is_variable or name.id in own or source.scope_of(binding.node) is not source.tree:
                    found.setdefault(name.id, name)
        assigned |= {target.id for target in _targets([statement])}
    return list(found.values())


def _why_noticed(analysis: Analysis, source: Source, statements: list[ast.stmt]) -> str | None:
    """The function works on copies of the variables, and its results are assigned only once all its lines have run."""
    project, scope = analysis.project, source.scope_of(statements[0])
    early = _targets(_assignments(statements)[:-1])
    for owner, asked in asked_for_gradients(project):
        if owner is source and source.scope_of(asked) is scope and last_name(asked) in [name.id for name in early]:
            return f"line {asked.lineno} asks for the gradient of {last_name(asked)}"
    for variable in (*_inputs(analysis, source, statements), *early):
        if write := shared_variables.write_from_elsewhere(project, source, variable):
            return f"line {write.lineno} may assign {write.id} while these lines run"
    for target in early:
        if use := shared_variables.use_from_elsewhere(project, source, target):
            return f"line {use.lineno} may read {use.id} while these lines run"
        if use := shared_variables.read_after_exception(project, source, target, statements[0]):
            return f"line {use.lineno} may read {use.id} after an exception in these lines"
    if early and scope is source.tree and source is not project.entry:
        return f"other files may read {early[0].id} while these lines run"
    loops = [block for block in source.enclosing(statements[0]) if isinstance(block, LOOPS)]
    for call in shared_variables.reflecting_calls(source):
        is_own = source.scope_of(call) is scope
        may_follow = is_own and call.lineno >= (loops[-1] if loops else statements[0]).lineno
        # Such a call would list the function among the variables.
        lists_variables = may_follow and last_name(call.func) not in ("eval", "exec")
        is_in_helper = not is_own or any(isinstance(outer, ast.Lambda) for outer in source.enclosing(call))
        may_see_early = early and scope is source.tree and is_in_helper and last_name(call.func) != "locals"
        if lists_variables or may_see_early:
            return f"line {call.lineno} reaches variables without naming them"
    return None


RULE = Rule("whole-step", __doc__, find, comes_last=True)
