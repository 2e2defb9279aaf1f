"""A function that runs the models and their loss, which is then compiled and captured as one."""

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...recipe import Recipe
from ..casting.output_casts import widen_attributes
from ..core import activity, settings, torch_private
from ..core.thread_state import thread
from ..executors import cuda_graph
from ..executors.compiled import Compiled, NotCompiled, RareShape
from ..fused_ops.output_layer import Logits
from ..params import usage_profile
from ..params.weight_casts import WeightCopies
from ..precision.policy import policy_for
from ..scaling import overflow
from .scope import first_weight

MOST_CHANGES = 5  # of the models or other objects that it is given, in a row
PATIENCE = 60  # calls without a capture, after which the models get graphs of their own

_steps: dict[types.CodeType, "_Step"] = {}
_changes: dict[types.CodeType, int] = {}


def whole_step(function: Callable[..., Any]) -> Callable[..., Any]:
    """Where that cannot be done, the function runs as it is, and each model in it is compiled and captured alone."""

    def call(*args: Any) -> Any:
        recipe, code = settings.recipe, function.__code__
        if recipe is None or torch.compiler.is_compiling() or thread.mode is not None or thread.step is not None:
            return function(*args)
        if not torch.is_grad_enabled() or overflow.searching or _changes.get(code, 0) > MOST_CHANGES:
            return function(*args)
        objects = {index: arg for index, arg in enumerate(args) if not _is_data(arg)}
        step = _steps.get(code)
        if step is None or not step.serves(recipe, objects):
            _changes[code] = _changes.get(code, 0) + 1 if step and step.calls < PATIENCE else 0
            if _changes[code] > MOST_CHANGES:
                activity.note(f"{function.__name__} does not run as one: it is given new objects at every step")
            step = _steps[code] = _Step(recipe, function.__name__, objects)
            return step.first_call(function, args)
        return step.call(function, args, objects)

    return call


def _is_data(value: Any) -> bool:
    return all(isinstance(leaf, (Tensor, *cuda_graph.CONSTANTS)) for leaf in torch_private.tree_flatten(value)[0])


def _enter(function: Callable[..., Any], args: tuple) -> Any:
    return function(*args)


class _Step:
    def __init__(self, recipe: Recipe, name: str, objects: dict[int, Any]) -> None:
        self.recipe, self.calls, self.may_compile = recipe, 0, recipe.compile == "whole"
        self.identities = {index: id(value) for index, value in objects.items()}
        # Holding an object keeps its id from being reused. A model must stay free to go, with its graphs.
        self.held = [weakref.ref(v) if isinstance(v, nn.Module) else v for v in objects.values()]
        self.models: list[weakref.ref[nn.Module]] = []
        self.logits: set[int] = set()
        self.graphed, self.compiled = cuda_graph.Graphed(name), Compiled(_enter, name) if self.may_compile else None

    def serves(self, recipe: Recipe, objects: dict[int, Any]) -> bool:
        alive = all(item() is not None for item in [*self.models, *self.held] if isinstance(item, weakref.ref))
        return alive and recipe is self.recipe and self.identities == {i: id(value) for i, value in objects.items()}

    def first_call(self, function: Callable[..., Any], args: tuple) -> Any:
        called: dict[nn.Module, None] = {}
        thread.step = called
        try:
            result = function(*args)
        finally:
            thread.step = None
        if not any(isinstance(model, torch.nn.DataParallel | nn.parallel.DistributedDataParallel) for model in called):
            self.models = [weakref.ref(model, functools.partial(_forget, function.__code__)) for model in called]
        return result

    def call(self, function: Callable[..., Any], args: tuple, objects: dict[int, Any]) -> Any:
        self.calls += 1
        models: list[Any] = [reference() for reference in self.models]
        weight = first_weight(models[0]) if models else None
        if weight is None:
            return function(*args)
        has_graphs = self.recipe.graphs and weight.is_cuda
        if has_graphs and self.calls == PATIENCE and self.graphed.enabled and not self.graphed.has_captured:
            self.graphed.give_up("its arguments keep changing")
        if not (has_graphs and self.graphed.enabled):
            return self._run(function, args, models, weight.device)

        def run(*data: Any) -> Any:
            remaining = iter(data)
            merged = tuple(objects[index] if index in objects else next(remaining) for index in range(len(args)))
            thread.step = {}
            try:
                return self._as_plain_tensors(self._run(function, merged, models, weight.device))
            finally:
                thread.step = None

        # A criterion may have weights too.
        modules = list(dict.fromkeys([*models, *(value for value in objects.values() if isinstance(value, nn.Module))]))
        others = [function, *(value for value in objects.values() if not isinstance(value, nn.Module))]
        data = tuple(arg for index, arg in enumerate(args) if index not in objects)
        result = self.graphed.call(modules, others, run, data, {})
        if type(result) is not tuple:
            return result
        return tuple(item.as_subclass(Logits) if at in self.logits else item for at, item in enumerate(result))

    def _as_plain_tensors(self, result: Any) -> Any:
        """Graphs carry no subclass, so the places of `Logits` are remembered."""
        if type(result) is not tuple:
            return result
        self.logits = {index for index, item in enumerate(result) if type(item) is Logits}
        return tuple(item.as_subclass(Tensor) if type(item) is Logits else item for item in result)

    def _run(self, function: Callable[..., Any], args: tuple, models: list[nn.Module], device: torch.device) -> Any:
        policy = policy_for(self.recipe, device)
        surveys = [usage_profile.surveys.get(model) for model in models]
        if self.compiled is None or self.compiled.failed or not all(s and s.is_complete for s in surveys):
            return function(*args)
        groups = {key: group for survey in surveys if survey for key, group in survey.groups().items()}
        parts = [part for model in models for part in model.modules()]
        step, thread.step = thread.step, None
        try:
            result = self.compiled.call(parts, WeightCopies(policy.low, groups) if policy else None, function, args)
        except NotCompiled as reason:
            thread.step, thread.has_rare_shape = step, isinstance(reason, RareShape)
            return function(*args)
        finally:
            thread.step, thread.has_rare_shape = step, False
        if policy:
            widen_attributes(parts, policy.low)
        return result


def _forget(code: types.CodeType, reference: Any) -> None:
    _steps.pop(code, None)
