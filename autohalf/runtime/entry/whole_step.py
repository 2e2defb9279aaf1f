"""A function that runs the models and their loss, or a whole update, as one region."""

import functools
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ...recipe import Recipe
from ..audit.precision import PrecisionAudit
from ..core.refusals import FastPath, refuse
from ..core.state import runtime
from ..core.thread_state import thread
from ..executors.compiled import Compiled
from ..executors.cuda_graph import CudaGraph
from ..executors.padded_lengths import LengthsSeen
from ..regions.call import Call
from ..regions.region import Region
from ..script_code.lifted_calls import check_names, unread_results
from . import models

SHORT_LIFE, MAX_SHORT_LIVES = 20, 5  # a step that gets a new model this often is left to the models' own regions


def whole_step(function: Callable[..., Any]) -> Callable[..., Any]:
    """Where that cannot be done, the function runs as it is, and each model in it is compiled and captured alone."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        check_names(function, caller := sys._getframe(1))
        if (recipe := runtime.recipe) is None or thread.mode is not None or thread.called_models is not None:
            return function(*args, **kwargs)
        unread = unread_results(function, caller)
        step = runtime.part(_Steps).of(function, recipe, (*args, *kwargs.values()), unread)
        return step.run(function, unread, args, kwargs) if step else function(*args, **kwargs)

    return call


class _Steps:
    """A function has a step for each first model that it is given. The step goes when one of its models does."""

    def __init__(self) -> None:
        self._steps: dict[tuple, _Step] = {}
        self._short_lives: dict[types.CodeType, int] = {}

    def of(self, function: Any, recipe: Recipe, arguments: tuple, unread: frozenset[int]) -> "_Step | None":
        code, first = function.__code__, next((value for value in arguments if _has_weights(value)), None)
        key = code, unread, None if first is None else weakref.ref(first)
        step = self._steps.get(key)
        if step is not None and step.recipe is recipe:
            self._short_lives[code] = 0 if step.region.training_calls > SHORT_LIFE else self._short_lives[code]
            return step
        self._short_lives[code] = self._short_lives.get(code, 0) + 1
        if self._short_lives[code] > MAX_SHORT_LIVES:
            refuse(FastPath.CUDA_GRAPHS, function.__name__, "it is given a new model every few steps")
            return None
        self._steps[key] = _Step(recipe, function.__name__, functools.partial(self._forget, key))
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
    def __init__(self, recipe: Recipe, name: str, forget: Callable[..., None]) -> None:
        self.recipe, self._forget = recipe, forget
        kinds: list[Any] = [PrecisionAudit, *[CudaGraph] * recipe.graphs, *[Compiled] * (recipe.compile == "whole")]
        self.region = Region(name, kinds)
        # The models of its latest eager call, each with the dtype of the script's autocast around it.
        self._called: list[tuple[weakref.ref[nn.Module], torch.dtype | None]] = []
        self._is_left_to_models = False

    def run(self, function: Any, unread: frozenset[int], args: tuple, kwargs: dict) -> Any:
        if self._is_left_to_models:
            return function(*args, **kwargs)
        states, policies = {}, []
        for reference, around in self._called:
            if (module := reference()) is not None and (weight := models.first_weight(module)) is not None:
                states[module] = models.state_of(module, self.recipe, weight.device)
                policy = models.prepare(states[module], module, weight, around)
                policies += [policy] if policy and policy not in policies else []
        if self.recipe.pad_lengths and any(state.part(LengthsSeen).vary for state in states.values()):
            self._leave_to_models("its batches vary in length, and only a model's own can be padded")
            return function(*args, **kwargs)
        traceable = _without_unread, function, tuple(sorted(unread))
        eager = functools.partial(self._run_eagerly, *traceable)
        context = (*(function.__closure__ or ()), *(function.__defaults__ or ()))
        return self.region(Call(eager, traceable, args, kwargs, list(states), list(states.values()), policies, context))

    def _run_eagerly(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        called: dict[tuple, None] = {}
        with thread.having(called_models=called):
            result = function(*args, **kwargs)
        if thread.in_own_call:
            self._note_models(called)
        return result

    def _leave_to_models(self, cause: str) -> None:
        self._is_left_to_models = True
        for path in (executor.path for executor in self.region.executors[1:]):
            refuse(path, self.region.name, cause, quiet=True)
        self.region.executors.clear()  # with their graphs

    def _note_models(self, called: dict[tuple, None]) -> None:
        if any(isinstance(module, models.WRAPPERS) for module, _ in called):
            self._leave_to_models("it calls a model through DataParallel or DistributedDataParallel")
        self._called = [(weakref.ref(module, self._forget), around) for module, around in called]


def _without_unread(function: Callable[..., Any], unread: tuple[int, ...], /, *args: Any, **kwargs: Any) -> Any:
    """Copying large logits out of a graph would cost a twentieth of a language model's step."""
    result = function(*args, **kwargs)
    if not unread or type(result) is not tuple:
        return result
    return tuple([None if place in unread else item for place, item in enumerate(result)])
