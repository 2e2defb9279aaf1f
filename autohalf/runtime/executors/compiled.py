"""When a region runs through torch.compile, and the executor that compiles one whole. Nothing is left on modules."""

import collections
import functools
from typing import Any

import torch
from torch import nn

from ..audit import fast_against_eager
from ..audit.schedule import Schedule, giving_memory_back, may_audit
from ..casting import output_casts
from ..core import activity, torch_private
from ..core.refusals import FastPath, refuse
from ..core.thread_state import thread
from ..params.usage_profile import UsageProfile
from ..params.weight_casts import WeightCasts
from ..precision.recomputation import Checkpoints
from ..python_state.trial_runs import NoTrial, TrialRuns
from ..regions.aliases import Aliases
from ..regions.call import Call
from ..regions.region import Executor, Region, Rest
from ..scaling import overflow
from .compiled_code import CompiledCode, NotCompiled
from .eager_use import EagerUse
from .padded_lengths import LengthsSeen

RARE_CALLS = 100  # a second shape that comes up more often is compiled for too
AUDITED_SHAPES = 4  # before their first use. Code for varying sizes can be wrong for some of them
_RETAINED = "in fp16, autograd.grad may have to repeat its pass, and compiled code allows only one"


class _Shapes:
    """Compiling waits until the shapes show whether they repeat or vary. A short last batch is not compiled for."""

    def __init__(self) -> None:
        self._calls: collections.Counter[tuple] = collections.Counter()
        self.compiled: set[tuple] = set()
        self.are_known_to_vary = False  # so a second shape is no short last batch

    def are_worth_compiling(self, shapes: tuple) -> bool:
        if shapes not in self.compiled and thread.stand_ins is None:
            self._calls[shapes] += 1
            if self.vary or self._calls[shapes] > (RARE_CALLS if self.compiled else 1):
                self.compiled.add(shapes)
        return shapes in self.compiled

    @property
    def vary(self) -> bool:
        return len(self._calls) > (1 if self.are_known_to_vary else 2)


class Compiling(Executor):
    """When a call runs compiled, and the audit of that. Subclasses say what is compiled."""

    path = FastPath.COMPILE

    def __init__(self, region: Region) -> None:
        super().__init__(region)
        self.shapes, self._schedule, self._use = _Shapes(), Schedule(), EagerUse()
        self._aliases = Aliases()
        self._seen_frozen: set[tuple[bool, ...]] = set()  # which weights and inputs have needed gradients together

    def _run_compiled(self, call: Call, rest: Rest) -> Any:
        raise NotImplementedError

    def _run_waiting(self, call: Call, rest: Rest) -> Any:
        raise NotImplementedError

    def run(self, call: Call, rest: Rest) -> Any:
        if thread.eager_only:
            return rest(call)
        if cause := _why_not_now(call):
            return self._watched(call, self.skip(cause, call, rest))
        if not self.shapes.compiled and any(map(torch_private.is_compiled, parts_of(call))):
            return self.skip("the script compiles it itself", call, rest)
        checkpoints = [model.part(Checkpoints) for model in call.models]
        retained = [_RETAINED for model in call.models if model.retains_graphs]
        for obstacle in (*(each.obstacle for each in checkpoints), self._use.obstacle, *retained):
            if obstacle:
                self.give_up(obstacle)
                return rest(call)
        if any(each.are_reentrant for each in checkpoints) and self._freezes_anew(call):
            with thread.having(eager_only=True):  # which shows whether every segment still gets gradients
                return rest(call)
        if cause := next(filter(None, (model.obstacle_under_ranks for model in call.models)), None):
            self.give_up(cause)
            return rest(call)
        if self._aliases.differ_in(call):
            cause = "it is given another object than it was compiled for, and also knows one of the two by itself"
            return self.skip(cause, call, rest, quiet=False)
        self.shapes.are_known_to_vary = any(model.part(LengthsSeen).vary for model in call.models)
        known, calls = len(self.shapes.compiled), self.region.training_calls
        if not self.shapes.are_worth_compiling(tuple(tensor.shape for tensor in call.tensors)):
            waiting = functools.partial(self._run_waiting, rest=rest)
            return self._watched(call, self.skip("a shape that is new or rare runs eagerly", call, waiting))
        is_new = known < len(self.shapes.compiled) <= AUDITED_SHAPES
        if (is_new and may_audit()) or self._schedule.is_due(calls):
            with giving_memory_back():
                self._audit(call, rest, calls)
        return self._run_compiled(call, rest) if self.is_enabled else rest(call)

    def _freezes_anew(self, call: Call) -> bool:
        weights = (weight for module in call.modules for weight in module.parameters())
        need_gradients = tuple(tensor.requires_grad for tensor in (*weights, *call.tensors))
        is_new = bool(self._seen_frozen) and need_gradients not in self._seen_frozen
        if not thread.in_trial_run:
            self._seen_frozen.add(need_gradients)
        return is_new

    def _watched(self, call: Call, result: Any) -> Any:
        if torch.is_grad_enabled() and not self.shapes.compiled and thread.in_own_call:
            self._use.watch(call, result)
        return result

    def _audit(self, call: Call, rest: Rest, calls: int) -> None:
        trials, used = TrialRuns(call.roots, judges_ops=False), set[int]()

        def eager() -> Any:
            return trials.run(lambda: fast_against_eager.with_gradients(Call.run, call, used))

        try:
            expected = fast_against_eager.eager_results(trials, call)
            if cause := self._aliases.learn(call, trials):
                return self.give_up(cause)
            if not trials.watcher.reads_earlier_graph():  # a backward pass would free what the script still needs
                trials = TrialRuns(call.roots, judges_ops=False)  # to watch the backward pass too, with its hooks
                used |= self._use.reached
                expected = eager()
        except NoTrial as problem:
            return self._cannot_audit(problem, calls)
        try:
            compiled = functools.partial(self._run_compiled, rest=rest)
            found = trials.run(lambda: fast_against_eager.with_gradients(compiled, call, used), eager=False)
        except NoTrial as problem:
            if problem.is_out_of_memory:
                return self._cannot_audit(problem, calls)
            return self.give_up(f"compiled code fails where eager code does not: {problem.cause}")
        try:
            mismatch = fast_against_eager.difference(found, expected, eager)
        except NoTrial as problem:
            return self._cannot_audit(problem, calls)
        if mismatch:
            cause = f"compiled code differs from an ordinary run: {mismatch}"
            self.give_up(cause, "It runs eagerly from now on.", affected_calls=self._schedule.affected(calls))
        self._schedule.passed(calls)
        return activity.count(activity.Event.AUDIT)

    def _cannot_audit(self, problem: NoTrial, calls: int) -> None:
        if self._schedule.was_impossible(calls):
            cause = f"its compiled code cannot be checked, since {problem.cause}"
            refuse(FastPath.AUDIT, self.region.name, cause, where=problem.where or self.region.where)


