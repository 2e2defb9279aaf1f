"""Sits above a model's ops during an audit: it samples values, and can switch dropout off and disturb the weights."""

import collections
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..casting import op_tables as ops
from ..casting.policy import Policy
from ..core import torch_private
from ..core.origins import Location, script_location
from ..core.tensors import METADATA, map_nested, map_operands, operands, tensors_in
from ..core.thread_state import thread

SAMPLED = 1 << 14
# The most by which rounding changes a number, relative to it. fp16 is allowed twice its own, since it also underflows.
ROUNDING = {torch.bfloat16: 2.0**-8, torch.float16: 2.0**-10}

# What goes into these decides a loss or a whole number, however little of that the model's result shows.
_TELLING = ops.LOSSES | {"log_softmax", "logsumexp", "log", "round", "floor", "ceil", "long", "int", "bucketize"}
_DROPOUT_AT = {"scaled_dot_product_attention": 4, "multi_head_attention_forward": 10}


def sample(tensor: Any) -> Tensor | None:
    """Evenly spaced elements in fp32, on the tensor's device. The first is NaN if any element is."""
    with torch_private.unobserved(), thread.having(in_bookkeeping=True):
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_nested or not tensor.numel():
            return None
        if not tensor.is_floating_point() or torch_private.in_function_transform():
            return None
        plain = tensor.detach().as_subclass(Tensor)
        if plain.numel() <= SAMPLED:
            return plain.flatten().to(torch.float32, copy=True)
        # An odd stride, so that it does not stay in one column.
        places = torch.arange(0, plain.numel(), plain.numel() // SAMPLED | 1, device=plain.device)
        picked = plain.take(places).float()
        picked[:1] += torch.where(plain.amax().isnan(), torch.nan, 0.0)
        return picked


def differentiable_outputs(result: Any) -> dict[int, Tensor]:
    """By their places among all its tensors."""
    return {at: tensor for at, tensor in enumerate(tensors_in(result)) if type(tensor) is Tensor and tensor.grad_fn}


class Probe(TorchFunctionMode):
    def __init__(
        self,
        *,
        without_dropout: bool,
        disturbance: int = 0,
        low: torch.dtype = torch.bfloat16,
        draws_anew: bool = False,
        imitates_float8: bool = False,
    ) -> None:
        """`disturbance` seeds the noise on the weights. With 0 there is none."""
        super().__init__()
        self._without_dropout, self.disturbance = without_dropout, disturbance
        self._draws_anew, self._rounding = draws_anew, ROUNDING[low]
        self.imitates_float8, self.has_imitated_float8 = imitates_float8, False  # where compiled code uses it
        self.start_pass()

    def start_pass(self) -> None:
        self.samples: dict[tuple, Tensor] = {}
        self.outputs: dict[int, Tensor] = {}  # of the region itself
        self.locations: dict[tuple, Location] = {}
        self.modules: dict[nn.Module, Policy] = {}  # those that ran, in the order of their first calls
        self._counts: collections.Counter[str] = collections.Counter()
        self._seeds: dict[int, tuple[int, Tensor]] = {}

    def note_module(self, policy: Policy, module: nn.Module) -> None:
        self.modules[module] = policy

    def note_result(self, result: Any) -> None:
        for tensor in tensors_in(result):
            self._note("result", tensor)

    def note_outputs(self, result: Any) -> None:
        samples = {place: sample(output) for place, output in differentiable_outputs(result).items()}
        self.outputs = {place: picked for place, picked in samples.items() if picked is not None}

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if self._draws_anew and (first := next(operands(args, kwargs), None)) is not None:
            self._draws_anew = False
            for _ in range(self.disturbance):
                torch.rand(1, device=first.device)  # all later draws are others
        if name in _TELLING:
            self._note(name, args[0] if args else kwargs.get("input"))
        if self._without_dropout:
            if "dropout" in name and name != "native_dropout":
                return args[0] if args else kwargs["input"]
            args, kwargs = _without_dropout(name, args, kwargs)
        if not self.disturbance or func in METADATA or name in ("__get__", "__set__", "__setitem__"):
            return func(*args, **kwargs)
        if name in ops.RECURRENT:  # cuDNN wants its weights in one piece
            return map_nested(self._disturbed, func(*args, **kwargs))
        if name.endswith("_") and not name.endswith("__") or kwargs.get("max_norm") is not None:
            return func(*args, **kwargs)
        args, kwargs = map_operands(lambda t: self._disturbed(t) if isinstance(t, nn.Parameter) else t, args, kwargs)
        return func(*args, **kwargs)

    def _note(self, name: str, tensor: Any) -> None:
        if (picked := sample(tensor)) is not None:
            self._counts[name] += 1
            key = name, self._counts[name]
            self.samples[key], self.locations[key] = picked, script_location()

    def _disturbed(self, tensor: Tensor) -> Tensor:
        """By noise, since rounding would not move weights that were trained in 16 bits. Each use gets the same."""
        with torch_private.unobserved():
            is_plain = tensor.layout == torch.strided and (tensor.dtype == torch.float32 or tensor.dtype in ROUNDING)
            if not is_plain or torch_private.in_function_transform():
                return tensor
            seed = self._seeds.setdefault(id(tensor), (len(self._seeds), tensor))[0]
            generator = torch.Generator(tensor.device).manual_seed(seed + (self.disturbance << 20))
            noise = torch.empty_like(tensor, dtype=torch.float32)
            noise.uniform_(-self._rounding, self._rounding, generator=generator).mul_(tensor.detach())
            return (tensor + noise).to(tensor.dtype)  # a product would keep its factors for the backward pass


def _without_dropout(name: str, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    """It draws other masks in 16 bits than in fp32."""
    place = _DROPOUT_AT.get(name)
    if name in ops.RECURRENT:
        place = next((at for at, value in enumerate(args) if isinstance(value, float)), None)
    if place is not None and place < len(args):
        return (*args[:place], 0.0, *args[place + 1 :]), kwargs
    return args, ({**kwargs, "dropout_p": 0.0} if "dropout_p" in kwargs else kwargs)
