"""Captures one forward and backward pass of a region as two CUDA graphs, and replays them as one autograd node."""

import contextlib
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..core import activity, torch_private
from ..core.autocast_state import autocast_dtype, autocast_in, with_own_weight_cache
from ..core.autograd_graph import MODELS, ancestry
from ..core.capturing import leave_capture_mode
from ..core.library_kernels import is_library_kernel
from ..core.refusals import first_line
from ..core.state import runtime
from ..core.thread_state import thread
from ..fused_ops.output_layer import Logits
from ..params import bf16_weights, grad_store, static_grads
from ..params.stand_ins import StandIns
from ..python_state import snapshot
from ..python_state.effects import Effects, first_unrepeatable
from ..python_state.snapshot import Snapshot
from ..python_state.watcher import skipping_causal_test
from ..regions.call import Call
from ..regions.region import Rest
from ..regions.structure import flatten, unflatten
from .graph_outputs import copy_of_argument, resolved, with_aliases_marked
from .graph_pool import GraphPool, Uncapturable
from .graph_validity import Observation, Validity, can_leave, first_places
from .host_bypass import HostBypass
from .replay_gradients import WeightEdges, copies_of


class _Ticket:
    """Lives as long as the autograd node of one replay awaits its backward pass."""


class CapturedPass:
    def __init__(self, call: Call, rest: Rest, observation: Observation, validity: Validity, pool: GraphPool) -> None:
        self.pool, self.validity, self.observation = pool, validity, observation
        self.used = sorted(observation.used_outputs)
        before = validity.new_snapshot(call)
        stand_ins = StandIns(before.modules, observation.written)
        if not stand_ins.weights:
            raise Uncapturable("it has no parameters of its own, as under functional_call")
        self.device = stand_ins.weights[0].device
        self.written = [tensor for tensor in before.tensors if torch_private.storage_key(tensor) in observation.written]
        self._copied = [weight for weight in stand_ins.weights if runtime.weight(weight).copy is not None]
        self._copied_states = runtime.weight_states(self._copied)
        self._copies = [state.copy for state in self._copied_states]  # held, since the graphs read them
        self.forward_graph, self.backward_graph = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        self.bypass = HostBypass(observation.host_use, self.device)
        if pool.keeps_grads_apart is None:
            # A script that zeroes them after the forward pass would have them copied out at each step.
            pool.keeps_grads_apart = grad_store.any_in_place(self._copied_states)
            if runtime.ranks.size:  # only replays leave them in place there
                pool.keeps_grads_apart = grad_store.has_any(self._copied, self._copied_states)
        try:
            with (
                explaining_failure(),
                torch.cuda.device(self.device),
                with_own_weight_cache(),
                without_compiling(before.modules),
            ):
                torch.cuda.current_stream().synchronize()
                if pool.stream is None:
                    torch.cuda.empty_cache()  # the warm-up's activations make room for the graphs' own
                self._capture(call, rest, observation, before, stand_ins)
                self.bypass.upload()
        finally:
            # A capture runs the Python but no kernel, so what it left holds no values.
            before.restore(observation.own_changes(before))
        if self.used:
            self.edges = WeightEdges(self.weights, self.device)

    def _capture(self, call: Call, rest: Rest, observation: Observation, before: Snapshot, stand_ins: StandIns) -> None:
        self.static_inputs = list(map(_leaf_like, call.tensors))
        with stand_ins.in_place(), self.pool.capturing(self.forward_graph):
            self.overwritten = _copies(self.written)  # for a pass that has to be computed again
            self.bypass.start_checks()
            with self.bypass.capturing():
                result = rest(call.with_tensors(self.static_inputs))
            changes = [c for c in observation.own_changes(before) if not stand_ins.accounts_for(c.place.target, c.key)]
            outputs, self._structure = flatten((result, [change.new for change in changes]))
            if first_unrepeatable(changes, before.objects) or not all(map(can_leave, outputs)):
                raise Uncapturable("it leaves something other than GPU tensors and constants behind")
            self._first_places = first_places(outputs)
            outputs = [item if self._first_places[at] == at else None for at, item in enumerate(outputs)]
            outputs = with_aliases_marked(outputs, before.tensors, self.static_inputs, call.tensors)
            self._are_logits = [type(item) is Logits for item in outputs]
            with torch_private.subclasses_unobserved():
                outputs = [item.as_subclass(Tensor) if type(item) is Logits else item for item in outputs]
            self.outputs = [
                self.pool.static_output(index, item).copy_(item.detach()) if isinstance(item, Tensor) else item
                for index, item in enumerate(outputs)
            ]
        self.effects, self._made_trainable = Effects(changes), made_trainable(call.tensors, self.static_inputs)
        if before.has_filled_caches() or not self.validity.tensors_hold():
            raise Uncapturable("it replaces the memory of a tensor, or fills a cache, at every call")
        self.differentiable = [isinstance(item, Tensor) and item.requires_grad for item in outputs]
        if not all(index < len(outputs) and self.differentiable[index] for index in self.used):
            raise Uncapturable("its outputs differ from call to call")
        if self.used:
            self._capture_backward(outputs, before, stand_ins)
        elif any(self.differentiable):
            raise Uncapturable("it returns something that needs a gradient")

    def _capture_backward(self, outputs: list[Any], before: Snapshot, stand_ins: StandIns) -> None:
        roots = [outputs[index] for index in self.used]
        graph, inputs = ancestry(roots), [tensor for tensor in self.static_inputs if tensor.requires_grad]
        reached = set(map(id, graph.leaves))
        every_output = list(itertools.compress(outputs, self.differentiable))
        behind_any = reached if len(every_output) == len(roots) else set(map(id, ancestry(every_output).leaves))
        # An edge to any other input would lead the backward pass into a graph that the script may have freed.
        self._is_differentiated = [id(tensor) in behind_any for tensor in self.static_inputs]
        sources = [(weight, leaf) for weight, leaf in stand_ins.sources() if id(leaf) in reached]
        others = reached - set(map(id, inputs)) - {id(leaf) for _, leaf in sources}
        # A leaf that the pass makes and keeps to itself, as `enable_input_require_grads` does, needs no gradient.
        is_visible = not others.isdisjoint(map(id, (*before.tensors, *outputs)))
        if is_visible or not graph.nodes.isdisjoint(tensor.grad_fn for tensor in before.tensors):
            raise Uncapturable(
                "it uses a trainable tensor other than through its modules' parameters and its arguments"
            )
        if not all(
            f.__module__.startswith("autohalf") or torch_private.is_compiled_function(f) or is_library_kernel(f)
            for f in graph.functions
        ):
            raise Uncapturable("it uses reentrant checkpointing or an autograd Function of its own")
        self.static_grad_outputs = [self.outputs[index] for index in self.used]
        threaded = runtime.part(GraphPool.Settings).backward_is_threaded
        with stand_ins.in_place(), self.pool.capturing(self.backward_graph, apart=bool(self.pool.keeps_grads_apart)):
            with torch.autograd.set_multithreading_enabled(threaded), autocast_in(self.device.type, None):
                wanted = [*(leaf for _, leaf in sources), *inputs]
                with self.bypass.capturing(), _without_autotuning():
                    grads = list(torch.autograd.grad(roots, wanted, self.static_grad_outputs, allow_unused=True))
            if any(grad is not None and grad.layout != torch.strided for grad in grads):
                raise Uncapturable("it has sparse gradients")
            pairs = [(weight, grad) for (weight, _), grad in zip(sources, grads, strict=False) if grad is not None]
            self.graded, self.static_grads = [weight for weight, _ in pairs], self._static_grads(pairs, grads)
        of_inputs = iter(grads[len(sources) :])
        self.input_grads = [next(of_inputs) if tensor.requires_grad else None for tensor in self.static_inputs]
        static_grads.declare(self.static_grads)
        self.graded_states = runtime.weight_states(self.graded)
        self.weights = [weight for weight in stand_ins.weights if weight.requires_grad]
        self._weight_states = runtime.weight_states(self.weights)

    def _static_grads(self, pairs: list[tuple[Tensor, Tensor]], grads: list[Any]) -> list[Tensor]:
        """All shapes share them. Otherwise each would keep a model's worth of gradients."""
        spans = sorted(
            (t.data_ptr(), t.data_ptr() + t.nbytes) for t in [*self.static_grad_outputs, *grads] if t is not None
        )
        shared, targets, sources = _overlapping(spans), [], []
        for weight, grad in pairs:
            key = runtime.weight(weight), grad.dtype
            if key in self.pool.static_grads:
                targets.append(self.pool.static_grads[key])
                sources.append(grad)
            elif grad.data_ptr() in shared or grad.stride() != weight.stride():
                # Laid out like the weight, as `.grad` would be. One that serves two weights is no place to copy into.
                self.pool.static_grads[key] = torch.empty_like(weight, dtype=grad.dtype).copy_(grad)
            else:
                self.pool.static_grads[key] = grad
        _copy_all(targets, sources)
        return [self.pool.static_grads[runtime.weight(weight), grad.dtype] for weight, grad in pairs]

    def replay(self, call: Call, rest: Rest) -> Any:
        for place in self._made_trainable:
            call.tensors[place].requires_grad_()
        random_state = self.random_state() if self.bypass.checks_passed is not None else None
        if self.used:
            pairs = zip(call.tensors, self._is_differentiated, strict=True)
            inputs = [tensor.detach() if tensor.requires_grad and not is_ else tensor for tensor, is_ in pairs]
            fresh = iter(_Replay.apply(self, call, rest, self.edges.hub, self.edges.anchor, *inputs))
        else:
            self.replay_forward(call.tensors)
            fresh = iter([item.clone() for item in self.outputs if isinstance(item, Tensor)])
        if random_state is not None and not self.bypass.checks_passed:
            del fresh  # an ordinary run raises the error where the script expects it
            self.set_random_state(random_state)
            self.undo_writes()
            return rest(call)
        result, left_behind = self._assemble(
            [next(fresh) if isinstance(item, Tensor) else item for item in self.outputs], call.tensors
        )
        self.effects.apply(left_behind)
        activity.count(activity.Event.GRAPH_REPLAY)
        return result

    def random_state(self) -> tuple[Tensor, Tensor | None]:
        """Of the generators that a replay draws from."""
        return torch.cuda.get_rng_state(self.device), torch.get_rng_state() if self.observation.host_use.draws else None

    def set_random_state(self, state: tuple[Tensor, Tensor | None]) -> None:
        torch.cuda.set_rng_state(state[0], self.device)
        if state[1] is not None:
            torch.set_rng_state(state[1])

    def undo_writes(self) -> None:
        """Those of its latest forward replay."""
        torch_private.copy_(list(map(torch_private.without_version, self.written)), self.overwritten)

    def forward_only(self, call: Call) -> Any:
        """For an audit. The result lies in the graph's own memory."""
        with torch.no_grad():
            self.replay_forward(call.tensors)
        return self._assemble(self.outputs, call.tensors)[0]

    def _assemble(self, outputs: list[Any], given: list[Tensor]) -> tuple[Any, list[Any]]:
        typed = [item.as_subclass(Logits) if is_ else item for item, is_ in zip(outputs, self._are_logits, strict=True)]
        leaves = list(map([resolved(item, given) for item in typed].__getitem__, self._first_places))
        return unflatten(leaves, self._structure)

    def replay_forward(self, tensors: list[Tensor]) -> None:
        with torch_private.unobserved():
            if not self.pool.keeps_grads_apart:
                self._release_static_grads()
            bf16_weights.refresh(self._copied, self._copied_states)
            for target, source in zip(self.static_inputs, tensors, strict=True):
                target.copy_(source)
            self.bypass.draw_again()
            self.forward_graph.replay()
            self.pool.forward_replays += 1
            bf16_weights.mark_stale(list(filter(None, map(runtime.weights.get, self.written))))

    def replay_backward(self) -> None:
        self._release_static_grads()
        self.backward_graph.replay()
        self.edges.deliver(self.graded, self.graded_states, self.static_grads)

    def _release_static_grads(self) -> None:
        """They are about to be overwritten."""
        grad_store.release([state for state, _ in self.pool.static_grads])


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, captured: CapturedPass, call: Call, rest: Rest, *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.metadata[MODELS] = call.models
        ctx.captured, ctx.call, ctx.rest, ctx.ticket = captured, call, rest, _Ticket()
        ctx.versions = list(map(torch_private.version_of, sources[2:]))
        ctx.slots_before = captured.effects.detached_values()
        ctx.random_state = captured.random_state()
        ctx.autocast = autocast_dtype(captured.device.type)
        captured.pool.ticket = weakref.ref(ctx.ticket)
        captured.replay_forward(list(sources[2:]))
        ctx.number = captured.pool.forward_replays
        # Copies, because the script may keep a result past the next replay.
        ctx.positions = [index for index, item in enumerate(captured.outputs) if isinstance(item, Tensor)]
        results = [captured.outputs[index].clone() for index in ctx.positions]
        ctx.mark_non_differentiable(
            *(r for r, at in zip(results, ctx.positions, strict=True) if not captured.differentiable[at])
        )
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        captured: CapturedPass = ctx.captured
        given = {index: seed for index, seed in zip(ctx.positions, upstream, strict=True) if seed is not None}
        intact, ctx.ticket = ctx.ticket is not None, None
        if not intact or torch.is_grad_enabled() or sorted(given) != captured.used:
            captured.pool.surprise = "it is differentiated twice, or through changing outputs"
            grads, count = _recompute(ctx, given), len(captured.weights)
            captured.edges.deliver_recomputed(grads[:count])
            return None, None, None, None, None, *grads[count:]
        for target, index in zip(captured.static_grad_outputs, captured.used, strict=True):
            target.copy_(given[index])
        captured.replay_backward()
        return None, None, None, None, None, *copies_of(captured.input_grads)


