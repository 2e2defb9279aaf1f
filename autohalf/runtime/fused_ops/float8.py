"""Large linear layers in float8, by torchao's tensorwise recipe.

Only code that the runtime compiles uses it. Eagerly, the scaling and casting cost more than the product saves. So the
first passes, evaluation and the reference of every audit are in bf16.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..casting.context import CastContext
from ..core import torch_private
from ..core.refusals import FastPath, first_line, refuse
from ..core.state import ModelState
from ..core.thread_state import thread

# torchao's filter: both sizes are multiples of 16, and a layer with this few inputs and this few outputs gains nothing.
MULTIPLE, FEW_INPUTS, FEW_OUTPUTS = 16, 4096, 1024
NARROWEST = 1024  # that filter would pass an adapter's second layer, whose product is all casts
FEWEST_ROWS = 2048  # each pass casts the weight anew, which fewer tokens do not pay for
FIRST_CAPABILITY = (8, 9)
OPERAND_DIGITS, GRADIENT_DIGITS = 4, 3  # the binary digits of e4m3 and of e5m2

Shape = tuple[int, ...]


class Layers:
    """One model's. They are told apart by their weights' shapes, since its blocks share their compiled code."""

    def __init__(self) -> None:
        self.weights: dict[Shape, set[int]] = {}  # the ids of those that its first passes have multiplied by
        self.last: Shape = ()
        self.chosen: tuple[Shape, ...] = ()
        self.were_traced = False

    def choose(self) -> None:
        """An output layer comes last, or is the only one of its shape."""
        repeated = (shape for shape, ids in self.weights.items() if len(ids) > 1 and shape != self.last)
        self.chosen = tuple(filter(_is_large, repeated))


def _is_large(shape: Shape) -> bool:
    outputs, inputs = shape
    is_aligned = outputs % MULTIPLE == 0 and inputs % MULTIPLE == 0
    return is_aligned and min(shape) >= NARROWEST and (inputs > FEW_INPUTS or outputs > FEW_OUTPUTS)


def obstacle_of(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.hip:
        return "it does not run on an NVIDIA GPU"
    if (found := torch.cuda.get_device_capability(device)) < FIRST_CAPABILITY:
        name = torch.cuda.get_device_name(device)
        return f"{name} has compute capability {found[0]}.{found[1]}, and float8 needs 8.9, as on an RTX 40 or an H100"
    return None


def load_torchao() -> str | None:
    """Returns why it cannot be loaded, if so."""
    try:
        _torchao()
    except Exception as error:  # a release that was built for another torch fails in many ways
        is_missing = isinstance(error, ModuleNotFoundError) and error.name == "torchao"
        return "torchao is not installed" if is_missing else f"torchao cannot be loaded ({first_line(error)})"
    torch.compiler.allow_in_graph(_product)
    return None


@functools.cache
def _torchao() -> Callable[[Tensor, Tensor], Tensor]:
    """What its layer does with a matrix and a weight, under the default settings."""
    import torchao.float8.float8_linear as ao

    layer = ao.Float8Linear(MULTIPLE, MULTIPLE, config=ao.Float8LinearConfig(), device="meta")
    function, settings = ao.matmul_with_hp_or_float8_args, (layer.linear_mm_config, layer.config)
    return lambda rows, weight: function.apply(rows, weight.t(), *settings)


def _product(x: Tensor, weight: Tensor) -> Tensor:
    rows = _torchao()(x.reshape(-1, x.shape[-1]), weight)
    # A Function's result that is a view must not be written to. The compiler removes the copy.
    return rows.clone().view(*x.shape[:-1], weight.shape[0])


def note_layer(mode: CastContext, weight: Tensor) -> None:
    if torch.compiler.is_compiling() or mode.profile is None or mode.policy.model is None:
        return
    if mode.policy.model.is_sharded:
        refuse(FastPath.FLOAT8, mode.policy.name, "it is sharded, and a sharded model is not compiled")
    elif weight.dim() == 2 and not torch_private.in_backward():  # a checkpoint recomputes earlier layers there
        layers = mode.policy.model.part(Layers)
        layers.last = tuple(weight.shape)
        if isinstance(weight, nn.Parameter):
            layers.weights.setdefault(layers.last, set()).add(id(weight))


def linear(mode: CastContext, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """Given operands in 16 bits. None if the product stays in 16 bits."""
    is_traced = torch.compiler.is_compiling()
    if not torch.is_grad_enabled() or mode.low != torch.bfloat16 or not (is_traced or thread.probe is not None):
        return None
    if is_traced and not _is_compiled_by_the_runtime():
        return None
    if (model := mode.policy.model) is None or not _suits(model, x, weight):
        return None
    if is_traced:
        _note_tracing()
        result = _product(x, weight)
    elif thread.probe.imitates_float8 and model.part(Layers).were_traced:
        thread.probe.has_imitated_float8 = True
        result = _imitation(x, weight, thread.probe.disturbance)
    else:
        return None
    return result if bias is None else result + bias


def _suits(model: ModelState, x: Tensor, weight: Tensor) -> bool:
    if tuple(weight.shape) not in model.part(Layers).chosen or x.is_nested:
        return False
    rows = x.numel() // weight.shape[1]  # the weight's gradient is a sum over them
    has_suitable_rows = _holds(rows >= FEWEST_ROWS) and _holds(rows % MULTIPLE == 0)
    return has_suitable_rows and model.module().training  # type: ignore[union-attr]


def _holds(condition: bool) -> bool:
    """False if only the data can tell, as with the tokens that a router gives to an expert."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # it takes long to import

    return guard_or_false(condition)


@torch_private.runs_while_tracing
def _is_compiled_by_the_runtime() -> bool:
    if thread.compiled_models is None:
        cause, remedy = "autohalf cannot audit it", "Switch the script's torch.compile off, and --compile takes over."
        refuse(FastPath.FLOAT8, "code that the script compiles itself", cause, remedy)
    return thread.compiled_models is not None


@torch_private.runs_while_tracing
def _note_tracing() -> bool:
    for model in thread.compiled_models.values() or [thread.running_model]:
        layers = model.part(Layers)
        layers.were_traced = bool(layers.chosen)
    return True


def _imitation(x: Tensor, weight: Tensor, seed: int) -> Tensor:
    """What float8 should cost: its few digits, but not its narrow range, and none of torchao's code."""
    scale = 1.0 + seed / 9.7  # each draw rounds to another grid
    with torch_private.unobserved():
        x, weight = (_Rounding.apply(operand, scale, OPERAND_DIGITS, 0) for operand in (x, weight))
        return _Rounding.apply(nn.functional.linear(x, weight), scale, 0, GRADIENT_DIGITS)


class _Rounding(torch.autograd.Function):
    """Of a tensor and of its gradient, each to so many binary digits, or with 0 not at all."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, scale: float, digits: int, gradient_digits: int) -> Tensor:
        ctx.rounding = scale, gradient_digits
        return _rounded(tensor, scale, digits)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _rounded(gradient, *ctx.rounding), None, None, None


def _rounded(tensor: Tensor, scale: float, digits: int) -> Tensor:
    if not digits:
        return tensor.clone()
    scaled = tensor.float() * scale
    split = scaled * (2.0 ** (24 - digits) + 1)  # Veltkamp's splitting, of fp32's 24 digits
    return ((split - (split - scaled)) / scale).to(tensor.dtype)
