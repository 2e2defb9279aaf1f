"""Gives Lightning, Fabric, the Hugging Face Trainer and Accelerate the same runtime as a hand-written loop.

    trainer = autohalf.framework(Trainer)(max_epochs=3, **config)

The object is made with the script's own options. Its models then run at the chosen level, with CUDA graphs and
compiling if those are asked for, and its backward pass, clipping and optimizer go through the runtime. A mixed
precision that the script or its launch asks for stays, unless --level is given without --keep-precision.
"""

from collections.abc import Iterator

from .. import edits
from ..analysis import Analysis
from ..analysis.patterns.stock_hazards import code_under_autocast, stock_hazard
from ..findings import Finding, Options, Rule


def find(analysis: Analysis, options: Options) -> Iterator[Finding]:
    limit = _limit_for_sharded_models(analysis, options) if analysis.drivers else None
    for source, call, kind, ours in analysis.drivers:
        undo = edits.unwrap_expression(source, ours) if ours else None
        edit: edits.Edit | None = edits.wrap_expression(
            source, call.func, "framework", f", {limit}=False" * bool(limit)
        )
        if ours:
            is_current = [given.arg for given in ours.keywords] == [limit] * bool(limit)
            edit = None if is_current else undo  # the next pass wraps it again
        if not options.precision:
            precision = "in their own precision"
        elif options.takeover:
            precision = f"at {options.precision}, in place of any mixed precision that it is asked for"
        else:
            precision = f"at {options.precision}, unless it is asked for another precision"
        yield Finding(source, call, f"the models that {kind} trains run {precision}", edit, undo)


def _limit_for_sharded_models(analysis: Analysis, options: Options) -> str | None:
    """A launch may shard the model, which then gets the framework's own autocast. That lacks the runtime's guards."""
    if options.precision and stock_hazard(analysis, code_under_autocast(analysis, [])):
        return "stock_autocast"
    return "fp16" if options.may_be_fp16 and analysis.fp16_hazard else None


RULE = Rule("framework-options", __doc__, find)