def _why_not_now(call: Call) -> str | None:
    if not torch.is_grad_enabled() or torch_private.in_function_transform():
        return "calls without gradients, and function transforms, run eagerly"
    if not call.models or not all(model.part(UsageProfile).is_complete for model in call.models):
        return "the first passes run eagerly"
    return "it is being searched for an overflow" if any(map(overflow.is_searched, call.models)) else None


class Compiled(Compiling):
    """The region as one graph. If that is refused, the regions inside it are offered."""

    def __init__(self, region: Region) -> None:
        super().__init__(region)
        self._code, self.is_untraceable = CompiledCode(region.name), False

    def _run_waiting(self, call: Call, rest: Rest) -> Any:
        self._code.note_shapes(call)
        with thread.having(eager_only=True):
            return rest(call)

    def _run_compiled(self, call: Call, rest: Rest) -> Any:
        groups = {key: group for model in call.models for key, group in _groups_of(model).items()}
        casts = WeightCasts(call.policies[0].low, groups) if call.policies else None
        try:
            return run_compiled(self._code, call, casts, self.shapes.vary)
        except NotCompiled as refusal:
            cause, is_lasting = str(refusal), refusal.is_lasting
        finally:
            if casts:
                casts.forget()  # the compiler's garbage would keep them, and their autograd nodes
        self.is_untraceable = is_lasting
        self.give_up(cause) if is_lasting else refuse(self.path, self.region.name, cause, where=self.region.where)
        return rest(call)


def _groups_of(model: Any) -> dict:
    return model.part(UsageProfile).groups() if model.may_group_weights else {}


def parts_of(call: Call) -> list[nn.Module]:
    return [part for module in call.modules for part in module.modules()]


def run_compiled(code: CompiledCode, call: Call, casts: WeightCasts | None, shapes_vary: bool) -> Any:
    parts = parts_of(call)
    if any(map(torch_private.has_hooks, parts)):
        raise NotCompiled("it has hooks", is_lasting=False)
    if not code.has_traced_forwards_of(parts):
        raise NotCompiled("the `forward` of one of its layers' classes has been replaced", is_lasting=False)
    result = code.run(call, casts, shapes_vary)
    for policy in call.policies[:1]:
        output_casts.upcast_attributes(parts, policy)
    return result
