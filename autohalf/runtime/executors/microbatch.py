"""Runs a model on a batch in parts, so that only one part's activations are held at a time.

The parts' results are joined, and the script's loss sees the whole batch: its weighting cannot change. Each part is
computed again in the backward pass, which costs about a third more time.
"""

import contextlib
import functools
import random
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..core import activity, torch_private
from ..core.batch_statistics import is_batch_norm
from ..core.thread_state import thread

_PLAIN = (Tensor, type(None), bool, int, float, str, torch.dtype, torch.device)
_SAME_WITHIN, _ROUNDING = 1e-4, 0.02  # for batches of one shape, and of two, whose kernels may differ

_obstacles: weakref.WeakKeyDictionary[nn.Module, dict[bool, str | None]] = weakref.WeakKeyDictionary()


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
    known = _obstacles.setdefault(module, {})
    if module.training not in known:
        known[module.training] = _obstacle(module, forward, batch, max(2, part))
        if known[module.training] and not _blocks_of(module):
            activity.note(f"{type(module).__name__} takes its batch whole: {known[module.training]}")
    if not known[module.training] and batch.is_plain:
        results = [_checkpointed(forward, batch, slice(start, start + part)) for start in range(0, batch.size, part)]
        if (joined := _joined(results)) is not None:
            activity.events["batches split"] += 1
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
    if thread.mode is not None and thread.mode.copies is not None:
        thread.mode.copies.forget()  # so that the parts' gradients are summed in fp32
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
    state = _State(parts)
    try:
        together = _results(forward, batch, list(range(size)))
        if not together or any(result.dim() == 0 or len(result) != size for result in together):
            return "its result is not one row for each sample"
        for row in (0, size - 1):  # both ends, since a causal model's first row depends on no other
            for mixed, alone in zip(together, _results(forward, batch, [row] * size), strict=True):
                if _differs(alone[row], mixed[row], _SAME_WITHIN):
                    return "one sample's result depends on the others"
        if state.has_changed():
            return "it changes its own state or draws random numbers outside torch"
        for part in parts:
            part.training = False  # dropout gives each row its own mask
        for few, more in zip(
            _results(forward, batch, [0] * size), _results(forward, batch, [0] * (size + 1)), strict=True
        ):
            if _differs(more[-1], few[0], _ROUNDING):
                return "a sample's result depends on its place in the batch"
        return None
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"it fails on a part ({type(error).__name__}: {error})"
    finally:
        state.restore()


def _differs(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    return not (found - expected).norm() <= tolerance * expected.norm()


def _results(forward: Callable[..., Any], batch: _Batch, rows: list[int]) -> list[Tensor]:
    args, kwargs = batch.rows(rows)
    given = _Batch(args, kwargs).tensors
    versions = list(map(torch_private.version_of, given))
    with torch.random.fork_rng({tensor.device for tensor in given if tensor.is_cuda}), torch.no_grad():
        leaves = torch_private.tree_flatten(forward(*args, **kwargs))[0]
    if versions != list(map(torch_private.version_of, given)):
        raise ValueError("it writes to its input")
    if not all(leaf is None or isinstance(leaf, Tensor) for leaf in leaves):
        raise ValueError("it returns something other than tensors")
    return [leaf.float().nan_to_num() for leaf in leaves if leaf is not None]


class _State:
    """What a forward pass can change beside its result."""

    def __init__(self, parts: list[nn.Module]) -> None:
        self._parts, self._modes = parts, [part.training for part in parts]
        self._slots = [(store, name, store[name]) for store, name in self._stores()]
        self._contents = [(v, v.copy()) for _, _, v in self._slots if type(v) in (list, dict)]
        self._tensors = [(v, v.clone()) for _, _, v in self._slots if type(v) is Tensor and v.layout == torch.strided]
        self._python = random.getstate()
        self._numpy = sys.modules["numpy"].random.get_state() if "numpy.random" in sys.modules else None

    def _stores(self) -> list[tuple[dict, str]]:
        return [slot for part in self._parts for slot in torch_private.attribute_stores(part)]

    def has_changed(self) -> bool:
        numpy = sys.modules["numpy"].random.get_state() if self._numpy else None
        return (
            len(self._stores()) != len(self._slots)
            or any(store.get(name) is not value for store, name, value in self._slots)
            or any(len(held) != len(copy) for held, copy in self._contents)
            or any(not torch.equal(held, copy) for held, copy in self._tensors)
            or random.getstate() != self._python
            or (numpy is not None and self._numpy is not None and numpy[2:] != self._numpy[2:])
        )

    @torch.no_grad()
    def restore(self) -> None:
        for part, was_training in zip(self._parts, self._modes, strict=True):
            part.training = was_training
        known = {(id(store), name) for store, name, _ in self._slots}
        for store, name in self._stores():
            if (id(store), name) not in known:
                del store[name]
        for store, name, value in self._slots:
            store[name] = value
        for held, copy in self._contents:
            held.clear()
            (held.extend if type(held) is list else held.update)(copy)
        for tensor, saved in self._tensors:
            if not torch.equal(tensor, saved):
                tensor.copy_(saved)
        random.setstate(self._python)
        if self._numpy:
            sys.modules["numpy"].random.set_state(self._numpy)
