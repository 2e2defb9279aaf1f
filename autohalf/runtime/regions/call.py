"""One call of a region, with all that an executor needs to know of it."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..casting.policy import Policy
from ..core import torch_private
from ..core.state import ModelState
from ..python_state.places import SCALARS


@dataclass
class Call:
    function: Callable[..., Any]  # runs it eagerly, and offers the regions inside it
    traceable: tuple  # a function for torch.compile to trace instead, and the arguments that precede the call's own
    args: tuple
    kwargs: dict
    modules: list[nn.Module]  # the outermost ones that it owns
    models: list[ModelState]
    policies: list[Policy]  # of those that run in 16 bits
    context: tuple = ()  # what else its code can reach, such as a closure's cells

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    @functools.cached_property
    def flat(self) -> tuple[list[Any], Any]:
        """The leaves of its arguments, and their structure."""
        return torch_private.tree_flatten((self.args, self.kwargs))

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.flat[0] if isinstance(leaf, Tensor)]

    @property
    def roots(self) -> list[Any]:
        """The objects from which it can read state."""
        objects = (leaf for leaf in self.flat[0] if not isinstance(leaf, (Tensor, *SCALARS)))
        return [*self.modules, *objects, *self.context]

    def with_tensors(self, tensors: list[Tensor] | None = None) -> "Call":
        """A copy with lists and dicts of its own, and with these tensors in place of the call's."""
        remaining = iter(self.tensors if tensors is None else tensors)
        leaves = [next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in self.flat[0]]
        args, kwargs = torch_private.tree_unflatten(leaves, self.flat[1])
        return dataclasses.replace(self, args=args, kwargs=kwargs)
