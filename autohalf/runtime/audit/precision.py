"""Compares a region's 16-bit results with fp32 on live values, and moves the modules at fault to fp32."""

import math
import re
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
from . import distance
from .probe import Probe
from .schedule import Schedule, may_audit

# As multiples of what rounding the weights does to the fp32 results. Sound models stay under 5.
FAULT, MENDED = 8.0, 4.0
GROWTH = 2.0  # an error that has grown less since it was last judged is not judged again
MAX_GROUPS = 48


class PrecisionAudit(Executor):
    """It stands first among a region's executors, and hands every call on."""

    path = FastPath.AUDIT

    def __init__(self, region: Region) -> None:
        super().__init__(region)
        self._schedules = {True: Schedule(), False: Schedule()}  # for training, and for a model that is only run
        self._judged: dict[Hashable, float] = {}
        self._is_possible, self._has_seen_search = True, False

    def run(self, call: Call, rest: Rest) -> Any:
        if thread.has_auditor or not call.policies:
            return rest(call)
        trains = torch.is_grad_enabled()
        calls = self.region.training_calls if trains else self.region.other_calls
        is_due = self._schedules[trains].is_due(calls) and (trains or not self.region.training_calls)
        if (is_due or self._starts_overflowing(call)) and not torch_private.in_function_transform():
            self._audit(call, self._schedules[trains], calls)
        with thread.having(has_auditor=self._is_possible):
            return rest(call)

    def _starts_overflowing(self, call: Call) -> bool:
        before, self._has_seen_search = self._has_seen_search, any(map(overflow.is_searched, call.models))
        return self._has_seen_search and not before and may_audit()

    @torch_private.outside_the_compiler
    def _audit(self, call: Call, schedule: Schedule, calls: int) -> None:
        for policy in call.policies:
            policy.causal_verdicts.clear()  # a write through `.data` would have gone unseen
        try:
            self._compare(_Comparison(call), schedule.affected(calls))
        except NoTrial as problem:
            self._is_possible = False
            if schedule.was_impossible(calls):
                cause = f"its 16-bit results cannot be compared with fp32, since {problem.cause}"
                refuse(self.path, self.region.name, cause, where=problem.where or self.region.where)
        else:
            self._is_possible = True
            schedule.passed(calls)
            activity.count(activity.Event.AUDIT)

    def _compare(self, comparison: "_Comparison", affected: tuple[int, int]) -> None:
        found = comparison.run([])
        errors = distance.relative_errors(found, comparison.expected)
        if all(key in self._judged and error <= GROWTH * self._judged[key] for key, error in errors.items()):
            return
        if (excess := comparison.yardstick.excess(found, FAULT)).ratio <= FAULT:
            self._judged = errors
            return
        modules, self._judged = comparison.smallest_remedy(), {}
        for module in modules:
            policy = comparison.modules[module]
            policy.fp32_modules.add([module])
            policy.note_change()
            for state in runtime.weight_states(list(module.parameters(recurse=False))):
                state.copy, state.only_in_16_bits = None, False
        names = list(dict.fromkeys(map(comparison.name_of, modules)))
        refuse(
            FastPath.MIXED_PRECISION,
            ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else ""),
            _describe(excess, self.region.name, comparison.modules[modules[0]].low),
            "Those ops run in fp32 from now on.",
            where=_definition(modules[0]) or comparison.locations.get(excess.key) or self.region.where,
            affected_calls=affected,
        )


class _Comparison:
    """Runs one call without dropout, with any of its modules in fp32.

    Gradients stay enabled, since the cast rules tell activations from data by them.
    """

    def __init__(self, call: Call) -> None:
        self._call, self._trials = call, TrialRuns(call.roots)
        probe = self._probe(None)
        self.expected, self.modules, self.locations = distance.on_host(probe.samples), probe.modules, probe.locations
        self.yardstick = distance.Yardstick(self.expected, lambda seed: self._probe(None, seed).samples)

    def run(self, in_fp32: list[nn.Module]) -> distance.Samples:
        return distance.on_host(self._probe(in_fp32).samples)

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
        probe = Probe(without_dropout=True, disturbance=disturbance)

        def run() -> None:
            probe.start_pass()
            self._call.with_tensors().run()

        moved = {policy: policy.fp32_modules.plus(in_fp32) for policy in self._call.policies}
        with thread.having(probe=probe, fp32_modules=moved):
            without_saved_tensors(self._trials, run)
        return probe


def _has_children(module: nn.Module) -> bool:
    return next(module.children(), None) is not None


def _own_weights(group: list[nn.Module]) -> int:
    weights: Iterator[Tensor] = (weight for module in group for weight in module.parameters(recurse=False))
    return sum(weight.numel() for weight in weights)


def _describe(excess: distance.Excess, region: str, low: torch.dtype) -> str:
    name = excess.key
    what = f"a result of {region}" if name[0] == "result" else f"what goes into {name[0]}"
    dtype = "bf16" if low == torch.bfloat16 else "fp16"
    if excess.ratio == math.inf:
        return f"in {dtype}, {what} is not finite"
    return f"in {dtype}, {what} is {excess.ratio:.0f} times as far from fp32 as rounding the weights would move it"


def _definition(module: nn.Module) -> Location | None:
    code = getattr(type(module).forward, "__code__", None)
    is_torchs = type(module).__module__.startswith("torch.")
    return None if code is None or is_torchs else Location(code.co_filename, code.co_firstlineno)
