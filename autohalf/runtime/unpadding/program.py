"""One traced graph of a region, rewritten to skip dead rows: what it counts in a batch, and how it then runs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ...recipe import Recipe
from ..core import torch_private
from ..core.autocast_state import autocast_in
from ..executors.host_bypass import outside_the_bypass
from . import attention
from .capacities import Capacities
from .fused_head import fuse_heads
from .liveness import Liveness
from .op_graph import Excerpt, OpGraph, value_of, with_plain_sizes
from .packing import PackedGraph
from .pieces import Pieces
from .recording import record
from .rows import plan_rows
from .sizes import NotUnpadded, Sizes

WORTH_SKIPPING = 0.08  # of the linear layers' work
NO_HEAD = "it has no output layer of 2,048 classes or more whose logits only a cross-entropy reads"


class Packing(NamedTuple):
    """All that a batch decides about the kernels which run."""

    capacities: tuple[int, ...]
    mask_kinds: tuple[int, ...]


class Program:
    def __init__(self, traced: fx.GraphModule, inputs: Sequence[Any], recipe: Recipe) -> None:
        """Raises NotUnpadded if it could neither skip rows nor compute a loss in chunks."""
        self.as_traced = traced.forward
        with torch_private.faking(), torch.inference_mode():
            ops = record(traced, inputs)
            may_fuse = recipe.chunk_loss or (recipe.fuse_loss and recipe.kernels != "torch")
            self.has_chunks = may_fuse and fuse_heads(ops, in_chunks=recipe.chunk_loss) > 0 and recipe.chunk_loss
        values = [value for value in map(value_of, ops.inputs) if isinstance(value, Tensor)]
        self._device_type = max(values, key=lambda value: value.device.type != "cpu").device.type
        liveness = _widest_liveness(ops) if recipe.unpad else None
        self._write(ops, liveness)
        self.why_padded = liveness and self._why_not_worth_it(liveness, inputs)
        if not self.has_chunks and (self.why_padded or not liveness):
            raise NotUnpadded(self.why_padded or NO_HEAD)
        if self.why_padded:
            self._write(ops, None)
        self._pieces = Pieces(self._packed.graph, compiles=recipe.compile != "off")
        self._sources = list(self._packed.sources)
        del self._packed

    def _write(self, ops: OpGraph, liveness: Liveness | None) -> None:
        self._sizes = sizes = Sizes(list(map(value_of, ops.inputs)))
        self._packed = packed = PackedGraph(ops, liveness, sizes)
        masks = [liveness.mask_for(live) for live in packed.row_sets] if liveness else []
        self._before = Excerpt(ops, [*masks, *packed.data], sizes)
        self._count = Excerpt(ops, [*masks, *(check for check, _ in packed.mask_kinds)], sizes)
        self._has_kernels = [has_kernel for _, has_kernel in packed.mask_kinds]
        self._work = [packed.work.get(live, 0.0) for live in packed.row_sets]
        self.counted_places = sorted(self._count.places | sizes.places) if masks else []
        self._forms = {
            place: (value.dtype, value.device, with_plain_sizes(list(value.shape), lambda s: [sizes.index_of(s)]))
            for place in self.counted_places
            if isinstance(value := value_of(ops.inputs[place]), Tensor)
        }
        self._capacities = Capacities(self._work, shapes_vary=packed.shapes_vary)
        self.skips_rows, self.has_causal_kernel = bool(masks), packed.has_causal_kernel

    def _why_not_worth_it(self, liveness: Liveness, inputs: Sequence[Any]) -> str | None:
        if not any(self._work):
            return f"every position of the batch reaches {liveness.reader}"
        given = [torch_private.hint_of(value) if isinstance(value, torch.SymInt) else value for value in inputs]
        counts, totals, _ = self._counted(given)
        skipped = sum(work * (1 - n / total) for work, n, total in zip(self._work, counts, totals, strict=True))
        share = skipped / sum(self._packed.work.values())
        if share >= WORTH_SKIPPING:
            return None
        if self._packed.work.get(None):
            return f"only {share:.0%} of the work could be skipped: every position reaches {liveness.reader}"
        return f"only {share:.0%} of the first batch's work is on padding"

    def suits(self, given: dict[int, Any]) -> bool:
        """Whether these inputs could be those at `counted_places` in a call of this graph."""
        if not self.skips_rows:
            return True
        for place, (dtype, device, shape) in self._forms.items():
            if (given[place].dtype, given[place].device, given[place].dim()) != (dtype, device, len(shape)):
                return False
        sizes = self._sizes.in_call(given)
        return all(
            list(given[place].shape) == [size if isinstance(size, int) else sizes[size[0]] for size in shape]
            for place, (_, _, shape) in self._forms.items()
        )

    def _counted(self, inputs: Any) -> tuple[list[int], list[int], list[int]]:
        """This waits for the stream that it runs on."""
        with torch.no_grad(), autocast_in(self._device_type, None):
            found, sets = self._count(inputs), len(self._work)
            numbers = torch.stack([*(mask.sum() for mask in found[:sets]), *found[sets:]]).tolist()
        return numbers[:sets], [math.prod(mask.shape) for mask in found[:sets]], numbers[sets:]

    def packing_for(self, inputs: Any) -> Packing | None:
        """None if the batch has to run padded."""
        if not self.skips_rows:
            return Packing((), ())
        counts, totals, kinds = self._counted(inputs)
        if attention.UNSOUND in kinds:
            return None
        usable = (
            kind if has_kernel else attention.OTHER for kind, has_kernel in zip(kinds, self._has_kernels, strict=True)
        )
        return Packing(self._capacities.choose(counts, totals), tuple(usable))

    def run(self, inputs: Sequence[Any], packing: Packing) -> Any:
        with autocast_in(self._device_type, None):  # its casts are in the graph
            before, sets, sizes = self._before(inputs), len(packing.capacities), self._sizes.in_call(inputs)
            found: dict[str, Any] = {
                "input": inputs,
                "data": before[sets:],
                "size": {at: torch.empty(sizes[at], 0, device="cpu") for kind, at in self._sources if kind == "size"},
                "rows": list(map(plan_rows, before, packing.capacities)),
                "mask kind": packing.mask_kinds,
            }
            with outside_the_bypass():
                return self._pieces([found[kind][place] for kind, place in self._sources])


def _widest_liveness(ops: OpGraph) -> Liveness:
    """Only attention tells which of the first two dimensions is the batch."""
    both = Liveness(ops, batch_first=True), Liveness(ops, batch_first=False)
    return max(both, key=lambda liveness: len(liveness.computed))
