"""Compares a region's 16-bit results with fp32 on live values, and moves the modules at fault to fp32."""

import functools
import math
import operator
import re
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..core import activity, torch_private
from ..core.origins import Location
from ..core.refusals import FastPath, refuse
from ..core.state import runtime
from ..core.thread_state import thread
from ..python_state.trial_runs import NoTrial, TrialRuns, without_saved_tensors
from ..regions.call import Call
from ..regions.region import Executor, Region, Rest
from ..scaling import overflow
from . import distance, float8_use
from .loss_effect import LossEffect
from .probe import Probe
from .schedule import Schedule, giving_memory_back, may_audit

# As multiples of what rounding the weights does to the fp32 results. Sound models stay under 5.
FAULT, MENDED = 8.0, 4.0
GROWTH = 2.0  # an error that has grown less since it was last judged is not judged again
MAX_GROUPS = 48
# Where the loss feels the results' error, a remedy has to divide it by this, and bring it under this share of them.
FINER, HARMLESS = 4.0, 0.01


class PrecisionAudit(Executor):
    """It stands first among a region's executors, and hands every call on."""

    path = FastPath.AUDIT

    def __init__(self, region: Region) -> None:
        super().__init__(region)
        self._schedules = {True: Schedule(), False: Schedule(first=0)}  # for training, and for evaluation
        self._judged: dict[bool, dict[Hashable, float]] = {}
        self._is_possible, self._has_seen_search = True, False
        self._loss_effect, self._last_sound = LossEffect(), 0

    def run(self, call: Call, rest: Rest) -> Any:
        result = self._run_audited(call, rest)
        if runtime.recipe is not None and runtime.recipe.float8:
            float8_use.look_at(call, result, self.region.training_calls)
        return result

    def _run_audited(self, call: Call, rest: Rest) -> Any:
        if thread.has_auditor or not call.policies:
            return rest(call)
        trains = torch.is_grad_enabled()
        calls = self.region.training_calls if trains else self.region.other_calls
        is_due = self._schedules[trains].is_due(calls)
        is_due = is_due or (trains and self._loss_effect.is_suspected and self._is_possible and may_audit())
        outputs = None
        if (is_due or self._starts_overflowing(call)) and not torch_private.in_function_transform():
            with giving_memory_back():
                outputs = self._audit(call, self._schedules[trains], calls)
        with thread.having(has_auditor=self._is_possible):
            result = rest(call)
        if outputs:
            self._loss_effect.watch(result, *outputs)
        return result

    def _starts_overflowing(self, call: Call) -> bool:
        before, self._has_seen_search = self._has_seen_search, any(map(overflow.is_searched, call.models))
        return self._has_seen_search and not before and may_audit()

    @torch_private.outside_the_compiler
    def _audit(self, call: Call, schedule: Schedule, calls: int) -> tuple[distance.Samples, distance.Samples] | None:
        """Returns the region's own outputs in 16 bits and in fp32, if the loss has yet to judge them."""
        for policy in call.policies:
            policy.causal_verdicts.clear()  # a write through `.data` would have gone unseen
        if not self._loss_effect.is_suspected or not torch.is_grad_enabled():
            self._last_sound = schedule.last_passed
        try:
            comparison = _Comparison(call)
            is_sound = self._compare(comparison, (min(self._last_sound + 1, max(1, calls)), max(1, calls)))
        except NoTrial as problem:
            self._is_possible = False
            if schedule.was_impossible(calls):
                cause = f"its 16-bit results cannot be compared with fp32, since {problem.cause}"
                refuse(self.path, self.region.name, cause, where=problem.where or self.region.where)
            return None
        self._is_possible = True
        schedule.passed(calls)
        activity.count(activity.Event.AUDIT)
        return (comparison.outputs, comparison.fp32_outputs) if is_sound and comparison.outputs else None

    def _compare(self, comparison: "_Comparison", affected: tuple[int, int]) -> bool:
        if not comparison.modules:
            return False
        if self._loss_effect.is_confirmed and torch.is_grad_enabled():
            cause = f"the rounding of {self.region.name}'s results makes up much of the loss"
            self._move_to_fp32(comparison, comparison.finer_remedy(), cause, None, affected)
            return False
        found = comparison.run([])
        errors = distance.relative_errors(found, comparison.expected)
        judged = self._judged.get(torch.is_grad_enabled(), {})
        if all(key in judged and error <= GROWTH * judged[key] for key, error in errors.items()):
            return True
        if (excess := comparison.yardstick.excess(found, FAULT)).ratio <= FAULT:
            self._judged[torch.is_grad_enabled()] = errors
            return True
        cause, where = _describe(excess, self.region.name), comparison.locations.get(excess.key)
        self._move_to_fp32(comparison, comparison.smallest_remedy(), cause, where, affected)
        return False

    def _move_to_fp32(
        self,
        comparison: "_Comparison",
        modules: list[nn.Module],
        cause: str,
        where: Location | None,
        affected: tuple[int, int],
    ) -> None:
        self._judged, self._loss_effect = {}, LossEffect()
        for module in modules:
            policy = comparison.modules[module]
            for sharing in {policy, *_policies_around(module)}:
                sharing.fp32_modules.add([module])
                sharing.note_change()
            for state in runtime.weight_states(list(module.parameters(recurse=False))):
                state.copy, state.only_in_16_bits = None, False
        names = list(dict.fromkeys(map(comparison.name_of, modules)))
        refuse(
            FastPath.MIXED_PRECISION,
            ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else ""),
            f"in {'bf16' if policy.low == torch.bfloat16 else 'fp16'}, {cause}",
            "Those ops run in fp32 from now on.",
            where=_definition(modules[0]) or where or self.region.where,
            affected_calls=affected,
        )


