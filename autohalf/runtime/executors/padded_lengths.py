"""Pads batches of tokens on the right to a few lengths, so that CUDA graphs and compiled code can be used again.

The results are cut back to the batch's own length. Padding starts only once trial runs have shown that the added
positions change nothing, and it never goes past the longest batch so far, which the model and the memory have borne.
"""

import dataclasses
import functools
import inspect
from collections.abc import Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..audit.schedule import Schedule, giving_memory_back
from ..core import activity, torch_private
from ..core.autocast_state import autocast_dtype
from ..core.origins import Origin, origin_of_class
from ..core.refusals import FastPath
from ..core.thread_state import thread
from ..python_state import effects
from ..python_state.trial_runs import NoTrial, TrialRuns, without_saved_tensors
from ..regions.call import Call
from ..regions.region import Executor, Region, Rest

UNLABELLED = -100
# By the names of transformers' models, which others have taken up.
FILLERS = {"input_ids": 0, "attention_mask": 0, "token_type_ids": 0, "labels": UNLABELLED, "shift_labels": UNLABELLED}
SMALLEST_STEP, BUCKETS_PER_DOUBLING = 16, 4
CLEAR_GROWTH = 1.15  # a result that depends on the length then moves by far more than rounding does
_SAME_WITHIN = 1e-5  # for batches of one shape
_ROUNDING_IN_16_BITS, _ROUNDING_IN_TF32 = 0.05, 0.003  # for batches of two shapes, whose kernels may differ

Axes = list[tuple[int, ...]]  # for each leaf of a result, those that follow the length


class NotMasked(Exception):
    pass


