"""Decides, call by call, whether a region's forward and backward can be replayed from a CUDA graph.

A replay skips Python, so it is valid only if that Python would have done the same. Each kind of call is first watched
in a trial run, which shows what it reads, what it changes and what it does besides. What it reads is checked before
every replay, what it changes is changed again, and anything else refuses the graph.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from ..audit import fast_against_eager
from ..audit.schedule import Schedule, giving_memory_back
from ..core import activity, torch_private
from ..core.refusals import FastPath, refuse
from ..core.state import runtime
from ..core.thread_state import thread
from ..params.usage_profile import PROFILED_PASSES
from ..python_state import other_threads
from ..python_state.trial_runs import NoTrial
from ..python_state.watcher import preparing_capture, rehearsing_capture
from ..regions.call import Call
from ..regions.region import Executor, Region, Rest
from ..scaling import overflow
from .graph_budget import MAX_GRAPHS, GraphBudget, Restarts
from .graph_capture import CapturedPass
from .graph_pool import KEEP_IN_A_TENSOR, GraphPool, Uncapturable
from .graph_validity import Observation, Validity

WARM_UP_CALLS = 5  # they also outlast the calibration of the loss scale, and compiling
MAX_PENDING_CALLS = 4  # that await one backward pass, each with graphs of its own
MAX_SINGLE_CALLS = 16  # kinds of call that came only once, although their shapes had come before


class TrainingThreads(weakref.WeakSet[threading.Thread]):
    """During a capture, another thread's random draws on the GPU would fail."""

    def has_others(self) -> bool:
        return len(self) > 1 and any(
            other.is_alive() and other is not threading.current_thread() for other in list(self)
        )


