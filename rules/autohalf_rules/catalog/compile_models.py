"""With --compile, runs training passes through torch.compile.

    autohalf.configure(..., compile="blocks")

`blocks` compiles each kind of repeated block once, which starts several times sooner than `whole`. With --whole-step,
`whole` takes in the loss too. The modules are not wrapped, so checkpoint keys stay as they are. Whatever cannot be
compiled runs eagerly, and the script says so when it runs.
"""

from collections.abc import Iterator

from ..analysis import Analysis
from ..findings import Finding, Options, Rule
from ..header import configure_anchor


def find(analysis: Analysis, options: Options) -> Iterator[Finding]:
    if options.compile != "off":
        what = "repeated blocks are" if options.compile == "blocks" else "each model is"
        yield Finding(analysis.project.entry, configure_anchor(analysis), f"{what} compiled, from the third pass on")


RULE = Rule("compile", __doc__, find)