def _recompute(ctx: Any, given: dict[int, Tensor]) -> list[Tensor | None]:
    """The gradients of a replayed pass that the backward graph cannot give, from an eager pass with the same draws."""
    captured: CapturedPass = ctx.captured
    create_graph, before = torch.is_grad_enabled(), captured.validity.new_snapshot(ctx.call)
    since = captured.validity.changes_since_capture()
    saved = [(tensor, tensor.detach().clone()) for tensor in captured.written]
    autocast = autocast_in(captured.device.type, ctx.autocast)
    try:
        before.restore(since)  # the model may be in eval mode by now, say
        captured.effects.apply(ctx.slots_before)
        captured.undo_writes()
        with torch.enable_grad(), torch.random.fork_rng([captured.device]):
            captured.set_random_state(ctx.random_state)
            tensors = [_joined(tensor) if create_graph else _leaf_like(tensor) for tensor in _inputs_of(ctx)]
            eagerly = thread.having(eager_only=True, in_trial_run=True)
            with autocast, with_own_weight_cache(), eagerly, skipping_causal_test():  # which would pick another kernel
                result = ctx.call.with_tensors(tensors).run()
            outputs, _ = flatten((result, captured.effects.current_values()))
            sources = [*captured.weights, *tensors]
            wanted, roots = [source for source in sources if source.requires_grad], [outputs[index] for index in given]
            with torch_private.subclasses_unobserved():
                found = iter(
                    torch.autograd.grad(
                        roots, wanted, list(given.values()), create_graph=create_graph, allow_unused=True
                    )
                )
    finally:
        before.restore(captured.observation.own_changes(before))
        snapshot.write((change.place, change.key, change.new) for change in since)
        for tensor, values in saved:
            torch_private.without_version(tensor).copy_(values)  # running statistics have counted this batch already
    return [next(found) if source.requires_grad else None for source in sources]


