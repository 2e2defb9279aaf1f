"""One compiled copy of a region's function, and the backend that prepares its traced graph for Inductor."""

import contextlib
import functools
import inspect
import itertools
import types
import uuid
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from ..casting.sdpa_backend import without_cudnn
from ..core import activity, torch_private
from ..core.refusals import first_line
from ..core.tensors import tensors_in
from ..core.thread_state import thread
from ..fused_backward.choice import fused_backward_for
from ..params.weight_casts import SHARED_USES, WeightCasts
from ..regions.call import Call
from .causal_checks import CausalChecks, NotCausal
from .host_bypass import inside_the_bypass, outside_the_bypass
from .independent_outputs import OutputSources
from .merged_layers import merge_layers, writes

REMEMBERED_SHAPES = 3
MAX_COMPILATIONS = 7  # at its own limit of 8, torch.compile prints a stack trace

Compiler = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]


class NotCompiled(Exception):
    """The caller goes on eagerly. Code that fails half way may have counted this one batch in running statistics."""

    def __init__(self, cause: str, *, is_lasting: bool = True) -> None:
        super().__init__(cause)
        self.is_lasting = is_lasting


def _enter(function: Callable[..., Any], leading: tuple, args: tuple, kwargs: dict) -> Any:
    return function(*leading, *args, **kwargs)


def compile_apart(name: str, backend: Compiler) -> Callable[..., Any]:
    """`_enter`, with its own share of torch.compile's limit on recompiling."""
    # torch.compile keeps what it learns about shapes under the name of the code.
    code = _enter.__code__.replace(co_name=f"{name}_{uuid.uuid4().hex[:8]}")
    return torch.compile(types.FunctionType(code, _enter.__globals__), backend=_counting(backend), fullgraph=True)


