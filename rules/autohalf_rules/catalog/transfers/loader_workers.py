"""Loads batches ahead of time in worker processes, into pinned memory.

    loader = autohalf.loader(DataLoader(...))

The live dataset decides. It gets no workers if it is iterable, changes as it is read, or holds open files, GPU tensors
or a random generator, nor under spawn without a main guard; the script says so when it runs. Without --workers, only
loaders that are slow enough to gain get any.
"""

import ast
from collections.abc import Iterator

from ... import edits
from ...analysis import Analysis, trees
from ...analysis.origins import origins
from ...analysis.patterns.division import DATA_LOADER
from ...analysis.readers import LOOPS
from ...analysis.source import last_name
from ...findings import Finding, Options, Rule


def find(analysis: Analysis, options: Options) -> Iterator[Finding]:
    project, driver = analysis.project, analysis.existing_precision
    for source, call in project.calls:
        if not project.is_call_to(source, call, *DATA_LOADER):
            classes = [b.node for b in project.definitions(source, call.func) if isinstance(b.node, ast.ClassDef)]
            if any(last_name(base) == "DataLoader" for cls in classes for base in cls.bases):
                yield Finding(
                    source, call, f"{classes[0].name} is left alone: it may load in its own way", declined=True
                )
            continue
        outer = source.parent[call]
        wrapped = isinstance(outer, ast.Call) and project.is_call_to(source, outer, "autohalf.loader")
        undo = edits.unwrap_call(source, outer) if wrapped else None  # type: ignore[arg-type]
        made = [origin for dataset in call.args[:1] for origin in origins(project, source, dataset)]
        classes = [b.node for s, o in made if isinstance(o, ast.Call) for b in project.definitions(s, o.func)]  # type: ignore[misc]
        if driver and driver.is_engine:
            yield Finding(source, call, f"the loader is left alone: {driver.reason}", undo=undo, declined=True)
        elif seeding := _seeding_before_batches(analysis):
            reason = f"no workers: they would not follow the seed that line {seeding.lineno} sets for each batch"
            yield Finding(source, call, reason, undo=undo, declined=True)
        elif classes and all(_is_iterable_dataset(cls) for cls in classes):
            reason = "no workers: each would deliver the whole iterable dataset"
            yield Finding(source, call, reason, undo=undo, declined=True)
        else:
            message = "gets workers, prefetching and pinned memory where the samples stay the same"
            yield Finding(source, call, message, None if wrapped else edits.wrap_call(source, call, "loader"), undo)


def _seeding_before_batches(analysis: Analysis) -> ast.Call | None:
    """As when two loaders have to augment an input and its target alike."""
    for name in ("seed", "manual_seed"):
        for source, call in analysis.project.calls_by_name.get(name, ()):
            statement = source.statement_of(call)
            is_in_loop = any(isinstance(outer, LOOPS) for outer in source.enclosing(statement))
            later = (other for other in source.later_siblings(statement) if isinstance(other, ast.Assign))
            if is_in_loop and any(
                last_name(getattr(n, "func", n)) == "next" for other in later for n in trees.walk(other)
            ):
                return call
    return None


def _is_iterable_dataset(node: ast.AST) -> bool:
    return isinstance(node, ast.ClassDef) and any(last_name(base) == "IterableDataset" for base in node.bases)


RULE = Rule("loader-workers", __doc__, find)
