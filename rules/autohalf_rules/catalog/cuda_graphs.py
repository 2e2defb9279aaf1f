"""With --graphs, replays each model's forward and backward from CUDA graphs.

    autohalf.configure(..., graphs=True)

This removes the cost of launching kernels one by one. Each input shape gets its own graphs. A model that waits for the
GPU, draws random numbers on the CPU or reads Python state that keeps changing runs eagerly, and the script says so when
it runs.

    @autohalf.graphed
    def update_ema(ema, model, decay):

A function that updates weights in a loop, or that takes a model's derivatives for the loss, gets graphs of its own. So
does one that a loop under Accelerate calls for its loss.
"""

import ast
from collections.abc import Iterator

from .. import edits
from ..analysis import Analysis
from ..analysis.patterns.graphed_functions import graphed_functions
from ..findings import Finding, Options, Rule
from ..header import configure_anchor


def find(analysis: Analysis, options: Options) -> Iterator[Finding]:
    if options.graphs:
        message = "models replay from CUDA graphs wherever the running script shows that to be safe"
        yield Finding(analysis.project.entry, configure_anchor(analysis), message)
    yield from _functions(analysis, options)


def _functions(analysis: Analysis, options: Options) -> Iterator[Finding]:
    wanted = graphed_functions(analysis) if options.graphs else {}
    for source in analysis.project.sources.values():
        for function in (f for f in source.all(ast.FunctionDef) if f in wanted or f.decorator_list):
            edit, undo = edits.decoration(source, function, "graphed")
            if function in wanted:
                yield Finding(
                    source, function, f"{function.name} {wanted[function]}, and gets graphs of its own", edit, undo
                )
            elif undo and not options.graphs:
                yield Finding(source, function, f"{function.name} gets no graphs", undo=undo, declined=True)


RULE = Rule("cuda-graphs", __doc__, find)