class CudaGraph(Executor):
    path = FastPath.CUDA_GRAPHS
    trains = True  # it takes the calls with gradients

    def __init__(self, region: Region, place_in_line: int = 1) -> None:
        super().__init__(region)
        self._restarts = Restarts()
        self._place_in_line = place_in_line
        self._schedule = Schedule()
        self._start_anew()

    @functools.cached_property
    def _next_in_line(self) -> "CudaGraph":
        """For a call before the backward pass of the last, as of a siamese network. It needs activations of its own."""
        return CudaGraph(self.region, self._place_in_line + 1)

    def _start_anew(self) -> None:
        self._validity, self._pool, self._is_full = Validity(), GraphPool(), False
        self._budget = GraphBudget(is_further=self._place_in_line > 1)
        self._observed: dict[Hashable, Observation] = {}
        self._captured: dict[Hashable, CapturedPass] = {}

    @property
    def _calls(self) -> int:
        return self.region.training_calls if self.trains else self.region.other_calls

    def give_up(self, *args: Any, **kwargs: Any) -> None:
        super().give_up(*args, **kwargs)
        vars(self).pop("_next_in_line", None)
        self._start_anew()

    def run(self, call: Call, rest: Rest) -> Any:
        if thread.has_graph_owner or torch.is_grad_enabled() != self.trains:
            return rest(call)
        if self._pool.is_busy() and self._place_in_line < MAX_PENDING_CALLS and not thread.in_trial_run:
            return self._next_in_line.run(call, rest) if self._next_in_line.is_enabled else rest(call)
        if cause := self._why_not_now(call):
            return self.skip(cause, call, rest)
        if runtime.part(TrainingThreads).has_others():
            return self.skip("several threads train at once", call, rest, quiet=False)

        def without_inner_graphs(call: Call) -> Any:
            with thread.having(has_graph_owner=True):
                return rest(call)

        try:
            chosen = self._choose(opened := call.opened(), without_inner_graphs)
        except Uncapturable as refusal:
            self.give_up(refusal.cause, refusal.remedy, refusal.where, refusal.affected_calls)
            chosen = None
        if isinstance(chosen, CapturedPass):
            self._restarts.replays += 1
            self._budget.note_replay()
            return chosen.replay(opened, without_inner_graphs)
        if isinstance(chosen, Observation) and self.trains:
            with preparing_capture() if chosen.host_use.asks_about_capture else contextlib.nullcontext():
                return chosen.run_noting_use(opened, without_inner_graphs)
        return without_inner_graphs(call) if self.is_enabled else rest(call)

    def _why_not_now(self, call: Call) -> str | None:
        if torch_private.in_backward() or torch_private.in_function_transform():
            return "it is called inside a backward pass or a function transform"
        if torch_private.has_saved_tensor_hooks():
            return "it is checkpointed as a whole, or its activations are offloaded"
        if not call.models or not is_on_gpu(call.modules[0]):
            return "it runs no model on a GPU"
        if any(map(overflow.is_searched, call.models)):
            return "it is being searched for an overflow"
        if self._pool.is_busy():
            return "it is called again before the backward pass of its last replay"
        return "the script captures a graph itself" if torch.cuda.is_current_stream_capturing() else None

    def _choose(self, call: Call, rest: Rest) -> CapturedPass | Observation | None:
        """The graph to replay, or what is known of a call that is to be captured later."""
        if self._pool.surprise:
            raise Uncapturable(self._pool.surprise)
        if cause := next(filter(None, (model.obstacle_under_ranks for model in call.models)), None):
            raise Uncapturable(cause)
        if self._calls < PROFILED_PASSES or not self._still_holds(call):
            return None
        key = self._validity.key_of(call)
        if (captured := self._captured.get(key)) is not None:
            if self._schedule.is_due(self._calls):
                with giving_memory_back(), rehearsing_capture():
                    self._audit(call, captured, self._observed[key])
            return captured
        if self._is_full:
            refuse(self.path, self.region.name, "further shapes would take too much memory", quiet=True)
            return None
        if (observation := self._observed.get(key)) is None:
            if self._budget.admits(tuple(tensor.shape for tensor in call.tensors)):
                return self._observe(call)
            refuse(self.path, self.region.name, "its rarer shapes would not pay for their captures", quiet=True)
            return None
        observation.has_recurred = True
        if observation.is_differentiated_twice:  # as for a gradient penalty. The model's other calls keep their graphs
            refuse(self.path, self.region.name, "calls that are differentiated twice run eagerly", quiet=True)
            return None
        if self._calls < WARM_UP_CALLS or (self.trains and not observation.used_outputs) or not self._has_room():
            return observation
        if other_threads.may_draw_random_numbers():
            refuse(self.path, self.region.name, "a capture waits while another thread may draw random numbers")
            return observation
        self._captured[key] = CapturedPass(call, rest, observation, self._validity, self._pool)
        activity.count(activity.Event.GRAPH_CAPTURE)
        return self._captured[key]

    def _still_holds(self, call: Call) -> bool:
        """False if this call has to run eagerly. A lasting change starts the warm-up again."""
        if (change := self._validity.first_change(call)) is None:
            return True
        if self._validity.is_evaluation(call):  # one that forgot no_grad
            refuse(self.path, self.region.name, "calls in eval mode run eagerly", quiet=True)
            return False
        self._restarts.note_change(change)
        self._start_anew()
        return True

    def _observe(self, call: Call) -> Observation | None:
        try:
            with rehearsing_capture():
                observation, is_compatible = self._validity.observe(call)
        except NoTrial as problem:
            self._restarts.note_failed_trial(problem)
            return None
        if not is_compatible:
            self._observed, self._captured, self._pool = {}, {}, GraphPool()
        self._observed[self._validity.key_of(call)] = observation
        singles = [seen for seen in self._observed.values() if not seen.has_recurred]
        if len(singles) - len({seen.shapes for seen in singles}) >= MAX_SINGLE_CALLS:
            what, where = self._validity.what_varies()
            raise Uncapturable(f"{what} keeps changing, and a replay would not follow", KEEP_IN_A_TENSOR, where)
        self._is_full = len(self._observed) > 2 * MAX_GRAPHS
        return observation

    def _has_room(self) -> bool:
        self._is_full = (bool(self._captured) or self._place_in_line > 1) and not self._budget.has_room_for_more(
            len(self._captured)
        )
        return not self._is_full

    def _audit(self, call: Call, captured: CapturedPass, observation: Observation) -> None:
        calls = self._calls
        try:
            trials = self._validity.fresh_trials(call)
            expected = fast_against_eager.eager_results(trials, call)
            mismatch = observation.differs_from(trials, call, captured.effects.slots)
            if observation.host_use.tests_for_causal_mask:  # the graph has to do without what the script has
                with thread.having(skips_causal_test=False):
                    expected = fast_against_eager.eager_results(self._validity.fresh_trials(call), call)
            mismatch = mismatch or fast_against_eager.difference(
                trials.run(lambda: fast_against_eager.results_of(captured.forward_only(call)), eager=False),
                expected,
                lambda: fast_against_eager.eager_results(trials, call),
            )
        except NoTrial as problem:
            may_be_invalid_batch = problem.has_failed and observation.host_use.checks_arguments
            if not problem.is_out_of_memory and not may_be_invalid_batch:  # it could be run when it was captured
                mismatch = problem.cause
            elif self._schedule.was_impossible(calls):
                refuse(FastPath.AUDIT, self.region.name, f"its replay cannot be checked, since {problem.cause}")
                return
            else:
                return
        if mismatch:
            cause = f"a replay differs from an ordinary run: {mismatch}"
            raise Uncapturable(cause, "It runs eagerly from now on.", affected_calls=self._schedule.affected(calls))
        self._schedule.passed(calls)
        activity.count(activity.Event.AUDIT)


def is_on_gpu(module: nn.Module) -> bool:
    weight = next(module.parameters(), None)
    return weight is not None and weight.is_cuda
