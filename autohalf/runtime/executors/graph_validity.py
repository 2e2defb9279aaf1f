"""What has to stay the same for a region's CUDA graphs to do what its Python would."""

import functools
import operator
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core import activity, torch_private
from ..core.autocast_state import autocast_dtype
from ..core.origins import Location
from ..core.state import runtime
from ..core.thread_state import thread
from ..fused_ops import recurrent_dropout
from ..fused_ops.output_layer import Logits
from ..params.usage_profile import UsageProfile
from ..python_state import effects, other_threads, snapshot
from ..python_state.host_draws import UNSEEN_READS
from ..python_state.places import SCALARS, Change, Entries, Members
from ..python_state.snapshot import Reads, Snapshot
from ..python_state.state_guard import StateGuard, TensorGuard
from ..python_state.tensor_access import DRAWS_ON_THE_CPU
from ..python_state.trial_runs import TrialRuns, without_saved_tensors
from ..regions.call import Call, flatten_arguments
from ..regions.region import Rest
from ..regions.structure import containers_in, flatten, is_record, unflatten
from .graph_pool import GraphPool, Uncapturable

MAX_HOST_BYTES = 1 << 20  # they are compared by value at every step
MAX_UPLOADED_BYTES = 1 << 23  # each graph keeps its own
MAX_TRIALS = 3
_COPY = operator.attrgetter("copy")


class Difference(NamedTuple):
    what: str
    where: Location | None = None
    is_the_scripts: bool = True  # and not the runtime's own doing


