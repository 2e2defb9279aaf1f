"""Compiled code has one autograd node for all its outputs, where the original has a graph of its own for each."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.graph import get_gradient_edge

from ..core import torch_private
from ..core.autograd_graph import ancestry


class OutputSources:
    """For each of a traced graph's differentiable outputs, the places of the inputs that get gradients through it."""

    def __init__(self, graph: fx.Graph) -> None:
        given = list(map(torch_private.example_value, graph.find_nodes(op="placeholder")))
        leaves = {id(value): at for at, value in enumerate(given)}
        computed: dict[Any, set[int]] = {}  # the inputs that come from earlier ops, by their autograd nodes
        for at, value in enumerate(given):
            # One that the graph writes to has another node by now, with more behind it, so it is never withheld.
            if isinstance(value, Tensor) and value.grad_fn is not None and not torch_private.version_of(value):
                computed.setdefault(value.grad_fn, set()).add(at)
        self._sources: dict[int, set[int]] = {}
        self._own_graphs: list[tuple[set[int], set[Any]]] = []  # for each output, its leaves and its nodes
        outputs: Any = graph.output_node().args[0]
        for place, value in enumerate(torch_private.example_value(node) if node else None for node in outputs):
            if isinstance(value, Tensor) and value.grad_fn is not None:
                behind = ancestry([value], stop_at=computed.__contains__)
                own = {leaves[id(leaf)] for leaf in behind.leaves if id(leaf) in leaves}
                self._sources[place] = own.union(*(computed[node] for node in behind.nodes & computed.keys()))
                if behind.functions and len(outputs) > 1 and self._sources[place]:
                    self._sources[place] = _with_gradients(value, {at: given[at] for at in self._sources[place]})
                nodes = {node for node in behind.nodes - computed.keys() if torch_private.leaf_of(node) is None}
                self._own_graphs += [(own, nodes)] if own else []
        self._all = set().union(*self._sources.values())
        self._are_alike = all(sources == self._all for sources in self._sources.values())

    @property
    def has_separate_parts(self) -> bool:
        """Then the script may run one backward pass for each, without `retain_graph`."""
        graphs = self._own_graphs
        largest = [
            nodes for own, nodes in graphs if not any(own < other and nodes & theirs for other, theirs in graphs)
        ]
        return any(first.isdisjoint(second) for first, second in itertools.combinations(largest, 2))

    def withhold_unreached(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Weights behind outputs that the loss leaves out would get zeros, and weight decay would move them."""
        made = {place: torch_private.base_of(outputs[place]) for place in self._sources}
        # An output that is a view of an input belongs to the node of whatever code computed that input.
        given = {id(torch_private.base_of(value)) for value in inputs if isinstance(value, Tensor) and value.grad_fn}
        node = next((t.grad_fn for t in made.values() if id(t) not in given and _is_compiled(t.grad_fn)), None)
        if node is None:
            return
        if self._are_alike:
            node.register_hook(_withhold_if_unused)
            return
        numbers: dict[int, set[int]] = {}
        for place, tensor in made.items():
            if tensor.grad_fn is node:
                numbers.setdefault(tensor.output_nr, set()).update(self._sources[place])
        edges = {tuple(get_gradient_edge(inputs[at])[:2]): at for at in self._all if inputs[at].requires_grad}
        places = [edges.get(edge) for edge in node.next_functions]
        node.register_hook(functools.partial(_withhold, numbers, places))

    def in_several_nodes(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The same care for code that is compiled in pieces, where no one node knows which outputs were used."""

        def guarded(*inputs: Any) -> Any:
            def note_use(sources: set[int], _: int) -> bool:
                reached.update(sources)
                return True

            reached, given = set[int](), list(inputs)
            places = [at for at in sorted(self._all) if inputs[at].requires_grad]
            gated = _Gate.apply(lambda at: places[at] in reached, *map(inputs.__getitem__, places))
            for place, tensor in zip(places, gated, strict=True):
                given[place] = tensor
            outputs = list(function(*given))
            for place, sources in self._sources.items():
                (outputs[place],) = _Gate.apply(functools.partial(note_use, sources), outputs[place])
            return tuple(outputs)

        return guarded


class _Gate(torch.autograd.Function):
    """Changes no value. A gradient that arrives passes if `lets_pass` says so."""

    @staticmethod
    def forward(ctx: Any, lets_pass: Callable[[int], bool], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.lets_pass = lets_pass
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *(grad if grad is not None and ctx.lets_pass(at) else None for at, grad in enumerate(grads))


def _with_gradients(output: Tensor, inputs: dict[int, Tensor]) -> set[int]:
    """A Function's backward may return None for an input, which its autograd node does not show."""
    grads = torch.autograd.grad(
        output, [*inputs.values()], torch.ones_like(output), retain_graph=True, allow_unused=True
    )
    return {at for at, grad in zip(inputs, grads, strict=True) if grad is not None}


def _is_compiled(node: Any) -> bool:
    function = torch_private.function_of(node)
    return function is not None and torch_private.is_compiled_function(function)


def _withhold_if_unused(grads: tuple, upstream: tuple) -> tuple | None:
    """Compiled code or a replay further on may have withheld all of this node's gradients."""
    return (None,) * len(grads) if all(seed is None for seed in upstream) else None


def _withhold(sources: dict[int, set[int]], places: list[int | None], grads: tuple, upstream: tuple) -> tuple | None:
    used = [number for number, seed in enumerate(upstream) if seed is not None]
    if not sources.keys() >= set(used):  # an input that was written to, say
        return None
    reached = {None}.union(*map(sources.__getitem__, used))
    return tuple(grad if place in reached else None for grad, place in zip(grads, places, strict=True))
