"""What has to hold of an update, beyond what holds of any call that is replayed."""

import dis
import functools
import itertools
from collections.abc import Hashable
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from ..core import torch_private
from ..core.origins import Location, Origin, origin_of_namespace
from ..core.thread_state import thread
from ..executors.graph_pool import Uncapturable
from ..executors.graph_validity import Observation, Validity
from ..python_state.trial_runs import TrialRuns
from ..regions.call import Call
from ..regions.structure import flatten, unflatten
from .recording import Recording

# A larger model keeps the GPU busy with graphs of its own, whose gradients need no memory beside the activations'.
MAX_WEIGHTS = 1 << 26


class Rehearsal:
    """An update as a trial run makes it. `call` stands for the given one."""

    def __init__(self, call: Call) -> None:
        self.recording, self.flags_at_end = Recording(), list[bool]()
        self.call = call.with_function(functools.partial(self._run, call.function))

    def _run(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.recording = Recording()
        with self.recording.running():
            leaves, structure = flatten(function(*args, **kwargs))
            if (watcher := thread.watcher) is not None:
                self.flags_at_end = [tensor.requires_grad for tensor in watcher.snapshot.tensors]
            handed_on = list(map(self.recording.handed_on, leaves))
        return unflatten(handed_on, structure)


class UpdateValidity(Validity):
    is_of_updates = True

    def __init__(self) -> None:
        super().__init__()
        self._lasting: set[int] = set()  # the storages that a step or the update itself changes
        self._writes_to_arguments = False

    def key_of(self, call: Call) -> Hashable:
        tensors = call.tensors
        storages = list(map(torch_private.storage_key, tensors))
        addresses = tuple(
            t.data_ptr() if key in self._lasting else None for t, key in zip(tensors, storages, strict=True)
        )
        sharing = tuple(map(storages.index, storages)) if self._writes_to_arguments else ()
        return super().key_of(call), addresses, sharing, tuple(t.is_leaf for t in tensors), torch.is_grad_enabled()

    def is_lasting(self, argument: Tensor) -> bool:
        """A graph reads such an argument where it lies, since a copy would miss the changes."""
        return torch_private.storage_key(argument) in self._lasting

    def observe_update(self, call: Call) -> tuple[Observation, list[list[Tensor]], bool]:
        """Also returns the weights that each backward pass reaches."""
        self._rehearsal = Rehearsal(call)
        try:
            observation, is_compatible = self.observe(self._rehearsal.call)
            passes = [[leaf for leaf, _ in pairs] for pairs in self._rehearsal.recording.gradients]
        finally:
            del self._rehearsal
        weights: list[list[Tensor]] = [[leaf for leaf in leaves if type(leaf) is nn.Parameter] for leaves in passes]
        if sum(weight.numel() for weight in {id(w): w for w in itertools.chain(*weights)}.values()) > MAX_WEIGHTS:
            raise Uncapturable("its models are large enough to do as well with graphs of their own", is_routine=True)
        return observation, weights, is_compatible

    def _check_tensors(self, trials: TrialRuns, call: Call) -> None:
        super()._check_tensors(trials, call)
        found, access = trials.watcher.snapshot, trials.watcher.access
        self._check_code(found.reads.code.values(), checks_arguments=access.host_use.checks_arguments)
        if any(
            t.requires_grad != at_end for t, at_end in zip(found.tensors, self._rehearsal.flags_at_end, strict=False)
        ):
            raise Uncapturable("it leaves `requires_grad` of a tensor changed")
        reachable, given = (set(map(torch_private.storage_key, among)) for among in (found.tensors, call.tensors))
        self._writes_to_arguments |= bool(access.written & given)
        weights = [*self._rehearsal.recording.stepped, *(t for t in call.tensors if type(t) is nn.Parameter)]
        self._lasting |= set(map(torch_private.storage_key, weights))
        self._lasting |= reachable if self._writes_to_arguments else reachable & access.written

    def _check_code(self, code_that_ran: Any, *, checks_arguments: bool) -> None:
        for code, namespace in code_that_ran:
            origin = origin_of_namespace(namespace)
            if origin not in (Origin.OURS, Origin.STANDARD) and (line := _line_that_reads_grad(code)):
                raise Uncapturable(
                    "it reads `.grad`", where=None if origin is Origin.TORCH else Location(code.co_filename, line)
                )
            if checks_arguments and origin is Origin.USER and _catches(code):
                where = Location(code.co_filename, code.co_firstlineno)
                raise Uncapturable("it may catch the error of a distribution's checks", where=where)


@functools.lru_cache(maxsize=4096)
def _line_that_reads_grad(code: CodeType) -> int | None:
    """`torch.autograd.grad` is no gradient."""
    line, starts = code.co_firstlineno, dict(dis.findlinestarts(code))
    for before, op in itertools.pairwise(op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"):
        line = starts.get(before.offset) or starts.get(op.offset) or line
        is_function = isinstance(before.argval, str) and before.argval.startswith(("autograd", "autohalf"))
        if (
            op.opname in ("LOAD_ATTR", "LOAD_CONST")
            and op.argval in torch_private.GRADIENT_ATTRIBUTES
            and not is_function
        ):
            return line
    return None


def _catches(code: CodeType) -> bool:
    ops = [op.opname for op in dis.get_instructions(code)]
    return ops.count("POP_EXCEPT") > 2 * ops.count("WITH_EXCEPT_START") or any("EXC_MATCH" in name for name in ops)
