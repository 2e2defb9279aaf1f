"""Whether a one-process script's batches can be divided among ranks, and which loaders make them."""

import ast
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from . import trees
from .hazards import Hazard
from .loss_forms import unusual_forms
from .origins import origins
from .readers import LOOPS
from .slicing import Call
from .source import Source, last_name

if TYPE_CHECKING:
    from . import Analysis

DATA_LOADER = ("torch.utils.data.DataLoader", "torch.utils.data.dataloader.DataLoader")
_SAMPLER_OPTIONS = ("sampler", "batch_sampler")
_OF_LOSS = {
    "summed": "its loss sums over the batch, and ranks average their gradients",
    "coupled": "its loss compares the samples of a batch with each other",
    "masked": "its loss divides by a count over the whole batch",
}


def own_process_group(analysis: "Analysis") -> Call | None:
    return next(iter(analysis.project.calls_by_name.get("init_process_group", [])), None)


def training_loaders(analysis: "Analysis") -> list[Call]:
    project, found = analysis.project, []
    for loop, source in analysis.training_loops.items():
        loops = [loop, *(node for node in source.enclosing(loop) if isinstance(node, LOOPS))]
        drawn = [
            n.args[0] for n in trees.walk(loop) if isinstance(n, ast.Call) and last_name(n.func) == "next" and n.args
        ]
        for iterated in [*(node.iter for node in loops if isinstance(node, ast.For)), *drawn]:
            found += [(s, o) for s, o in origins(project, source, iterated) if project.is_call_to(s, o, *DATA_LOADER)]
    return list(dict.fromkeys(found))  # type: ignore[arg-type]


def division_obstacles(analysis: "Analysis") -> Iterator[Hazard]:
    project, loaders = analysis.project, training_loaders(analysis)
    for site in analysis.backward_sites:
        if site.kind != "backward" or site.call.args[site.converted :]:
            yield Hazard(site.source, site.call, "only a plain backward call can be weighed by each rank's share")
        yield from (Hazard(source, node, _OF_LOSS[form]) for source, node, form in unusual_forms(analysis, site))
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
