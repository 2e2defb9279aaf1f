"""With --graphs, replays each model's forward and backward from CUDA graphs.

    autohalf.configure(..., graphs=True)

This removes the cost of launching kernels one by one. Each input shape gets its own graphs. A model that waits for the
GPU, draws random numbers on the CPU or reads Python state that keeps changing runs eagerly, and the script says so when
it runs.
"""

from collections.abc import Iterator

from ..analysis import Analysis
from ..findings import Finding, Options, Rule
from ..header import configure_anchor


def find(analysis: Analysis, options: Options) -> Iterator[Finding]:
    if options.graphs:
        message = "models replay from CUDA graphs wherever the running script shows that to be safe"
        yield Finding(analysis.project.entry, configure_anchor(analysis), message)


RULE = Rule("cuda-graphs", __doc__, find)
