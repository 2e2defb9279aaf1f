"""Where a script needs whole weights or gradients after it has begun to train, and would find shards under --fsdp."""

import ast
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .. import trees
from ..slicing import Call
from ..source import Function, Source, last_name
from .hazards import Hazard

if TYPE_CHECKING:
    from .. import Analysis

# Each number's update depends on that number alone.
_ELEMENTWISE = ("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta")
_TAKE_SHARDS = (*_ELEMENTWISE, "clip_grad_norm_", "clip_grad_value_")
_SHAPE_ONLY = ("numel", "requires_grad", "requires_grad_", "device", "dtype", "shape", "dim", "ndim", "size")
_MODEL_METHODS = (
    "train", "eval", "zero_grad", "state_dict", "load_state_dict", "parameters", "named_parameters", "requires_grad_",
    "no_sync", "module",
)  # fmt: skip
_WHOLE_MODELS = ("deepcopy", "AveragedModel", "update_parameters", "save_pretrained", "export", "script", "trace")
_WRAPPER = ("torch.nn.parallel.DistributedDataParallel", "torch.nn.parallel.distributed.DistributedDataParallel")
_AMONG_SOME_RANKS = ("new_group", "new_subgroups", "init_device_mesh", "send", "recv", "isend", "irecv")
_BY_RANK = re.compile(r"rank|master|main_process|is_main|primary|chief", re.IGNORECASE)
_SETTING_UP = re.compile(r"init|reset|build|load|configure|from_pretrained")


def sharding_obstacles(analysis: "Analysis") -> Iterator[Hazard]:
    project = analysis.project
    optimizers = [(s, c) for s, c in project.calls if _makes_an_optimizer(analysis, s, c)]
    for source, call in optimizers:
        if not project.is_call_to(source, call, *(f"torch.optim.{name}" for name in _ELEMENTWISE)):
            yield Hazard(source, call, f"{last_name(call.func)} may need whole weights")
    if not optimizers:
        site = analysis.backward_sites[0]
        yield Hazard(site.source, site.call, "its weights are not updated by one of torch's optimizers")
    for source, call in project.calls:
        if any(given.arg == "use_reentrant" and ast.unparse(given.value) == "True" for given in call.keywords):
            yield Hazard(source, call, "reentrant checkpointing hides which weights a rank has used")
        if last_name(call.func) in ("register_hook", "register_full_backward_hook", "retain_grad", "DataParallel"):
            yield Hazard(source, call, f"{last_name(call.func)} would not see what it does in one process")
    models = {last_name(_callee(call)) for calls in analysis.training_calls.values() for _, call in calls}
    for source, root in _after_training_begins(analysis):
        for node in trees.walk(root):
            if cause := _needs_the_whole(source, node, models) or _goes_round(analysis, source, node):
                yield Hazard(source, node, cause)  # type: ignore[arg-type]
    for source in project.sources.values():
        for node in source.attributes.get("data", []):
            is_in_a_pass = not _SETTING_UP.search(getattr(source.scope_of(node), "name", "init"))
            if is_in_a_pass and analysis.models.in_module_class(source, node) and _is_written(source, node):
                yield Hazard(source, node, "a write through `.data` would not reach a weight's shards")


