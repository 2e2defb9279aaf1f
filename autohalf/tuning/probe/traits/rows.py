"""Sees in the original's first backward pass which work did not count, and how large its logits are."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ....runtime.core.autograd_graph import ancestry
from ...measurement import Measurement

_PRODUCTS = ("MmBackward0", "AddmmBackward0")
_LOGITS = "LogSoftmaxBackward0"


class Rows:
    """A padded token, or the logits of an unlabelled one, is a row of a linear layer's result whose gradient is zero.

    That only nominates a trial. The runtime has to prove for itself that such rows reach nothing.
    """

    def __init__(self, found: Measurement, losses: Iterable[Tensor]) -> None:
        self._found = found
        self._counts: list[tuple[Tensor, torch.Size]] = []  # of each product: the rows that count, and its shape
        hooks = dict.fromkeys(_PRODUCTS, self._on_product) | {_LOGITS: self._on_logits}
        self._handles = [n.register_prehook(hooks[n.name()]) for n in ancestry(losses).nodes if n.name() in hooks]

    def _on_product(self, gradients: Sequence[Tensor | None]) -> None:
        if type(gradient := gradients[0]) is Tensor and gradient.layout == torch.strided:
            self._counts.append((gradient.any(1).sum(), gradient.shape))

    def _on_logits(self, gradients: Sequence[Tensor | None]) -> None:
        if (gradient := gradients[0]) is not None and gradient.dim() <= 3:  # with more, they are an image's pixels
            self._found.logit_count = max(self._found.logit_count or 0, gradient.numel())

    def finish(self) -> None:
        for handle in self._handles:
            handle.remove()
        # A layer before one that starts at zero, as LoRA's second does, gets no gradient at all.
        seen = [(int(counting), *shape) for counting, shape in self._counts if counting]
        if total := sum(rows * width for _, rows, width in seen):
            self._found.idle_share = 1 - sum(counting * width for counting, _, width in seen) / total
