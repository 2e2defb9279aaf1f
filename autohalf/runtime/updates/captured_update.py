"""An update as a chain of CUDA graphs, with the host actions that run between them."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..core import activity, torch_private
from ..core.autocast_state import with_own_weight_cache
from ..core.origins import script_location
from ..core.state import WeightState, runtime
from ..executors.graph_capture import explaining_failure, made_trainable, without_compiling
from ..executors.graph_outputs import copy_of_argument, resolved, with_aliases_marked
from ..executors.graph_pool import GraphPool, Uncapturable
from ..executors.graph_validity import Observation, can_leave, first_places
from ..executors.host_bypass import HostBypass
from ..optim import zeroing
from ..params import bf16_weights, grad_store
from ..params.stand_ins import StandIns
from ..python_state import snapshot
from ..python_state.effects import Effects, first_unrepeatable
from ..python_state.snapshot import Snapshot
from ..regions.call import Call
from ..regions.region import Rest
from ..regions.structure import flatten, unflatten
from .readings import number_for
from .recording import EARLIER_GRAPH, Action, Recording
from .update_validity import UpdateValidity


@dataclass
class _Segment:
    graph: torch.cuda.CUDAGraph | None  # None if no kernel stands between two actions
    before: list[Action] = field(default_factory=list)
    after: list[Action] = field(default_factory=list)
    has_checks: bool = False  # of a distribution's arguments
    graded: list[WeightState] = field(default_factory=list)  # the weights whose static gradients it overwrites


class CapturedUpdate(Recording):
    def __init__(
        self,
        call: Call,
        rest: Rest,
        observation: Observation,
        weights: list[list[Tensor]],
        validity: UpdateValidity,
        pool: GraphPool,
    ) -> None:
        """`weights` are those that each backward pass reaches."""
        super().__init__()
        before = validity.new_snapshot(call)
        reached = [tensor for tensor in (*before.tensors, *call.tensors) if tensor.is_cuda]
        if not reached:
            raise Uncapturable("it uses no tensor on a GPU", is_routine=True)
        self._pool, self._segments, self._norms = pool, list[_Segment](), list[Tensor]()
        self._given: list[Tensor] = []  # the arguments of the replay that is running
        self.written = [tensor for tensor in before.tensors if torch_private.storage_key(tensor) in observation.written]
        # Outside the graphs' memory, so that they last until the script drops them.
        self.static_grads = [{id(weight): torch.zeros_like(weight) for weight in some} for some in weights]
        self._make_inputs(call, observation, validity)
        stand_ins = self._make_stand_ins(before, call, observation)
        self._bypass = HostBypass(observation.host_use, reached[0].device)
        try:
            with explaining_failure(), torch.cuda.device(reached[0].device), without_compiling(before.modules):
                torch.cuda.current_stream().synchronize()
                with with_own_weight_cache(), stand_ins.in_place(), self._standing_in_elsewhere(before):
                    result = self._capture(call.with_tensors(self._static_inputs), rest)
                self._bypass.upload()
                self._keep(result, observation.own_changes(before), before, call)
        finally:
            before.restore(observation.own_changes(before))  # what a capture leaves holds no values
        if before.has_filled_caches() or not validity.tensors_hold():
            raise Uncapturable("it replaces the memory of a tensor, or fills a cache, at every call")
        self.forget_autograd_nodes()
        self._addresses, self.has_read_old_memory = list(map(Tensor.data_ptr, self.stepped)), False

    def _make_inputs(self, call: Call, observation: Observation, validity: UpdateValidity) -> None:
        given, storages = call.tensors, list(map(torch_private.storage_key, call.tensors))
        self._copied = [place for place, tensor in enumerate(given) if not validity.is_lasting(tensor)]
        self._copied_back = [place for place in self._copied if place in observation.written_arguments]
        if any(storages.count(storages[place]) > 1 or given[place].requires_grad for place in self._copied_back):
            raise Uncapturable("it writes to an argument that shares its memory with another, or needs a gradient")
        self._static_inputs = [
            (copy_of_argument(tensor) if place in self._copied else tensor.detach()).requires_grad_(
                tensor.requires_grad
            )
            for place, tensor in enumerate(given)
        ]
        self._leaf_places = {id(self._static_inputs[place]): place for place, t in enumerate(given) if t.is_leaf}
        self.written += [given[place] for place in observation.written_arguments if place not in self._copied]

    def _make_stand_ins(self, before: Snapshot, call: Call, observation: Observation) -> StandIns:
        """The script's own leaves have autograd nodes that belong to the default stream."""
        stand_ins = StandIns(before.modules, observation.written)
        self._stand_ins = {id(weight): stand_ins.of(weight) for weight in stand_ins.weights}
        for tensor in before.tensors:
            if tensor.requires_grad and tensor.is_leaf and id(tensor) not in self._stand_ins:
                self._stand_ins[id(tensor)] = tensor.detach().requires_grad_()
        self._real = {
            id(self._stand_ins[id(t)]): t for t in (*stand_ins.weights, *before.tensors) if id(t) in self._stand_ins
        }
        self._real |= {id(leaf): weight for weight, leaf in stand_ins.sources()}
        pairs = enumerate(zip(self._static_inputs, call.tensors, strict=True))
        self._real |= {
            id(static): given for place, (static, given) in pairs if place not in self._copied and given.is_leaf
        }
        self._others = {id(tensor) for tensor in (*before.tensors, *self._static_inputs)} - self._leaf_places.keys()
        self.note_earlier(before.tensors)
        self._with_copies = [weight for weight in stand_ins.weights if runtime.weight(weight).copy is not None]
        self._states_with_copies = runtime.weight_states(self._with_copies)
        self._held = stand_ins.sources(), [state.copy for state in self._states_with_copies]  # the graphs read them
        return stand_ins

    @contextlib.contextmanager
    def _standing_in_elsewhere(self, before: Snapshot) -> Iterator[None]:
        """Than in the modules' own tables: a list of parameters, or a learned temperature on an agent."""
        slots = [
            (place, key, value)
            for place in before.places
            for key, value in place.recorded.items()
            if id(value) in self._stand_ins and place.is_repeatable and place.get(key) is value
        ]
        try:
            snapshot.write((place, key, self._stand_ins[id(value)]) for place, key, value in slots)
            yield
        finally:
            snapshot.write(slot for slot in slots if slot[0].get(slot[1]) is self._stand_ins[id(slot[2])])

    def _capture(self, call: Call, rest: Rest) -> Any:
        with contextlib.ExitStack() as self._capturing, self.running():
            self._begin_segment()
            return rest(call)

    def _begin_segment(self) -> None:
        self._capturing.close()
        segment = _Segment(graph := torch.cuda.CUDAGraph())
        self._segments.append(segment)
        self._capturing.enter_context(self._pool.capturing(graph, if_empty=lambda: setattr(segment, "graph", None)))
        if len(self._segments) == 1:
            self._bypass.start_checks()
        self._capturing.enter_context(self._bypass.capturing())
        checks = self._bypass.checks
        self._capturing.callback(lambda: setattr(segment, "has_checks", self._bypass.checks > checks))

    def _keep(self, result: Any, changes: list, before: Snapshot, call: Call) -> None:
        changes = [change for change in changes if change.key not in torch_private.FLAT_WEIGHTS]
        outputs, self._structure = flatten((result, [change.new for change in changes]))
        if first_unrepeatable(changes, before.objects) or not all(map(can_leave, outputs)):
            raise Uncapturable("it leaves something other than GPU tensors and constants behind")
        self._made_trainable = made_trainable(call.tensors, self._static_inputs)
        self._first_places, self.effects = first_places(outputs), Effects(changes)
        outputs = [self.handed_on(item) if self._first_places[at] == at else None for at, item in enumerate(outputs)]
        self._outputs = with_aliases_marked(outputs, before.tensors, self._static_inputs, call.tensors)

    def real(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._real and id(tensor) in self._leaf_places:
            self.refuse("it clips the gradient of an argument")
        return self._real.get(id(tensor), tensor)

    def on_zeroing(self, action: Action) -> None:
        # Ahead of the graph, the old gradients are dropped before they would have to be copied out of its way.
        segment = self._segments[-1]
        (segment.after if segment.after else segment.before).append(action)

    def on_step(self, action: Action) -> None:
        self._segments[-1].after.append(action)
        self._begin_segment()

    def room_for_norm(self, like: Tensor) -> Tensor:
        self._norms.append(like.new_empty(()))
        return self._norms[-1]

    def on_gradients(self, loss: Tensor, pairs: list[tuple[Tensor, Tensor]]) -> None:
        segment, static = self._segments[-1], self.static_grads[len(self.losses) - 1]
        if listeners := runtime.part(activity.BackwardListeners):
            segment.after += [functools.partial(listener, script_location(), loss.detach()) for listener in listeners]
        weights: dict[int, Tensor] = {}
        sums: dict[int, Tensor] = {}
        for leaf, grad in pairs:
            real = self._real.get(id(leaf))
            if real is not None and torch_private.has_gradient_hooks(real):
                self.refuse("a weight has a hook on its gradient")
            if real is not None and type(real) is nn.Parameter:
                weights[id(real)], sums[id(real)] = real, grad + sums[id(real)] if id(real) in sums else grad
            elif real is not None:
                segment.after.append(functools.partial(_add_gradient, real, grad))
            elif id(leaf) in self._leaf_places:
                segment.after.append(
                    functools.partial(_add_to_argument, self._given, self._leaf_places[id(leaf)], grad)
                )
            elif id(leaf) in self._others:
                self.refuse(f"{EARLIER_GRAPH}, or a weight through a tuple")
        if weights.keys() != static.keys():
            self.refuse("its backward passes reach other weights from call to call")
        for dtype in {grad.dtype for grad in sums.values()}:
            keys = [key for key, grad in sums.items() if grad.dtype == dtype]
            torch_private.copy_([static[key] for key in keys], [sums[key] for key in keys])
        states = runtime.weight_states(listed := list(weights.values()))
        segment.graded += states
        grads = [static[key] for key in weights]
        segment.after += [functools.partial(grad_store.accumulate, listed, states, grads), zeroing.restore_zeros]

    def replay(self, call: Call) -> Any:
        self._given[:] = call.tensors
        try:
            self._load_inputs(self._given)
            for place in self._made_trainable:
                self._given[place].requires_grad_()
            for segment in self._segments:
                for action in segment.before:
                    action()
                if segment.graph and segment is not self._segments[0]:
                    self.has_read_old_memory |= list(map(Tensor.data_ptr, self.stepped)) != self._addresses
                self._replay_segment(segment)
                if segment.has_checks and not self._bypass.checks_passed:
                    raise ValueError(
                        "Expected the arguments of a distribution to satisfy its constraints, but found invalid values"
                    )
                for action in segment.after:
                    action()
            with torch.no_grad():
                for place in self._copied_back:
                    self._given[place].copy_(self._static_inputs[place])
            fresh = [item.clone() if type(item) is Tensor else number_for(item) for item in self._outputs]
            result, left_behind = self._assemble(fresh, self._given)
        finally:
            self._given.clear()
        self.effects.apply(left_behind)
        activity.count(activity.Event.GRAPH_REPLAY)
        activity.count(activity.Event.UPDATE_REPLAY)
        return result

    def replay_without_actions(self, call: Call) -> Any:
        """For an audit. The result lies in the graphs' own memory."""
        self._load_inputs(call.tensors)
        for segment in self._segments:
            self._replay_segment(segment)
            for norm in self._norms:
                norm.fill_(1.0)
        return self._assemble(self._outputs, call.tensors)[0]

    def _load_inputs(self, given: list[Tensor]) -> None:
        with torch_private.unobserved(), torch.no_grad():
            for place in self._copied:
                self._static_inputs[place].copy_(given[place])
        self._bypass.draw_again()

    def _replay_segment(self, segment: _Segment) -> None:
        if segment.graph is not None:
            with torch_private.unobserved():
                grad_store.release(segment.graded)
                bf16_weights.refresh(self._with_copies, self._states_with_copies)
                segment.graph.replay()
                bf16_weights.mark_stale(list(filter(None, map(runtime.weights.get, self.written))))

    def _assemble(self, outputs: list[Any], given: list[Tensor]) -> tuple[Any, list[Any]]:
        return unflatten(
            map([resolved(item, given) for item in outputs].__getitem__, self._first_places), self._structure
        )


def _add_gradient(leaf: Tensor, grad: Tensor) -> None:
    with torch.no_grad():
        leaf.grad = torch.empty_like(leaf).copy_(grad) if leaf.grad is None else leaf.grad.add_(grad)


def _add_to_argument(given: list[Tensor], place: int, grad: Tensor) -> None:
    _add_gradient(given[place], grad)
