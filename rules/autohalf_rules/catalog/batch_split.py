"""With --micro-batches N, runs each model on its batch in N parts, to save memory.

    autohalf.configure(..., micro_batches=4)

The loss still sees the whole batch, so steps, schedule and weighting stay the same. Each part is computed again in the
backward pass. A model whose samples depend on each other is split block by block, or not at all.
"""

from collections.abc import Iterator

from ..analysis import Analysis
from ..findings import Finding, Options, Rule
from ..header import configure_anchor


def find(analysis: Analysis, options: Options) -> Iterator[Finding]:
    if options.micro_batches > 1:
        message = f"models take their batch in {options.micro_batches} parts wherever that gives the same result"
        yield Finding(analysis.project.entry, configure_anchor(analysis), message)


RULE = Rule("batch-split", __doc__, find)
