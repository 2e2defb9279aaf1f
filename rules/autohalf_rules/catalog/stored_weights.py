"""At O3, stores weights and gradients in 16 bits.

    autohalf.configure(level="O3")

The optimizer keeps each weight's missing bits, and the script sees the exact fp32 values wherever it looks. A project
that could reach a weight's memory without an op, as TorchScript and C++ extensions do, gets O2 instead.
"""

from collections.abc import Iterator

from ..analysis import Analysis
from ..findings import Finding, Options, Rule
from ..header import configure_anchor


def find(analysis: Analysis, options: Options) -> Iterator[Finding]:
    project = analysis.project
    if options.stores_weights:
        message = "weights and gradients are stored in 16 bits wherever the running script allows"
        yield Finding(project.entry, configure_anchor(analysis), message)


RULE = Rule("stored-weights", __doc__, find)
