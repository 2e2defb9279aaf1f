"""What a CUDA graph is captured with in place of the weights, whose own autograd nodes belong to the default stream.

A stand-in is an fp32 Parameter over the weight's own memory. Another thread that saves or logs the model during the
capture therefore finds the right values.
"""

import contextlib
from collections.abc import Iterator

from torch import Tensor, nn

from ..core import torch_private
from ..core.state import runtime
from ..core.thread_state import thread


class StandIns:
    def __init__(self, modules: list[nn.Module], written: set[int]) -> None:
        """`written` are the storages that the pass writes to. A bf16 copy of one of them would not follow."""
        self._modules = modules
        tables = map(torch_private.parameter_table, modules)
        found = {id(weight): weight for table in tables for weight in table.values() if weight is not None}
        self.weights: list[Tensor] = [weight for weight in found.values() if type(weight) is nn.Parameter]
        self._stand_ins = {id(w): nn.Parameter(w.detach(), w.requires_grad) for w in self.weights}
        self._leaves: dict[int, Tensor] = {}
        for weight in self.weights:
            stand_in, state = self.of(weight), runtime.weight(weight)
            vars(stand_in).update(vars(weight))
            own = runtime.weight(stand_in)
            own.only_in_16_bits, own.input_verdicts = state.only_in_16_bits, state.input_verdicts
            if state.copy is not None and torch_private.storage_key(weight) not in written:
                self._leaves[id(stand_in)] = state.copy.detach().requires_grad_(weight.requires_grad)

    def of(self, weight: Tensor) -> Tensor:
        return self._stand_ins.get(id(weight), weight)

    def bf16_leaf(self, stand_in: Tensor) -> Tensor | None:
        """Over the memory of the weight's bf16 copy, if it has one. A call may freeze or thaw the weight."""
        leaf = self._leaves.get(id(stand_in))
        if leaf is None or leaf.requires_grad == stand_in.requires_grad:
            return leaf
        return None if stand_in.requires_grad else leaf.detach()

    def accounts_for(self, holder: object, key: object) -> bool:
        """Whether a change to this entry is only that a stand-in is in place."""
        is_table = any(holder is torch_private.parameter_table(module) for module in self._modules)
        return is_table or key in torch_private.FLAT_WEIGHTS

    def sources(self) -> list[tuple[Tensor, Tensor]]:
        """Each trained weight, with each tensor through which it can get a gradient."""
        pairs = (
            (w, leaf)
            for w in self.weights
            if w.requires_grad
            for leaf in (self.of(w), self._leaves.get(id(self.of(w))))
        )
        return [(weight, leaf) for weight, leaf in pairs if leaf is not None]

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        tables = map(torch_private.parameter_table, self._modules)
        slots = [(table, name, weight) for table in tables for name, weight in table.items() if weight is not None]
        with contextlib.ExitStack() as stack:
            for table, name, weight in slots:
                stack.callback(table.__setitem__, name, weight)
                table[name] = self.of(weight)
            for layer in (module for module in self._modules if isinstance(module, nn.RNNBase)):
                stack.enter_context(torch_private.following_its_weights(layer))
            with thread.having(stand_ins=self):
                yield
