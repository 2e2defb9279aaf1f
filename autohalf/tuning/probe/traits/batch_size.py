"""Which dimension of a model's input counts its samples."""

import re

from torch import nn

from ...measurement import Measurement

Sizes = tuple[int, ...]  # of a tensor's first two dimensions, as far as they are known
_BATCH_FLAG = re.compile(r"batch|\b(bs|bsz)\b", re.IGNORECASE)


def is_sequence_first(module: nn.Module) -> bool:
    return isinstance(module, nn.RNNBase | nn.MultiheadAttention) and not module.batch_first


def batch_size(given: Sizes, sequence: Sizes, found: Measurement) -> int | None:
    """The first, unless the loader, a flag or a sequence-first layer, whose input is `sequence`, says otherwise."""
    flagged = [value for flag, value in found.flags.items() if _BATCH_FLAG.search(flag)]
    for stated in (found.loader_batch_sizes, flagged):
        if agreed := [size for size in given if size in stated]:
            return agreed[0]
    return given[len(given) == 2 and given == sequence] if given else None
