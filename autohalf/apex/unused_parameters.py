"""Lets torch's DistributedDataParallel finish an exchange in which some parameters never get a gradient.

Its own `find_unused_parameters` judges by the graph of the forward pass, and so fails where a parameter is used only in
the loss, or under reentrant checkpointing. apex judges by the gradients that arrive, and so does this.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.core import torch_private
from ..runtime.core.tensors import map_nested


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        ctx.count = len(weights)
        return weights[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        return (None,) * ctx.count


class UnusedParameters:
    """Steps aside for good once a backward pass has reached every parameter."""

    def __init__(self, module: nn.Module) -> None:
        self._weights = [weight for weight in module.parameters() if weight.requires_grad]
        self._reached: set[int] = set()
        self._handles = [weight.register_post_accumulate_grad_hook(self._note_gradient) for weight in self._weights]

    def __reduce__(self) -> tuple[Any, ...]:
        """Hooks are not copied with parameters, so a copy has nothing to watch."""
        return UnusedParameters, (nn.Module(),)

    def watch(self, result: Any) -> None:
        """`result` is that of a forward pass whose gradients will be exchanged."""
        if self._handles:
            self._reached.clear()
            map_nested(self._watch_tensor, result)

    def _watch_tensor(self, tensor: Tensor) -> Tensor:
        if tensor.grad_fn is not None:
            tensor.register_hook(self._wait_for_end_of_backward)
        return tensor

    def _note_gradient(self, weight: Tensor) -> None:
        self._reached.add(id(weight))

    def _wait_for_end_of_backward(self, gradient: Tensor) -> None:
        torch_private.after_this_backward(self._finish_exchange)

    def _finish_exchange(self) -> None:
        if not self._reached:  # `autograd.grad`, or another of the results has been here
            return
        missing = [weight for weight in self._weights if id(weight) not in self._reached and weight.requires_grad]
        if missing:
            without_gradient = [weight for weight in missing if weight.grad is None]
            with torch.enable_grad():
                _NoGradient.apply(*missing).backward()
            for weight in without_gradient:
                weight.grad = None  # the exchange leaves zeros, with which weight decay would move it
        while not missing and self._handles:
            self._handles.pop().remove()
        self._reached.clear()