def bucket_of(length: int) -> int:
    step = max(SMALLEST_STEP, 2 ** (length.bit_length() - 1) // BUCKETS_PER_DOUBLING)
    return -(-length // step) * step


@dataclasses.dataclass
class _Known:
    """Of the calls that have the same arguments."""

    longest: int = 0
    axes: Axes | None = None
    shortest_checked: dict[int, int] = dataclasses.field(default_factory=dict)  # by bucket


class LengthsSeen(set[int]):
    """Of a model's first batches of tokens. If they vary, a `whole_step` leaves the model to its own graphs."""

    @property
    def vary(self) -> bool:
        return len(self) > 1


class PaddedLengths(Executor):
    path = FastPath.PADDING

    def __init__(self, region: Region) -> None:
        super().__init__(region)
        self._known: dict[Hashable, _Known] = {}
        self._schedule = Schedule()

    def run(self, call: Call, rest: Rest) -> Any:
        if not thread.in_own_call or not torch.is_grad_enabled():
            return rest(call)
        tokens = _Tokens(call)
        if not (seen := call.models[0].part(LengthsSeen)).vary:
            seen.add(tokens.length)
        if thread.has_graph_owner:
            return self.skip("whole_step captures the step around it, with the lengths that come", call, rest)
        later = self.region.executors[self.region.executors.index(self) + 1 :]
        if not any(executor.is_enabled for executor in later):
            return self.skip("it has neither CUDA graphs nor compiled code to use again", call, rest)
        if not tokens.names:
            return self.skip("it is not given a batch of tokens as `input_ids`", call, rest)
        known = self._known.setdefault(tokens.kind, _Known())
        known.longest = max(known.longest, tokens.length)
        target = min(bucket_of(tokens.length), known.longest)
        if target == tokens.length or not self._is_proven(tokens, known, target):
            return rest(call)
        activity.count(activity.Event.PADDED_BATCH)
        return _cut(rest(tokens.padded(target)), known.axes or [], tokens.length)

    def _is_proven(self, tokens: "_Tokens", known: _Known, target: int) -> bool:
        """A model may act otherwise from some length on, so each bucket's shortest batch is checked."""
        calls, is_first = self.region.training_calls, known.axes is None
        if is_first and not (known.longest >= CLEAR_GROWTH * tokens.length and tokens.shows_unlabelled()):
            return False
        is_shortest = tokens.length < known.shortest_checked.get(target, target)
        is_due = is_first or self._schedule.is_due(calls)
        if not is_shortest and not is_due:
            return True
        try:
            with giving_memory_back():
                if is_due:
                    known.axes = _checked_axes(tokens, known.longest if is_first else target)
                _check_length_has_no_effect(tokens, known.longest if is_first else target)
        except (NoTrial, NotMasked) as problem:
            affected = None if is_first or isinstance(problem, NoTrial) else self._schedule.affected(calls)
            self.give_up(str(problem), affected_calls=affected)
            return False
        known.shortest_checked[target] = min(tokens.length, known.shortest_checked.get(target, target))
        if is_due:
            self._schedule.passed(calls)
        return True


class _Tokens:
    """The arguments of a call that have one entry for each token."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self._positional = list(inspect.signature(call.modules[0].forward).parameters) if call.args else []
        self._given = dict(zip(self._positional, call.args, strict=False)) | call.kwargs
        ids = self._given.get("input_ids")
        shape = ids.shape if type(ids) is Tensor and ids.dim() == 2 and not ids.is_floating_point() else None
        self.names = [name for name in FILLERS if shape and getattr(self._given.get(name), "shape", None) == shape]
        self.length = shape[1] if shape else 0

    @property
    def kind(self) -> Hashable:
        leaves, structure = self.call.flat
        # A flag such as `output_hidden_states` changes what comes back.
        forms = tuple(leaf if leaf is None or type(leaf) is bool else getattr(leaf, "ndim", None) for leaf in leaves)
        return structure, forms, tuple(self.names), self.call.modules[0].training

    def shows_unlabelled(self) -> bool:
        """A loss of the script's own may not know that label, and on a GPU an index out of range ends the process."""
        is_stock = all(origin_of_class(type(part)) is not Origin.USER for part in self.call.modules[0].modules())
        labels = [self._given[name] for name in self.names if FILLERS[name] == UNLABELLED]
        return is_stock or all(bool((found == UNLABELLED).any()) for found in labels)

    def padded(self, length: int, *, with_other_tokens: bool = False) -> Call:
        fillers = FILLERS | ({"input_ids": int(self._given["input_ids"].max())} if with_other_tokens else {})
        longer = {name: F.pad(self._given[name], (0, length - self.length), value=fillers[name]) for name in self.names}
        names = [*self._positional, *[""] * len(self.call.args)]
        args = tuple(longer.get(name, value) for name, value in zip(names, self.call.args, strict=False))
        kwargs = {name: longer.get(name, value) for name, value in self.call.kwargs.items()}
        return dataclasses.replace(self.call, args=args, kwargs=kwargs)


def _checked_axes(tokens: _Tokens, target: int) -> Axes:
    call, parts = tokens.call, list(tokens.call.modules[0].modules())
    if any(any(torch_private.backward_hooks(part)) for part in parts):
        raise NotMasked("its backward hooks would see the added positions")
    trials = TrialRuns(call.roots, judges_ops=False)
    shapes = [getattr(leaf, "shape", ()) for leaf in _leaves_of(call, trials)]
    padded = _leaves_of(tokens.padded(target), trials)
    if len(padded) != len(shapes) or not all(map(effects.is_plain, padded)):
        raise NotMasked("it returns an object, such as a cache of keys and values, that cannot be cut back")
    axes = [
        tuple(axis for axis, size in enumerate(own) if leaf.shape[axis] != size)
        for own, leaf in zip(shapes, padded, strict=True)
    ]
    cut = functools.partial(_cut, axes=axes, length=tokens.length)
    if [getattr(leaf, "shape", ()) for leaf in cut(padded)] != shapes:
        raise NotMasked("its results cannot be cut back to the batch's length")
    # With the same shapes and random state, dropout draws the same.
    if _differ(cut(padded), cut(_leaves_of(tokens.padded(target, with_other_tokens=True), trials)), _SAME_WITHIN):
        raise NotMasked("the added positions are not masked: their tokens change its results")
    return axes


def _check_length_has_no_effect(tokens: _Tokens, target: int) -> None:
    call, parts = tokens.call, list(tokens.call.modules[0].modules())
    modes = [part.training for part in parts]
    try:
        for part in parts:
            part.training = False  # other shapes would draw other dropout masks
        trials = TrialRuns(call.roots, judges_ops=False)
        if _differ(_leaves_of(call, trials), _leaves_of(tokens.padded(target), trials), _rounding_of(call)):
            raise NotMasked("its results depend on the length of the batch")
    finally:
        for part, was_training in zip(parts, modes, strict=True):
            part.training = was_training


def _rounding_of(call: Call) -> float:
    module, device_type = call.modules[0], call.models[0].device.type
    is_cast = call.policies or autocast_dtype(device_type) or torch_private.autocast_around(module.forward, device_type)
    has_low_weights = any(weight.element_size() < 4 for weight in module.parameters())
    return _ROUNDING_IN_16_BITS if is_cast or has_low_weights else _ROUNDING_IN_TF32


def _leaves_of(call: Call, trials: TrialRuns) -> list[Any]:
    def results() -> list[Any]:
        leaves = torch_private.tree_leaves(call.for_trial().run())
        return [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    leaves = without_saved_tensors(trials, results)
    if trials.changes or trials.watcher.access.written:
        raise NotMasked("it changes its own state, which would take in the added positions")
    return leaves


def _differ(expected: list[Any], found: list[Any], tolerance: float) -> bool:
    """A longer tensor counts up to the expected size."""
    for one, other in zip(expected, found, strict=False):
        if isinstance(one, Tensor) and isinstance(other, Tensor):
            rows = zip(torch.atleast_2d(one), torch.atleast_2d(other[tuple(map(slice, one.shape))]), strict=True)
            # Row by row, since all the logits in fp32 could take gigabytes.
            norms = torch.stack(
                [_norms(ours.float().nan_to_num(), theirs.float().nan_to_num()) for ours, theirs in rows]
            )
            error, size = norms.norm(dim=0)
            if not error <= tolerance * size:
                return True
        elif effects.is_plain(one) and effects.is_plain(other) and one != other:
            return True
    return len(expected) != len(found)


def _norms(expected: Tensor, found: Tensor) -> Tensor:
    return torch.stack([(found - expected).norm(), expected.norm()])


def _cut(result: Any, axes: Axes, length: int) -> Any:
    leaves, structure = torch_private.tree_flatten(result)
    for place, along in enumerate(axes):
        for axis in along:
            leaves[place] = leaves[place].narrow(axis, 0, length)
        leaves[place] = leaves[place].contiguous() if along else leaves[place]  # the script may call `view` on it
    return torch_private.tree_unflatten(leaves, structure)
