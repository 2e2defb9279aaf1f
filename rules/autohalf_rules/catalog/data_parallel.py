"""With --ddp, lets a one-process script run under torchrun, and still under plain python.

    autohalf.configure(..., ddp=True)
    for x, y in autohalf.sharded(loader):
    autohalf.on_rank_0(torch.save)(model.state_dict(), path)

Each rank takes its share of every training batch, and DistributedDataParallel sums the gradients in
`autohalf.backward`. The model is not wrapped, so checkpoint keys stay. Rank 0 prints and writes. Every rank evaluates
the whole validation set, so that all take the same decisions. With --fsdp, each rank holds only a shard of the weights,
the gradients and the optimizer's state, and state dicts are gathered whole. In a script with its own
DistributedDataParallel, the shards take that one's place, and the script's samplers and collectives stay.
"""

import ast
from collections.abc import Iterator

from .. import edits
from ..analysis import Analysis
from ..analysis.patterns import file_access
from ..analysis.patterns.division import loader_uses, own_process_group
from ..analysis.source import Source, last_name
from ..findings import Finding, Options, Rule
from ..header import configure_anchor

_UNBALANCED = (
    "DataParallel gathers results on the first card, whose memory then fills before the others'; "
    "`convert --ddp` divides the work evenly, for torchrun"
)


def find(analysis: Analysis, options: Options) -> Iterator[Finding]:
    project = analysis.project
    divides = options.ddp and not own_process_group(analysis)
    if divides:
        message = "runs under torchrun too; figures that it counts from training batches, the loss aside, are rank 0's"
        yield Finding(project.entry, configure_anchor(analysis), message)
    elif not own_process_group(analysis):
        for source, call in project.calls_to("torch.nn.DataParallel", "torch.nn.parallel.DataParallel"):
            yield Finding(source, call, _UNBALANCED, declined=True)
    if options.fsdp:
        yield Finding(project.entry, configure_anchor(analysis), "each model is sharded when it first trains")
    if options.compress_gradients:
        yield Finding(project.entry, configure_anchor(analysis), "ranks exchange their gradients in bf16")
    if not divides:
        for source, call in project.calls_to("autohalf.sharded", "autohalf.on_rank_0", "autohalf.after_rank_0"):
            yield Finding(
                source, call, "taken back: --ddp is off", undo=edits.unwrap_expression(source, call), declined=True
            )
        return
    for source, node, _, trains_if, is_sharded in loader_uses(analysis):
        edit = (
            None
            if is_sharded
            else edits.wrap_expression(source, node, "sharded", f", {trains_if}" if trains_if else "")
        )
        yield Finding(source, node, "each training batch is divided among the ranks", edit)
    for source, call in project.calls:
        if project.is_call_to(source, call.func, "autohalf.on_rank_0", "autohalf.after_rank_0"):
            yield Finding(source, call, "rank 0 does this alone, or first")
        elif name := _wrapper_for(analysis, source, call):
            yield Finding(
                source, call, "rank 0 does this alone, or first", edits.wrap_expression(source, call.func, name)
            )


def _wrapper_for(analysis: Analysis, source: Source, call: ast.Call) -> str | None:
    project, name = analysis.project, last_name(call.func)
    names = project.full_names(source, call.func)
    is_own = name in project.methods or any(b.kind == "function" for b in project.definitions(source, call.func))
    if is_own or getattr(source.scope_of(call), "name", "") in ("__getitem__", "__iter__"):
        return None  # a dataset runs in workers, and at each rank's own pace
    if file_access.writes(project, source, call, call.func):
        return "on_rank_0"
    downloads = any(given.arg == "download" and ast.unparse(given.value) != "False" for given in call.keywords)
    waits = downloads or "torch.load" in names or file_access.reads_what_is_written(project, source, call)
    return "after_rank_0" if waits else None


RULE = Rule("ddp", __doc__, find)
