"""The two executors of unpadding. One counts a batch's live tokens before a graph is chosen; one skips the rest."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ..core import activity, torch_private
from ..core.activity import Event
from ..core.patches import Patcher
from ..core.refusals import FastPath, refuse
from ..core.state import runtime
from ..core.thread_state import thread
from ..data import h2d_prefetch
from ..executors.compiled import Compiled, parts_of
from ..executors.compiled_code import CompiledCode
from ..regions.call import Call
from ..regions.region import Executor, Region, Rest
from . import attention
from .counting import ReplayedCounts
from .program import NO_HEAD, Packing, Program

MAX_BINDINGS = 8
PATIENCE = 8  # batches that have to run padded, beyond a quarter of all
_UNSOUND = "a position that counts can attend to no other, as the first one does under padding on the left"
_INSIDE_A_GRAPH = "the step or update around it is captured as a whole, so its tokens cannot be counted"


class _Binding:
    """Where a program found the inputs that it counts in: among a call's tensors, or elsewhere."""

    def __init__(self, program: Program, inputs: Sequence[Any], tensors: list[Tensor]) -> None:
        places = {id(tensor): place for place, tensor in enumerate(tensors)}
        given = {at: inputs[at] for at in program.counted_places}
        self.program, self._count = program, len(tensors)
        self._arguments = {at: places[id(value)] for at, value in given.items() if id(value) in places}
        self._others = {at: value for at, value in given.items() if at not in self._arguments}
        self._versions = self._versions_now()
        self.has_run: set[Packing] = set()
        has_graphs = runtime.recipe is not None and runtime.recipe.graphs and program.counts_on_one_device
        self._replayed = ReplayedCounts(program.count) if has_graphs else None

    def _versions_now(self) -> list[int]:
        return [torch_private.version_of(value) for value in self._others.values() if isinstance(value, Tensor)]

    def inputs_in(self, tensors: list[Tensor]) -> dict[int, Any] | None:
        if len(tensors) != self._count:
            return None
        given = self._others | {at: tensors[place] for at, place in self._arguments.items()}
        return given if self.program.suits(given) else None

    def describes(self, program: Program, inputs: Sequence[Any], tensors: list[Tensor]) -> bool:
        given = self.inputs_in(tensors) if program is self.program else None
        return given is not None and all(
            inputs[at] is value if isinstance(value, Tensor) else inputs[at] == value for at, value in given.items()
        )

    def packing_for(self, given: dict[int, Any]) -> Packing | None:
        """Without a wait for the step before, if the batch was copied on a stream of its own."""
        batch = [given[at] for at in self._arguments] if self._versions == self._versions_now() else []
        with h2d_prefetch.beside_earlier_work(batch):
            return self.program.packing_for(given, self._replayed)


class Counted(NamedTuple):
    """What is known of a batch before its region runs. It is part of the key of a CUDA graph."""

    counter: int
    binding: _Binding | None = None
    packing: Packing | None = None


def _path() -> FastPath:
    return FastPath.UNPADDING if runtime.recipe and runtime.recipe.unpad else FastPath.CHUNKED_LOSS


class TokenCounts(Executor):
    def __init__(self, region: Region) -> None:
        super().__init__(region)
        self.path = _path()
        self.bindings: list[_Binding] = []  # the latest first
        self.batches = self.padded_batches = 0

    def run(self, call: Call, rest: Rest) -> Any:
        if thread.has_graph_owner or not thread.in_own_call or not torch.is_grad_enabled():
            return rest(call)
        counted, tensors = Counted(id(self)), call.opened().tensors
        for binding in self.bindings:
            if (given := binding.inputs_in(tensors)) is not None:
                with contextlib.suppress(Exception):  # the call then counts for itself, and a refusal names the error
                    counted = Counted(id(self), binding, binding.packing_for(given))
                break
        with thread.having(counted_tokens=counted):
            result = rest(call)
        if counted.binding is not None and (counted.packing is None or counted.packing in counted.binding.has_run):
            self.note(counted.binding.program, counted.packing)
        return result

    def note(self, program: Program, packing: Packing | None) -> None:
        self.batches += 1
        if packing is None:
            self.padded_batches += 1
            return refuse(self.path, f"a batch of {self.region.name}", _UNSOUND, quiet=True)
        has_kernel = program.has_causal_kernel or any(kind != attention.OTHER for kind in packing.mask_kinds)
        happened = {
            Event.UNPADDED_BATCH: program.skips_rows,
            Event.VARLEN_ATTENTION: has_kernel,
            Event.CHUNKED_LOSS: program.has_chunks,
        }
        for event in filter(happened.get, happened):
            activity.count(event)
        return None


class Unpadded(Compiled):
    """The region as one traced graph. If that is refused, the region's usual compiled code runs."""

    def __init__(self, region: Region) -> None:
        super().__init__(region)
        self.path = _path()
        self._code = CompiledCode(region.name, functools.partial(_rewritten, region.name))

    @property
    def _counts(self) -> TokenCounts:
        return next(each for each in self.region.executors if isinstance(each, TokenCounts))

    def give_up(self, *args: Any, **kwargs: Any) -> None:
        super().give_up(*args, **kwargs)
        self._counts.is_enabled, self._counts.bindings = False, []

    def run(self, call: Call, rest: Rest) -> Any:
        counts = self._counts
        if counts.padded_batches > PATIENCE + counts.batches // 4 and thread.in_own_call:
            self.give_up(f"in many batches {_UNSOUND}")
            return rest(call)
        if torch.is_grad_enabled() and (thread.counted_tokens is None or thread.counted_tokens.counter != id(counts)):
            is_counted_above = thread.in_trial_run or thread.counted_tokens is not None
            return rest(call) if is_counted_above else self.skip(_INSIDE_A_GRAPH, call, rest)
        return super().run(call, rest)

    def _run_compiled(self, call: Call, rest: Rest) -> Any:
        run_program = functools.partial(self._run_program, call.opened().tensors)
        with thread.having(run_program=run_program), contextlib.ExitStack() as undo:
            torch_private.trace_without_causal_test(Patcher(undo), parts_of(call))
            return super()._run_compiled(call, rest)

    def _run_program(self, tensors: list[Tensor], program: Program, inputs: Sequence[Any]) -> Any:
        counts, (_, binding, packing) = self._counts, thread.counted_tokens
        if binding is not None and binding.describes(program, inputs, tensors):
            binding.has_run |= {packing} - {None}
        elif thread.stand_ins is not None:
            packing = None  # a capture cannot wait for a count
        else:
            packing = program.packing_for(inputs)
            known = next((each for each in counts.bindings if each.describes(program, inputs, tensors)), None)
            others = [each for each in counts.bindings if each is not known]
            counts.bindings = [known or _Binding(program, inputs, tensors), *others][:MAX_BINDINGS]
            if thread.in_own_call:
                counts.note(program, packing)
        return program.as_traced(*inputs) if packing is None else program.run(inputs, packing)


def _rewritten(name: str, traced: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    assert runtime.recipe is not None
    program = Program(traced, inputs, runtime.recipe)
    if program.why_padded:
        refuse(FastPath.UNPADDING, name, program.why_padded)
    if runtime.recipe.chunk_loss and not program.has_chunks:
        refuse(FastPath.CHUNKED_LOSS, name, NO_HEAD)
    return lambda *given: thread.run_program(program, given)
