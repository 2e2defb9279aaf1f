"""What a call does with tensors that it did not make, and which of its ops a CUDA graph could not hold."""

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core import torch_private
from ..core.tensors import operands
from ..core.thread_state import thread
from . import op_facts
from .host_draws import HostDraws
from .host_use import HostUse, room_for, uploads

# The runtime's caches decide whether these run, so they say nothing about what the model computes.
_INCIDENTAL = frozenset(
    {"_to_copy", "clone", "copy_", "_foreach_copy_", "empty", "empty_like", "empty_strided", "new_empty", "lift_fresh"}
    | {"_unsafe_view", "is_same_size"}
)
LARGEST_KEPT = 1 << 28  # in bytes
SAMPLED_VALUES = 64
DRAWS_ON_THE_CPU = "it draws random numbers on the CPU"


class TensorAccess(torch_private.DispatchMode):
    def __init__(self, on_hazard: Callable[[str, bool], None], *, judges_ops: bool = True) -> None:
        """`on_hazard` is given the cause, and whether the op could not be undone.

        Without `judges_ops`, `ops` and `host_use` stay empty, and waits and copies between devices are no hazards.
        """
        super().__init__()
        self._on_hazard, self._judges_ops = on_hazard, judges_ops
        self._made: set[int] = set()
        self._uninitialised: set[int] = set()  # made so on the CPU, where parts of them may stay so
        self._originals: dict[int, tuple[Tensor, Tensor]] = {}
        self.read: set[int] = set()  # these three hold storages, by `storage_key`
        self.written: set[int] = set()
        self.random_devices: set[torch.device] = set()
        self.ops: collections.Counter[tuple] = collections.Counter()  # each with its constants and shapes
        self.host_use = HostUse()
        self._draws = HostDraws() if judges_ops and thread.rehearses_capture else None
        self._verdict: Tensor | None = None  # of an argument check, if that was the last op

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        with torch_private.unobserved():
            if thread.in_bookkeeping:
                return op(*args, **kwargs)
            facts, verdict, self._verdict = op_facts.facts_of(op), self._verdict, None
            if facts.is_mere_view:
                if (key := torch_private.storage_key(args[0])) not in self._made:
                    self.read.add(key)
                return op(*args, **kwargs)
            tensors = list(operands(args, kwargs))
            if facts.needs_preparation:
                self._prepare(facts, tensors, args, kwargs)
            self.read |= set(map(torch_private.storage_key, facts.read_among(tensors, args, kwargs))) - self._made
            result = self._draws.run(facts, args, kwargs) if self._draws else op(*args, **kwargs)
            results = [result] if type(result) is Tensor else list(operands((result,), {}))
            if facts.is_random:
                self._note_draw(facts, tensors, results, args, kwargs)
            if self._judges_ops:
                reads_verdict = type(result) is bool and bool(tensors) and tensors[0] is verdict and tensors[0].is_cuda
                self._judge(facts, tensors, results, args, kwargs, reads_verdict)
            if not facts.may_return_operand:
                self._made.update(map(torch_private.storage_key, results))
        return result

    def _prepare(self, facts: op_facts.OpFacts, tensors: list[Tensor], args: tuple, kwargs: dict) -> None:
        if facts.obstacle:
            self._on_hazard(facts.obstacle, True)
        if facts.name == "lift_fresh":  # a tensor that was just made from Python's numbers
            self._made.update(map(torch_private.storage_key, tensors))
        for tensor in facts.written(args, kwargs):
            if (key := torch_private.storage_key(tensor)) not in self._made:
                self.written.add(key)
                self._keep(tensor, key)
                if not tensor.is_cuda:
                    self._on_hazard("it writes to a tensor on the CPU", False)

    def _keep(self, tensor: Tensor, key: int) -> None:
        """All of its storage, since a later trial run may write to another row."""
        if tensor.layout is not torch.strided:
            self._on_hazard("it writes to a sparse tensor", True)
        elif key not in self._originals:
            storage = tensor.untyped_storage()
            if storage.nbytes() > max(LARGEST_KEPT, 2 * tensor.nbytes):
                self._on_hazard("it writes to a part of a tensor that is too large to be copied", True)
            whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
            self._originals[key] = whole, whole.clone()

    def _note_draw(
        self, facts: op_facts.OpFacts, tensors: list[Tensor], results: list[Tensor], args: tuple, kwargs: dict
    ) -> None:
        if (tensors or results) and _draws(facts, args, kwargs):
            drawn = results[0] if results else tensors[-1]  # attention's later results are its seeds
            self.random_devices.add(drawn.device)
            if not drawn.is_cuda:
                self.host_use.draws = True
                if not self._draws or not self._draws.lie_in([drawn]) or facts.argument("generator", args, kwargs):
                    self._on_hazard(DRAWS_ON_THE_CPU, False)

    def _judge(
        self,
        facts: op_facts.OpFacts,
        tensors: list[Tensor],
        results: list[Tensor],
        args: tuple,
        kwargs: dict,
        reads_verdict: bool,
    ) -> None:
        everything = tensors + results
        on_gpu = [tensor.is_cuda for tensor in everything]
        if facts.name == torch_private.ARGUMENT_CHECK:
            self._verdict = results[0]
        if reads_verdict:
            self.host_use.checks_arguments = True
        elif uploaded := uploads(facts.name, args, kwargs):
            self.host_use.uploaded_bytes += sum(map(room_for, uploaded))
            defined = (tensor for tensor in uploaded if torch_private.storage_key(tensor) not in self._uninitialised)
            constants = (tensor for tensor in defined if not self._is_drawn([tensor]))
            self.ops["a copy from the CPU", tuple(map(_some_values, constants))] += 1
        elif self._is_drawn(everything):
            if any(on_gpu) or (facts.may_wait and facts.waits(args, kwargs)):  # Python or a kernel gets the value
                self._on_hazard(DRAWS_ON_THE_CPU, False)
        elif facts.may_wait and any(on_gpu[: len(tensors)]) and facts.waits(args, kwargs):
            self._on_hazard("it waits for the GPU", False)
        elif any(on_gpu) and not all(on_gpu):
            is_copy = facts.name in ("_to_copy", "copy_") and on_gpu[0] != on_gpu[-1 if facts.name == "_to_copy" else 1]
            if is_copy or any(tensor.dim() and tensor.numel() and not tensor.is_cuda for tensor in everything):
                self._on_hazard("it copies between the CPU and the GPU", False)
        if "empty" in facts.name and len(results) == 1 and not on_gpu[-1]:
            self._uninitialised.add(torch_private.storage_key(results[0]))
        if not facts.is_view and facts.name not in _INCIDENTAL and not self._is_drawn(everything):
            self.ops[facts.name, _describe((*args, *kwargs.values()))] += 1

    def _is_drawn(self, tensors: list[Tensor]) -> bool:
        return self._draws is not None and self._draws.lie_in(tensors)

    def note_handed_on(self, leaves: list[Any]) -> None:
        """A graph would copy these, so they count as read although no op has touched them."""
        with torch_private.unobserved():
            self.read |= {torch_private.storage_key(leaf) for leaf in leaves if isinstance(leaf, Tensor)} - self._made

    def undo_writes(self) -> None:
        with torch_private.unobserved(), torch.no_grad():
            for view, original in reversed(self._originals.values()):
                with torch.inference_mode(view.is_inference()):
                    torch_private.without_version(view).copy_(original)


def _draws(facts: op_facts.OpFacts, args: tuple, kwargs: dict) -> bool:
    """Attention and recurrent layers count as random even without dropout."""
    return all(facts.argument(name, args, kwargs, default=0) != 0 for name in ("dropout_p", "dropout"))


def _some_values(tensor: Tensor) -> str:
    return repr(tensor.flatten()[:: tensor.numel() // SAMPLED_VALUES + 1].tolist())


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        if value.is_nested:
            return "nested"
        return repr(value.item()) if value.dim() == 0 and not value.is_cuda and not value.is_meta else value.shape
    if isinstance(value, (list, tuple)):
        return tuple(map(_describe, value))
    return repr(value) if isinstance(value, (int, float, str)) else None
