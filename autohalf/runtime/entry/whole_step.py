"""A function that runs the models and their loss, or a whole update, as one region."""

import functools
import sys
import types
import weakref
from collections.abc import Callable, Collection
from typing import Any, TypeVar, cast

import torch
from torch import nn

from ...recipe import Recipe
from ..audit.precision import PrecisionAudit
from ..core.refusals import FastPath, refuse
from ..core.state import runtime
from ..core.tensors import without
from ..core.thread_state import thread
from ..executors.compiled import Compiled
from ..executors.cuda_graph import CudaGraph
from ..executors.padded_lengths import LengthsSeen
from ..regions.call import Call
from ..regions.region import Region
from ..script_code.lifted_calls import check_names, unread_results
from ..unpadding.executors import TokenCounts, Unpadded
from ..updates import recording
from ..updates.scheduled_numbers import ScheduledNumbers
from ..updates.update_graph import UpdateGraph
from . import models

AnyFunction = TypeVar("AnyFunction", bound=Callable[..., Any])
SHORT_LIFE, MAX_SHORT_LIVES = 20, 5  # a step that gets a new model this often is left to the models' own regions


def whole_step(function: Callable[..., Any]) -> Callable[..., Any]:
    """Where that cannot be done, the function runs as it is, and each model in it is compiled and captured alone."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        check_names(function, caller := sys._getframe(1))
        if (recipe := runtime.recipe) is None or thread.mode is not None or thread.called_models is not None:
            return function(*args, **kwargs)
        return _run(function, recipe, unread_results(function, caller), args, kwargs)

    return call


def graphed(function: AnyFunction) -> AnyFunction:
    """Offers CUDA graphs to a function that differentiates a model, or that updates weights in a loop."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or (recipe := runtime.recipe) is None or not recipe.graphs:
            return function(*args, **kwargs)
        if thread.mode is not None or thread.has_graph_owner or not thread.in_own_call:
            return function(*args, **kwargs)
        return _run(function, recipe, None, args, kwargs)

    return cast(AnyFunction, call)


def _run(function: Any, recipe: Recipe, unread: frozenset[int] | None, args: tuple, kwargs: dict) -> Any:
    """`unread` is None for a function of the script's own, whose lines were not lifted."""
    step = runtime.part(_Steps).of(function, recipe, (*args, *kwargs.values()), unread)
    return step.run(function, unread or frozenset(), args, kwargs) if step else function(*args, **kwargs)


class _Steps:
    """A function has a step for each first model that it is given. The step goes when one of its models does."""

    def __init__(self) -> None:
        self._steps: dict[tuple, _Step] = {}
        self._short_lives: dict[types.CodeType, int] = {}

    def of(self, function: Any, recipe: Recipe, arguments: tuple, unread: frozenset[int] | None) -> "_Step | None":
        code, first = function.__code__, next((value for value in arguments if _has_weights(value)), None)
        key = code, unread, None if first is None else weakref.ref(first)
        step = self._steps.get(key)
        if step is not None and step.recipe is recipe:
            self._short_lives[code] = 0 if step.calls > SHORT_LIFE else self._short_lives[code]
            return step
        self._short_lives[code] = self._short_lives.get(code, 0) + 1
        if self._short_lives[code] > MAX_SHORT_LIVES:
            refuse(FastPath.CUDA_GRAPHS, function.__name__, "it is given a new model every few steps")
            return None
        self._steps[key] = _Step(
            recipe, function.__name__, functools.partial(self._forget, key), is_lifted=unread is not None
        )
        return self._steps[key]

    def _forget(self, key: tuple, _: object = None) -> None:
        self._steps.pop(key, None)


def _has_weights(value: Any) -> bool:
    return (
        isinstance(value, nn.Module)
        and type(value).__hash__ is object.__hash__
        and models.first_weight(value) is not None
    )


