"""Handlers for the ops that 16 bits speed up, and for those that produce O2's activations."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..casting import layouts, sdpa_backend
from ..casting.cast_rules import (
    as_given,
    both_low,
    in_16_bits,
    in_fp32,
    note_squashed,
    retry_in_fp32,
    saturate,
    unlisted,
)
from ..casting.context import CastContext, Op
from ..core import torch_private
from ..core.refusals import FastPath, refuse
from ..core.state import runtime
from ..core.tensors import map_operands, operands
from ..core.thread_state import thread
from ..fused_ops import float8, norms, output_layer
from ..fused_ops.attention_kernel import ABSORBING

# A sum of this many products of activations, as in a Gram matrix, is likely to pass 65504.
LONG_CONTRACTION = 4096
LARGE_INPUT = 256.0  # bf16 holds no larger whole number exactly
TOLERATED_ROUNDING = 0.03  # of a feature's own spread
FEW_FEATURES, FEW_COORDINATES = 64, 4
LARGE_TABLE = 1 << 20  # in a small one, few rows sum up the whole batch's gradients


def layer(mode: CastContext, op: Op, args: tuple, kwargs: dict) -> Any:
    """The commonest product, so the usual case takes the shortest way."""
    wants_float8 = mode.policy.recipe.float8 and op is F.linear and len(args) > 1
    if wants_float8:
        float8.note_layer(mode, args[1])
    if len(args) < 2 or not mode.casting() or not _is_usual(mode, args[0], args[1], kwargs):
        if len(args) < 2 or not _suits_16_bits(mode, list(operands(args, kwargs))):
            return product(mode, op, args, kwargs)
        args, kwargs = map_operands(mode.downcast, args, kwargs)
    else:
        bias = args[2:3] if len(args) < 3 or args[2] is None else (mode.downcast(args[2]),)
        args = (_downcast_input(mode, args[0]), mode.downcast(args[1]), *bias, *args[3:])
    try:
        if wants_float8 and (result := float8.linear(mode, *args, **kwargs)) is not None:
            return result
        if op is F.linear and output_layer.is_odd_and_wide(args[0], args[1]):
            return output_layer.odd_linear(mode, *args, **kwargs)
        if op is not F.linear and mode.policy.channels_last:
            return layouts.in_channels_last(op, *args, **kwargs)
        return op(*args, **kwargs)
    except RuntimeError as error:
        return retry_in_fp32(mode, op, args, kwargs, error)


def _is_usual(mode: CastContext, x: Tensor, weight: Tensor, kwargs: dict) -> bool:
    if kwargs or x.layout != torch.strided:
        return False
    if weight.dtype == mode.low:
        return x.dtype in (mode.low, torch.float32)
    if type(weight) is not nn.Parameter or weight.dtype != torch.float32 or torch.compiler.is_compiling():
        return False
    return x.dtype == mode.low or bool(runtime.weight(weight).input_verdicts.get(None))


def _downcast_input(mode: CastContext, x: Tensor) -> Tensor:
    """Query, key and value layers follow each other on one input."""
    if x.dtype == mode.low:
        return x
    if torch.compiler.is_compiling() or x.grad_fn is None or not torch.is_grad_enabled():
        return mode.downcast(x)
    last, version = mode.last_input, torch_private.version_of(x)
    if last is None or last[0] is not x or last[1] != version:
        last = mode.last_input = x, version, mode.downcast(x)
    return last[2]


def product(mode: CastContext, op: Op, args: tuple, kwargs: dict) -> Any:
    if mode.low == torch.bfloat16 and both_low(mode, args) and mode.casting():
        return unlisted(mode, op, args, kwargs)
    if not _suits_16_bits(mode, list(operands(args, kwargs))):
        return in_fp32(mode, op, args, kwargs)
    downcast = map_operands(mode.downcast, args, kwargs)
    try:
        return op(*downcast[0], **downcast[1])
    except RuntimeError as error:
        return retry_in_fp32(mode, op, *downcast, error)


def _suits_16_bits(mode: CastContext, tensors: list[Tensor]) -> bool:
    if not mode.casting():
        return False
    for tensor in tensors:
        if tensor.dtype not in (torch.float32, mode.low) or tensor.layout != torch.strided:
            return False
    weights = [tensor for tensor in tensors if _is_weight(tensor)]
    others = [tensor for tensor in tensors if not _is_weight(tensor)]
    if weights and others and _projects_coordinates(others[0], weights[0]):
        return False
    if weights:
        return not others or others[0].dtype == mode.low or _input_survives(mode, others[0], weights[0])
    if mode.low == torch.float16 and tensors[0].dim() > 0 and tensors[0].shape[-1] > LONG_CONTRACTION:
        return False
    # With no weight and no activation this is a product of data and constants: positions times frequencies, say.
    return (
        mode.low in [tensor.dtype for tensor in tensors]
        or False not in [t.requires_grad for t in tensors]
        or (len(tensors) > 1 and tensors[1].requires_grad and not tensors[1].is_leaf)
    )


def _projects_coordinates(given: Tensor, weight: Tensor) -> bool:
    """By fixed frequencies, as Fourier features do. The phases need all their digits, and the product costs nothing."""
    is_constant = not weight.requires_grad and weight.dim() <= 2 and given.dtype == torch.float32
    return is_constant and given.dim() > 0 and given.shape[-1] <= FEW_COORDINATES


def _is_weight(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return isinstance(tensor, nn.Parameter)
    return isinstance(tensor, nn.Parameter) or isinstance(torch_private.base_of(tensor), nn.Parameter)


def _input_survives(mode: CastContext, given: Tensor, weight: Tensor) -> bool:
    """Look once at what a layer is fed. Years, prices and raw timesteps lose their meaning in 16 bits."""
    if torch.compiler.is_compiling():
        known = mode.policy.fp32_weights.by_id
        return not known or id(weight) not in known
    if torch_private.in_function_transform() or type(given) is not Tensor:
        return True
    whole = weight if isinstance(weight, nn.Parameter) else torch_private.base_of(weight)
    verdicts, part = (
        runtime.weight(whole).input_verdicts,
        None if whole is weight else (weight.storage_offset(), weight.shape),
    )
    if part not in verdicts:
        if (
            given.numel() == 0
            or thread.stand_ins is not None
            or (given.is_cuda and torch.cuda.is_current_stream_capturing())
        ):
            return True
        with thread.having(in_bookkeeping=True):
            verdicts[part] = _rounds_harmlessly(given.detach(), mode.low, is_input=given.grad_fn is None)
            if not verdicts[part]:
                cause = f"its input, which reaches {given.abs().max():.4g}, would not survive 16 bits"
                refuse(FastPath.MIXED_PRECISION, _layer_name(mode, whole), cause, "Standardising the input would help.")
    if not verdicts[part] and thread.stand_ins is None and whole not in mode.policy.fp32_weights:
        mode.policy.fp32_weights.set(whole, True)
    return verdicts[part]


def _layer_name(mode: CastContext, weight: Tensor) -> str:
    model = mode.policy.model.module() if mode.policy.model else None
    names = (name for name, own in (model.named_parameters() if model is not None else ()) if own is weight)
    path = next(names, "").removesuffix("weight").rstrip(".")
    return f"{mode.policy.name}.{path}".rstrip(".")


def _rounds_harmlessly(values: Tensor, low: torch.dtype, *, is_input: bool) -> bool:
    if values.abs().max() > LARGE_INPUT:
        is_activation = not is_input or (values.dim() > 1 and values.shape[-1] > FEW_FEATURES)  # of frozen layers, say
        return low == torch.bfloat16 and is_activation and not _has_raw_features(values)
    if not is_input:
        return True
    rows = values.reshape(-1, values.shape[-1] if values.dim() > 0 and values.shape[-1] <= FEW_FEATURES else 1)
    error = (rows - rows.to(low)).square().mean(0).sqrt()
    spread = (rows - rows[0]).square().mean(0).sqrt()
    return len(rows) < 4 or not ((spread > 0) & (error > TOLERATED_ROUNDING * spread)).any()


def _has_raw_features(values: Tensor) -> bool:
    """Such as a year or a timestep that was concatenated to activations: it is large in most rows, or a whole number.

    A pretrained network's outliers are neither, and lose no more in bf16 than its other activations do.
    """
    for dim in {values.dim() - 1, min(1, values.dim() - 1)}:  # a convolution's features are its channels
        features = torch.atleast_1d(values).movedim(dim, 0).reshape(values.shape[dim] if values.dim() else 1, -1)
        features = features[features.abs().amax(1) > LARGE_INPUT]
        is_usually_large = (features.abs() > LARGE_INPUT).float().mean(1) > 0.5
        is_rounded = (features != features.bfloat16()).any(1)
        if (is_rounded & (is_usually_large | (features == features.round()).all(1))).any():
            return True
    return False


def attention(mode: CastContext, op: Op, args: tuple, kwargs: dict) -> Any:
    if not mode.casting() or args[0].dtype == torch.float64:
        return in_fp32(mode, op, args, kwargs)
    is_plain = op is F.scaled_dot_product_attention
    masks = [*args[3:4]] if is_plain else [value for name, value in kwargs.items() if name.endswith("_mask")]
    masks = [mask for mask in masks if isinstance(mask, Tensor) and mask.dtype == torch.float32]
    if masks and mode.low == torch.float16:
        # Beside -1e9 the original's scores vanish, and a row that is masked whole gets equal weights.
        if is_plain:
            args = (args[0] * (masks[0].detach().amax(-1, keepdim=True) > -ABSORBING), *args[1:])
        elif _has_absorbing_masks(mode, masks):
            return in_fp32(mode, op, args, kwargs)

    def finite(mask: Any) -> Any:
        return saturate(mask, mode.low) if isinstance(mask, Tensor) and mask.dtype == torch.float32 else mask

    def weight(value: Any) -> Any:
        return mode.downcast(value) if isinstance(value, nn.Parameter) else value

    if is_plain and len(args) > 3:
        args = (*args[:3], finite(args[3]), *args[4:])
    args = tuple([weight(value) for value in args])
    kwargs = {name: finite(value) if name.endswith("_mask") else weight(value) for name, value in kwargs.items()}
    return sdpa_backend.in_a_suitable_kernel(mode, op, args, kwargs)


def _has_absorbing_masks(mode: CastContext, masks: list[Tensor]) -> bool:
    """nn.MultiheadAttention's queries are out of reach. Looking waits for the GPU, so first passes and audits do it."""
    policy = mode.policy
    if not torch.compiler.is_compiling() and not policy.has_absorbing_masks and (mode.profile or thread.probe):
        with thread.having(in_bookkeeping=True):
            policy.has_absorbing_masks = any((mask.isfinite() & (mask < -ABSORBING)).any() for mask in masks)
        if policy.has_absorbing_masks:
            policy.note_change()
            cause = "its mask holds numbers such as -1e9, which fp16 lacks"
            refuse(
                FastPath.MIXED_PRECISION,
                f"the MultiheadAttention of {policy.name}",
                cause,
                "A boolean mask, or bf16, would work.",
            )
    return policy.has_absorbing_masks


