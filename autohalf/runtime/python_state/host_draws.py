"""Random numbers that a call draws on the CPU for the GPU to use, as in `torch.rand(n).to(device)`.

The ops that lead from a draw to its copy are noted, so that a replay can run them again before its graph.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..core import torch_private
from ..core.tensors import map_operands, operands
from .op_facts import OpFacts

# With one of these, Python can read a tensor's values without any op.
UNSEEN_READS = frozenset({"tolist", "numpy", "data_ptr", "untyped_storage", "to_dlpack", "_to_dlpack"})


class HostDraws:
    def __init__(self) -> None:
        self._drawn: dict[int, Tensor] = {}  # by storage, which holding the tensor keeps from being reused
        self._steps: list[Callable[[], Any]] = []

    def lie_in(self, tensors: Iterable[Tensor]) -> bool:
        return bool(self._drawn) and not self._drawn.keys().isdisjoint(map(torch_private.storage_key, tensors))

    def run(self, facts: OpFacts, args: tuple, kwargs: dict) -> Any:
        """Any op."""
        tensors = list(operands(args, kwargs)) if facts.is_random or self._drawn else []
        is_on_host = getattr(kwargs.get("device"), "type", "cpu") == "cpu" and not any(t.is_cuda for t in tensors)
        if facts.is_view or not is_on_host or not (facts.is_random or self.lie_in(tensors)):
            return facts.op(*args, **kwargs)
        for tensor in (tensor for tensor in facts.written(args, kwargs) if not self.lie_in([tensor])):
            whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())
            self._steps.append(functools.partial(whole.copy_, whole.clone()))
            self._drawn[torch_private.storage_key(tensor)] = tensor
        given = map_operands(
            lambda t: torch_private.without_version(t if self.lie_in([t]) else t.clone()), args, kwargs
        )
        result = facts.op(*args, **kwargs)
        made = [] if facts.may_return_operand else list(map(torch_private.without_version, operands((result,), {})))
        self._drawn |= {torch_private.storage_key(tensor): tensor for tensor in made}
        self._steps.append(functools.partial(_run_again, facts.op, *given, made))
        return result

    def copy_at_replay(self, target: Tensor, source: Tensor) -> None:
        # CUDA has read pageable memory by the time that such a copy returns.
        target, source = map(torch_private.without_version, (target, source))
        self._steps.append(functools.partial(target.copy_, source, non_blocking=not source.is_pinned()))

    def draw_again(self) -> None:
        with torch_private.unobserved(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            for step in self._steps:
                step()


def _run_again(op: Any, args: tuple, kwargs: dict, made: list[Tensor]) -> None:
    args, kwargs = map_operands(torch_private.without_version, args, kwargs)  # an op may change a shape in place
    for old, new in zip(made, operands((op(*args, **kwargs),), {}), strict=False):
        old.copy_(new)
