"""torch.compile over a model's repeated blocks, a whole model or a whole step. Nothing is left on the modules."""

import collections
import itertools
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..casting import op_tables as ops
from ..core import activity, torch_private
from ..core.thread_state import thread
from ..params import usage_profile
from ..params.bf16_weights import StoredParameter
from ..params.weight_casts import WeightCopies
from ..precision.matmul_ops import cudnn_attention
from .merged_layers import merge_layers

MOST_KINDS_OF_BLOCK = 16
RARE_PASSES = 100  # a second shape that comes up more often is compiled for too
_NARROWING = (
    ops.LAYERS | ops.PRODUCTS | ops.ATTENTION | ops.LOOKUPS | ops.ROW_NORMS | {"pad", "contiguous", "float", "size"}
)


class NotCompiled(Exception):
    """The caller goes on eagerly."""


class RareShape(NotCompiled):
    """Nor is any part of the function worth compiling for these arguments."""


class _Shapes:
    """Compiling waits until the shapes show whether they repeat or vary. A short last batch is not compiled for."""

    def __init__(self) -> None:
        self._passes: collections.Counter[tuple] = collections.Counter()
        self._compiled: set[tuple] = set()
        self._latest_pass: Callable[[], Any] = lambda: None

    def are_worth_compiling(self, args: tuple, copies: WeightCopies | None) -> bool:
        """`copies` tells one pass from the next, since many blocks of a pass call the same code."""
        tensors = [leaf for leaf in torch_private.tree_flatten(args)[0] if isinstance(leaf, Tensor)]
        shapes = tuple(tensor.shape for tensor in tensors)
        if not _is_capturing() and shapes not in self._compiled:
            if copies is None or self._latest_pass() is not copies:
                self._passes[shapes] += 1
                self._latest_pass = weakref.ref(copies) if copies else lambda: None
            if self.vary or self._passes[shapes] > (RARE_PASSES if self._compiled else 1):
                self._compiled.add(shapes)
        if shapes in self._compiled and self.vary:
            self._mark_what_varies(tensors, shapes)
        return shapes in self._compiled

    @property
    def vary(self) -> bool:
        return len(self._passes) > 2

    def _mark_what_varies(self, tensors: list[Tensor], shapes: tuple) -> None:
        ranks = list(map(len, shapes))
        earlier = [other for other in itertools.islice(self._passes, 3) if list(map(len, other)) == ranks]
        for place, tensor in enumerate(tensors):
            for dimension in range(tensor.dim()):
                if len({other[place][dimension] for other in earlier}) > 1:
                    torch_private.mark_as_varying(tensor, dimension)


class Compiled:
    """One compiled copy of a function, with its own share of torch.compile's limit on recompiling."""

    count = 0

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        Compiled.count += 1
        self.name, self.failed = name, False
        self._narrowed: set[int] = set()
        self._shapes = _Shapes()
        # torch.compile keeps what it learns about shapes under the name of the code.
        code = function.__code__.replace(co_name=f"{function.__name__}_{Compiled.count}")
        copy = types.FunctionType(code, function.__globals__)
        self._function = torch.compile(copy, backend=self._backend, fullgraph=True)

    def call(self, parts: list[nn.Module], copies: WeightCopies | None, *args: Any) -> Any:
        """Weights that are only used in 16 bits enter as 16-bit tensors, the same at O2 and O3."""
        if self.failed:
            raise NotCompiled
        if not self._shapes.are_worth_compiling(args, copies):
            raise RareShape
        if any(map(torch_private.has_hooks, parts)):
            activity.note(f"{self.name} is not compiled while it has hooks")
            raise NotCompiled
        weights = [w for part in parts for w in torch_private.parameter_table(part).values() if w is not None]
        known = usage_profile.only_in_16_bits
        narrowed = {id(w): copies.of(w) for w in weights if copies and (known.get(id(w)) or type(w) is StoredParameter)}
        self._narrowed = set(map(id, narrowed.values()))
        before = thread.blocks, thread.mode, thread.substituted
        thread.mode, thread.substituted = None, True
        try:
            with usage_profile.substituted(parts, narrowed), cudnn_attention(allowed=not self._shapes.vary):
                return self._function(*args)
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError) or not torch_private.is_compiler_error(error):
                raise
            self.failed = True
            reason = str(getattr(error, "inner_exception", error)).strip().splitlines()[:1]
            activity.note(f"{self.name} is not compiled: {''.join(reason)[:200]}")
            raise NotCompiled from error
        finally:
            thread.blocks, thread.mode, thread.substituted = before

    def _backend(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        if _is_capturing():
            raise RuntimeError("it would have to be compiled again while a CUDA graph is captured")
        given = zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True)
        weights = {node: value for node, value in given if isinstance(value, Tensor) and id(value) in self._narrowed}
        uses = {getattr(user.target, "__name__", user.target) for node in weights for user in node.users}
        if unforeseen := uses - _NARROWING:
            raise RuntimeError(f"it now uses a weight in fp32, in {', '.join(sorted(map(str, unforeseen)))}")
        merge_layers(graph, weights)
        activity.events["graphs compiled"] += 1
        return torch_private.inductor(graph, inputs)


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


_units: weakref.WeakKeyDictionary[nn.Module, dict[int, Compiled]] = weakref.WeakKeyDictionary()


def units_of(model: nn.Module, how: str, entry: Callable[..., Any]) -> dict[int, Compiled]:
    """By id, the modules of `model` to compile, each with its compiled `entry`."""
    if model not in _units:
        blocks = [] if how == "whole" else _repeated_blocks(model)
        if how == "blocks" and not blocks:
            activity.note(f"{type(model).__name__} has no repeated blocks, and is compiled as a whole")
        kinds: dict[tuple, list[nn.Module]] = {}
        for block in blocks or [model]:
            kinds.setdefault((type(block), *(weight.shape for weight in block.parameters())), []).append(block)
        _units[model] = {}
        for alike in sorted(kinds.values(), key=len, reverse=True)[:MOST_KINDS_OF_BLOCK]:
            _units[model] |= dict.fromkeys(map(id, alike), Compiled(entry, type(alike[0]).__name__))
    return _units[model]


def _repeated_blocks(module: nn.Module) -> list[nn.Module]:
    """The outermost modules with layers of their own that stand in a list beside others of their class."""
    children = list(module.children())
    counts = collections.Counter(map(type, children)) if isinstance(module, nn.ModuleList | nn.Sequential) else {}
    found = []
    for child in children:
        is_block = next(child.children(), None) is not None and not isinstance(child, nn.ModuleList | nn.ModuleDict)
        found += [child] if is_block and counts.get(type(child), 0) > 1 else _repeated_blocks(child)
    return found
