"""One traced graph of a region, rewritten to skip dead rows: what it counts in a batch, and how it then runs."""

import contextlib
from collections.abc import Callable, Sequence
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
from .op_graph import OpGraph, value_of, with_plain_sizes
from .packing import PackedGraph
from .pieces import Pieces
from .recording import record
from .rows import plan_rows
from .sizes import NotUnpadded, Sizes
from .writing import Excerpt, Writer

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
        examples = list(map(value_of, ops.inputs))
        devices = [example.device.type for example in examples if isinstance(example, Tensor)]
        self._device_type = max(devices, key=lambda kind: kind != "cpu")
        self._constants, self._sizes = [node.meta["constant"] for node in ops.constants], Sizes(examples)
        liveness = _widest_liveness(ops) if recipe.unpad else None
        packed = PackedGraph(ops, self._sizes, liveness)
        self.why_padded = self._why_not_worth_it(ops, packed, liveness, inputs) if liveness else None
        if not self.has_chunks and (self.why_padded or not liveness):
            raise NotUnpadded(self.why_padded or NO_HEAD)
        self._prepare(ops, PackedGraph(ops, self._sizes, None) if self.why_padded else packed, recipe.compile != "off")

    def _why_not_worth_it(self, ops: OpGraph, packed: PackedGraph, liveness: Liveness, inputs: Any) -> str | None:
        if not any(packed.work_by_set):
            return f"every position of the batch reaches {liveness.reader}"
        given = [torch_private.hint_of(value) if isinstance(value, torch.SymInt) else value for value in inputs]
        with torch.no_grad():
            masks = self._run(_Runnable(Excerpt(ops, self._sizes, packed.masks), compiles=False), given)
        skipped = (
            work * (1 - mask.float().mean().item()) for work, mask in zip(packed.work_by_set, masks, strict=True)
        )
        if (share := sum(skipped) / sum(packed.work.values())) >= WORTH_SKIPPING:
            return None
        if packed.work.get(None):
            return f"only {share:.0%} of the work could be skipped: every position reaches {liveness.reader}"
        return f"only {share:.0%} of the first batch's work is on padding"

    def _prepare(self, ops: OpGraph, packed: PackedGraph, compiles: bool) -> None:
        def runnable(excerpt: Excerpt) -> _Runnable:  # a capture has to see each copy from the CPU
            return _Runnable(excerpt, compiles=compiles and not excerpt.copies_between_devices)

        self.skips_rows, self.has_causal_kernel = bool(packed.masks), packed.has_causal_kernel
        numbers = ops.add(_numbers, (packed.masks, [check for check, _ in packed.mask_kinds]))
        counting = Excerpt(ops, self._sizes, [numbers, *packed.masks] if self.skips_rows else [])
        self._count, self.counts_on_one_device = runnable(counting), not counting.copies_between_devices
        self._before = runnable(Excerpt(ops, self._sizes, [*packed.masks, *packed.data]))
        self._rest = _Runnable(packed, compiles=compiles)
        self._has_kernels = [has_kernel for _, has_kernel in packed.mask_kinds]
        self._capacities = Capacities(packed.work_by_set, shapes_vary=packed.shapes_vary)
        counted = {place for kind, place in self._count.sources if kind == "input"}
        self.counted_places = sorted(counted | self._sizes.places) if self.skips_rows else []
        self._forms = {
            place: (value.dtype, value.device, with_plain_sizes(list(value.shape), lambda s: [self._sizes.index_of(s)]))
            for place in self.counted_places
            if isinstance(value := value_of(ops.inputs[place]), Tensor)
        }

    def suits(self, given: dict[int, Any]) -> bool:
        """Whether these inputs could be those at `counted_places` in a call of this graph."""
        for place, (dtype, device, shape) in self._forms.items():
            if (given[place].dtype, given[place].device, given[place].dim()) != (dtype, device, len(shape)):
                return False
        sizes = self._sizes.in_call(given) if self._forms else []
        return all(
            list(given[place].shape) == [size if isinstance(size, int) else sizes[size[0]] for size in shape]
            for place, (_, _, shape) in self._forms.items()
        )

    def count(self, inputs: Any) -> tuple[Tensor, list[int]]:
        """The number of live tokens in each set of rows, followed by the kinds of the masks; and that of all tokens."""
        found, *masks = self._run(self._count, inputs)
        return found, [mask.numel() for mask in masks]

    def packing_for(self, inputs: Any, count: Callable[[Any], Any] | None = None) -> Packing | None:
        """None if the batch has to run padded. This waits for the stream that it runs on."""
        if not self.skips_rows:
            return Packing((), ())
        with torch.no_grad():
            found, totals = (count or self.count)(inputs)
        numbers = found.tolist()
        counts, kinds = numbers[: len(totals)], numbers[len(totals) :]
        if attention.UNSOUND in kinds:
            return None
        usable = (kind if may else attention.OTHER for kind, may in zip(kinds, self._has_kernels, strict=True))
        return Packing(self._capacities.choose(counts, totals), tuple(usable))

    def run(self, inputs: Sequence[Any], packing: Packing) -> Any:
        before = self._run(self._before, inputs)
        rows = list(map(plan_rows, before, packing.capacities))
        return self._run(
            self._rest, inputs, {"data": before[len(rows) :], "rows": rows, "mask kind": packing.mask_kinds}
        )

    def _run(self, runnable: "_Runnable", inputs: Any, others: dict[str, Any] | None = None) -> Any:
        found = {"input": inputs, "constant": self._constants, **(others or {})}
        sizes = self._sizes.in_call(inputs)
        given = [
            torch.empty(sizes[at], 0, device="cpu") if kind == "size" else found[kind][at]
            for kind, at in runnable.sources
        ]
        bypass = outside_the_bypass() if runnable.compiles else contextlib.nullcontext()
        with autocast_in(self._device_type, None), bypass:  # its casts are in the graph
            return runnable.pieces(given)


class _Runnable:
    def __init__(self, written: Writer, *, compiles: bool) -> None:
        self.sources, self.compiles = list(written.sources), compiles
        self.pieces = Pieces(written.graph, compiles=compiles)


def _numbers(masks: list[Tensor], kinds: list[Tensor]) -> Tensor:
    return torch.stack([*(mask.sum() for mask in masks), *kinds])


def _widest_liveness(ops: OpGraph) -> Liveness:
    """Only attention tells which of the first two dimensions is the batch."""
    both = Liveness(ops, batch_first=True), Liveness(ops, batch_first=False)
    return max(both, key=lambda liveness: len(liveness.computed))
