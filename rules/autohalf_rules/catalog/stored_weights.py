"""At O3, keeps a lasting bf16 copy of each weight, and leaves its gradient in bf16.

    autohalf.configure(level="O3")

The parameters stay the fp32 master weights, and Adam's kernel writes the copies beside them. A project that could write
to a weight without torch knowing, as C++ extensions and other processes can, gets O2 instead.
"""

from collections.abc import Iterator

from ..analysis import Analysis
from ..findings import Finding, Options, Rule
from ..header import configure_anchor


def find(analysis: Analysis, options: Options) -> Iterator[Finding]:
    project = analysis.project
    if options.stores_weights:
        message = "weights get lasting bf16 copies wherever the running script allows"
        yield Finding(project.entry, configure_anchor(analysis), message)


RULE = Rule("stored-weights", __doc__, find)
