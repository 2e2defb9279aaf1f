"""Handlers for the ops that 16 bits speed up, and for those that produce O2's activations."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..casting import layouts
from ..casting.cast_rules import Op, as_given, both_low, in_16_bits, in_fp32, retry_in_fp32, saturate, unlisted
from ..core import activity, torch_private
from ..core.tensors import map_operands, operands
from ..fused_ops import norms, output_layer
from ..params.bf16_weights import StoredParameter

if TYPE_CHECKING:
    from .policy import PrecisionMode

# A sum of this many products of activations, as in a Gram matrix, is likely to pass 65504.
LONG_CONTRACTION = 4096
LARGE_INPUT = 256.0  # bf16 holds no larger whole number exactly
TOLERATED_ROUNDING = 0.03  # of a feature's own spread
FEW_FEATURES = 64
PLANNED_ATTENTION_SHAPES = 4
LARGE_QUERIES = 1 << 23
LARGE_TABLE = 1 << 20  # in a small one, few rows sum up the whole batch's gradients


def layer(mode: "PrecisionMode", op: Op, args: tuple, kwargs: dict) -> Any:
    """The commonest product, so the usual case takes the shortest way."""
    if len(args) < 2 or not mode.casting() or not _is_usual(mode, args[0], args[1], kwargs):
        if len(args) < 2 or not _suits_16_bits(mode, list(operands(args, kwargs))):
            return product(mode, op, args, kwargs)
        args, kwargs = map_operands(mode.narrow, args, kwargs)
    else:
        bias = args[2:3] if len(args) < 3 or args[2] is None else (mode.narrow(args[2]),)
        args = (_narrow_input(mode, args[0]), mode.narrow(args[1]), *bias, *args[3:])
    try:
        if op is F.linear and output_layer.is_odd_and_wide(args[0], args[1]):
            return output_layer.odd_linear(*args, **kwargs)
        if op is not F.linear and mode.policy.channels_last:
            return layouts.in_channels_last(op, *args, **kwargs)
        return op(*args, **kwargs)
    except RuntimeError as error:
        return retry_in_fp32(mode, op, args, kwargs, error)


def _is_usual(mode: "PrecisionMode", x: Tensor, weight: Tensor, kwargs: dict) -> bool:
    if kwargs or x.layout != torch.strided:
        return False
    if type(weight) is StoredParameter or weight.dtype == mode.low:
        return x.dtype in (mode.low, torch.float32)
    if type(weight) is not nn.Parameter or weight.dtype != torch.float32 or torch.compiler.is_compiling():
        return False
    return x.dtype == mode.low or bool(mode.policy.input_verdicts.get((weight.data_ptr(), weight.shape)))


def _narrow_input(mode: "PrecisionMode", x: Tensor) -> Tensor:
    """Query, key and value layers follow each other on one input."""
    if x.dtype == mode.low:
        return x
    if torch.compiler.is_compiling() or x.grad_fn is None or not torch.is_grad_enabled():
        return mode.narrow(x)
    last, version = mode.last_input, torch_private.version_of(x)
    if last is None or last[0] is not x or last[1] != version:
        last = mode.last_input = x, version, mode.narrow(x)
    return last[2]


def product(mode: "PrecisionMode", op: Op, args: tuple, kwargs: dict) -> Any:
    if mode.low == torch.bfloat16 and both_low(mode, args) and mode.casting():
        return unlisted(mode, op, args, kwargs)
    if not _suits_16_bits(mode, list(operands(args, kwargs))):
        return in_fp32(mode, op, args, kwargs)
    narrowed = map_operands(mode.narrow, args, kwargs)
    try:
        return op(*narrowed[0], **narrowed[1])
    except RuntimeError as error:
        return retry_in_fp32(mode, op, *narrowed, error)


def _suits_16_bits(mode: "PrecisionMode", tensors: list[Tensor]) -> bool:
    if not mode.casting():
        return False
    for tensor in tensors:
        if tensor.dtype not in (torch.float32, mode.low) or tensor.layout != torch.strided:
            return False
    weights = [tensor for tensor in tensors if _is_weight(tensor)]
    others = [tensor for tensor in tensors if not _is_weight(tensor)]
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


def _is_weight(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return isinstance(tensor, nn.Parameter)
    return isinstance(tensor, nn.Parameter) or isinstance(torch_private.base_of(tensor), nn.Parameter)


def _input_survives(mode: "PrecisionMode", given: Tensor, weight: Tensor) -> bool:
    """Look once at what a layer is fed. Years, prices and raw timesteps lose their meaning in 16 bits."""
    if torch.compiler.is_compiling():
        return not mode.policy.wide_weights or id(weight) not in mode.policy.wide_weights
    if type(weight) is StoredParameter or torch_private.in_function_transform() or type(given) is not Tensor:
        return True
    verdicts, key = mode.policy.input_verdicts, (weight.data_ptr(), weight.shape)
    if key not in verdicts:
        if given.numel() == 0 or (given.is_cuda and torch.cuda.is_current_stream_capturing()):
            return True
        verdicts[key] = _rounds_harmlessly(given.detach(), mode.low, is_input=given.grad_fn is None)
        if not verdicts[key]:
            mode.policy.wide_weights.add(id(torch_private.base_of(weight)))
            activity.note(
                f"the layer with the {'x'.join(map(str, weight.shape))} weight stays in fp32: its input, "
                f"which reaches {given.abs().max():.4g}, would not survive 16 bits"
            )
    return verdicts[key]


def _rounds_harmlessly(values: Tensor, low: torch.dtype, *, is_input: bool) -> bool:
    if values.abs().max() > LARGE_INPUT:  # also an activation: raw values may have been concatenated to it
        return False
    if not is_input:
        return True
    rows = values.reshape(-1, values.shape[-1] if values.dim() > 0 and values.shape[-1] <= FEW_FEATURES else 1)
    error = (rows - rows.to(low)).square().mean(0).sqrt()
    spread = (rows - rows[0]).square().mean(0).sqrt()
    return len(rows) < 4 or not ((spread > 0) & (error > TOLERATED_ROUNDING * spread)).any()


def attention(mode: "PrecisionMode", op: Op, args: tuple, kwargs: dict) -> Any:
    if not mode.casting() or args[0].dtype == torch.float64:
        return in_fp32(mode, op, args, kwargs)

    def finite(mask: Any) -> Any:
        return saturate(mask, mode.low) if isinstance(mask, Tensor) and mask.dtype == torch.float32 else mask

    def weight(value: Any) -> Any:
        return mode.narrow(value) if isinstance(value, nn.Parameter) else value

    if op is F.scaled_dot_product_attention and len(args) > 3:
        args = (*args[:3], finite(args[3]), *args[4:])
    args = tuple([weight(value) for value in args])
    kwargs = {name: finite(value) if name.endswith("_mask") else weight(value) for name, value in kwargs.items()}
    return in_a_suitable_kernel(mode, op, args, kwargs)


def in_a_suitable_kernel(mode: "PrecisionMode", op: Op, args: tuple, kwargs: dict) -> Any:
    if torch.compiler.is_compiling() or not torch.backends.cuda.cudnn_sdp_enabled() or _suits_cudnn(mode, args):
        result = unlisted(mode, op, args, kwargs)
        return _with_gradient_in_its_layout(result) if op is F.scaled_dot_product_attention else result
    with cudnn_attention(allowed=False):
        return unlisted(mode, op, args, kwargs)


@contextlib.contextmanager
def cudnn_attention(*, allowed: bool) -> Iterator[None]:
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(before and allowed)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


def _with_gradient_in_its_layout(result: Tensor) -> Tensor:
    """Torch reuses cuDNN's backward plan whatever the gradient's strides, and is silently wrong if they have changed.

    The backward of a flattening makes them the same every time.
    """
    if not (result.is_cuda and result.requires_grad) or result.is_nested or result.dim() != 4:
        return result
    if result.is_contiguous():
        return result.view(-1).view(result.shape)
    heads_last = result.transpose(1, 2)
    return heads_last.reshape(-1).view(heads_last.shape).transpose(1, 2)


def _suits_cudnn(mode: "PrecisionMode", args: tuple) -> bool:
    """Its kernel is the fastest, but calling it costs the host more than that saves on a small batch."""
    is_large = isinstance(args[0], Tensor) and not args[0].is_nested and args[0].numel() >= LARGE_QUERIES
    return (is_large or mode.policy.recipe.graphs) and _is_early_shape(mode, args)


def _is_early_shape(mode: "PrecisionMode", args: tuple) -> bool:
    """In 16 bits torch may pick cuDNN's attention, which builds a plan for each new shape.

    Batches of varying length would pay for that at most steps. The answer for a shape never changes, so
    checkpointing recomputes with the kernel that it first used.
    """
    early = mode.policy.attention_shapes
    shape = tuple(tensor.shape for tensor in args[:2] if isinstance(tensor, Tensor) and not tensor.is_nested)
    if len(early) < PLANNED_ATTENTION_SHAPES:
        early.add(shape)
    return shape in early


def recurrent(mode: "PrecisionMode", op: Op, args: tuple, kwargs: dict) -> Any:
    if mode.device_type != "cuda":
        return in_16_bits(mode, op, args, kwargs)
    # Under autocast cuDNN's RNNs may run in fp16 whichever type was asked for, which needs loss scaling.
    if mode.low == torch.float16 and mode.casting():
        return unlisted(mode, op, *map_operands(mode.widen, args, kwargs))
    return in_fp32(mode, op, args, kwargs)


def then_narrowed(mode: "PrecisionMode", op: Op, args: tuple, kwargs: dict) -> Any:
    result = in_fp32(mode, op, args, kwargs)
    return mode.narrow(result) if mode.casting() else result


def looks_up_in_16_bits(mode: "PrecisionMode", args: tuple, kwargs: dict) -> bool:
    """Only O3 has a 16-bit table at no cost. `max_norm` writes to the table, and a sparse gradient must stay fp32."""
    is_plain_embedding = len(args) == 2 and kwargs.get("max_norm") is None and kwargs.get("sparse") is False
    if mode.policy.recipe.level != "O3" or not is_plain_embedding or "mode" in kwargs or not mode.casting():
        return False
    return isinstance(args[1], nn.Parameter) or args[1].dtype == mode.low


def lookup(mode: "PrecisionMode", op: Op, args: tuple, kwargs: dict) -> Any:
    if looks_up_in_16_bits(mode, args, kwargs) and (type(args[1]) is StoredParameter or args[1].dtype == mode.low):
        table = mode.narrow(args[1])
        if table.is_cuda and table.numel() >= LARGE_TABLE:
            return op(args[0], table, **kwargs)
        return op(args[0], table.float(), **kwargs).to(mode.low)  # so that a row's gradients are summed in fp32
    learned = any([isinstance(t, nn.Parameter) or t.requires_grad for t in operands(args, kwargs)])  # noqa: C419
    return (then_narrowed if learned else in_fp32)(mode, op, args, kwargs)


def softmax(mode: "PrecisionMode", op: Op, args: tuple, kwargs: dict) -> Any:
    """Attention weights go on to a product and can be 16-bit. Class probabilities may meet a logarithm."""
    scores, dim = args[0] if args else None, args[1] if len(args) > 1 else kwargs.get("dim")
    if scores is None or not mode.casting() or dim not in (-1, scores.dim() - 1):
        return in_fp32(mode, op, args, kwargs)
    if scores.dim() < 3 or (scores.dim() == 3 and scores.shape[1] != scores.shape[2]):
        return in_fp32(mode, op, args, kwargs)
    return mode.narrow(as_given(mode, op, args, kwargs))


def row_norm(mode: "PrecisionMode", op: Op, args: tuple, kwargs: dict) -> Any:
    centre = op.__name__ == "layer_norm"
    names = ("input", "normalized_shape", "weight", *(("bias",) if centre else ()), "eps")
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    x = given["input"]
    narrow = mode.narrow_activations and mode.casting() and x.dtype != torch.float64
    gain, shift = given.get("weight"), given.get("bias")
    if narrow:
        gain, shift = None if gain is None else mode.narrow(gain), None if shift is None else mode.narrow(shift)
    if mode.policy.recipe.fuse_norms and len(given["normalized_shape"]) == 1 and norms.prefers_triton(x):
        eps = given.get("eps", 1e-5 if centre else None)
        eps = torch.finfo(torch.float32).eps if eps is None else eps
        return norms.normalize(x, gain, shift, eps, centre=centre, out_dtype=mode.low if narrow else torch.float32)
    if not narrow:
        # On a GPU, autocast itself widens this op's operands.
        return op(*args, **kwargs) if centre and x.is_cuda and mode.casting() else in_fp32(mode, op, args, kwargs)
    vectors = (gain, shift) if centre else (gain,)
    args = (x, given["normalized_shape"], *vectors, *([given["eps"]] if "eps" in given else []))
    return (in_16_bits if centre and x.dtype == mode.low else then_narrowed)(mode, op, args, {})
