"""Finds where 16 bits first go wrong in a model, and the smallest black list that mends it.

Each training pass is first run in fp32 and under the recipe, and every op's result is compared. The search ends the
trial, so whatever these extra passes do to the model is lost with it.
"""

import collections
import dataclasses
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...common.op_names import canonical
from ...recipe import Recipe
from ...runtime.casting import op_tables
from ...runtime.casting.context import active, suspended
from ...runtime.core import torch_private
from ...runtime.core.refusals import FastPath
from ...runtime.core.state import runtime
from ...runtime.entry import models
from ...runtime.precision.mode import PrecisionMode, new_policy
from ...runtime.regions.call import Call
from ...runtime.regions.region import Executor, Rest
from .frames import scripts_frame, stack

PICKS = 2048
HARMLESS = 0.03  # the error of a model's result, relative to its size
JUMP = 4.0  # rounding errors grow slowly from op to op; a fault multiplies them
RUINOUS_JUMP, RUINOUS_ERROR = 10.0, 0.1
MOST_ENTRIES = 12


class Place(NamedTuple):
    path: str
    line: int
    op: str
    module: str  # its path in the model
    occurrence: int


class Fault(NamedTuple):
    place: Place
    error: float
    is_ruin: bool  # enough to reject a trial whose losses look sound
    earlier_modules: list[str]  # the latest first


