"""Captures one forward and backward pass of a model as two CUDA graphs, and replays them as one autograd node."""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..core import activity, torch_private
from ..core.autograd_graph import ancestry
from ..core.thread_state import thread
from ..params import bf16_weights, usage_profile
from ..params.bf16_weights import StoredParameter
from ..params.grad_store import Bundle, records_of, release, take_grads, widen_grads
from ..params.weight_casts import as_fresh_fp32
from .replay_gradients import Link


class Uncapturable(Exception):
    """Its message completes "runs without CUDA graphs: ..."."""


class _Ticket:
    """Lives as long as the autograd node of one replay."""


class Arena:
    """The memory that all of one model's graphs share. Only the latest replay's activations are intact."""

    # As the warm-up's was. cuDNN keeps its timed algorithms by thread, and cannot time them during a capture.
    backward_is_threaded = True

    def __init__(self) -> None:
        self.pools: dict[str, Any] = {}
        self.stream: torch.cuda.Stream | None = None
        self.weight_grads: dict[int, Tensor] = {}
        self._exchange: dict[tuple, Tensor] = {}
        self.link: Any = None
        self.bundles: dict[tuple, Bundle] = {}  # shapes that give the same weights a gradient share one
        weakref.finalize(self, release, self.bundles)
        self.surprise: str | None = None
        self.ticket: Callable[[], _Ticket | None] = lambda: None

    def is_busy(self) -> bool:
        return self.ticket() is not None

    def exchange_buffer(self, index: int, like: Tensor) -> Tensor:
        """Carries one output out of the graphs, and later its gradient in. Shapes share it: logits can be huge."""
        key, size = (index, like.dtype), like.numel()
        if key not in self._exchange or len(self._exchange[key]) < size:
            self._exchange[key] = like.new_empty(size * 3 // 2 if key in self._exchange else size)
        return self._exchange[key].as_strided(like.shape, torch.empty_like(like, device="meta").stride())

    @contextlib.contextmanager
    def capturing(self, graph: torch.cuda.CUDAGraph, pool: str = "shared") -> Iterator[None]:
        self.stream = self.stream or torch.cuda.Stream()
        if pool not in self.pools:
            self.pools[pool] = torch.cuda.graph_pool_handle()
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(), torch.cuda.stream(self.stream):
            warnings.simplefilter("ignore")  # that the debug mode is a prototype, or that a graph is empty
            # thread_local: the loader's pinning thread may allocate meanwhile.
            graph.capture_begin(self.pools[pool], capture_error_mode="thread_local")
            try:
                # A wait for the GPU then raises before it is made, which leaves the capture able to end cleanly.
                torch.cuda.set_sync_debug_mode("error")
                yield
            finally:
                torch.cuda.set_sync_debug_mode(before)
                graph.capture_end()


class CapturedPass:
    def __init__(
        self,
        modules: list[nn.Module],
        run: Callable[..., Any],
        inputs: list,
        structure: Any,
        used: set[int],
        arena: Arena,
    ) -> None:
        self.arena, self.structure, self.used = arena, structure, sorted(used)
        parts = [part for module in modules for part in module.modules()]
        self.all_weights = list({id(w): w for part in parts for w in part.parameters(recurse=False)}.values())
        self.weights: list[Tensor] = [weight for weight in self.all_weights if weight.requires_grad]
        self.buffers = [buffer for part in parts for buffer in part.buffers(recurse=False) if buffer.is_cuda]
        self.records = records_of(self.all_weights)  # held, so that no other weight gets their addresses
        self.device = self.all_weights[0].device
        self.forward_graph, self.backward_graph = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        try:
            with torch.cuda.device(self.device):
                torch.cuda.synchronize()
                if arena.stream is None:
                    torch.cuda.empty_cache()  # the warm-up's activations make room for the graphs' own
                self._capture(parts, run, inputs)
        except Uncapturable:
            raise
        except Exception as error:
            _leave_capture_mode()
            if "synchronizing" in str(error) or "unless the CPU tensor is pinned" in str(error):
                raise Uncapturable("it waits for the GPU or copies from the CPU in the middle of a pass") from error
            raise Uncapturable(f"capture failed ({str(error).strip().splitlines()[0]})") from error
        arena.link = arena.link or Link(self.weights, self.device)
        self._sort_gradients(modules)

    def _sort_gradients(self, modules: list[nn.Module]) -> None:
        reached = [place for place in range(len(self.weights)) if self.grads[place] is not None]
        self.stored = [place for place in reached if type(self.weights[place]) is StoredParameter]
        self.plain = [place for place in reached if type(self.weights[place]) is not StoredParameter]
        if self.stored and (key := tuple(self.stored)) not in self.arena.bundles:
            grads: list[Any] = [self.grads[place] for place in key]
            models: dict[int, list[Tensor]] = {id(module): list(module.parameters()) for module in modules}
            self.arena.bundles[key] = Bundle([self.weights[place] for place in key], grads, models)
        self.bundle = self.arena.bundles.get(tuple(self.stored))
        self.storage_changes = bf16_weights.changes

    def has_gradient_hooks(self) -> bool:
        """A stored weight has none: adding one restores it."""
        places = self.plain if self.storage_changes == bf16_weights.changes else self.plain + self.stored
        with torch_private.unobserved():
            return any(torch_private.has_gradient_hooks(self.weights[place]) for place in places)

    def replay_backward(self) -> None:
        """Whatever is handed on is a copy, since the next replay overwrites the graph's own memory."""
        link, bundle = self.arena.link, self.bundle
        is_free = bundle is not None and bundle.is_free()
        if not is_free or len(self.arena.bundles) > 1:
            widen_grads(self.weights)  # what an earlier pass left is about to be overwritten
        self.backward_graph.replay()
        places, grads = self.plain, _copies([self.grads[place] for place in self.plain])
        if bundle is not None and is_free and link.may_keep_16_bits():
            bundle.go_live()
        elif bundle is not None:
            rest = take_grads(bundle.weights, bundle.grads, keeps=link.may_keep_16_bits())
            places, grads = places + self.stored, grads + as_fresh_fp32(rest)
        link.deliver(places, grads)

    def _capture(self, parts: list[nn.Module], run: Callable[..., Any], inputs: list) -> None:
        self.inputs = [_leaf_like(item) if isinstance(item, Tensor) else item for item in inputs]
        self.input_tensors = [item for item in self.inputs if isinstance(item, Tensor)]
        input_versions = list(map(torch_private.version_of, self.input_tensors))
        args, kwargs = torch_private.tree_unflatten(self.inputs, self.structure)
        # Stand-ins over the same memory: the real weights' gradient nodes belong to the default stream.
        stand_ins = {id(w): _stand_in(w) for w in self.all_weights if w.requires_grad or type(w) is StoredParameter}
        with self.arena.capturing(self.forward_graph), usage_profile.standing_in(parts, stand_ins):
            thread.substituted = True
            try:
                result = run(*args, **kwargs)
            finally:
                thread.substituted = False
            outputs, self.result_structure = torch_private.tree_flatten(result)
            self.outputs = [
                self.arena.exchange_buffer(index, item).copy_(item.detach()) if isinstance(item, Tensor) else item
                for index, item in enumerate(outputs)
            ]

        if input_versions != list(map(torch_private.version_of, self.input_tensors)):
            raise Uncapturable("it writes to its arguments")
        sources = [*(stand_ins[id(weight)] for weight in self.weights), *self.input_tensors]
        roots = [outputs[index] for index in self.used]
        graph = ancestry(roots)
        if not set(map(id, graph.leaves)) <= set(map(id, sources)):
            raise Uncapturable("it uses a trainable tensor other than through its parameters and arguments")
        if not all(
            f.__module__.startswith("autohalf") or torch_private.is_compiled_function(f) for f in graph.functions
        ):
            raise Uncapturable("it uses reentrant checkpointing or an autograd Function of its own")

        self.seeds = [self.outputs[index] for index in self.used]
        # Stored weights keep their gradients where this graph leaves them, so the next forward must not reuse that.
        keeps_grads = any(type(weight) is StoredParameter for weight in self.weights)
        with self.arena.capturing(self.backward_graph, "backward" if keeps_grads else "shared"):
            wanted = [source for source in sources if source.requires_grad]
            with torch.autograd.set_multithreading_enabled(Arena.backward_is_threaded):
                found = iter(torch.autograd.grad(roots, wanted, self.seeds, allow_unused=True))
            self.grads = [next(found) if source.requires_grad else None for source in sources]
            self._share_weight_grads()
        if any(grad is not None and grad.layout != torch.strided for grad in self.grads):
            raise Uncapturable("it has sparse gradients")
        self.differentiable = [isinstance(item, Tensor) and item.requires_grad for item in outputs]

    def _share_weight_grads(self) -> None:
        """Without this, each input shape would keep a model's worth of gradients."""
        targets, sources = [], []
        for index, name in enumerate(map(id, self.weights)):
            grad = self.grads[index]
            if grad is None or grad.layout != torch.strided:
                continue
            if name not in self.arena.weight_grads:
                self.arena.weight_grads[name] = self._own_memory(grad, self.weights[index])
            else:
                targets.append(self.arena.weight_grads[name])
                sources.append(grad)
            self.grads[index] = self.arena.weight_grads[name]
        torch_private.copy_(targets, sources)

    def _own_memory(self, grad: Tensor, weight: Tensor) -> Tensor:
        """Laid out like the weight, as `.grad` would be. One that serves two weights is no place to copy into."""
        like = bf16_weights.halves[id(weight)].high if type(weight) is StoredParameter else weight
        others = [*self.seeds, *(other for other in self.grads if other is not None and not other.is_sparse)]
        start, end = grad.data_ptr(), grad.data_ptr() + grad.nbytes
        sharing = sum(other.data_ptr() < end and start < other.data_ptr() + other.nbytes for other in others)
        is_own = sharing <= 1 and grad.stride() == like.stride()
        return grad if is_own else torch.empty_like(like, dtype=grad.dtype).copy_(grad)

    def replay(self, run: Callable[..., Any], inputs: list) -> Any:
        tensors = [item for item in inputs if isinstance(item, Tensor)]
        self.storage_changes = bf16_weights.changes
        fresh = iter(_Replay.apply(self, run, self.arena.link.hub, self.arena.link.anchor, *tensors))
        outputs = [next(fresh) if isinstance(item, Tensor) else item for item in self.outputs]
        activity.events["CUDA graph replays"] += 1
        return torch_private.tree_unflatten(outputs, self.result_structure)


def _stand_in(weight: Tensor) -> Tensor:
    if type(weight) is StoredParameter:  # no Parameter, because compiled code was given a plain tensor too
        return bf16_weights.halves[id(weight)].high.detach().requires_grad_(weight.requires_grad)
    return nn.Parameter(weight.detach())


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, captured: CapturedPass, run: Callable[..., Any], *sources: Tensor) -> tuple[Tensor, ...]:
        tensors = list(sources[2:])
        ctx.set_materialize_grads(False)
        ctx.captured, ctx.run, ctx.ticket, ctx.tensors = captured, run, _Ticket(), tensors
        ctx.random_state = torch.cuda.get_rng_state(captured.device)
        captured.arena.ticket = weakref.ref(ctx.ticket)
        for target, source in zip(captured.input_tensors, tensors, strict=True):
            target.copy_(source)
        captured.forward_graph.replay()
        # Copies, because the script may keep a result past the next replay.
        positions = [index for index, item in enumerate(captured.outputs) if isinstance(item, Tensor)]
        results = [captured.outputs[index].clone() for index in positions]
        constant = (r for r, index in zip(results, positions, strict=True) if not captured.differentiable[index])
        ctx.mark_non_differentiable(*constant)
        ctx.positions = positions
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        captured: CapturedPass = ctx.captured
        given = {index: seed for index, seed in zip(ctx.positions, upstream, strict=True) if seed is not None}
        intact, ctx.ticket = ctx.ticket is not None, None
        if not intact or torch.is_grad_enabled() or sorted(given) != captured.used:
            captured.arena.surprise = "it is differentiated twice, or through changing outputs"
            grads, count = _recompute(ctx, given), len(captured.weights)
            captured.arena.link.deliver(
                list(range(count)), [grad if grad is None else grad.clone() for grad in grads[:count]]
            )
            return None, None, None, None, *grads[count:]
        for target, index in zip(captured.seeds, captured.used, strict=True):
            target.copy_(given[index])
        captured.replay_backward()
        return None, None, None, None, *_copies(captured.grads[len(captured.weights) :])


