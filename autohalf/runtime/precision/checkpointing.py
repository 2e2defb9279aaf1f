"""Gradient checkpointing: switched off, around compiled code, or recomputed as it first ran."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..casting.context import CastContext, active, suspended
from ..core import activity, torch_private
from ..core.origins import Origin, origin_of_class
from ..core.refusals import FastPath, refuse
from ..core.state import runtime
from ..core.thread_state import thread
from ..script_code.forwarding import wrapped_module
from . import recomputation
from .mode import PrecisionMode

_OPTIONS = ("use_reentrant", "preserve_rng_state", "context_fn", "determinism_check", "debug", "early_stop")


class RunsEagerly(Exception):
    """A block that `thread.recomputing` was meant for has no compiled code. Nothing of it has run."""


def run_segment(checkpoint: Callable[..., Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """In place of `torch.utils.checkpoint.checkpoint`."""
    recipe = runtime.recipe
    is_ours = thread.blocks or thread.mode is not None or thread.running_model is not None
    if recipe is None or not is_ours or torch.compiler.is_compiling():
        return checkpoint(function, *args, **kwargs)
    if thread.parts is not None and thread.running_model is None:  # between the parts, ops run as written
        with suspended():
            return checkpoint(function, *args, **kwargs)
    own = {name: value for name, value in kwargs.items() if name not in _OPTIONS}
    segment, is_usual = _Segment.of(function, args, own), _only_saves_memory(args, kwargs)
    module, offers = segment.module, thread.mode.blocks if thread.mode is not None else thread.block_regions
    offer = offers.get(module) if offers is not None else None
    run = functools.partial(segment.run, offer)
    model = thread.running_model
    whole = module if module is not None else model and model.module()
    # Finding out walks the module at each call, and only compiling and switching off need the answer.
    is_examined = torch.is_grad_enabled() and (recipe.compile != "off" or not recipe.checkpointing)
    changes_state = recomputation.changes_state(whole) if is_examined and whole is not None else None
    checkpoints = model.part(recomputation.Checkpoints) if model else recomputation.Checkpoints()
    if is_examined:
        checkpoints.are_reentrant |= kwargs.get("use_reentrant") is not False
        if changes_state or not _gets_gradients(args, kwargs):
            checkpoints.obstacle = recomputation.UPDATES_TWICE if changes_state else recomputation.NO_GRADIENTS
    if not recipe.checkpointing and recipe.micro_batches == 1 and is_usual and _may_run_once(whole, changes_state):
        activity.count(activity.Event.CHECKPOINT_OFF)
        return run()
    activity.count(activity.Event.CHECKPOINT)
    if offer is not None and is_usual:
        with contextlib.suppress(RunsEagerly), thread.having(recomputing=checkpoint):
            return run()
    elif offers is not None and torch.is_grad_enabled():
        cause = "it is not one block with checkpoint's usual options, so it would not be recomputed as it first ran"
        refuse(FastPath.COMPILE, "a checkpointed segment", cause)
    is_librarys = module is not None and origin_of_class(type(module)) is not Origin.USER  # those allow both kinds
    if is_usual and (thread.in_trial_run or (recipe.graphs and is_librarys)):
        kwargs["use_reentrant"] = False  # the other kind can be neither captured nor audited
    if thread.blocks and thread.mode is None:
        # A recomputation opens autocast blocks of its own, which must not pass for an fp32 region of the script's.
        function = torch_private.at_autocast_depth(torch_private.autocast_depth())(function)
    if is_examined and whole is not None and changes_state is None:
        function = recomputation.watching(whole, function, checkpoints)
    with _without_compiled_blocks():
        return checkpoint(function, *args, **kwargs)


class _Segment(NamedTuple):
    """What a checkpoint runs: a module, one of its methods, or some other function."""

    module: nn.Module | None
    function: Callable[..., Any]
    args: tuple
    kwargs: dict

    @classmethod
    def of(cls, function: Any, args: tuple, kwargs: dict) -> "_Segment":
        if type(function) is functools.partial:
            return cls.of(function.func, (*function.args, *args), function.keywords | kwargs)
        if inspect.ismethod(function):
            return cls.of(function.__func__, (function.__self__, *args), kwargs)
        if (wrapped := wrapped_module(function)) is not None:
            return cls.of(wrapped, args, kwargs)
        if function is nn.Module.__call__:
            return cls(args[0], functools.partial(function, args[0]), args[1:], kwargs)
        owners = (*args[:1],) if inspect.isfunction(function) else (function,)
        return cls(next((owner for owner in owners if isinstance(owner, nn.Module)), None), function, args, kwargs)

    def run(self, offer: Any) -> Any:
        """A module's call finds its compiled code by itself."""
        if offer is not None and inspect.isfunction(self.function):
            return offer.method(self.module, self.function, self.args, self.kwargs)
        return self.function(*self.args, **self.kwargs)