class _Trace(TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.results: dict[Place, Tensor] = {}
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._counts: collections.Counter[tuple] = collections.Counter()

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = func(*args, **kwargs or {})
        first, op = result[0] if type(result) is tuple and result else result, getattr(func, "__name__", "")
        if "empty" not in op and (picks := _picks(first)) is not None:
            frame = scripts_frame()
            where = (frame.f_code.co_filename, frame.f_lineno, canonical(op), self._module())
            self._counts[where] += 1
            self.results[Place(*where, self._counts[where])] = picks
        return result

    def _module(self) -> str:
        owners = (id(frame.f_locals.get("self")) for frame in stack() if frame.f_code.co_name == "forward")
        return next((self._paths[owner] for owner in owners if owner in self._paths), "")


def _picks(value: Any) -> Tensor | None:
    if type(value) is not Tensor:
        return None
    with torch_private.unobserved():
        if not value.is_floating_point() or value.layout != torch.strided or value.is_nested or not value.numel():
            return None
        flat = value.detach().flatten()
        picks = flat[:: max(1, len(flat) // PICKS) | 1].float().clone()
        picks[0] += 0 * flat.float().abs().max()  # an overflow anywhere shows
        return picks


def _error(found: Tensor, expected: Tensor) -> float:
    if found.shape != expected.shape or not expected[0].isfinite() or expected.abs().max() > 1e8:
        return 0.0  # masks hold infinities, and huge numbers that stand for them
    if not found.isfinite().all():
        return math.inf
    size = float(expected.norm())
    return float((found - expected).norm()) / size if size else 0.0


def _is_ruined(found: Tensor, expected: Tensor) -> bool:
    """In most entries. A router that sends a few samples elsewhere has a large error too, and does no harm."""
    return not (found - expected).abs().median() <= RUINOUS_ERROR * expected.square().mean().sqrt()


class _Examination:
    def __init__(self, model: nn.Module, args: tuple, kwargs: dict, device: torch.device) -> None:
        self._model, self._arguments, self._device = model, (args, kwargs), device
        self._expected, self._expected_result = self._run(None)
        self._own_noise = self._result_error(self._run(None)[1])  # of a model that keeps state

    def _run(self, recipe: Recipe | None) -> tuple[dict[Place, Tensor], list[Tensor]]:
        leaves, layout = torch_private.tree_flatten(self._arguments)
        args, kwargs = torch_private.tree_unflatten([x.clone() if type(x) is Tensor else x for x in leaves], layout)
        policy, trace = recipe and new_policy(recipe, self._device, None), _Trace(self._model)
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []), suspended():
            if policy:
                policy.lists.survey_all_models()
                mode = PrecisionMode(policy)
                with mode.autocast_on(), active(mode), trace:
                    result = self._model(*args, **kwargs)
            else:
                with trace:
                    result = self._model(*args, **kwargs)
        found = (_picks(leaf) for leaf in torch_private.tree_flatten(result)[0])
        return trace.results, [picks for picks in found if picks is not None]

    def _result_error(self, found: list[Tensor]) -> float:
        return max(map(_error, found, self._expected_result), default=0.0)

    def faults(self, recipe: Recipe) -> list[Fault]:
        """In the order of the pass. None at all if they do not show in the model's result."""
        results, result = self._run(recipe)
        # A loss near its first value hides much, so the ops that lead to it count too.
        errors = {
            place: _error(picks, self._expected[place]) for place, picks in results.items() if place in self._expected
        }
        last = [error for place, error in errors.items() if len(results[place]) >= 8][-3:]
        if max([self._result_error(result), min(last, default=0.0)]) <= max(HARMLESS, JUMP * self._own_noise):
            return []
        found, level = [], HARMLESS / JUMP
        modules: list[str] = []
        for place, error in errors.items():
            if error > JUMP * level and (len(results[place]) >= 8 or error == math.inf):
                is_ruin = error > RUINOUS_JUMP * level and _is_ruined(results[place], self._expected[place])
                found.append(Fault(place, error, is_ruin, list(dict.fromkeys(reversed(modules)))))
            level = max(level, error)
            modules.append(place.module)
        return found

    def remedy(self, recipe: Recipe, fault: Fault) -> list[str] | None:
        """The first of ever wider black lists under which this fault is gone."""
        for entries in _remedies(fault):
            if set(entries).isdisjoint(recipe.white_list):
                results = self._run(_with_entries(recipe, entries))[0]
                mended = results.get(fault.place)
                if mended is not None and _error(mended, self._expected[fault.place]) < min(fault.error / JUMP, 0.1):
                    return entries
        return None


def _remedies(fault: Fault) -> Iterator[list[str]]:
    op, own = fault.place.op, _with_parents(fault.place.module)
    before = [path for path in fault.earlier_modules if path and path not in own]
    yield from ([_entry(path)] for path in own[:1])
    yield from ([_entry(path)] for path in before[:1])
    if op not in op_tables.LAYERS and not op.startswith("_") and not op.endswith("_"):
        yield [op]
    for count in (1, 2, 4):
        yield [_entry(path) for path in [*own[:1], *before[:count]]]
    yield from ([_entry(path)] for path in own[1:])
    yield from ([_entry(path) for path in [*own[-1:], *_with_parents(other)[-1:]]] for other in before[:1])
    yield from (["matmul"], ["einsum"], ["linear"])


def _with_parents(path: str) -> list[str]:
    parts = path.split(".") if path else []
    return [".".join(parts[:count]) for count in range(len(parts), 0, -1)]


def _entry(path: str) -> str:
    return f"module:{path}"


def _with_entries(recipe: Recipe, entries: list[str]) -> Recipe:
    return dataclasses.replace(recipe, black_list=(*recipe.black_list, *entries))


def _examine(model: nn.Module, args: tuple, kwargs: dict) -> list[dict[str, Any]]:
    recipe, weight = runtime.recipe, models.first_weight(model)
    if recipe is None or weight is None:
        return []
    examination, found = _Examination(model, args, kwargs, weight.device), []
    while len(recipe.black_list) < MOST_ENTRIES and (faults := examination.faults(recipe)):
        (place, error, is_ruin, _), entries = faults[0], examination.remedy(recipe, faults[0]) or []
        # The same fault in a second copy of a block is in all of them.
        patterns = {re.sub(r"\.\d+\.", ".*.", entry) for entry in recipe.black_list}
        entries = [general if (general := re.sub(r"\.\d+\.", ".*.", e)) in patterns else e for e in entries]
        what = "overflows" if error == math.inf else f"loses precision (its result is {error:.0%} off)"
        message = f"{place.op} in {place.module or type(model).__name__} {what} in {recipe.dtype}"
        found.append(
            {"entries": entries, "path": place.path, "line": place.line, "message": message, "is_ruin": is_ruin}
        )
        if not entries:
            break
        recipe = _with_entries(recipe, entries)
    return found


def watch(report: Callable[[list[dict[str, Any]]], None]) -> None:
    """`report` is called at the first training pass that has a fault."""

    class Diagnosis(Executor):
        path = FastPath.AUDIT

        def run(self, call: Call, rest: Rest) -> Any:
            if (
                call.policies
                and torch.is_grad_enabled()
                and (faults := _examine(call.modules[0], call.args, call.kwargs))
            ):
                report(faults)
            return rest(call)

    runtime.part(models.ExtraExecutors).append(Diagnosis)
    torch.compiler.set_stance("force_eager")  # the ops of a model that the script compiles could not be seen
