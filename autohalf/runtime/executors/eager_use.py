"""What the script does with a region's results before they are compiled, which shows whether they can be."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from ..core import torch_private
from ..core.batch_statistics import is_batch_norm
from ..core.tensors import tensors_in
from ..regions.call import Call


class EagerUse:
    def __init__(self) -> None:
        self.reached: set[int] = set()  # the outputs that have had a gradient, by their places
        self.obstacle: str | None = None

    def watch(self, call: Call, result: Any) -> None:
        # A model that is called twice in a step updates its running statistics in between, which does no harm.
        parts = (part for module in call.modules for part in module.modules() if not is_batch_norm(part))
        buffers = (buffer for part in parts for buffer in part.buffers(recurse=False))
        stamps = [(weakref.ref(tensor), torch_private.version_of(tensor)) for tensor in (*buffers, *call.tensors)]
        with torch_private.subclasses_unobserved():
            for place, output in enumerate(tensors_in(result)):
                if output.grad_fn is not None:
                    output.grad_fn.register_prehook(
                        functools.partial(self._on_backward, place, output.output_nr, stamps)
                    )

    def _on_backward(self, place: int, number: int, stamps: list[tuple[Any, int]], gradients: tuple) -> None:
        if gradients[number] is not None:
            self.reached.add(place)
        if torch.is_grad_enabled():
            self.obstacle = "the script takes second derivatives"
        elif any(_has_changed(reference(), version) for reference, version in stamps):
            self.obstacle = "a buffer or an input is changed in place before backward, and compiled code may need it"


def _has_changed(tensor: Tensor | None, version: int) -> bool:
    return tensor is not None and torch_private.version_of(tensor) != version