def recurrent(mode: CastContext, op: Op, args: tuple, kwargs: dict) -> Any:
    if mode.device_type != "cuda":
        return in_16_bits(mode, op, args, kwargs)
    # Under autocast cuDNN's RNNs may run in fp16 whichever type was asked for, which needs loss scaling.
    if mode.low == torch.float16 and mode.casting():
        return unlisted(mode, op, *map_operands(mode.upcast, args, kwargs))
    return in_fp32(mode, op, args, kwargs)


def then_downcast(mode: CastContext, op: Op, args: tuple, kwargs: dict) -> Any:
    result = in_fp32(mode, op, args, kwargs)
    return mode.downcast(result) if mode.casting() else result


def looks_up_in_16_bits(mode: CastContext, args: tuple, kwargs: dict) -> bool:
    """Only O3 has a 16-bit table at no cost. `max_norm` writes to the table, and a sparse gradient must stay fp32."""
    is_plain_embedding = len(args) == 2 and kwargs.get("max_norm") is None and kwargs.get("sparse") is False
    if mode.policy.recipe.level != "O3" or not is_plain_embedding or "mode" in kwargs or not mode.casting():
        return False
    return isinstance(args[1], nn.Parameter) or args[1].dtype == mode.low


def _has_copy(mode: CastContext, table: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return thread.weight_casts is not None
    has_leaf = thread.stand_ins is not None and thread.stand_ins.bf16_leaf(table) is not None
    return table.dtype == mode.low or has_leaf or runtime.weight(table).copy is not None


def lookup(mode: CastContext, op: Op, args: tuple, kwargs: dict) -> Any:
    if looks_up_in_16_bits(mode, args, kwargs) and _has_copy(mode, args[1]):
        table = mode.downcast(args[1])
        if table.is_cuda and table.numel() >= LARGE_TABLE:
            return op(args[0], table, **kwargs)
        return op(args[0], table.float(), **kwargs).to(mode.low)  # so that a row's gradients are summed in fp32
    learned = any([isinstance(t, nn.Parameter) or t.requires_grad for t in operands(args, kwargs)])  # noqa: C419
    return (then_downcast if learned else in_fp32)(mode, op, args, kwargs)


def softmax(mode: CastContext, op: Op, args: tuple, kwargs: dict) -> Any:
    """Attention weights go on to a product and can be 16-bit. Class probabilities may meet a logarithm."""
    scores, dim = args[0] if args else None, args[1] if len(args) > 1 else kwargs.get("dim")
    if scores is None or not mode.casting() or dim not in (-1, scores.dim() - 1):
        return in_fp32(mode, op, args, kwargs)
    if scores.dim() < 3 or (scores.dim() == 3 and scores.shape[1] != scores.shape[2]):
        return in_fp32(mode, op, args, kwargs)
    weights = mode.downcast(as_given(mode, op, args, kwargs))
    return note_squashed(mode, weights, scores, -1) if scores.dim() == 3 else weights


def row_norm(mode: CastContext, op: Op, args: tuple, kwargs: dict) -> Any:
    centre = op.__name__ == "layer_norm"
    names = ("input", "normalized_shape", "weight", *(("bias",) if centre else ()), "eps")
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    x = given["input"]
    is_low = mode.low_activations and mode.casting() and x.dtype != torch.float64
    gain, shift = given.get("weight"), given.get("bias")
    if is_low:
        gain, shift = None if gain is None else mode.downcast(gain), None if shift is None else mode.downcast(shift)
    # An audit's fp32 pass would have a kernel compiled that nothing else uses.
    may_fuse = mode.policy.recipe.fuse_norms and not (mode.in_fp32_module and thread.probe)
    if may_fuse and len(given["normalized_shape"]) == 1 and norms.prefers_triton(x):
        eps = given.get("eps", 1e-5 if centre else None)
        eps = torch.finfo(torch.float32).eps if eps is None else eps
        return norms.normalize(x, gain, shift, eps, centre=centre, out_dtype=mode.low if is_low else torch.float32)
    if not is_low:
        # On a GPU, autocast itself upcasts this op's operands.
        return op(*args, **kwargs) if centre and x.is_cuda and mode.casting() else in_fp32(mode, op, args, kwargs)
    vectors = (gain, shift) if centre else (gain,)
    args = (x, given["normalized_shape"], *vectors, *([given["eps"]] if "eps" in given else []))
    return (in_16_bits if centre and x.dtype == mode.low else then_downcast)(mode, op, args, {})