class Validity:
    """Shared by a region's graphs. It keeps alive all that they read, but not the region's outermost modules."""

    is_of_updates = False  # which may write to their arguments, and check for themselves what they leave behind

    def __init__(self) -> None:
        self._reads, self._outputs = Reads(), effects.OutputSlots()
        self._loaded_names: set[str] = set()
        self._by_version: dict[int, Tensor] = {}
        self._state: StateGuard | None = None
        self._was_training = False
        self._records: dict[int, Any] = {}  # those that its code can reach

    def key_of(self, call: Call) -> Hashable:
        """Calls with the same key can share a graph."""
        leaves, structure = call.flat
        slots = self._outputs.signature(self._loaded_names) if self._outputs.slots else ()
        tensors = [id(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
        settings = _torch_settings(), thread.counted_tokens, *(policy.low for policy in call.policies)
        return structure, tuple(map(_describe, leaves)), tuple(map(tensors.index, tensors)), slots, settings

    def first_change(self, call: Call) -> Difference | None:
        if self._state is None:
            return None
        roots = call.roots
        self._check_records(call)
        if len(roots) != len(self._roots) or any(
            root is not held() for root, held in zip(roots, self._roots, strict=True)
        ):
            return Difference("an object that it is given")
        if (change := self._state.first_change()) is not None:
            return Difference(change.place.describe(change.key), self._location_of(change))
        if not self._tensors.holds():
            return Difference("the place, shape or host value of a tensor that it reads")
        same_copies = all(map(operator.is_, map(_COPY, self._weight_states), self._copies))
        if not same_copies or self._revisions != [model.revision for model in call.models]:
            return Difference("its precision", is_the_scripts=False)
        return None

    def _check_records(self, call: Call) -> None:
        if not self._records.keys().isdisjoint(map(id, call.records)):
            raise Uncapturable("it is given an object that it also knows by itself, and a graph would be given a copy")

    def is_evaluation(self, call: Call) -> bool:
        return self._was_training and not any(module.training for module in call.modules)

    def what_varies(self) -> tuple[str, Location | None]:
        for place, key in self._outputs.slots.values():
            if isinstance(place.get(key), SCALARS):
                return place.describe(key), self._reads.location_of(key)
        return "one of its arguments", None

    def new_snapshot(self, call: Call) -> Snapshot:
        return Snapshot(call.roots, self._reads, set(self._outputs.slots))

    def fresh_trials(self, call: Call) -> TrialRuns:
        """For an audit, which takes none of this on trust."""
        return TrialRuns(call.roots)

    def changes_since_capture(self) -> list[Change]:
        return self._state.all_changes() if self._state else []

    def tensors_hold(self) -> bool:
        return self._tensors.holds()

    def observe(self, call: Call) -> tuple["Observation", bool]:
        """Watch a call of a new kind. Also returns whether the graphs so far stay valid."""
        if not all(isinstance(leaf, SCALARS) or _can_enter(leaf) for leaf in call.flat[0]):
            raise Uncapturable("it is given a tensor that is not a plain one on the GPU")
        parts = (part for module in call.modules for part in module.modules())
        if rnns := list(filter(recurrent_dropout.has_own_dropout, parts)):
            if not all(map(recurrent_dropout.can_be_split, rnns)):
                raise Uncapturable("its RNN has dropout between layers, and no biases")
            if activity.total(activity.Event.CHECKPOINT):  # the recomputation would draw other masks
                raise Uncapturable("its RNN has dropout between layers, and the script uses checkpointing")
            recurrent_dropout.split_under_graphs()
        for model in call.models:
            model.part(UsageProfile).keep_only(model.module().parameters())  # type: ignore[union-attr]
        is_compatible = True
        for _ in range(MAX_TRIALS):
            trials = TrialRuns(call.roots, self._reads, set(self._outputs.slots))
            returned = without_saved_tensors(trials, functools.partial(_check_arguments_and_result, call))
            self._check(trials)
            _check_copied_containers(trials, call, returned)
            del returned
            has_new_slots = self._outputs.add(trials.changes)
            is_compatible &= not has_new_slots
            if not has_new_slots and not trials.watcher.snapshot.has_filled_caches():
                self._check_tensors(trials, call)
                observation = Observation(trials, call, self)
                self._guard(trials, call)
                return observation, is_compatible
        raise Uncapturable("it fills a cache at every call")

    def _check(self, trials: TrialRuns) -> None:
        watcher = trials.watcher
        for hazard in watcher.hazards[:1]:
            raise Uncapturable(hazard.cause, where=hazard.where)
        parts, names = watcher.snapshot.modules, watcher.snapshot.loaded_names
        if watcher.access.host_use.draws and (names & UNSEEN_READS or activity.total(activity.Event.CHECKPOINT)):
            raise Uncapturable(DRAWS_ON_THE_CPU, where=self._reads.location_of(min(names & UNSEEN_READS, default="")))
        if any(torch_private.global_hooks()) or any(any(torch_private.backward_hooks(part)) for part in parts):
            raise Uncapturable("it has backward hooks, or there are hooks on all modules")
        if trials.changes and not self.is_of_updates and any(map(torch_private.has_own_hooks, parts)):
            # The script may differentiate with respect to an activation that a hook has kept.
            raise Uncapturable("it has hooks, and leaves something behind")
        if any(torch_private.is_compiled(part) and torch_private.compiles_to_cuda_graphs(part) for part in parts):
            raise Uncapturable("the script compiles it in a mode that has CUDA graphs of its own")
        weights = {id(tensor) for tensor in watcher.snapshot.tensors if type(tensor) is nn.Parameter}
        for place in (place for place in watcher.snapshot.places if type(place) in (Entries, Members)):
            # A capture runs on stand-ins, which would not be found there.
            if any((key if type(key) is int else id(key)) in weights for key in place.recorded):
                raise Uncapturable(f"it looks weights up in `{place.label}`", "Their names would work as keys.")
        if (change := effects.first_unrepeatable(trials.changes, watcher.snapshot.objects)) is not None:
            what = change.place.describe(change.key)
            raise Uncapturable(
                f"it changes {what} in a way that a replay cannot repeat", where=self._location_of(change)
            )

    def _check_tensors(self, trials: TrialRuns, call: Call) -> None:
        found, access = trials.watcher.snapshot, trials.watcher.access
        access.note_handed_on(torch_private.tree_leaves([change.new for change in trials.changes]))
        if access.written & _storages(call.tensors) and not self.is_of_updates:
            raise Uncapturable("it writes to its arguments")
        for (place, key), value in zip(self._outputs.slots.values(), self._outputs.values(), strict=True):
            carried = (leaf for leaf in torch_private.tree_leaves(value) if isinstance(leaf, Tensor))
            if not (_outside_reads(trials, call) - _storages(found.tensors)).isdisjoint(_storages(carried)):
                cause = f"it carries a tensor from call to call in {place.describe(key)}"
                raise Uncapturable(cause, "Updating it in place, with copy_, would work.", self._reads.location_of(key))
        if not _outside_reads(trials, call) <= _storages(found.tensors):
            raise Uncapturable("it reads a tensor whose owner cannot be found, such as a gradient")
        if access.host_use.uploaded_bytes > MAX_UPLOADED_BYTES:
            raise Uncapturable("it copies large tensors from the CPU", "Making them on the GPU would work.")
        if max(found.array_bytes, TensorGuard(found.tensors, []).host_bytes) > MAX_HOST_BYTES:
            raise Uncapturable("it can reach more data on the CPU than can be compared at every step")

    def _guard(self, trials: TrialRuns, call: Call) -> None:
        found = trials.watcher.snapshot
        self._by_version |= {id(tensor): tensor for tensor in trials.watcher.by_version if id(tensor) in found.objects}
        self._records |= {key: item for key, item in found.objects.items() if is_record(item)}
        self._check_records(call)
        self._loaded_names |= found.loaded_names
        self._state = StateGuard(found, set(self._outputs.slots))
        self._tensors = TensorGuard(found.tensors, list(self._by_version.values()))
        self._tensors.record()
        # Holding an object keeps its id from being reused. A model must stay free to go, with its graphs.
        self._roots: list[Any] = [weakref.ref(r) if isinstance(r, nn.Module) else lambda r=r: r for r in call.roots]
        self._weight_states = runtime.weight_states([t for t in found.tensors if type(t) is nn.Parameter])
        self._copies = list(map(_COPY, self._weight_states))
        self._revisions = [model.revision for model in call.models]
        self._was_training = any(module.training for module in call.modules)

    def _location_of(self, change: Change) -> Location | None:
        return self._reads.location_of(change.key) or self._reads.location_of(change.place.label)


class Observation:
    """What a trial run has shown of one kind of call."""

    def __init__(self, trials: TrialRuns, call: Call, validity: Validity) -> None:
        access = trials.watcher.access
        self.shapes = tuple(tensor.shape for tensor in call.tensors)
        self.written, self._ops, self._read = access.written, access.ops, _outside_reads(trials, call, exact=True)
        self.written_arguments = [
            at for at, t in enumerate(call.tensors) if torch_private.storage_key(t) in self.written
        ]
        self._validity, self._has_effects = validity, bool(trials.changes)
        self.host_use = access.host_use
        self._handled, self.has_recurred = trials.watcher.handled, False
        self.is_differentiated_twice = False
        self.used_outputs: set[int] = set()  # among the leaves of its result and of what it leaves behind

    def own_changes(self, before: Snapshot) -> list[Change]:
        return other_threads.own_changes(before.changes(), before, self._handled)

    def run_noting_use(self, call: Call, rest: Rest) -> Any:
        """An ordinary call, whose backward pass shows which of its outputs the loss depends on."""
        before = self._validity.new_snapshot(call) if self._has_effects else None
        result = rest(call)
        changes = self.own_changes(before) if before else []
        outputs, structure = flatten((result, [change.new for change in changes]))
        noted: list[Any] = []
        for index, first in enumerate(first_places(outputs)):
            noted.append(self._noted(index, outputs[index]) if first == index else noted[first])
        result, values = unflatten(noted, structure)
        snapshot.write((c.place, c.key, value) for c, value in zip(changes, values, strict=True))
        return result

    def _noted(self, index: int, item: Any) -> Any:
        with torch_private.subclasses_unobserved():
            if not isinstance(item, Tensor) or not item.requires_grad:
                return item
            noted = _NoteUse.apply(self, index, item)
            return noted.as_subclass(Logits) if type(item) is Logits else noted

    def differs_from(self, trials: TrialRuns, call: Call, repeated_slots: set) -> str | None:
        """How a later trial run of the same kind of call differs, if it does."""
        ops = trials.watcher.access.ops
        for hazard in trials.watcher.hazards[:1]:
            return hazard.cause
        for change in (change for change in trials.changes if change.slot not in repeated_slots):
            return f"only that changes {change.place.describe(change.key)}"
        for name, *_ in [*(ops - self._ops), *(self._ops - ops)][:1]:
            return f"the two run {name} with other numbers or shapes"
        return (
            None
            if _outside_reads(trials, call, exact=True) <= self._read | _storages(call.tensors)
            else "the two read other tensors"
        )


class _NoteUse(torch.autograd.Function):
    """Records which outputs the loss depends on. A hook could not tell: one output may be computed from another."""

    repeatable = True

    @staticmethod
    def forward(ctx: Any, observation: Observation, index: int, output: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.observation, ctx.index = weakref.ref(observation), index
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, None, Tensor | None]:
        if gradient is not None and (observation := ctx.observation()) is not None:
            observation.used_outputs.add(ctx.index)
            observation.is_differentiated_twice |= torch.is_grad_enabled()
        runtime.part(GraphPool.Settings).backward_is_threaded = torch.autograd.is_multithreading_enabled()
        return None, None, gradient


def first_places(outputs: list[Any]) -> list[int]:
    """For each, where the same object first stands. The script may write to a tensor that it gets under two names."""
    places: dict[int, int] = {}
    return [places.setdefault(id(item), index) for index, item in enumerate(outputs)]


def _check_arguments_and_result(call: Call) -> list[Any]:
    """Returns the result's lists and dicts."""
    own = call.for_trial()
    given_records: list[Any] = []
    returned_records: list[Any] = []
    given = flatten_arguments(own.args, own.kwargs, given_records)
    outputs, _ = flatten(result := own.run(), returned_records)
    thread.watcher.access.note_handed_on(outputs)
    containers = containers_in(result)
    lasting = {*thread.watcher.snapshot.objects, *map(id, given_records)}
    now = flatten_arguments(own.args, own.kwargs, [])
    if now[1] != given[1] or not all(map(operator.is_, now[0], given[0])):
        refusal = "it changes a list, a dict or a dataclass that it is given"
    elif any(
        isinstance(output, Tensor) and type(output) is not nn.Parameter and _has_attributes(output)
        for output in outputs
    ):
        refusal = "it returns a tensor with attributes of its own"
    elif not lasting.isdisjoint(map(id, returned_records)):
        refusal = "it returns an object that was there before the call, and a replay would return a copy"
    elif _repeats(containers, containers_in((own.args, own.kwargs))):
        refusal = "it returns a list or a dict twice, or one that it is given, and a replay would make two of it"
    elif not all(map(can_leave, outputs)):
        refusal = "it returns something other than GPU tensors and constants"
    else:
        return containers
    thread.watcher.note_hazard(refusal, False)
    return []


def _repeats(returned: list[Any], given: list[Any]) -> bool:
    return len(set(map(id, returned)) - set(map(id, given))) < len(returned)


def _check_copied_containers(trials: TrialRuns, call: Call, returned: list[Any]) -> None:
    """A graph is given copies of its lists and dicts, and returns new ones."""
    kept = {*trials.watcher.snapshot.objects, *map(id, containers_in([change.new for change in trials.changes]))}
    if not kept.isdisjoint(map(id, returned)):
        raise Uncapturable("it returns a list or a dict that it also keeps, and a replay would make two of it")
    given = set(map(id, containers_in((call.args, call.kwargs))))
    for change in (change for change in trials.changes if id(change.place.target) in given):
        raise Uncapturable(f"it is given `{change.place.label}`, and also changes that under another name")


def _has_attributes(tensor: Tensor) -> bool:
    return any(not name.startswith("_") for name in vars(tensor))


def _outside_reads(trials: TrialRuns, call: Call, *, exact: bool = False) -> set[int]:
    """The storages that the call read, apart from its arguments and the runtime's own copies of weights.

    `exact` leaves the weights out too, since it is up to the runtime whether they or their copies are read.
    """
    weights = [tensor for tensor in trials.watcher.snapshot.tensors if type(tensor) is nn.Parameter]
    copies = [state.copy for state in runtime.weight_states(weights) if state.copy is not None]
    return trials.watcher.access.read - _storages([*call.tensors, *copies, *(weights if exact else ())])


def _storages(tensors: Any) -> set[int]:
    return set(map(torch_private.storage_key, tensors))


def _can_enter(leaf: Any) -> bool:
    return not isinstance(leaf, Tensor) or (type(leaf) is not Logits and can_leave(leaf))


def can_leave(leaf: Any) -> bool:
    if not isinstance(leaf, Tensor):
        return effects.is_plain(leaf)
    with torch_private.unobserved():
        is_plain = type(leaf) in (Tensor, nn.Parameter, Logits) and not leaf.is_nested
        return is_plain and leaf.is_cuda and leaf.layout == torch.strided


def _describe(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        is_dense = leaf.layout is torch.strided and not leaf.is_nested
        return (
            (type(leaf), leaf.shape, leaf.stride(), leaf.dtype, leaf.device, leaf.requires_grad) if is_dense else None
        )
    return (type(leaf), leaf) if isinstance(leaf, SCALARS) else None


def _torch_settings() -> Hashable:
    """Those that a script may change as it goes, and that decide what an op computes."""
    return (
        autocast_dtype("cuda"),
        autocast_dtype("cpu"),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        getattr(torch.backends.cuda.matmul, "fp32_precision", None) or torch.get_float32_matmul_precision(),  # 2.8
        torch.is_anomaly_enabled(),
    )