def own_group_obstacles(analysis: "Analysis", own_group: Call) -> Iterator[Hazard]:
    """Further ones, in a script that starts its ranks itself."""
    project = analysis.project
    if not list(project.calls_to(*_WRAPPER)):
        yield Hazard(
            *own_group, "it has its own process group, but no DistributedDataParallel that shards could replace"
        )
    for site in analysis.backward_sites:
        if site.kind != "backward" or site.call.args[site.converted :]:
            yield Hazard(site.source, site.call, "only a plain backward call can reduce the gradients' shards")
    for source, call in project.calls_to(*(f"torch.distributed.{name}" for name in _AMONG_SOME_RANKS)):
        yield Hazard(source, call, f"a rank that waits in {last_name(call.func)} could not hand over its shards")
    for source, call in project.calls_to("torch.compile"):
        yield Hazard(source, call, "what the script compiles cannot be sharded")
    for source, call in project.calls_by_name.get("register_comm_hook", []):
        yield Hazard(source, call, "its communication hook would not be called")
    for source, root in _after_training_begins(analysis):
        for call in (node for node in trees.walk(root) if isinstance(node, ast.Call)):
            tests = [ast.unparse(branch.test) for branch in source.enclosing(call) if isinstance(branch, ast.If)]
            if last_name(call.func) == "load_state_dict" and any(map(_BY_RANK.search, tests)):
                yield Hazard(source, call, "a rank that loads a state dict alone would change only its own shard")


def _makes_an_optimizer(analysis: "Analysis", source: Source, call: ast.Call) -> bool:
    if any(re.fullmatch(r"torch\.optim\.[A-Z]\w+", name) for name in analysis.project.full_names(source, call.func)):
        return True
    targets = getattr(source.parent[call], "targets", [])
    is_class = (last_name(call.func) or " ")[0].isupper()
    return is_class and any(re.fullmatch(r"opt|optim(izer)?", last_name(target) or "") for target in targets)


def _callee(call: ast.Call) -> ast.expr:
    return call.func.value if isinstance(call.func, ast.Attribute) and call.func.attr == "forward" else call.func


def _after_training_begins(analysis: "Analysis") -> list[tuple[Source, ast.AST]]:
    """The training loops with all that follows them, in their callers too, and the functions that this code runs."""
    project, found = analysis.project, dict[ast.AST, Source]()
    pending: list[tuple[Source, ast.AST]] = [(site.source, site.call) for site in analysis.backward_sites]
    while pending:
        source, node = pending.pop()
        statements = [source.statement_of(node), *(a for a in source.enclosing(node) if isinstance(a, ast.stmt))]
        statements = [statement for statement in statements if not isinstance(statement, Function | ast.ClassDef)]
        if statements[0] not in found:
            loops = [statement for statement in statements if isinstance(statement, ast.For | ast.While)]
            later = [sibling for statement in statements for sibling in source.later_siblings(statement)]
            found |= dict.fromkeys([statements[0], *loops, *later], source)
            pending += project.calls_by_name.get(getattr(source.scope_of(node), "name", ""), [])
    found = {node: source for node, source in found.items() if not isinstance(node, Function | ast.ClassDef)}
    calls = [
        (source, node) for root, source in found.items() for node in trees.walk(root) if isinstance(node, ast.Call)
    ]
    reached = analysis.models.reached_from(calls)
    functions = [(s, f) for s in project.sources.values() for f in s.all(ast.FunctionDef) if f in reached]
    functions = [
        (source, function)
        for source, function in functions
        if not analysis.models.is_inside_model(source, function.body[0])
    ]
    return [*((source, node) for node, source in found.items()), *functions]


def _needs_the_whole(source: Source, node: ast.AST, models: set[str | None]) -> str | None:
    if isinstance(node, ast.Attribute) and node.attr == "grad":
        return "it reads a gradient, of which a rank has only a shard"
    if isinstance(node, ast.Attribute) and node.attr in ("weight", "bias"):
        is_harmless = getattr(source.parent[node], "attr", None) in _SHAPE_ONLY
        return None if is_harmless else "it uses a weight outside the model's forward pass"
    if not isinstance(node, ast.Call):
        return None
    name = last_name(node.func)
    if name in ("parameters", "named_parameters") and not _takes_shards(source, node):
        return "it goes through the weights, of which a rank has only shards"
    if name in _WHOLE_MODELS and "state_dict" not in ast.unparse(node):
        return f"{name} needs the whole model"
    if re.search(r"\b(save|dump)\b", ast.unparse(node.func)):
        saved = [*node.args[:1], *(value for first in node.args[:1] for value in getattr(first, "values", []))]
        if any(isinstance(value, ast.Name | ast.Attribute) and last_name(value) in models for value in saved):
            return "it pickles the model, and only a state_dict is gathered"
    if isinstance(node.func, ast.Attribute) and name not in (*_MODEL_METHODS, "forward", "to", "cuda"):
        owners = {last_name(part) for part in trees.walk(node.func.value) if isinstance(part, ast.Name | ast.Attribute)}
        is_of_result = any(isinstance(part, ast.Call) for part in trees.walk(node.func.value))
        if not owners.isdisjoint(models) and not is_of_result and name not in models:
            return f"{name} goes round the model's own call, which gathers its weights"
    return None


