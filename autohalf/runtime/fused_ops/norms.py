"""Runs a hand-written LayerNorm or RMSNorm as one fused op, leaving its class and parameters as they are."""

import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autohalf_kernels import normalize, normalize_reference, triton_runs_on

from ..core import torch_private
from ..core.owned import ByObject
from ..core.refusals import FastPath, refuse
from ..core.state import runtime
from ..core.thread_state import thread

Forward = Callable[..., Any]

# Below this, launching a Triton kernel from Python costs the host more than the GPU saves.
WORTH_A_LAUNCH = 1 << 24


class Declaration(NamedTuple):
    """What a decorator says of a `forward`."""

    forward: Forward
    written: Forward
    eps: str | float
    weight: str | None
    bias: str | None
    centre: bool


class Verdicts:
    """Whether each decorated module was seen to compute what its decorator says."""

    def __init__(self) -> None:
        self.confirmed: ByObject[Declaration] = ByObject()
        self.refuted: ByObject[bool] = ByObject()


def prefers_triton(x: Tensor) -> bool:
    recipe = runtime.recipe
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
    def fused(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if runtime.recipe is None or len(args) != 1 or kwargs or torch.jit.is_tracing():
            return written(self, *args, **kwargs)
        x, epsilon = args[0], getattr(self, eps) if isinstance(eps, str) else eps
        gain, shift = getattr(self, weight) if weight else None, getattr(self, bias) if bias else None
        if not torch.compiler.is_compiling() and thread.watcher is not None:
            thread.watcher.snapshot.learn_attributes(name for name in (eps, weight, bias) if isinstance(name, str))
        with torch_private.unobserved():  # a running model's mode would otherwise see each `.dtype` and `.shape`
            shape = x.shape[-1:] if fits(x, gain, shift, epsilon) else None
        if shape is None:
            return written(self, x)
        if not _is_as_declared(self, declared, (x, gain, shift, epsilon)):
            return written(self, x)
        if thread.mode is None and prefers_triton(x):
            return normalize(x, gain, shift, epsilon, centre=centre)
        if centre:  # as an op, so that the lists and the level apply as they do to nn.LayerNorm
            return torch.layer_norm(x, shape, gain, shift, epsilon)
        return torch.rms_norm(x, shape, gain, epsilon)

    forward = _in_place_of(written, fused)
    declared = Declaration(forward, written, eps, weight, bias, centre)
    return forward


def _in_place_of(written: Forward, _autohalf_forward: Forward) -> Forward:
    """TorchScript compiles the source of the wrapped method, but looks its names up in the wrapper's globals."""

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return _autohalf_forward(self, *args, **kwargs)

    moved = types.FunctionType(forward.__code__, written.__globals__, closure=forward.__closure__)
    return functools.update_wrapper(moved, written)


@torch_private.runs_while_tracing
def _has_refuted_any() -> bool:
    return bool(runtime.part(Verdicts).refuted.by_id)


def _is_as_declared(module: nn.Module, declared: Declaration, operands: tuple[Tensor, Any, Any, float]) -> bool:
    if torch.compiler.is_compiling():
        return not _has_refuted_any()  # asking about this module would tie the compiled code to it
    verdicts = runtime.part(Verdicts)
    if module in verdicts.confirmed or module in verdicts.refuted:
        return module in verdicts.confirmed
    if torch_private.in_function_transform() or thread.stand_ins is not None:
        return False  # it cannot be tried here
    if _agrees(functools.partial(declared.written, module), *operands, declared.centre):
        verdicts.confirmed.set(module, declared)
    else:
        verdicts.refuted.set(module, True)
        cause = "it no longer computes what its decorator says"
        refuse(FastPath.FUSED_NORM, type(module).__name__, cause, "Remove the decorator, or convert the script again.")
    return module in verdicts.confirmed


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
    with thread.having(mode=None, in_bookkeeping=True), torch_private.unobserved():  # no use of the weights in fp32
        wave = torch.arange(x.shape[-1], device=x.device, dtype=torch.float32).sin() + 0.5
        probe = torch.stack([wave, wave * eps**0.5 if eps else wave]).view(2, *[1] * (x.dim() - 2), -1)
        expected = normalize_reference(probe, gain, shift, eps, centre=centre)
        return torch.allclose(written(probe), expected, rtol=1e-3, atol=1e-4)
