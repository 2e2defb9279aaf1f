"""Sets the options of Lightning, the Hugging Face Trainer and Accelerate.

    trainer = autohalf.framework(Trainer)(max_epochs=3, **config)

As the object is made, its precision, and its optimizer, workers and compiling where it has options for them, are set
from the recipe, wherever the other values come from. A precision other than fp32 that the script asks for stays. The
frameworks use stock autocast, so every level above O0 means O1, and code that it would break keeps fp32.
"""

from collections.abc import Iterator

from .. import edits
from ..analysis import Analysis
from ..findings import Finding, Options, Rule


def find(analysis: Analysis, options: Options) -> Iterator[Finding]:
    for source, call, kind, ours in analysis.drivers:
        undo = edits.unwrap_expression(source, ours) if ours else None
        extra = ", fp16=False" if options.may_be_fp16 and analysis.fp16_hazard else ""
        edit: edits.Edit | None = edits.wrap_expression(source, call.func, "framework", extra)
        if ours:
            edit = undo if bool(ours.keywords) != bool(extra) else None  # the next pass wraps it again
        precision = f"mixed precision ({options.precision}) unless it is given another" if options.precision else "fp32"
        yield Finding(
            source, call, f"{kind} takes the settings as its own options, and runs in {precision}", edit, undo
        )


RULE = Rule("framework-options", __doc__, find)