class _Comparison:
    """Runs one call without dropout, with any of its modules in fp32.

    Gradients stay enabled, since the cast rules tell activations from data by them.
    """

    def __init__(self, call: Call) -> None:
        self._call, self._trials = call, TrialRuns(call.roots, judges_ops=False)
        probe = self._probe(None)
        self.expected, self.modules, self.locations = distance.on_host(probe.samples), probe.modules, probe.locations
        self.fp32_outputs, self.outputs = distance.on_host(probe.outputs), dict[Hashable, Tensor]()
        own = weakref.proxy(self)
        self.yardstick = distance.Yardstick(self.expected, lambda seed: own._probe(None, seed).samples)

    def run(self, in_fp32: list[nn.Module]) -> distance.Samples:
        probe = self._probe(in_fp32)
        self.outputs = distance.on_host(probe.outputs)
        return distance.on_host(probe.samples)

    def finer_remedy(self) -> list[nn.Module]:
        """The last layer with what follows it, if rounding there is most of the error, and otherwise all modules."""
        ran = list(self.modules)
        last = max((place for place, module in enumerate(ran) if _own_weights([module])), default=0)
        errors = [self._error_of_outputs(tried) for tried in ([], ran[last:])]
        return ran[last:] if errors[1] < min(errors[0] / FINER, HARMLESS) else ran

    def _error_of_outputs(self, in_fp32: list[nn.Module]) -> float:
        self.run(in_fp32)
        return max(distance.relative_errors(self.outputs, self.fp32_outputs).values(), default=0.0)

    def smallest_remedy(self) -> list[nn.Module]:
        """With all modules in fp32 there is no difference. Each group that makes none goes back, layers first."""
        groups: dict[str, list[nn.Module]] = {}
        for module in self.modules:
            groups.setdefault(self.name_of(module), []).append(module)
        needed = sorted(groups.values(), key=lambda group: (_has_children(group[0]), -_own_weights(group)))
        size = math.ceil(len(needed) / MAX_GROUPS)
        for chunk in [needed[start : start + size] for start in range(0, len(needed), size)]:
            others = [group for group in needed if not any(group is member for member in chunk)]
            if others and self._is_mended_by([module for group in others for module in group]):
                needed = others
        return [module for group in needed for module in group]

    def _is_mended_by(self, in_fp32: list[nn.Module]) -> bool:
        try:
            return self.yardstick.excess(self.run(in_fp32), MENDED).ratio <= MENDED
        except NoTrial:  # the fault stands, even if memory runs short during the search
            return False

    def name_of(self, module: nn.Module) -> str:
        """The same for its copies in other blocks."""
        if not _has_children(module):
            for model in self._call.modules:
                for path, part in model.named_modules():
                    if part is module:
                        return ".".join(filter(None, [type(model).__name__, re.sub(r"\.\d+\.", ".*.", path)]))
        return type(module).__name__

    def _probe(self, in_fp32: list[nn.Module] | None, disturbance: int = 0) -> Probe:
        """None stands for all modules."""
        probe = Probe(without_dropout=True, disturbance=disturbance, low=self._call.policies[0].low)

        def run() -> None:
            probe.start_pass()
            probe.note_outputs(self._call.for_trial().run())

        moved = {policy: policy.fp32_modules.plus(in_fp32) for policy in self._call.policies}
        with thread.having(probe=probe, fp32_modules=moved):
            without_saved_tensors(self._trials, run)
        return probe


def _policies_around(module: nn.Module) -> Iterator[Any]:
    """A part that the script also calls by itself, as in a rollout, has to give the same numbers there."""
    for model in runtime.models.values():
        if (
            model.policy is not None
            and (whole := model.module()) is not None
            and any(map(functools.partial(operator.is_, module), whole.modules()))
        ):
            yield model.policy


def _has_children(module: nn.Module) -> bool:
    return next(module.children(), None) is not None


def _own_weights(group: list[nn.Module]) -> int:
    weights: Iterator[Tensor] = (weight for module in group for weight in module.parameters(recurse=False))
    return sum(weight.numel() for weight in weights)


def _describe(excess: distance.Excess, region: str) -> str:
    name = excess.key
    what = f"a result of {region}" if name[0] == "result" else f"what goes into {name[0]}"
    if excess.ratio == math.inf:
        return f"{what} is not finite"
    return f"{what} is {excess.ratio:.0f} times as far from fp32 as rounding the weights would move it"


def _definition(module: nn.Module) -> Location | None:
    code = getattr(type(module).forward, "__code__", None)
    is_torchs = type(module).__module__.startswith("torch.")
    return None if code is None or is_torchs else Location(code.co_filename, code.co_firstlineno)