def _only_saves_memory(args: tuple, kwargs: dict) -> bool:
    if not torch.is_grad_enabled() or "context_fn" in kwargs or not kwargs.get("preserve_rng_state", True):
        return False
    return _gets_gradients(args, kwargs)


def _gets_gradients(args: tuple, kwargs: dict) -> bool:
    """The reentrant kind gives a segment no gradients at all unless one of its inputs needs some."""
    return kwargs.get("use_reentrant") is False or any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)


def _may_run_once(module: nn.Module | None, changes_state: bool | None) -> bool:
    """Its first pass stays checkpointed, to show what a recomputation does."""
    if module is None:
        refuse(FastPath.KEPT_ACTIVATIONS, "a checkpointed segment", "what it runs is not known, outside a model")
    elif changes_state:
        cause = "its batch statistics or other state would be updated half as often"
        refuse(FastPath.KEPT_ACTIVATIONS, "a checkpointed segment", cause)
    return changes_state is False


@contextlib.contextmanager
def _without_compiled_blocks() -> Iterator[None]:
    mode = thread.mode
    blocks = mode and mode.blocks
    try:
        if mode is not None:
            mode.blocks = None
        with thread.having(block_regions=None):
            yield
    finally:
        if mode is not None:
            mode.blocks = blocks


def as_first_computed(function: Callable[..., Any]) -> Callable[..., Any]:
    """Activation checkpointing restores autocast when it recomputes; this restores the rest."""
    blocks, mode = thread.blocks, thread.mode
    if not blocks and mode is None:
        return function
    if mode is not None and mode.blocks is not None:
        cause = "checkpointed blocks would not be recomputed as they first ran"
        refuse(FastPath.COMPILE, mode.policy.name, cause)
        mode.blocks = None
    new_mode = _forgetting(mode) if mode else None
    first = {"blocks": blocks, "stand_ins": thread.stand_ins, "in_trial_run": thread.in_trial_run, "eager_only": True}
    probe = thread.probe  # it disturbs the weights by ops that save tensors too

    def recompute(*args: Any, **kwargs: Any) -> Any:
        with (
            torch_private.observed(),  # an audit's backward pass runs with `__torch_function__` switched off
            thread.having(has_graph_owner=True, has_auditor=True, probe=probe, **first),
            active(new_mode()) if new_mode else contextlib.nullcontext(),
            probe or contextlib.nullcontext(),
        ):
            return function(*args, **kwargs)

    return recompute


def _forgetting(mode: CastContext) -> Callable[[], PrecisionMode]:
    """Empties the pass's caches. Returns what makes a mode that is like it, and holds none of its tensors.

    With a cache that only one of them has, the first run and the recomputation would save different tensors.
    """
    mode.last_input = mode.last_squashed = None
    mode.applied_weights.clear()
    mode.biases.clear()
    policy, white, profile, moved, origins = (
        mode.policy,
        mode.white,
        mode.profile,
        mode.in_fp32_module,
        mode.mask_origins,
    )
    fp32_modules, is_black_listed, gaps_rows = mode.fp32_modules, mode.is_black_listed, mode.gaps_rows

    def new_mode() -> PrecisionMode:
        made = PrecisionMode(policy, white=white, profile=profile)
        made.fp32_modules, made.in_fp32_module, made.mask_origins = fp32_modules, moved, origins
        made.is_black_listed, made.gaps_rows = is_black_listed, gaps_rows
        return made

    return new_mode
