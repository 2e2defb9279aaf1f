"""Copies batches to the GPU without waiting for it.

    x = x.to(device, non_blocking=True)

Only for tensors that come straight from a DataLoader with the default collate function, and that the script does not
write to afterwards, and for NumPy arrays that a training step copies with `torch.from_numpy`. A later conversion leaves
the keyword in place, and `autohalf undo` takes it out.
"""

import ast
from collections.abc import Iterator

from ... import edits
from ...analysis import Analysis, trees
from ...analysis.origins import origins
from ...analysis.patterns.division import DATA_LOADER
from ...analysis.patterns.needed_waits import goes_to_host
from ...analysis.project import Project
from ...analysis.source import Source, last_name
from ...findings import Finding, Options, Rule

_MESSAGE = "the copy to the device does not wait"


def find(analysis: Analysis, options: Options) -> Iterator[Finding]:
    project = analysis.project
    for source, call in (*project.calls_by_name.get("to", []), *project.calls_by_name.get("cuda", [])):
        if finding := _examine(analysis, source, call):
            yield finding


def would_edit(analysis: Analysis, source: Source, call: ast.Call) -> bool:
    """Whether the call would get the keyword, if it did not have it."""
    finding = _examine(analysis, source, call, also=("non_blocking",))
    return finding is not None and not finding.declined


def _examine(analysis: Analysis, source: Source, call: ast.Call, also: tuple[str, ...] = ()) -> Finding | None:
    project = analysis.project
    if not isinstance(call.func, ast.Attribute) or not is_copy_to_device(project, source, call, also):
        return None
    if _is_of_an_array_in_a_step(analysis, source, call, without_wrappers(source, call.func.value)):
        return Finding(source, call, _MESSAGE, edits.add_keywords(source, call, {"non_blocking": "True"}))
    if analysis.existing_precision and analysis.existing_precision.is_framework:
        return None
    batch = _variable(without_wrappers(source, call.func.value))
    loaders = _loaders_behind(project, source, batch, hops=3) if batch else []
    if not batch or not loaders or goes_to_host(project, source, call):
        return None
    keywords = [given for loader in loaders for given in loader.keywords]
    if any(g.arg == "collate_fn" or (g.arg == "batch_size" and ast.unparse(g.value) == "None") for g in keywords):
        reason = "the batch may hold other things than tensors"
    elif _is_written_later(source, call, batch.id):
        reason = f"{batch.id} is written to afterwards"
    else:
        edit = edits.add_keywords(source, call, {"non_blocking": "True"})
        return Finding(source, call, _MESSAGE, edit)
    return Finding(source, call, f"the copy still waits: {reason}", declined=True)


def _is_of_an_array_in_a_step(analysis: Analysis, source: Source, call: ast.Call, copied: ast.expr) -> bool:
    """CUDA has read such pageable memory by the time that the call returns, so the script may go on to change it."""
    project = analysis.project
    if not project.is_call_to(source, copied, "torch.from_numpy") or goes_to_host(project, source, call):
        return False
    if analysis.unfinished_copy or project.calls_by_name.get("pin_memory"):  # a wait may be relied on
        return False
    loops = analysis.training_loops
    return not loops.keys().isdisjoint(source.enclosing(call)) or source.scope_of(call) in analysis.functions_in_steps


def without_wrappers(source: Source, node: ast.expr) -> ast.expr:
    match node:
        case ast.Call(ast.Attribute(ast.Name(owner)), [inner]) if owner == source.runtime_alias:
            return inner
    return node


def is_copy_to_device(project: Project, source: Source, call: ast.Call, also: tuple[str, ...] = ()) -> bool:
    if any(given.arg not in ("device", "dtype", *also) for given in call.keywords) or len(call.args) > 1:
        return False
    if last_name(call.func) == "cuda":
        return True
    targets = [*call.args, *(given.value for given in call.keywords if given.arg == "device")]
    if not targets or isinstance(targets[0], ast.Starred) or project.full_names(source, targets[0]):
        return False
    return "cpu" not in ast.unparse(targets[0]) and last_name(targets[0]) != "dtype"


def _variable(node: ast.expr) -> ast.Name | None:
    while isinstance(node, ast.Subscript):
        node = node.value
    return node if isinstance(node, ast.Name) else None


def _loaders_behind(project: Project, source: Source, name: ast.Name, hops: int) -> list[ast.Call]:
    """The DataLoader calls whose batch, or part of it, the variable holds at this point. Empty if it may hold more."""
    statement = source.statement_of(name)
    bindings = [b for b in project.bindings(source, name) if source.scope_of(b.node) is source.scope_of(name)]
    in_comprehension = [
        b
        for b in bindings
        if source.statement_of(b.node) is statement
        and any(isinstance(a, ast.comprehension) for a in source.enclosing(b.node))
    ]
    earlier = [b for b in bindings if source.statement_of(b.node).lineno < statement.lineno]
    latest = max(in_comprehension or earlier, key=lambda b: source.statement_of(b.node).lineno, default=None)
    if latest is None or latest.value is None or not hops:
        return []
    value = latest.value
    if isinstance(source.statement_of(latest.node), ast.For) and not in_comprehension:
        return _loaders(project, source, value)
    if isinstance(value, ast.Call) and last_name(value.func) == "next" and value.args:
        return _loaders(project, source, value.args[0])
    if isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute) and value.func.attr in ("items", "values"):
        value = value.func.value
    whole = _variable(value)
    return _loaders_behind(project, source, whole, hops - 1) if whole and whole is not name else []


def _loaders(project: Project, source: Source, iterable: ast.expr) -> list[ast.Call]:
    made = [(s, node) for s, node in origins(project, source, iterable) if not isinstance(node, ast.Constant)]
    calls = [node for s, node in made if isinstance(node, ast.Call) and project.is_call_to(s, node, *DATA_LOADER)]
    return calls if len(calls) == len(made) else []


def _is_written_later(source: Source, call: ast.Call, name: str) -> bool:
    statement = source.statement_of(call)
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    if any(isinstance(node, ast.Name) and node.id == name for target in targets for node in trees.walk(target)):
        return False  # the name now means the copy
    for node in trees.walk(source.parent[statement]):
        if isinstance(node, ast.Name) and node.id == name and node.lineno > call.lineno:
            user = source.parent[node]
            assigned = isinstance(user, ast.Subscript) and isinstance(user.ctx, ast.Store)
            if (
                assigned
                or getattr(user, "attr", "").endswith("_")
                or (isinstance(user, ast.AugAssign) and user.target is node)
            ):
                return True
    return False


RULE = Rule("non-blocking", __doc__, find, needs_import=False)
