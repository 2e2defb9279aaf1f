"""Decides, call by call, whether a whole update can be replayed."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..audit import fast_against_eager
from ..audit.probe import sample
from ..audit.schedule import EARLY_CALLS, Schedule, giving_memory_back
from ..core import activity, torch_private
from ..core.refusals import FastPath, refuse
from ..core.state import runtime
from ..core.thread_state import thread
from ..executors.cuda_graph import WARM_UP_CALLS, TrainingThreads, is_on_gpu
from ..executors.graph_budget import FORGIVING_REPLAYS, Restarts, has_spare_memory
from ..executors.graph_pool import GraphPool, Uncapturable
from ..executors.graph_validity import Observation
from ..python_state import other_threads
from ..python_state.trial_runs import NoTrial
from ..python_state.watcher import preparing_capture, rehearsing_capture
from ..regions.call import Call
from ..regions.region import Executor, ModelRegion, Region, Rest
from . import recording
from .captured_update import CapturedUpdate
from .merged_loops import MergedLoops, with_merged_loops
from .recording import Recording
from .update_validity import Rehearsal, UpdateValidity

MAX_KINDS = 8  # of call. Where there are more, the models' own graphs follow the shapes
CALLS_FOR_PRECISION = 3  # the loss judges a model's rounding over consecutive calls


class _Seen(NamedTuple):
    observation: Observation
    weights: list[list[Tensor]]


class UpdateGraph(Executor):
    path = FastPath.CUDA_GRAPHS

    def __init__(self, region: Region) -> None:
        super().__init__(region)
        self._calls = self._ordinary_until = self._unseen_replays = 0
        self._restarts = Restarts()
        self._schedule = Schedule(first=EARLY_CALLS[1])
        self._start_anew()

    def _start_anew(self) -> None:
        self._validity, self._pool = UpdateValidity(), GraphPool()
        self._seen: dict[Hashable, _Seen] = {}
        self._captured: dict[Hashable, CapturedUpdate] = {}

    def run(self, call: Call, rest: Rest) -> Any:
        if thread.has_graph_owner or not thread.in_own_call:
            return rest(call)
        self._calls += 1
        if cause := _why_not_now(call):
            return self.skip(cause, call, rest)

        def without_inner_graphs(call: Call) -> Any:
            with thread.having(has_graph_owner=True):
                return rest(call)

        try:
            with thread.having(sets_steps_aside=True):
                captured = self._choose(opened := call.opened(), without_inner_graphs)
        except Uncapturable as refusal:
            has_loops = with_merged_loops(call) is not None
            quiet = refusal.is_routine or (has_loops and not refusal.affected_calls)
            self.give_up(refusal.cause, refusal.remedy, refusal.where, refusal.affected_calls, quiet=quiet)
            result = rest(call)
            self.region.executors += [MergedLoops(self.region)] if has_loops else []
            return result
        if captured is None or self._calls < self._ordinary_until:
            with preparing_capture():
                return without_inner_graphs(call)
        self._restarts.replays += 1
        self._unseen_replays += 1
        result = captured.replay(opened)
        if captured.has_read_old_memory:  # as through a hook, which the optimizer's own code does not show
            cause = "an optimizer's step gave a weight other memory, and the rest of the update read the old"
            self.give_up(
                cause, "Its models get graphs of their own from now on.", affected_calls=(self._calls, self._calls)
            )
        return result

    def give_up(self, *args: Any, **kwargs: Any) -> None:
        super().give_up(*args, **kwargs)
        self._start_anew()

    def _choose(self, call: Call, rest: Rest) -> CapturedUpdate | None:
        if any(policy.low == torch.float16 for policy in call.policies):
            raise Uncapturable(
                "in fp16 each backward pass has a loss scale, so its models get graphs of their own", is_routine=True
            )
        if self._calls < WARM_UP_CALLS - 1:
            return None
        recording.prepare()
        self._check_state(call)
        key = self._validity.key_of(call)
        if (seen := self._seen.get(key)) is None:
            self._observe(call)
        elif key in self._captured and self._schedule.is_due(self._calls):
            with giving_memory_back(), rehearsing_capture():
                self._audit(call, self._captured[key], seen.observation)
            self._let_models_audit_themselves(call)
        elif key not in self._captured and has_spare_memory() and not other_threads.may_draw_random_numbers():
            self._captured[key] = CapturedUpdate(call, rest, *seen, self._validity, self._pool)
            activity.count(activity.Event.GRAPH_CAPTURE)
        return self._captured.get(key)

    def _check_state(self, call: Call) -> None:
        if (change := self._validity.first_change(call)) is None:
            return
        self._restarts.note_change(change)
        self._start_anew()

    def _observe(self, call: Call) -> None:
        if len(self._seen) >= MAX_KINDS and self._restarts.replays < FORGIVING_REPLAYS:
            what, where = self._validity.what_varies()
            raise Uncapturable(f"{what} keeps changing, in its value or its shape", where=where)
        try:
            with rehearsing_capture():
                observation, weights, is_compatible = self._validity.observe_update(call)
        except NoTrial as problem:
            self._restarts.note_failed_trial(problem)
            return
        if not is_compatible or len(self._seen) >= MAX_KINDS:  # as when it is given the epoch's number
            self._seen, self._captured, self._pool, self._restarts.replays = {}, {}, GraphPool(), 0
        self._seen[self._validity.key_of(call)] = _Seen(observation, weights)

    def _let_models_audit_themselves(self, call: Call) -> None:
        """Their precision audits fall due by their own counts of calls, which replays have left behind."""
        self._ordinary_until = self._calls + (CALLS_FOR_PRECISION if call.policies else 0)
        for region in filter(None, (model.part(ModelRegion).region for model in call.models)):
            region.training_calls += self._unseen_replays if region.training_calls else 0
            region.other_calls += self._unseen_replays if region.other_calls else 0
        self._unseen_replays = 0

    def _audit(self, call: Call, captured: CapturedUpdate, observation: Observation) -> None:
        trials, rehearsal = self._validity.fresh_trials(call), Rehearsal(call)

        def ordinary() -> dict[Hashable, Tensor]:
            result = rehearsal.call.for_trial().run()
            passes = rehearsal.recording.gradients
            grads = [{id(leaf): grad for leaf, grad in pairs if type(leaf) is nn.Parameter} for pairs in passes]
            return _evidence(result, rehearsal.recording, grads, captured.written)

        def replayed() -> dict[Hashable, Tensor]:
            return _evidence(captured.replay_without_actions(call), captured, captured.static_grads, captured.written)

        try:
            expected = trials.run(ordinary)
            mismatch = observation.differs_from(trials, call, captured.effects.slots)
            if not mismatch and rehearsal.recording.actions != captured.actions:
                mismatch = "the two take other steps"
            mismatch = mismatch or fast_against_eager.difference(
                trials.run(replayed, eager=False), expected, lambda: trials.run(ordinary)
            )
        except NoTrial as problem:
            if problem.is_out_of_memory or (problem.has_failed and observation.host_use.checks_arguments):
                if self._schedule.was_impossible(self._calls):
                    refuse(FastPath.AUDIT, self.region.name, f"its replay cannot be checked, since {problem.cause}")
                return
            mismatch = problem.cause
        if mismatch:
            cause, affected = f"a replay differs from an ordinary run: {mismatch}", self._schedule.affected(self._calls)
            raise Uncapturable(cause, "Its models get graphs of their own from now on.", affected_calls=affected)
        self._schedule.passed(self._calls)
        activity.count(activity.Event.AUDIT)


def _evidence(result: Any, run: Recording, grads: list[dict[int, Tensor]], written: list[Tensor]) -> dict:
    with torch_private.unobserved():
        samples: dict[Hashable, Any] = fast_against_eager.results_of((result, run.read_tensors, written))
        for number, by_weight in enumerate(grads):
            ordered = enumerate(grad for _, grad in sorted(by_weight.items()))
            samples |= {("gradient", f"weight {at} in pass {number}"): sample(grad) for at, grad in ordered}
    return {key: value for key, value in samples.items() if value is not None}


def _why_not_now(call: Call) -> str | None:
    if torch_private.in_backward() or torch_private.in_function_transform() or torch.is_inference_mode_enabled():
        return "it is called inside a backward pass, a function transform or inference mode"
    if torch_private.has_saved_tensor_hooks():
        return "its activations are offloaded"
    known = call.modules or filter(None, (model.module() for model in runtime.models.values()))
    if not any(map(is_on_gpu, known)):
        return "it runs no model on a GPU"
    if call.models and torch.distributed.is_available() and torch.distributed.is_initialized():
        return "the ranks exchange gradients in its backward passes"
    if runtime.part(TrainingThreads).has_others():
        return "several threads train at once"
    return "the script captures a graph itself" if torch.cuda.is_current_stream_capturing() else None
