"""Whether a one-process script's batches can be divided among ranks, and which loaders make them."""

import ast
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from .. import trees
from ..batch_flow.flow import Flow
from ..batch_flow.tensor_ops import COUPLED, MASKED, SUMMED
from ..origins import origins
from ..project import Project
from ..slicing import Call
from ..source import Source, last_name
from .hazards import Hazard
from .loss_forms import unusual_forms

if TYPE_CHECKING:
    from .. import Analysis

DATA_LOADER = ("torch.utils.data.DataLoader", "torch.utils.data.dataloader.DataLoader")
_SAMPLER_OPTIONS = ("sampler", "batch_sampler")
_NOT_LINEAR = re.compile(r"clamp|clip|\bsign\b|/ *\(?[\w.]*(norm|std)\b|normalize|randn")
_OF_LOSS = {"summed": SUMMED, "coupled": COUPLED, "masked": MASKED}


def own_process_group(analysis: "Analysis") -> Call | None:
    return next(iter(analysis.project.calls_by_name.get("init_process_group", [])), None)


class LoaderUse(NamedTuple):
    """A loader where a training loop takes it. Elsewhere the same one, or its twin, may serve evaluation."""

    source: Source
    node: ast.expr
    made: list[Call]
    trains_if: str | None  # for a loop that evaluates too
    is_sharded: bool


def loader_uses(analysis: "Analysis") -> list[LoaderUse]:
    project, found = analysis.project, {}
    for loop, source in analysis.training_loops.items():
        loops = [node for node in (loop, *source.enclosing(loop)) if isinstance(node, ast.For)]
        drawn = [
            n.args[0] for n in trees.walk(loop) if isinstance(n, ast.Call) and last_name(n.func) == "next" and n.args
        ]
        for iterated in [*(node.iter for node in loops), *drawn]:
            for owner, node, is_sharded in _innermost(project, source, iterated, depth=0):
                made = [
                    (s, o)
                    for s, o in origins(project, owner, node)
                    if isinstance(o, ast.Call) and project.is_call_to(s, o, *DATA_LOADER)
                ]
                if made:
                    found[node] = LoaderUse(owner, node, made, _training_test(analysis, loop), is_sharded)
    return list(found.values())


def _innermost(project: Project, source: Source, node: ast.expr, depth: int) -> Iterator[tuple[Source, ast.expr, bool]]:
    """Below progress bars and the like, also those that a variable holds."""
    if isinstance(node, ast.Call) and project.is_call_to(source, node, "autohalf.sharded"):
        yield source, node.args[0], True
        return
    inner = [(source, given) for given in node.args] if isinstance(node, ast.Call) and _is_iteration(node) else []
    for binding in project.definitions(source, node) if isinstance(node, ast.Name | ast.Attribute) else ():
        values = project.arguments_for(binding) if binding.kind == "parameter" else [(binding.source, binding.value)]
        inner += [(s, value) for s, value in values if isinstance(value, ast.Call) and _is_iteration(value)]
    if not inner:
        yield source, node, False
    for owner, value in inner if depth < 4 else ():
        yield from _innermost(project, owner, value, depth + 1)


def _is_iteration(call: ast.Call) -> bool:
    return last_name(call.func) in ("enumerate", "zip", "iter", "tqdm", "cycle", "islice")