def _inputs_of(ctx: Any) -> list[Tensor]:
    """As they were at the replay."""
    found = []
    for tensor, version, static in zip(ctx.call.tensors, ctx.versions, ctx.captured.static_inputs, strict=True):
        if torch_private.version_of(tensor) != version:
            if tensor.requires_grad or ctx.number != ctx.captured.pool.forward_replays:
                raise RuntimeError("an input that is needed for gradient computation has been modified in place")
            tensor = static
        found.append(tensor)
    return found


def _overlapping(spans: list[tuple[int, int]]) -> set[int]:
    """The starts of those sorted spans that share memory with another."""
    found, furthest = set(), (0, 0)
    for start, end in spans:
        if start < furthest[1]:
            found |= {start, furthest[0]}
        furthest = max(furthest, (start, end), key=lambda span: span[1])
    return found


def _copies(tensors: list[Tensor]) -> list[Tensor]:
    with torch_private.unobserved(), torch.no_grad():
        _copy_all(copies := list(map(torch.empty_like, tensors)), tensors)
    return copies


def _copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """One pair of another dtype, or with two layouts, would cost each of the others a launch."""
    groups: dict[tuple, list[tuple[Tensor, Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        groups.setdefault((target.dtype, target.stride() == source.stride()), []).append((target, source))
    for pairs in groups.values():
        torch_private.copy_(*map(list, zip(*pairs, strict=True)))


def made_trainable(given: list[Tensor], static: list[Tensor]) -> list[int]:
    """The places of the arguments on which the captured call has set `requires_grad`, to differentiate by them."""
    return [
        place
        for place, tensor in enumerate(static)
        if tensor.requires_grad and tensor.is_leaf and not given[place].requires_grad
    ]


def _joined(tensor: Tensor) -> Tensor:
    """To the script's autograd graph, and with no gradient but that of its own uses."""
    return tensor if tensor.is_leaf else tensor.view_as(tensor)


def _leaf_like(tensor: Tensor) -> Tensor:
    return copy_of_argument(tensor).requires_grad_(tensor.requires_grad)


@contextlib.contextmanager
def explaining_failure() -> Iterator[None]:
    """Around a capture."""
    try:
        yield
    except Uncapturable:
        raise
    except Exception as error:
        leave_capture_mode()
        if "synchronizing" in str(error) or "unless the CPU tensor is pinned" in str(error):
            raise Uncapturable("it waits for the GPU or copies from the CPU in the middle of a pass") from None
        raise Uncapturable(f"capture failed ({first_line(error)})") from None


@contextlib.contextmanager
def _without_autotuning() -> Iterator[None]:
    """Timing a gradient that the warm-up never asked for would break the capture. cuDNN keeps what it has timed."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


def without_compiling(modules: list[nn.Module]) -> contextlib.AbstractContextManager:
    """The script's own torch.compile would time kernels, and wait for the GPU, in the middle of the capture."""
    is_compiled = any(map(torch_private.is_compiled, modules))
    return torch.compiler.set_stance("fail_on_recompile") if is_compiled else contextlib.nullcontext()