class CompiledCode:
    def __init__(self, name: str, rewrite: Compiler | None = None) -> None:
        """`rewrite` takes the place of Inductor."""
        self._function = compile_apart(name, functools.partial(_backend, rewrite=rewrite))
        self._assumes_causal = True
        self._shapes: dict[tuple, None] = {}
        self._forwards: dict[type, Any] = {}

    def has_traced_forwards_of(self, parts: list[nn.Module]) -> bool:
        """torch.compile has no guard on the methods of torch's own layers."""
        kinds: Any = set(map(type, parts))
        return all(
            self._forwards.setdefault(kind, kind.forward) is kind.forward
            for kind in kinds
            if kind.__module__.startswith("torch.nn.")
        )

    def note_shapes(self, call: Call) -> None:
        if len(self._shapes) < REMEMBERED_SHAPES:
            self._shapes[tuple(tensor.shape for tensor in call.tensors)] = None

    def run(self, call: Call, casts: WeightCasts | None, shapes_vary: bool) -> Any:
        if shapes_vary:
            self._mark_what_varies(call)
        # A step's function opens its own blocks. A model's is traced as if none were open.
        place: dict[str, Any] = {"blocks": 0, "mode": None, "logits": 0, "called_models": None, "weight_casts": casts}
        place["compiled_models"] = {id(model.module()): model for model in call.models}
        place["assumes_causal"] = self._assumes_causal
        attention = without_cudnn() if shapes_vary else contextlib.nullcontext()
        floats, warnings = torch_private.exact_floats(), torch_private.warnings_afterwards()
        try:
            with thread.having(**place), floats, warnings, attention, outside_the_bypass():
                return self._function(call.traceable[0], call.traceable[1:], call.args, call.kwargs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # if the fault is the script's own, the eager run is about to raise it too
            if not isinstance(_inner(error), NotCausal):
                raise NotCompiled(first_line(_inner(error)) or type(_inner(error)).__name__) from None
        self._assumes_causal = False
        return self.run(call, casts, shapes_vary)

    def _mark_what_varies(self, call: Call) -> None:
        self.note_shapes(call)
        ranks = [tensor.dim() for tensor in call.tensors]
        earlier = [other for other in self._shapes if list(map(len, other)) == ranks]
        for place, tensor in enumerate(call.tensors):
            for dimension in range(tensor.dim()):
                if len({other[place][dimension] for other in earlier}) > 1:
                    torch_private.mark_as_varying(tensor, dimension)


def _inner(error: Exception) -> Exception:
    """In a variable, it would form a cycle with its frames, and keep the step's tensors until the next collection."""
    return getattr(error, "inner_exception", error)


def _counting(backend: Callable[..., Any]) -> Callable[..., Any]:
    counter = itertools.count(1)

    def compile_graph(graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        if thread.stand_ins is not None:
            raise RuntimeError("it would have to be compiled again while a CUDA graph is captured")
        if next(counter) > MAX_COMPILATIONS:
            raise RuntimeError(
                "a Python value or a shape that it reads keeps changing, and each change compiles it anew"
            )
        return backend(graph, inputs)

    return compile_graph


def _backend(graph: fx.GraphModule, inputs: list[Any], rewrite: Compiler | None) -> Callable[..., Any]:
    if any(map(_has_sparse_gradient, graph.graph.nodes)):
        raise RuntimeError("it has an embedding with sparse gradients, which compiled code gets wrong")
    if (sources := OutputSources(graph.graph)).has_separate_parts:
        raise RuntimeError(
            "its outputs are computed apart, and compiled code allows only one backward pass for them all"
        )
    checks, only_read = CausalChecks(graph, inputs), _only_read(graph.graph)
    places, inputs = _take_casts_out(graph, list(inputs))
    placeholders = graph.graph.find_nodes(op="placeholder")
    merge_layers(graph, {placeholders[place]: inputs[place] for place in places})
    graph.recompile()
    compiled = sources.in_several_nodes(rewrite(graph, inputs)) if rewrite else with_inductor(graph, inputs)

    def run(*given: Any) -> Any:
        checks.check(given)
        arguments = list(given)
        for place in places:
            arguments[place] = thread.weight_casts.of(given[place])
        for place in only_read if thread.inputs_to_copy else ():
            if id(given[place]) in thread.inputs_to_copy:
                arguments[place] = given[place].clone()
        checkpoint = thread.recomputing
        with inside_the_bypass():
            outputs = checkpoint(compiled, *arguments, use_reentrant=False) if checkpoint else compiled(*arguments)
        sources.withhold_unreached(arguments, outputs)
        return outputs

    return run


def with_inductor(graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    activity.count(activity.Event.COMPILATION)
    # Without the roundings in between, a LoRA update that is far too small to count still decides the ties of each
    # residual sum. The training loss then falls below the original's, although the weights are no better.
    has_own_16_bits = thread.weight_casts is None and any(
        isinstance(given, Tensor) and given.dtype in (torch.bfloat16, torch.float16) for given in inputs
    )
    with torch_private.eager_roundings() if has_own_16_bits else contextlib.nullcontext():
        return torch_private.inductor(graph, inputs, fused_backward_for(inputs))


def _only_read(graph: fx.Graph) -> list[int]:
    """The places of the inputs without gradients that the graph neither writes to nor returns a view of."""
    outputs = tensors_in([torch_private.example_value(node) for node in graph.output_node().all_input_nodes])
    returned = set(map(torch_private.storage_key, filter(torch_private.has_storage, outputs)))
    return [
        place
        for place, value in enumerate(map(torch_private.example_value, graph.find_nodes(op="placeholder")))
        if isinstance(value, Tensor) and not value.requires_grad and value.layout == torch.strided
        if not value.is_inference() and not torch_private.version_of(value)
        if torch_private.storage_key(value) not in returned
    ]


def _has_sparse_gradient(node: fx.Node) -> bool:
    if node.target not in (F.embedding, F.embedding_bag):
        return False
    given = inspect.signature(node.target).bind(*node.args, **node.kwargs).arguments  # type: ignore[arg-type]
    return bool(given.get("sparse"))


def _take_casts_out(graph: fx.GraphModule, inputs: list[Any]) -> tuple[list[int], list[Any]]:
    """A weight that the graph only downcasts enters in 16 bits instead, which makes O2 and O3 the same graph."""
    places, casts = [], thread.weight_casts
    for place, node in enumerate(graph.graph.find_nodes(op="placeholder") if casts else ()):
        weight = inputs[place]
        if type(weight) is not nn.Parameter or weight.dtype != torch.float32 or not weight.is_contiguous():
            continue
        is_static = all(isinstance(size, int) for size in torch_private.example_value(node).shape)
        if (
            is_static
            and 0 < len(node.users) <= SHARED_USES
            and all(_is_downcast(user, node, casts.low) for user in node.users)
        ):
            for user in list(node.users):
                user.replace_all_uses_with(node)
                graph.graph.erase_node(user)
            places.append(place)
            inputs[place] = torch_private.retype_input(node, weight, casts.low)
    return places, inputs


def _is_downcast(user: fx.Node, weight: fx.Node, low: torch.dtype) -> bool:
    is_cast = user.target in ("to", Tensor.to) and user.args == (weight, low) and not user.kwargs
    return is_cast and not any(map(writes, user.users))