class _Step:
    def __init__(self, recipe: Recipe, name: str, forget: Callable[..., None], *, is_lifted: bool) -> None:
        self.recipe, self._forget, self._is_lifted, self.calls = recipe, forget, is_lifted, 0
        kinds: list[Any] = [PrecisionAudit, *[ScheduledNumbers] * recipe.graphs]
        rewrites = is_lifted and recipe.rewrites_graph
        kinds += [TokenCounts] * rewrites + [CudaGraph] * recipe.graphs + [Unpadded] * rewrites
        self.region = Region(name, kinds + [Compiled] * (is_lifted and recipe.compile == "whole"))
        # The models of its latest eager call, each with the dtype of the script's autocast around it.
        self._called: list[tuple[weakref.ref[nn.Module], torch.dtype | None]] = []
        self._is_left_to_models = self._is_update = False

    def run(self, function: Any, unread: frozenset[int], args: tuple, kwargs: dict) -> Any:
        self.calls += 1
        if self._is_left_to_models:
            return function(*args, **kwargs)
        states, policies = {}, []
        for reference, around in self._called:
            if (module := reference()) is not None and (weight := models.first_weight(module)) is not None:
                states[module] = models.state_of(module, self.recipe, weight.device)
                policy = models.prepare(states[module], module, weight, around)
                policies += [policy] if policy and policy not in policies else []
        may_pad = self.recipe.pad_lengths and not self._may_skip_padding()
        if may_pad and any(state.part(LengthsSeen).vary for state in states.values()):
            self._leave_to_models("its batches vary in length, and only a model's own can be padded")
            return function(*args, **kwargs)
        traceable = _without_unread, function, tuple(sorted(unread))
        eager = functools.partial(self._run_eagerly, function, unread)
        context = (*(function.__closure__ or ()), *(function.__defaults__ or ()))
        call = Call(eager, traceable, args, kwargs, list(states), list(states.values()), policies, context)
        result = self.region(call) if self.calls > 1 else self._run_first(call)
        if thread.called_models is not None:  # a step around this one, which a replay has told nothing
            thread.called_models |= self._still_called()
        return result

    def _may_skip_padding(self) -> bool:
        """That needs the loss, which a model's own region lacks."""
        return any(isinstance(each, Unpadded) and each.is_enabled for each in self.region.executors)

    def _still_called(self) -> dict[tuple, None]:
        """Those of its models that are alive, in the form of `thread.called_models`."""
        return {(module(), around): None for module, around in self._called if module() is not None}

    def _run_first(self, call: Call) -> Any:
        """It shows whether the function is a forward pass or an update."""
        passes = thread.backward_passes
        with recording.counting_backward_passes():
            result = self.region(call)
        self._is_update = thread.backward_passes > passes or not (self._called or self._is_lifted)
        if self._is_update and not self._is_left_to_models:
            self.region = Region(
                self.region.name, [ScheduledNumbers, UpdateGraph] * self.recipe.graphs, self.region.where
            )
        return result

    def _run_eagerly(self, function: Any, unread: frozenset[int], /, *args: Any, **kwargs: Any) -> Any:
        called: dict[tuple, None] = {}
        with thread.having(called_models=called, unread_results=(function.__code__, unread) if unread else None):
            result = _without_unread(function, unread, *args, **kwargs)
        if thread.in_own_call:
            self._note_models(called)
        return result

    def _leave_to_models(self, cause: str) -> None:
        self._is_left_to_models = True
        for path in (executor.path for executor in self.region.executors if executor.path is not FastPath.AUDIT):
            refuse(path, self.region.name, cause, quiet=True)
        self.region.executors.clear()  # with their graphs

    def _note_models(self, called: dict[tuple, None]) -> None:
        if any(isinstance(module, models.WRAPPERS) for module, _ in called):
            self._leave_to_models("it calls a model through DataParallel or DistributedDataParallel")
        if self._is_update:  # some of its models may take part only every few calls
            called = self._still_called() | called
        self._called = [(weakref.ref(module, self._forget), around) for module, around in called]


def _without_unread(function: Callable[..., Any], unread: Collection[int], /, *args: Any, **kwargs: Any) -> Any:
    """Copying large logits out of a graph would cost a twentieth of a language model's step."""
    return without(function(*args, **kwargs), unread)
