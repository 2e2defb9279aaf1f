"""Chooses, by timing the script's own steps, how a model runs whose pass cannot be one CUDA graph.

Casting op by op costs the host more than it saves a GPU that is mostly idle. Such a model may do better with a graph
for each of its parts, or just as the script has written it.
"""

import enum
import math
import time
from typing import Any

import torch
from torch import nn

from ..audit.precision import PrecisionAudit
from ..casting.context import suspended
from ..core import activity, torch_private
from ..core.owned import ByObject
from ..core.refusals import FastPath, refuse
from ..core.state import runtime
from ..core.thread_state import thread
from ..precision import model_pass
from ..regions.call import Call
from ..regions.region import Executor, Region, Rest
from .cuda_graph import CudaGraph, is_on_gpu

WINDOW = 12  # in calls; a whole number of steps, if a step makes 1, 2, 3, 4 or 6
SHORTEST_TURN_S, ROUNDS = 0.25, 2
HOPELESS, MARGIN = 1.5, 1.03
SMALLEST_PART = 4  # in modules; a replay costs the host about as much as three layers do
FP32_MEMORY = 2  # against the peak so far


class Form(enum.Enum):
    """In the order of preference, among those that are equally fast."""

    AS_WRITTEN = enum.auto()
    WHOLE = enum.auto()  # eagerly, under the recipe
    PARTS = enum.auto()  # each under the recipe, as a model of its own. The ops between them run as written


def synchronised_clock() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


class Race:
    """The forms take turns of one window or more. A form's best turn counts, since an evaluation may fall into one."""

    def __init__(self, forms: list[Form]) -> None:
        self.form = Form.WHOLE
        self.seconds: dict[Form, float] = {}  # for each call
        self._turns = [form for form in forms if form is Form.PARTS] + forms * ROUNDS  # the parts warm up first
        self._calls, self._started = 0, -math.inf
        self.is_over = False

    def count_call(self) -> None:
        if self._calls % WINDOW == 0 and (now := synchronised_clock()) >= self._started + SHORTEST_TURN_S:
            if self._calls:
                self._record((now - self._started) / self._calls)
            self._calls, self._started, self.is_over = 0, now, not self._turns
            self.form = self._winner() if self.is_over else self._turns.pop(0)
        self._calls += 1

    def _record(self, seconds: float) -> None:
        self.seconds[self.form] = min(seconds, self.seconds.get(self.form, seconds))
        if self.form is Form.AS_WRITTEN and seconds > HOPELESS * min(self.seconds.values()):
            self._turns = [form for form in self._turns if form is not Form.AS_WRITTEN]

    def _winner(self) -> Form:
        limit = MARGIN * min(self.seconds.values())
        return next(form for form in Form if self.seconds.get(form, math.inf) <= limit)


class Parts:
    """Those of one model."""

    def __init__(self) -> None:
        self._offered: ByObject[bool] = ByObject()

    def includes(self, module: nn.Module) -> bool:
        if (is_large := self._offered.get(module)) is None:
            inside = list(module.modules())
            is_large = len(inside) >= SMALLEST_PART or any(isinstance(part, nn.RNNBase) for part in inside)
            self._offered.set(module, is_large)
        return bool(self._offered.get(module))

    def owns(self, module: nn.Module) -> bool:
        return bool(self._offered.get(module)) and not runtime.models.by_id[id(module)].is_called_by_script

    def discard(self) -> None:
        """With their graphs."""
        for model in runtime.models.values():
            if (module := model.module()) is not None and self.owns(module):
                runtime.models.discard(module)