def _copies(grads: list[Tensor | None]) -> list[Tensor | None]:
    fresh = iter(torch_private.copies([grad for grad in grads if grad is not None]))
    return [None if grad is None else next(fresh) for grad in grads]


def _recompute(ctx: Any, given: dict[int, Tensor]) -> list[Tensor | None]:
    """The gradients of a replayed pass that the backward graph cannot give, from an eager pass with the same draws."""
    captured: CapturedPass = ctx.captured
    create_graph = torch.is_grad_enabled()
    saved_buffers = [(buffer, buffer.clone()) for buffer in captured.buffers]
    with torch.enable_grad(), torch.random.fork_rng([captured.device]):
        torch.cuda.set_rng_state(ctx.random_state, captured.device)
        tensors = [tensor.view_as(tensor) if create_graph else _leaf_like(tensor) for tensor in ctx.tensors]
        remaining = iter(tensors)
        inputs = [next(remaining) if isinstance(item, Tensor) else item for item in captured.inputs]
        args, kwargs = torch_private.tree_unflatten(inputs, captured.structure)
        outputs = torch_private.tree_flatten(ctx.run(*args, **kwargs))[0]
        sources = [*captured.weights, *tensors]
        wanted = [source for source in sources if source.requires_grad]
        roots = [outputs[index] for index in given]
        found = iter(
            torch.autograd.grad(roots, wanted, list(given.values()), create_graph=create_graph, allow_unused=True)
        )
    for buffer, saved in saved_buffers:
        buffer.data.copy_(saved)  # running statistics have counted this batch already
    return [next(found) if source.requires_grad else None for source in sources]


def _leaf_like(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _leave_capture_mode() -> None:
    """A capture that CUDA aborted leaves the random generator unusable until some capture ends properly."""
    with contextlib.suppress(RuntimeError), Arena().capturing(torch.cuda.CUDAGraph()):
        pass
