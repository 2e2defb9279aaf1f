"""The state of one forward pass in mixed precision, which each op's handler is given."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..core.thread_state import thread
from ..params.usage_profile import UsageProfile
from ..params.weight_casts import WeightCasts
from .policy import Policy

Op = Callable[..., Any]
Handler = Callable[["CastContext", Op, tuple, dict], Any]


class CastContext(TorchFunctionMode):
    def __init__(
        self,
        policy: Policy,
        *,
        white: bool = False,
        groups: dict[int, list[Tensor]] | None = None,
        profile: UsageProfile | None = None,
    ) -> None:
        super().__init__()
        self.policy, self.white, self.profile = policy, white, profile
        self.low, self.device_type = policy.low, policy.device_type
        self.tiny, self.largest = torch.finfo(self.low).tiny, torch.finfo(self.low).max
        self.handlers = policy.white_handlers if white else policy.handlers
        self.low_activations = white or policy.recipe.level != "O1"
        self.casts = None if torch.compiler.is_compiling() else WeightCasts(self.low, groups)
        self.fp32_modules = policy.fp32_modules
        self.in_fp32_module = False  # the innermost module's own ops have been moved to fp32
        self.is_black_listed = False  # the innermost module is
        self.searches_overflow = False
        self.blocks: Any = None  # the regions of the blocks that may be compiled
        self.mask_origins: Any = None
        self.called: dict[int, nn.Module] = {}
        self.biases: dict[tuple, Any] = {}
        self.gaps_rows = policy.may_gap_rows
        self.dense_results: list[tuple[Tensor, int]] = []
        self.copied_views: list[tuple[Tensor, int]] = []
        self.attention_results: list[Tensor] = []
        self.applied_weights: dict[int, Tensor] = {}  # those that have been added to activations, or multiplied in
        self.last_squashed: tuple[Tensor, Tensor, int | None, int] | None = None
        self.last_input: tuple[Tensor, int, Tensor] | None = None

    def casting(self) -> bool:
        """False inside a module that is kept in fp32, and where the model itself switches autocast off."""
        return torch.is_autocast_enabled(self.device_type)

    def is_overruled(self) -> bool:
        """By an enabled autocast that the model has entered itself."""
        if not torch.is_autocast_enabled(self.device_type):
            return False
        return self.in_fp32_module or self.is_black_listed or torch.get_autocast_dtype(self.device_type) != self.low

    def reclaim_autocast(self) -> None:
        """Until the model leaves its own autocast block, which puts back what it found."""
        if self.is_overruled():
            torch.set_autocast_enabled(self.device_type, not (self.in_fp32_module or self.is_black_listed))
            torch.set_autocast_dtype(self.device_type, self.low)

    def autocast_off(self) -> contextlib.AbstractContextManager:
        if torch.compiler.is_compiling():
            return torch.autocast(self.device_type, enabled=False)
        return _AutocastOff(self.device_type)

    def autocast_on(self) -> contextlib.AbstractContextManager:
        # Autocast's own cache goes stale when weights change, and poisons a later pass when filled without gradients.
        return torch.autocast(self.device_type, self.low, cache_enabled=False)

    def upcast(self, tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.dtype == self.low else tensor

    def downcast(self, tensor: Tensor) -> Tensor:
        if self.casts is not None and type(tensor) is nn.Parameter and not torch.compiler.is_compiling():
            return self.casts.of(tensor)
        return tensor.to(self.low) if tensor.dtype == torch.float32 else tensor


class _AutocastOff:
    """Several times cheaper than `torch.autocast(enabled=False)`, which matters once per op."""

    def __init__(self, device_type: str) -> None:
        self.device_type, self.before = device_type, torch.is_autocast_enabled(device_type)

    def __enter__(self) -> None:
        torch.set_autocast_enabled(self.device_type, False)

    def __exit__(self, *error: object) -> None:
        torch.set_autocast_enabled(self.device_type, self.before)


@contextlib.contextmanager
def active(mode: CastContext) -> Iterator[None]:
    before, thread.mode = thread.mode, mode
    try:
        with mode:
            yield
    finally:
        thread.mode = before


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Run as the unconverted script would, although a block or a model is still open."""
    blocks, mode, before = thread.blocks, thread.mode, thread.is_suspended
    thread.blocks, thread.mode, thread.is_suspended = 0, None, bool(before or blocks or mode)
    try:
        with mode.autocast_off() if mode else contextlib.nullcontext():
            yield
    finally:
        thread.blocks, thread.mode, thread.is_suspended = blocks, mode, before
        if mode and mode.casts is not None:
            mode.casts.forget()  # a backward pass may have been followed by an update
