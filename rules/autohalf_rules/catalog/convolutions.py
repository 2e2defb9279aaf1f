"""With --channels-last and --cudnn-benchmark, gives convolutions their fastest layout and algorithm.

    autohalf.configure(..., channels_last=True, cudnn_benchmark=True)

Only activations and the weights' 16-bit copies change their layout. Inside the model `.view` still works, and what
leaves it is contiguous again. cuDNN's autotuner costs time for each new input size.
"""

from collections.abc import Iterator

from ..analysis import Analysis
from ..findings import Finding, Options, Rule
from ..header import configure_anchor


def find(analysis: Analysis, options: Options) -> Iterator[Finding]:
    entry, anchor = analysis.project.entry, configure_anchor(analysis)
    if options.channels_last and options.precision:
        yield Finding(entry, anchor, "convolutions run in the channels_last layout")
    elif options.channels_last:
        yield Finding(entry, anchor, "channels_last is left off: it needs 16 bits", declined=True)
    if options.cudnn_benchmark:
        yield Finding(entry, anchor, "cuDNN times its algorithms for each input size")


RULE = Rule("convolutions", __doc__, find)
