"""Runs a hand-written LayerNorm or RMSNorm as one fused op, leaving its class and parameters as they are."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autohalf_kernels import normalize, normalize_reference, triton_runs_on

from ..core import activity, settings, torch_private
from ..core.thread_state import thread
from ..params.bf16_weights import restore

Forward = Callable[..., Any]

# Below this, launching a Triton kernel from Python costs the host more than the GPU saves.
WORTH_A_LAUNCH = 1 << 24


class Declaration(NamedTuple):
    """What a decorator says of a `forward`."""

    forward: Forward
    eps: str | float
    weight: str | None
    bias: str | None
    centre: bool


confirmed: dict[type, Declaration] = {}  # the classes that were seen to compute it


def prefers_triton(x: Tensor) -> bool:
    recipe = settings.recipe
    if recipe is None or recipe.kernels == "torch" or torch.compiler.is_compiling():
        return False
    if recipe.kernels == "auto" and not recipe.graphs and x.numel() < WORTH_A_LAUNCH:
        return False
    plain = type(x) is Tensor and x.dtype != torch.float64 and not x.is_nested
    return plain and not torch_private.in_function_transform() and triton_runs_on(x.device)


def layer_norm(*, eps: str | float, weight: str | None = None, bias: str | None = None) -> Callable[[Forward], Forward]:
    """Declare that a `forward` is LayerNorm over the last dimension. Strings name attributes of the module."""
    return functools.partial(_fused, eps=eps, weight=weight, bias=bias, centre=True)


def rms_norm(*, eps: str | float, weight: str | None = None) -> Callable[[Forward], Forward]:
    """Declare that a `forward` is RMSNorm over the last dimension. Strings name attributes of the module."""
    return functools.partial(_fused, eps=eps, weight=weight, bias=None, centre=False)


def _fused(written: Forward, *, eps: str | float, weight: str | None, bias: str | None, centre: bool) -> Forward:
    agrees: list[bool] = []

    @functools.wraps(written)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if settings.recipe is None or len(args) != 1 or kwargs or torch.jit.is_tracing():
            return written(self, *args, **kwargs)
        x, epsilon = args[0], getattr(self, eps) if isinstance(eps, str) else eps
        gain, shift = getattr(self, weight) if weight else None, getattr(self, bias) if bias else None
        with torch_private.unobserved():  # a running model's mode would otherwise see each `.dtype` and `.shape`
            shape = x.shape[-1:] if fits(x, gain, shift, epsilon) else None
        if shape is None:
            return written(self, x)
        if not torch.compiler.is_compiling() and not agrees and not torch_private.in_function_transform():
            agrees.append(_agrees(functools.partial(written, self), x, gain, shift, epsilon, centre))
            if agrees[0]:
                confirmed[type(self)] = Declaration(forward, eps, weight, bias, centre)
            else:
                activity.note(f"{type(self).__name__} is not fused: it no longer computes what its decorator says")
        if agrees == [False]:
            return written(self, x)
        if thread.mode is None and prefers_triton(x):
            return normalize(x, restore(gain), restore(shift), epsilon, centre=centre)
        if centre:  # as an op, so that the lists and the level apply as they do to nn.LayerNorm
            return torch.layer_norm(x, shape, gain, shift, epsilon)
        return torch.rms_norm(x, shape, gain, epsilon)

    return forward


def fits(x: Any, gain: Any, shift: Any, eps: Any) -> bool:
    if not isinstance(x, Tensor) or not isinstance(eps, (int, float)) or x.dim() == 0:
        return False
    dtypes = (torch.float32,) if thread.mode is None else (torch.float32, thread.mode.low)
    if x.dtype not in dtypes:
        return False
    for vector in (gain, shift):
        if vector is not None and not (
            isinstance(vector, Tensor) and vector.shape == x.shape[-1:] and vector.dtype in dtypes
        ):
            return False
    return True


@torch.no_grad()
def _agrees(written: Forward, x: Tensor, gain: Any, shift: Any, eps: float, centre: bool) -> bool:
    """The user may edit the method after conversion. One row is small enough for epsilon to matter."""
    wave = torch.arange(x.shape[-1], device=x.device, dtype=torch.float32).sin() + 0.5
    probe = torch.stack([wave, wave * eps**0.5 if eps else wave]).view(2, *[1] * (x.dim() - 2), -1)
    mode, thread.mode = thread.mode, None
    try:
        with torch_private.unobserved():  # this is no use of the weights in fp32
            expected = normalize_reference(probe, restore(gain), restore(shift), eps, centre=centre)
            return torch.allclose(written(probe), expected, rtol=1e-3, atol=1e-4)
    finally:
        thread.mode = mode
