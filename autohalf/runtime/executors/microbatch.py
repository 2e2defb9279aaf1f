"""Runs a model on a batch in parts, so that only one part's activations are held at a time.

The parts' results are joined, and the script's loss sees the whole batch: its weighting cannot change. Each part is
computed again in the backward pass, which costs about a third more time.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..core import activity, torch_private
from ..core.batch_statistics import is_batch_norm
from ..core.owned import ByObject
from ..core.refusals import FastPath, refuse
from ..core.state import runtime
from ..core.thread_state import thread
from ..python_state.trial_runs import NoTrial, TrialRuns
from ..regions.call import Call
from ..regions.region import Executor, Rest

_PLAIN = (Tensor, type(None), bool, int, float, str, torch.dtype, torch.device)
_SAME_WITHIN, _ROUNDING = 1e-4, 0.02  # for batches of one shape, and of two, whose kernels may differ


class _Obstacles(ByObject[dict[bool, str | None]]):
    """For each module, in training and in eval mode: why it takes its batch whole."""


class MicroBatches(Executor):
    path = FastPath.MICRO_BATCHES

    def run(self, call: Call, rest: Rest) -> Any:
        with in_parts(call.modules, call.models[0].recipe.micro_batches):
            return rest(call)


@contextlib.contextmanager
def in_parts(modules: list[nn.Module], count: int) -> Iterator[None]:
    """For one call only: a `forward` that stayed on a module would be copied and pickled with it."""
    own = [module for module in modules if "forward" not in vars(module)]
    for module in own:
        vars(module)["forward"] = functools.partial(_forward, module, module.forward, count)
    try:
        yield
    finally:
        for module in own:
            vars(module).pop("forward", None)


def _forward(module: nn.Module, forward: Callable[..., Any], count: int, /, *args: Any, **kwargs: Any) -> Any:
    batch = _Batch(args, kwargs)
    if batch.size < 2 or not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    part = -(-batch.size // count)
    obstacles = runtime.part(_Obstacles)
    known = obstacles.get(module) or obstacles.set(module, {})
    if module.training not in known:
        known[module.training] = _obstacle(module, forward, batch, max(2, part))
        if cause := known[module.training]:
            refuse(
                FastPath.MICRO_BATCHES,
                type(module).__name__,
                f"it takes its batch whole, since {cause}",
                quiet=bool(_blocks_of(module)),
            )
    if not known[module.training] and batch.is_plain:
        results = [_checkpointed(forward, batch, slice(start, start + part)) for start in range(0, batch.size, part)]
        if (joined := _joined(results)) is not None:
            activity.count(activity.Event.SPLIT_BATCH)
            return joined
        known[module.training] = "the parts' results differ in shape"
    with in_parts(_blocks_of(module), count):
        return forward(*args, **kwargs)


class _Batch:
    """A call's arguments. The samples are the rows of the first tensor, and of each that has as many."""

    def __init__(self, args: tuple, kwargs: dict) -> None:
        self._leaves, self._layout = torch_private.tree_flatten((args, kwargs))
        self.tensors = [leaf for leaf in self._leaves if isinstance(leaf, Tensor) and leaf.dim()]
        self.size = len(self.tensors[0]) if self.tensors else 0
        self.is_plain = all(isinstance(leaf, _PLAIN) for leaf in self._leaves)

    def rows(self, chosen: slice | list[int]) -> tuple[tuple, dict]:
        has_rows = (isinstance(leaf, Tensor) and leaf.dim() and len(leaf) == self.size for leaf in self._leaves)
        leaves = [leaf[chosen] if wanted else leaf for leaf, wanted in zip(self._leaves, has_rows, strict=True)]
        return torch_private.tree_unflatten(leaves, self._layout)


def _checkpointed(forward: Callable[..., Any], batch: _Batch, rows: slice) -> Any:
    if thread.mode is not None and thread.mode.casts is not None:
        thread.mode.casts.forget()  # so that the parts' gradients are summed in fp32
    args, kwargs = batch.rows(rows)
    # Checkpointing finds the device, whose random state it restores, from the positional tensors.
    return checkpoint(lambda *_: forward(*args, **kwargs), *batch.tensors, use_reentrant=False)


def _joined(results: list[Any]) -> Any:
    flat = [torch_private.tree_flatten(result) for result in results]
    leaves = []
    for pieces in zip(*(found for found, _ in flat), strict=False):
        if isinstance(pieces[0], Tensor) and len({piece.shape[1:] for piece in pieces}) > 1:
            return None
        leaves.append(torch.cat(pieces) if isinstance(pieces[0], Tensor) else pieces[0])
    return torch_private.tree_unflatten(leaves, flat[0][1])


def _blocks_of(module: nn.Module) -> list[nn.Module]:
    """Splitting a single layer saves nothing: its input is all that it keeps."""
    found = []
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            found += _blocks_of(child)
        elif next(child.children(), None) is not None:
            found.append(child)
    return list(dict.fromkeys(found))


def _obstacle(module: nn.Module, forward: Callable[..., Any], batch: _Batch, size: int) -> str | None:
    """Tries the module on a few samples, and leaves no trace of that."""
    parts = list(module.modules())
    if any(part.training and is_batch_norm(part) for part in parts):
        return "it uses batch statistics"
    if any(torch_private.has_own_hooks(part) for part in parts[1:]):
        return "a hook would see only a part"
    if not batch.is_plain:
        return "it is given an object that may change"
    trials, modes = TrialRuns([module]), [part.training for part in parts]

    def results(rows: list[int]) -> list[Tensor]:
        with torch.no_grad():
            return trials.run(functools.partial(_results, forward, batch, rows))

    try:
        together, watcher = results(list(range(size))), trials.watcher
        if trials.changes or watcher.access.written or watcher.draws_outside_torch:
            return "it changes its own state or draws random numbers outside torch"
        if not together or any(result.dim() == 0 or len(result) != size for result in together):
            return "its result is not one row for each sample"
        for row in (0, size - 1):  # both ends, since a causal model's first row depends on no other
            for mixed, alone in zip(together, results([row] * size), strict=True):
                if _differs(alone[row], mixed[row], _SAME_WITHIN):
                    return "one sample's result depends on the others"
        trials = TrialRuns([module])
        for part in parts:
            part.training = False  # dropout gives each row its own mask
        for few, more in zip(results([0] * size), results([0] * (size + 1)), strict=True):
            if _differs(more[-1], few[0], _ROUNDING):
                return "a sample's result depends on its place in the batch"
        return None
    except NoTrial as problem:
        return problem.cause
    finally:
        for part, was_training in zip(parts, modes, strict=True):
            part.training = was_training


def _differs(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    return not (found - expected).norm() <= tolerance * expected.norm()


def _results(forward: Callable[..., Any], batch: _Batch, rows: list[int]) -> list[Tensor]:
    args, kwargs = batch.rows(rows)
    given = _Batch(args, kwargs).tensors
    versions = list(map(torch_private.version_of, given))
    leaves = torch_private.tree_flatten(forward(*args, **kwargs))[0]
    if versions != list(map(torch_private.version_of, given)):
        raise ValueError("it writes to its input")
    if not all(leaf is None or isinstance(leaf, Tensor) for leaf in leaves):
        raise ValueError("it returns something other than tensors")
    return [leaf.float().nan_to_num() for leaf in leaves if leaf is not None]
