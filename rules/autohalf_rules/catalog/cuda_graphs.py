"""With --graphs, replays each model's forward and backward from CUDA graphs.

    autohalf.configure(..., graphs=True)

This removes the cost of launching kernels one by one. Each input shape gets its own graphs. A model that waits for the
GPU, draws random numbers on the CPU or reads Python state that keeps changing runs eagerly, and the script says so when
it runs.

    @autohalf.graphed
    def update_ema(ema, model, decay):

A function that updates weights in a loop, or that takes a model's derivatives for the loss, gets graphs of its own.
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
    wanted = graphed_functions(analysis) if options.graphs else {}
    for source in analysis.project.sources.values():
        for function in source.all(ast.FunctionDef):
            decorators = (d for d in function.decorator_list if ast.unparse(d) == f"{source.runtime_alias}.graphed")
            ours = next(decorators, None)
            if function in wanted:
                line = f"{source.indent_of(function)}@{source.runtime_alias}.graphed{source.newline}"
                edit = None if ours else edits.insert(source.start_of_line(function.lineno), line)
                undo = edits.remove_decorator(source, ours) if ours else None
                yield Finding(
                    source, function, f"{function.name} {wanted[function]}, and gets graphs of its own", edit, undo
                )
            elif ours and not options.graphs:
                undo = edits.remove_decorator(source, ours)
                yield Finding(source, function, f"{function.name} gets no graphs", undo=undo, declined=True)


RULE = Rule("cuda-graphs", __doc__, find)
