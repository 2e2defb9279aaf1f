"""A wide output layer and its cross-entropy, without fp32 logits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import autohalf_kernels as kernels

from ..casting.cast_rules import in_fp32
from ..casting.context import CastContext, Op
from ..casting.layouts import as_reshape, may_stamp, stamp
from ..core import activity, torch_private
from ..core.refusals import FastPath, refuse
from ..core.state import runtime
from ..core.tensors import METADATA, map_operands

# Below these, the extra launches cost the host more than the GPU saves.
MANY_LOGITS, WIDE_LAYER = 1 << 22, 2048
_PARAMETERS = ("input", "target", "weight", "size_average", "ignore_index", "reduce", "reduction", "label_smoothing")
_REARRANGING = frozenset({"reshape", "flatten", "transpose", "permute", "squeeze", "unsqueeze", "__getitem__"})


def is_odd_and_wide(x: Tensor, weight: Tensor) -> bool:
    if weight.dim() != 2 or weight.shape[0] < WIDE_LAYER or weight.shape[0] % 8 == 0:
        return False
    plain = type(x) is Tensor and x.is_cuda and not x.is_nested and x.dim() > 1
    return plain and x.numel() // x.shape[-1] * len(weight) >= MANY_LOGITS


def odd_linear(mode: CastContext, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """With gaps after its rows, `reshape` and `flatten` copy the result. So a dense one is watched for writes first."""
    if not mode.gaps_rows:
        result = F.linear(x, weight, bias)
        if mode.policy.may_gap_rows and may_stamp():
            if result.is_inference():  # which counts no writes
                with torch.inference_mode(False):
                    result = result.clone()
            mode.dense_results.append(stamp(result))
        return result
    if torch.compiler.is_compiling() or torch_private.in_function_transform():
        extra = -len(weight) % 64
        padded = F.linear(x, F.pad(weight, (0, 0, 0, extra)), None if bias is None else F.pad(bias, (0, extra)))
        return padded[..., : len(weight)]
    return kernels.aligned_linear(x, weight, bias)


def _suits_the_kernel(logits: Any) -> bool:
    recipe = runtime.recipe
    if recipe is None or not recipe.fuse_loss or recipe.kernels == "torch" or type(logits) is not Tensor:
        return False
    large = logits.dim() > 1 and not logits.is_nested and logits.numel() >= MANY_LOGITS
    return large and not torch_private.in_function_transform() and kernels.triton_runs_on(logits.device)


def _unfused(cause: str) -> Any:
    if not torch.compiler.is_compiling():
        refuse(FastPath.FUSED_LOSS, "the loss", cause, quiet=True)


def _fused_loss(args: tuple, kwargs: dict) -> Tensor | None:
    given = {**dict(zip(_PARAMETERS, args, strict=False)), **kwargs}
    logits, target = given.pop("input"), given.pop("target")
    if any([given.pop(name, None) is not None for name in ("weight", "size_average", "reduce")]):  # noqa: C419
        return _unfused("it has class weights or an outdated option")
    if not _suits_the_kernel(logits):
        return _unfused("the logits are few, or the recipe or the machine rules the kernel out")
    if target.dtype != torch.int64 or target.shape != (len(logits), *logits.shape[2:]):
        return _unfused("its targets are not class indices")
    if logits.stride(1) != 1:
        return _unfused("the classes of a sample do not lie side by side in memory")
    if not torch.compiler.is_compiling():
        activity.count(activity.Event.FUSED_LOSS)
    loss = kernels.cross_entropy(logits.movedim(1, -1).reshape(-1, logits.shape[1]), target.reshape(-1), **given)
    return loss.view(target.shape) if loss.dim() else loss


def cross_entropy(mode: CastContext, op: Op, args: tuple, kwargs: dict) -> Any:
    """Inside a model. Under torch.compile the compiler fuses the upcast into the loss."""
    if not torch.compiler.is_compiling() and args and args[0].dtype == mode.low:
        loss = _fused_loss(args, kwargs)
        if loss is not None:
            return loss
    return in_fp32(mode, op, args, kwargs)


def as_logits(result: Any, low: torch.dtype) -> Tensor | None:
    return result.as_subclass(Logits) if _suits_the_kernel(result) and result.dtype == low else None


class Logits(Tensor):
    """A model's 16-bit result, which cross-entropy reads as it is and every other op reads as fp32."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        with torch_private.subclasses_unobserved():
            if func == Tensor.dtype.__get__:  # type: ignore[attr-defined]
                return torch.float32
            if func in METADATA:
                return func(*args, **kwargs)
            if args and type(args[0]) is cls:
                own = (args[0].as_subclass(Tensor), *args[1:])
                if name in ("contiguous", "float"):
                    return args[0]
                if name == "view" or name in _REARRANGING:
                    moved = as_reshape(name, own, kwargs) if name == "view" else func(*own, **kwargs)
                    return moved.as_subclass(cls)
                if name == "argmax":
                    return func(*own, **kwargs)
                if func is F.cross_entropy and (loss := _fused_loss(own, kwargs)) is not None:
                    return loss
            args, kwargs = map_operands(lambda t: t.as_subclass(Tensor).float() if type(t) is cls else t, args, kwargs)
            return func(*args, **kwargs)
