"""Workers and pinned memory, for a loader whose dataset's code shows that they change no sample."""

import ast
import re
from collections.abc import Iterator

from .. import edits
from ..analysis import trees
from ..analysis.origins import origins
from ..analysis.patterns.division import DATA_LOADER
from ..analysis.project import Binding
from ..analysis.source import Source, last_name
from ..findings import Finding
from .context import Context
from .spawning import spawn_hazard

USUAL_WORKERS = 4
_STOCK = re.compile(r"torchvision\.datasets\.|torch\.utils\.data\.(dataset\.)?TensorDataset")
_HOLDERS = ("Subset", "random_split", "ConcatDataset")
_SHARED_STATE = re.compile(
    r"\.cuda\(|\.to\(|device|default_rng|RandomState|Random\(|Generator\(|h5py|lmdb|sqlite|next\(|\bglobal\b|Iterable"
)


def find(context: Context) -> Iterator[Finding]:
    wanted, sign = context.options.workers, context.analysis.existing_precision
    for source, call in context.project.calls_to(*DATA_LOADER) if wanted != 0 else ():
        given = {keyword.arg: keyword.value for keyword in call.keywords}
        dataset = call.args[0] if call.args else given.get("dataset")
        made = _datasets(context, source, dataset)
        problem = sign.reason if sign and sign.is_engine else None
        if None in given or len(call.args) > 3 or "num_workers" in given:
            problem = "the script has its own options"
        problem = problem or next(filter(None, (_hazard(context, *dataset) for dataset in made)), None)
        if (
            "collate_fn" in given
            or "sampler" in given
            and not _is_torchs(context, source, given["sampler"])
            or "batch_sampler" in given
        ):
            problem = problem or "its own collate function or sampler may not suit workers"
        if (
            "__main__" not in context.project.entry.text
            or source.scope_of(call) is source.tree
            and not any(isinstance(a, ast.If) for a in source.ancestors(call))
        ):
            problem = (
                problem or 'without an `if __name__ == "__main__":` guard, spawned workers would run the script again'
            )
        if "worker_init_fn" in given:
            problem = problem or "they would run a worker_init_fn that the script has never run"
        if dataset and not problem and (hazard := spawn_hazard(context.project, source, dataset)):
            problem = f"{hazard}, which a spawned worker could not get"
        if not wanted and all(last_name(getattr(node, "func", node)) == "TensorDataset" for _, node in made):
            problem = problem or "its samples are in memory already"
        if problem or not made:
            yield Finding(source, call, f"no workers: {problem or 'its dataset cannot be seen'}", declined=True)
        elif context.is_on("loader-workers", source, call):
            options = {"num_workers": str(wanted or USUAL_WORKERS)}
            options |= {} if "pin_memory" in given else {"pin_memory": f"{context.torch(source)}.cuda.is_available()"}
            yield Finding(source, call, "gets workers and pinned memory", edits.add_keywords(source, call, options))


def _is_torchs(context: Context, source: Source, node: ast.expr) -> bool:
    made = origins(context.project, source, node)
    return all(
        any(n.startswith("torch.") for n in context.project.full_names(s, getattr(o, "func", o))) for s, o in made
    )


def _datasets(context: Context, source: Source, node: ast.expr | None, depth: int = 0) -> list[tuple[Source, ast.expr]]:
    found = []
    for owner, made in origins(context.project, source, node) if node and depth < 4 else ():
        is_holder = isinstance(made, ast.Call) and last_name(made.func) in _HOLDERS and made.args
        found += _datasets(context, owner, made.args[0], depth + 1) if is_holder else [(owner, made)]  # type: ignore[attr-defined]
    return found


def _hazard(context: Context, source: Source, made: ast.expr) -> str | None:
    project = context.project
    if not isinstance(made, ast.Call):
        return "its dataset cannot be seen"
    arguments = [ast.unparse(o) for given in made.args for _, o in [(source, given), *origins(project, source, given)]]
    bindings = [b.value for given in made.args for b in project.definitions(source, given) if b.value]
    if re.search(r"cuda|\.to\(|device", " ".join([*arguments, *map(ast.unparse, bindings)])):
        return "its dataset may hold GPU tensors"
    if any(_STOCK.match(name) for name in project.full_names(source, made.func)):
        return None
    classes = [binding for binding in project.definitions(source, made.func) if binding.kind == "class"]
    return next(filter(None, map(_class_hazard, classes)), None) if classes else "its dataset's code cannot be seen"


def _class_hazard(cls: Binding) -> str | None:
    node = cls.node
    assert isinstance(node, ast.ClassDef)
    if any(last_name(base) not in ("Dataset", "object") for base in node.bases) or _SHARED_STATE.search(
        ast.unparse(node)
    ):
        return f"{node.name} may hold a GPU tensor, a file or a random generator"
    for method in (method for method in node.body if isinstance(method, ast.FunctionDef)):
        for part in trees.walk(method):
            holds_a_file = isinstance(part, ast.Assign) and re.match(r"self\.\w+ = open\([^)]*\)$", ast.unparse(part))
            is_write = isinstance(part, ast.Attribute | ast.Subscript) and isinstance(part.ctx, ast.Store)
            is_write |= isinstance(part, ast.Call) and last_name(part.func) in (
                "append",
                "pop",
                "update",
                "add",
                "extend",
            )
            if holds_a_file or (method.name != "__init__" and is_write and ast.unparse(part).startswith("self.")):
                return f"{node.name} changes as it is read, or holds an open file"
    return None
