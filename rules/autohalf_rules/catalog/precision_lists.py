"""Forces the ops and modules on --black-list to fp32, and those on --white-list to 16 bits.

    autohalf.configure(..., black_list=["cumsum", "Router", "blocks.*.gate"])

An entry is an op, a module's class, or the end of a module's path, with * as a wildcard. Write module:NAME for a module
that is named like an op or that only an installed package defines. The lists hold under torch.compile and activation
checkpointing.
"""

from collections.abc import Iterator

from ..analysis import Analysis
from ..findings import Finding, Options, Rule
from ..header import configure_anchor


def find(analysis: Analysis, options: Options) -> Iterator[Finding]:
    for names, outcome in ((options.black_list, "fp32"), (options.white_list, "16 bits")):
        if names:
            yield Finding(analysis.project.entry, configure_anchor(analysis), f"in {outcome}: {', '.join(names)}")


RULE = Rule("precision-lists", __doc__, find, is_needed=lambda options: bool(options.precision))
