"""With --tf32, lets fp32 matrix products use TF32 on GPUs that have it.

    autohalf.configure(..., tf32=True)

TF32 keeps fp32's range and fp16's digits. It applies to the whole process, black-listed products included, so it is
mainly of use at O0.
"""

from collections.abc import Iterator

from ..analysis import Analysis
from ..findings import Finding, Options, Rule
from ..header import configure_anchor


def find(analysis: Analysis, options: Options) -> Iterator[Finding]:
    if options.tf32:
        yield Finding(analysis.project.entry, configure_anchor(analysis), "fp32 matrix products use TF32")


RULE = Rule("tf32", __doc__, find)