class Adaptive(Executor):
    path = FastPath.ADAPTING

    def __init__(self, region: Region) -> None:
        super().__init__(region)
        self._race: Race | None = None
        self._parts, self._revision, self._known_models = Parts(), 0, 0

    def run(self, call: Call, rest: Rest) -> Any:
        if not thread.in_own_call or thread.has_graph_owner or self._has_graphs():
            return rest(call)
        if torch_private.has_saved_tensor_hooks():  # a checkpoint has to recompute it as it first ran
            return rest(call)
        form = Form.PARTS if thread.parts else self._form_for(call)
        if form is Form.WHOLE:
            return rest(call)
        in_parts = thread.having(parts=thread.parts or self._parts, called_models=None)
        with in_parts if form is Form.PARTS else suspended():
            return model_pass.plain_call(call.modules[0], *call.args, **call.kwargs)

    def _has_graphs(self) -> bool:
        return any(type(executor) is CudaGraph and executor.is_enabled for executor in self.region.executors)

    def _form_for(self, call: Call) -> Form:
        if self._known_models != (known := sum(model.is_called_by_script for model in runtime.models.values())):
            self._known_models = known
            if self._has_relatives(call.modules[0]):
                return self._stop("another model shares its class or its modules, and has to give the same numbers")
        if self._race and self._revision != call.models[0].revision and self._is_audited():
            self._race = None  # an audit has moved some modules to fp32, which the parts know nothing of
            self._parts.discard()
        if not torch.is_grad_enabled() or self.region.training_calls < WINDOW:
            return self._race.form if self._race else Form.WHOLE
        if self._race is None:
            if len(forms := _possible_forms(call)) == 1:
                return self._stop("it has several ranks, too little free memory, or nothing else to try")
            self._race, self._revision = Race(forms), call.models[0].revision
        if not self._race.is_over:
            self._race.count_call()
            if self._race.is_over:
                self._settle(self._race)
        return self._race.form

    def _has_relatives(self, module: nn.Module) -> bool:
        """Such as an old policy, or an actor that a rollout calls by itself."""
        own, others = set(map(id, module.modules())), (model.module() for model in runtime.models.values())
        return any(
            type(other) is type(module)
            or not own.isdisjoint(id(part) for part in other.modules() if _has_weights(part))
            for other in others
            if other is not None and other is not module and not self._parts.owns(other)
        )

    def _stop(self, cause: str) -> Form:
        refuse(FastPath.ADAPTING, self.region.name, cause, where=self.region.where, quiet=True)
        self.is_enabled = False
        self._parts.discard()
        self._audit_precision(True)
        return Form.WHOLE

    def _is_audited(self) -> bool:
        return any(isinstance(executor, PrecisionAudit) and executor.is_enabled for executor in self.region.executors)

    def _audit_precision(self, on: bool) -> None:
        for executor in (executor for executor in self.region.executors if isinstance(executor, PrecisionAudit)):
            executor.is_enabled = on

    def _settle(self, race: Race) -> None:
        whole, chosen = (f"{1000 * race.seconds[form]:.1f} ms" for form in (Form.WHOLE, race.form))
        if race.form is Form.PARTS:
            activity.count(activity.Event.RUN_IN_PARTS)
            activity.note(f"{self.region.name} runs with CUDA graphs for its parts: {chosen} a call instead of {whole}")
            return
        self._parts.discard()
        if race.form is Form.AS_WRITTEN:
            cause = f"the GPU mostly waits for the host, and a call takes {chosen} as written, against {whole}"
            remedy = "--no-adapt keeps the 16 bits."
            refuse(FastPath.MIXED_PRECISION, self.region.name, cause, remedy, where=self.region.where)
            self._audit_precision(False)


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(recurse=False), None) is not None


def _possible_forms(call: Call) -> list[Form]:
    module, recipe, policy = call.modules[0], call.models[0].recipe, next(iter(call.policies), None)
    has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()  # each would choose for itself
    if has_ranks or not is_on_gpu(module) or not _has_room_for_fp32():
        return [Form.WHOLE]
    # Lists, an audit's remedies and the loss scale belong to the whole model, and so does a checkpoint's recomputation.
    has_exceptions = policy and (policy.lists.names_modules or not policy.fp32_modules.is_empty)
    is_one_piece = has_exceptions or call.models[0].has_run_in_fp16 or activity.total(activity.Event.CHECKPOINT)
    has_parts = recipe.graphs and not is_one_piece and any(map(Parts().includes, list(module.modules())[1:]))
    return [Form.WHOLE, *[Form.AS_WRITTEN] * bool(policy), *[Form.PARTS] * bool(has_parts)]


def _has_room_for_fp32() -> bool:
    """The user may have raised the batch size since the script last ran in fp32."""
    return torch.cuda.mem_get_info()[0] > FP32_MEMORY * torch.cuda.max_memory_allocated()
