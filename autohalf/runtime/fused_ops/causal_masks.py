"""Whether a mask is the causal triangle, for which the attention kernel skips half of its work.

Looking at a mask waits for the GPU, and a script makes its mask anew at each call. So a verdict is kept under the
mask's origin: the ops that made it, their constants, and the very tensors and versions that they started from.
"""

import itertools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ..core import torch_private
from ..core.owned import ByObject
from ..core.refusals import FastPath, refuse
from ..core.state import runtime
from ..core.thread_state import thread

CLOSED = -200.0  # this far below a row's largest score, a weight is zero in fp32
MAX_VERDICTS = 1 << 14
_SHAPED_LIKE = ("ones_like", "zeros_like", "full_like", "new_ones", "new_zeros", "new_full", "fill_")
_TYPED_LIKE = ("to", "type_as", "expand_as")
_CONSTANTS = (int, float, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format)


class _Serials:
    """Tell tensors apart for good, which their ids do not."""

    def __init__(self) -> None:
        self._known: ByObject[int] = ByObject()
        self._next = itertools.count()

    def of(self, tensor: Tensor) -> int:
        serial = self._known.get(tensor)
        return self._known.set(tensor, next(self._next)) if serial is None else serial


def identity_of(tensor: Tensor) -> Hashable:
    """Equal only while it is the same tensor, and nothing has written to it."""
    if tensor.is_inference() or tensor.layout != torch.strided or tensor.is_nested:
        return object()  # it counts no writes
    return runtime.part(_Serials).of(tensor), torch_private.version_of(tensor), tensor.data_ptr(), tensor.shape


class MaskOrigins:
    """For one forward pass."""

    def __init__(self) -> None:
        self._made: ByObject[tuple[int, Hashable, list[Tensor]]] = ByObject()

    def before(self, name: str, args: tuple, kwargs: dict) -> tuple[Hashable, list[Tensor]] | None:
        """The origin of this op's result, with the tensors that it starts from. None for an op on activations."""
        starts: list[Tensor] = []
        shape_only = 0 if name in _SHAPED_LIKE else 1 if name in _TYPED_LIKE else -1
        with torch_private.unobserved():
            if shape_only and args and isinstance(args[0], Tensor) and args[0].requires_grad:
                return None
            described = [self._describe(value, starts, place == shape_only) for place, value in enumerate(args)]
            return (name, *described, *kwargs, self._describe(tuple(kwargs.values()), starts, False)), starts

    def after(self, origin: tuple[Hashable, list[Tensor]] | None, result: Any) -> None:
        if origin is not None and type(result) is Tensor:
            with torch_private.unobserved():
                # In inference mode, a write could not be seen.
                if not result.requires_grad and not result.is_inference() and not any(result is t for t in origin[1]):
                    self._made.set(result, (torch_private.version_of(result), *origin))

    def of(self, tensor: Tensor, starts: list[Tensor]) -> Hashable:
        made = self._made.get(tensor)
        if made is not None and made[0] == torch_private.version_of(tensor):
            starts += made[2]
            return made[1]
        starts.append(tensor)
        return identity_of(tensor)

    def _describe(self, value: Any, starts: list[Tensor], shape_only: bool) -> Hashable:
        if isinstance(value, Tensor):
            return (value.shape, value.dtype) if shape_only and not value.is_nested else self.of(value, starts)
        if isinstance(value, slice):
            value = "slice", value.start, value.stop, value.step
        if isinstance(value, list | tuple):
            return type(value), *(self._describe(item, starts, False) for item in value)
        return (type(value), value) if isinstance(value, _CONSTANTS) else object()


def derived(op: Callable[..., Tensor], mask: Tensor, *constants: Any) -> Tensor:
    """`op(mask, *constants)`, for where the running model's mode does not see it."""
    origins = None if torch.compiler.is_compiling() or thread.mode is None else thread.mode.mask_origins
    if origins is None:
        return op(mask, *constants)
    origin = origins.before(op.__name__, (mask, *constants), {})
    origins.after(origin, result := op(mask, *constants))
    return result


def is_triangle(mask: Tensor, is_filled: bool, length: int) -> bool:
    """`is_filled`: the mask says where to fill in a number, and is not added."""
    with thread.having(in_bookkeeping=True), torch_private.unobserved():
        future = torch.ones(length, length, dtype=torch.bool, device=mask.device).triu(1)
        return bool((mask == future if is_filled else torch.where(future, mask < CLOSED, mask == 0)).all())


def must_be_causal(mask: Tensor, is_filled: bool, length: int) -> Tensor:
    """Marks a mask in a traced graph. executors/causal_checks.py takes the mark out, and checks before each run."""
    return mask.new_empty(0)


def is_causal(mask: Tensor, is_filled: bool, length: int) -> bool:
    if mask.requires_grad:
        return False
    if torch.compiler.is_compiling():
        if thread.assumes_causal:
            must_be_causal(mask, is_filled, length)
        return thread.assumes_causal
    mode, can_look = thread.mode, not (mask.is_cuda and torch.cuda.is_current_stream_capturing())
    if mode is None or mode.mask_origins is None or mask.is_inference():
        if mode is not None:
            mode.policy.has_fixed_masks = True  # their origins are followed from the next pass on
        return is_triangle(mask, is_filled, length) if can_look else _cannot_look()
    starts: list[Tensor] = []
    verdicts, key = mode.policy.causal_verdicts, (mode.mask_origins.of(mask, starts), is_filled, length)
    if (verdict := verdicts.get(key)) is None:
        if not can_look:
            return _cannot_look()
        if len(verdicts) >= MAX_VERDICTS:
            verdicts.clear()
        verdict = verdicts[key] = is_triangle(mask, is_filled, length)
    if verdict and thread.watcher is not None:
        thread.watcher.by_version += starts
    return verdict


def _cannot_look() -> bool:
    refuse(
        FastPath.CAUSAL_KERNEL, "hand-written attention", "its mask cannot be followed into a CUDA graph", quiet=True
    )
    return False