def _goes_round(analysis: "Analysis", source: Source, node: ast.AST) -> str | None:
    """Through a variable that holds the weights, or through a state dict, whose entries are copies under --fsdp."""
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
        values = [found.value for found in analysis.project.definitions(source, node) if found.kind == "value"]
        if any(value and _is_list_of_weights(value) for value in values) and not _takes_shards(source, node):
            return "it goes through the weights, of which a rank has only shards"
    is_in_place = isinstance(node, ast.Attribute) and node.attr.endswith("_") and not node.attr.startswith("_")
    if is_in_place or isinstance(node, ast.AugAssign):
        written = node.target if isinstance(node, ast.AugAssign) else node.value  # type: ignore[attr-defined]
        if _is_from_a_state_dict(analysis, source, written, depth=0):
            return "it writes to an entry of a state_dict, which would be only a copy"
    return None


def _is_list_of_weights(value: ast.expr) -> bool:
    text = ast.unparse(value)
    return bool(re.match(r"(list|tuple|filter)\(|\[(\*|\w+ for )", text)) and "parameters()" in text


def _is_from_a_state_dict(analysis: "Analysis", source: Source, node: ast.expr, depth: int) -> bool:
    while isinstance(node, ast.Subscript) or getattr(node, "attr", None) == "data":
        node = node.value  # type: ignore[attr-defined]
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in ("items", "values"):
        return _is_from_a_state_dict(analysis, source, node.func.value, depth)
    if isinstance(node, ast.Call) and last_name(node.func) in ("zip", "enumerate"):
        return any(_is_from_a_state_dict(analysis, source, given, depth) for given in node.args)
    if isinstance(node, ast.Name) and depth < 3:
        values = [(found.source, found.value) for found in analysis.project.definitions(source, node) if found.value]
        return any(_is_from_a_state_dict(analysis, *value, depth + 1) for value in values)
    return isinstance(node, ast.Call) and last_name(node.func) == "state_dict"


def _takes_shards(source: Source, call: ast.expr) -> bool:
    if any(last_name(getattr(user, "func", user)) in _TAKE_SHARDS for user in source.enclosing(call)):
        return True
    user = source.parent[call]
    if isinstance(user, ast.Call) and last_name(user.func) == "next":
        return getattr(source.parent[user], "attr", None) in _SHAPE_ONLY
    if not isinstance(user, ast.For | ast.comprehension):
        return False
    weight = last_name(user.target.elts[-1] if isinstance(user.target, ast.Tuple) else user.target)
    scope = user if isinstance(user, ast.For) else source.parent[user]
    uses = [n for n in trees.walk(scope) if isinstance(n, ast.Name) and n.id == weight and isinstance(n.ctx, ast.Load)]
    return all(getattr(source.parent[use], "attr", None) in _SHAPE_ONLY for use in uses)


def _is_written(source: Source, data: ast.Attribute) -> bool:
    user = source.parent[data]
    is_in_place = isinstance(user, ast.Attribute) and user.attr.endswith("_")
    return is_in_place or any(isinstance(getattr(node, "ctx", None), ast.Store) for node in (data, user))