def _training_test(analysis: "Analysis", loop: ast.AST) -> str | None:
    """`phase == "train"`, where a backward call depends on something that the loop does not change."""
    changing = {n.id for n in trees.walk(loop) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    for site in analysis.backward_sites:
        ancestors = list(site.source.enclosing(site.call))
        for branch in ancestors[: ancestors.index(loop)] if loop in ancestors else ():
            if isinstance(branch, ast.If) and not any("backward" in ast.unparse(other) for other in branch.orelse):
                is_steady = changing.isdisjoint(map(last_name, trees.walk(branch.test)))
                if is_steady and any("backward" in ast.unparse(statement) for statement in branch.body):
                    return ast.unparse(branch.test)
    return None


def division_obstacles(analysis: "Analysis") -> Iterator[Hazard]:
    project, uses = analysis.project, loader_uses(analysis)
    loaders = [made for use in uses for made in use.made]
    for use in (use for use in uses if use.trains_if):
        if use.source.scope_of(use.node) not in [s.scope_of(loop) for loop, s in analysis.training_loops.items()]:
            yield Hazard(use.source, use.node, "one loop both trains and evaluates on it")
    for site in analysis.backward_sites:
        if site.kind != "backward" or site.call.args[site.converted :]:
            yield Hazard(site.source, site.call, "only a plain backward call can be weighed by each rank's share")
    yield from (hazard for hazard in _of_whole_batches(analysis, uses) if not _is_accepted(hazard))
    if analysis.backward_sites and not loaders:
        site = analysis.backward_sites[0]
        yield Hazard(site.source, site.call, "its batches do not plainly come from a DataLoader")
    for source, call in loaders:
        yield from _of_loader(analysis, source, call)
    for source, call in project.calls:
        if last_name(call.func) == "LBFGS":
            yield Hazard(source, call, "LBFGS decides its steps from each rank's own loss")
        if any(given.arg == "sparse" and ast.unparse(given.value) == "True" for given in call.keywords):
            yield Hazard(source, call, "sparse gradients are not exchanged")
        if _needs_the_whole_gradient(project, source, call):
            yield Hazard(source, call, "this hook would get one rank's share of a weight's gradient")
        cards = [given.value for given in call.keywords if given.arg == "device_ids"]
        cards += call.args[1:2] if last_name(call.func) == "DataParallel" else []
        cards += call.args[:1] if last_name(call.func) in ("cuda", "set_device") else []
        if any(re.search(r"[1-9]", ast.unparse(card)) for card in cards):
            yield Hazard(source, call, "it names its cards, and a rank sees only its own")
    for source in project.sources.values():
        for node in source.all(ast.Constant):
            if isinstance(node.value, str) and (
                re.fullmatch(r"cuda:[1-9]\d*", node.value) or _sets_cards(source, node)
            ):
                yield Hazard(source, node, "it names its cards, and a rank sees only its own")
    for loop, source in analysis.training_loops.items():
        for jump in (node for node in trees.walk(loop) if isinstance(node, ast.Continue | ast.Break)):
            if isinstance(branch := source.parent[jump], ast.If) and _reads_the_batch(branch.test):
                yield Hazard(source, jump, "ranks could disagree on whether to skip a batch")


def _of_whole_batches(analysis: "Analysis", uses: list[LoaderUse]) -> Iterator[Hazard]:
    """The spelling of a loss shows some of them even where the batch cannot be followed to it."""
    for site in analysis.backward_sites:
        for source, node, form in unusual_forms(analysis, site):
            if form != "summed" or not _is_over_weights(source, node):
                yield Hazard(source, node, _OF_LOSS[form])
    # A loop that evaluates too gives figures that are whole in one phase, and a rank's own in the other.
    flow = Flow(analysis, (use.node for use in uses), judges_decisions=not any(use.trains_if for use in uses))
    yield from flow.hazards()


def _is_over_weights(source: Source, node: ast.expr) -> bool:
    loops = [loop for outer in source.enclosing(node) for loop in getattr(outer, "generators", [outer])]
    of_weights = [loop for loop in loops if hasattr(loop, "iter") and "parameters()" in ast.unparse(loop.iter)]
    weights = {last_name(name) for loop in of_weights for name in trees.walk(loop.target)}  # type: ignore[attr-defined]
    read = {name.id for name in trees.walk(node) if isinstance(name, ast.Name)} - {"torch"}
    return bool(read) and read <= weights


def _is_accepted(hazard: Hazard) -> bool:
    """Only by a comment that names the rule."""
    statement = hazard.source.statement_of(hazard.node)
    last = hazard.node.end_lineno if hasattr(statement, "body") else statement.end_lineno
    return any(
        "ddp" in hazard.source.ignore_comments.get(line, ()) for line in range(statement.lineno, (last or 0) + 1)
    )


def _needs_the_whole_gradient(project: Project, source: Source, call: ast.Call) -> bool:
    """A hook that masks or scales gives the same sum of shares. One that clips, or updates the weight, does not."""
    if last_name(call.func) == "register_post_accumulate_grad_hook":
        return True
    if not isinstance(call.func, ast.Attribute) or call.func.attr != "register_hook" or not call.args:
        return False
    loops = [node for node in source.enclosing(call) if isinstance(node, ast.For)]
    owner = " ".join(map(ast.unparse, [call.func.value, *(loop.iter for loop in loops)]))
    hook = [call.args[0], *(found.value or found.node for found in project.definitions(source, call.args[0]))]
    return bool(re.search("param|weight|bias", owner)) and any(_NOT_LINEAR.search(ast.unparse(part)) for part in hook)


def _sets_cards(source: Source, node: ast.Constant) -> bool:
    return node.value == "CUDA_VISIBLE_DEVICES" and isinstance(getattr(source.parent[node], "ctx", None), ast.Store)


def _reads_the_batch(test: ast.expr) -> bool:
    return bool(re.search(r"\.(size|shape|any|all|sum)\b|\bis(nan|inf|finite)\b|\blen\(\w+\) *[<!]", ast.unparse(test)))


def _of_loader(analysis: "Analysis", source: Source, call: ast.Call) -> Iterator[Hazard]:
    project = analysis.project
    given = dict(zip(("dataset", "batch_size", "shuffle", *_SAMPLER_OPTIONS), call.args, strict=False))
    given |= {keyword.arg or "**": keyword.value for keyword in call.keywords}
    for option in ("dataset", *_SAMPLER_OPTIONS):
        for owner, made in origins(project, source, given[option]) if option in given else ():
            classes = [b.node for b in project.definitions(owner, getattr(made, "func", made)) if b.kind == "class"]
            if classes and option != "dataset":
                yield Hazard(source, call, "its own sampler may give each rank another order")
            if any(last_name(base) == "IterableDataset" for cls in classes for base in cls.bases):  # type: ignore[attr-defined]
                yield Hazard(source, call, "an iterable dataset has no indices to divide")
    size = given.get("batch_size")
    if not {"batch_size", "batch_sampler", "**"} & given.keys() or (size and ast.unparse(size) in ("1", "None")):
        yield Hazard(source, call, "its batches hold one item")
    code = [(s, loop) for loop, s in analysis.training_loops.items()]
    code += [(s, f) for s in project.sources.values() for f in s.all(ast.FunctionDef) if f.name == "forward"]
    for owner, root in code if size is not None and last_name(size) else ():
        for node in trees.walk(root):
            if _shapes_a_tensor(owner, node, last_name(size)) and not _is_measured(analysis, owner, node):  # type: ignore[arg-type]
                yield Hazard(owner, node, f"{last_name(size)} shapes a tensor, and a rank's batch is smaller")  # type: ignore[arg-type]


def _shapes_a_tensor(source: Source, node: ast.AST, name: str | None) -> bool:
    if not isinstance(node, ast.Name | ast.Attribute) or last_name(node) != name or not isinstance(node.ctx, ast.Load):
        return False
    user = next((a for a in source.enclosing(node) if isinstance(a, ast.Call)), None)
    return user is not None and last_name(user.func) not in (
        "print",
        "format",
        "info",
        "update",
        "add_scalar",
        "log",
        "len",
    )


def _is_measured(analysis: "Analysis", source: Source, node: ast.expr) -> bool:
    values = [binding.value for binding in analysis.project.definitions(source, node) if binding.value is not None]
    return any(re.search(r"\.size\(|\.shape\b|\blen\(", ast.unparse(value)) for value in values)
