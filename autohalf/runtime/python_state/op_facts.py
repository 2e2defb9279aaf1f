"""What an ATen op does beside computing its result, from its schema and tags."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..core import torch_private
from ..core.tensors import operands

INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
# Half of a pass's ops are these. Others that count as views, such as `to`, may copy.
_MERE_VIEWS = ("view", "_unsafe_view", "t", "transpose", "permute", "expand", "unsqueeze", "detach")
_CHECKING = ("_linalg_check_errors",)


def has_mask(indices: list[Tensor | None]) -> bool:
    return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices)


class OpFacts:
    def __init__(self, op: Any) -> None:
        schema = torch_private.schema_of(op)
        arguments, tags = (schema.arguments, op.tags) if schema else ((), ())
        self.name: str = op.overloadpacket.__name__ if schema else op.__name__
        self.op = op  # so that its id is not reused
        self.is_view = bool(schema) and op.is_view
        self.is_mere_view = bool(schema) and op.namespace == "aten" and self.name in _MERE_VIEWS
        self.may_return_operand = bool(schema) and any(result.alias_info for result in schema.returns)
        self.is_random = torch.Tag.nondeterministic_seeded in tags
        self.obstacle = None if schema else f"it uses the higher-order operator {self.name}"
        if schema and "c10d" in op.namespace:
            self.obstacle = "it exchanges tensors with other ranks"
        self._depends_on_values = torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags
        self.may_wait = self._depends_on_values or self.name in (*INDEXING, *_CHECKING)
        self._places = {argument.name: place for place, argument in enumerate(arguments)}
        self._written = [
            argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write
        ]
        if "batch_norm" in self.name and "backward" not in self.name:  # their schemas do not admit to it
            self._written += [name for name in ("running_mean", "running_var") if name in self._places]
        self.needs_preparation = bool(self.obstacle or self._written) or self.name == "lift_fresh"

    def argument(self, name: str, args: tuple, kwargs: dict, default: Any = None) -> Any:
        place = self._places.get(name)
        return None if place is None else args[place] if place < len(args) else kwargs.get(name, default)

    def written(self, args: tuple, kwargs: dict) -> Iterator[Tensor]:
        if not self._written or self.argument("training", args, kwargs) is False:
            return iter(())
        return operands(tuple(self.argument(name, args, kwargs) for name in self._written), {})

    def read_among(self, tensors: list[Tensor], args: tuple, kwargs: dict) -> list[Tensor]:
        """cuDNN's RNN is always given the state of its dropout, also where it has none."""
        if "dropout_state" not in self._places or self.argument("dropout", args, kwargs):
            return tensors
        return [tensor for tensor in tensors if tensor is not self.argument("dropout_state", args, kwargs)]

    def waits(self, args: tuple, kwargs: dict) -> bool:
        """Whether the host has to read a result of it, given tensors on the GPU."""
        if self.name in INDEXING:
            return has_mask(args[1]) and (
                self.name == "index" or args[2].numel() != 1
            )  # one value is filled in, not scattered
        return self.name in _CHECKING or (self._depends_on_values and not self.argument("output_size", args, kwargs))


_known: dict[int, OpFacts] = {}  # by id, since an op computes its hash in Python


def facts_of(op: Any) -> OpFacts:
    return _known.get(id(op)) or _known.setdefault(id(op), OpFacts(op))
