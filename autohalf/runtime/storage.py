"""O3: a weight lives as a bf16 half, which the model uses, and a low half, which only Adam reads.

The script keeps its own Parameter, with its shape, dtype and device, but emptied. Any op on it first puts the exact
fp32 values back, so saving, loading, copying and re-initialising need no special case. The next step stores it again.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autohalf_kernels import join, split

from . import activity, torch_private

# Restoring a weight this many times, each within so many steps of the last, costs more than storing it saves.
MOST_RESTORES, CLOSE_STEPS = 3, 20

METADATA = frozenset(
    [getattr(Tensor, name) for name in (
        "size", "dim", "numel", "nelement", "ndimension", "element_size", "is_floating_point", "is_complex",
        "get_device", "requires_grad_", "__len__", "__hash__",
    )]
    + [getattr(Tensor, name).__get__ for name in (
        "shape", "ndim", "dtype", "device", "layout", "requires_grad", "is_leaf", "grad_fn", "is_cuda", "is_cpu",
        "is_meta", "is_sparse", "is_nested", "is_quantized", "nbytes", "itemsize",
    )]
    + [Tensor.requires_grad.__set__, torch.is_floating_point, torch.is_complex, torch.numel]  # type: ignore[attr-defined]
)  # fmt: skip
_TORCHS_GRAD: Any = Tensor.grad


@dataclass
class Halves:
    high: Tensor  # keeps its address while the weight is restored, for the CUDA graphs that read it
    low: Tensor | None = None  # None while the weight is restored
    grad: Tensor | None = None  # bf16. While there is one, torch's own `.grad` is None
    grad_factor: Tensor | None = None  # from clipping, not yet applied to `grad`
    steps_stored: int = 0
    restores: int = 0


halves: dict[int, Halves] = {}  # by the id of the Parameter


class StoredParameter(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func not in METADATA:
            stored = [item for item in torch_private.tree_flatten((args, kwargs))[0] if type(item) is cls]
            for weight in stored:
                restore(weight)
            if stored:
                return func(*args, **kwargs)
        with torch_private.subclasses_unobserved():
            return func(*args, **kwargs)

    @property
    def grad(self) -> Tensor | None:
        widen_grads([self])
        with torch_private.unobserved():
            return torchs_grad(self)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        halves[id(self)].grad = None
        with torch_private.unobserved():
            _TORCHS_GRAD.__set__(self, value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def __deepcopy__(self, memo: dict) -> Any:
        return restore(self).__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return restore(self).__reduce_ex__(protocol)


torchs_grad: Callable[[Tensor], Tensor | None] = _TORCHS_GRAD.__get__


def restore(weight: Any) -> Any:
    """Make a stored weight, and its gradient, ordinary fp32 again."""
    if type(weight) is StoredParameter:
        widen_grads([weight])
        stored = halves[id(weight)]
        assert stored.low is not None
        if stored.high.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("autohalf: a weight stored in 16 bits is needed in fp32 while a CUDA graph is captured")
        with torch_private.unobserved(), torch.inference_mode(False), torch.no_grad():
            weight.data = join(stored.high, stored.low)
        weight.__class__, stored.low = nn.Parameter, None  # type: ignore[assignment]
        activity.events["weights restored to fp32"] += 1
    return weight


def restore_all(module: nn.Module) -> None:
    for weight in module.parameters() if halves else ():
        restore(weight)


def is_restored(weight: Tensor) -> bool:
    return id(weight) in halves and type(weight) is not StoredParameter


def store(weight: Tensor) -> bool:
    """Call right after an update, when no autograd graph can hold the weight. False if it never pays to ask again."""
    stored = halves.get(id(weight))
    if stored:
        stored.restores = stored.restores + 1 if stored.steps_stored < CLOSE_STEPS else 0
        if stored.restores >= MOST_RESTORES:
            step_down("the script uses them outside the model every few steps, as for a moving average")
            del halves[id(weight)]
            return False
    if obstacle := _obstacle(weight):
        step_down(obstacle)
        halves.pop(id(weight), None)
        return True
    high, low = split(weight.detach())
    if stored and (stored.high.shape, stored.high.device) == (high.shape, high.device):
        stored.high.copy_(high)
    else:
        stored = halves[id(weight)] = Halves(high)
        weakref.finalize(weight, halves.pop, id(weight), None)
    stored.low, stored.steps_stored = low, 0
    # NaN, so that code which gets at the memory without an op fails at once.
    weight.data = weight.new_full((), torch.nan).expand(weight.shape)
    weight.__class__ = StoredParameter
    _drop_grads_on_zeroing()
    activity.events["weights stored in 16 bits"] += 1
    return True


def step_down(reason: str) -> None:
    activity.note(f"some weights stay in fp32, as at O2: {reason}")


def _obstacle(weight: Tensor) -> str | None:
    if not weight.is_contiguous():
        return "they are not contiguous"
    if torch_private.has_gradient_hooks(weight):
        return "hooks use their gradients"
    memory = weight.untyped_storage()
    if not memory.resizable() or (weight.is_cpu and memory.is_shared()) or torch_private.is_aliased(weight):
        return "the script holds other tensors over the same memory, such as a state_dict()"
    return None


def take_grads(weights: Sequence[Tensor], grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Keep the bf16 gradients of stored weights. Returns the rest, for autograd to accumulate in fp32."""
    rest = list(grads)
    if not halves or torch.is_grad_enabled() or not torch_private.accumulates_all_grads():
        return rest
    widen_grads([weight for weight, grad in zip(weights, grads, strict=True) if grad is not None])
    with torch_private.unobserved():
        for index, (weight, grad) in enumerate(zip(weights, grads, strict=True)):
            is_first = grad is not None and type(weight) is StoredParameter and torchs_grad(weight) is None
            if is_first and grad is not None and grad.dtype == torch.bfloat16:
                stored = halves[id(weight)]
                stored.grad, stored.grad_factor, rest[index] = grad.contiguous(), None, None
    return rest


def widen_grads(weights: Sequence[Tensor]) -> None:
    """Turn the bf16 gradients that are kept for these weights into their fp32 `.grad`."""
    pairs = [(w, halves[id(w)]) for w in weights if type(w) is StoredParameter and halves[id(w)].grad is not None]
    if not pairs:
        return
    with torch_private.unobserved(), torch.inference_mode(False), torch.no_grad():
        kept: list[Any] = [stored.grad for _, stored in pairs]
        for (weight, stored), wide in zip(pairs, torch_private.cast_all(kept, torch.float32), strict=True):
            _TORCHS_GRAD.__set__(weight, wide if stored.grad_factor is None else wide.mul_(stored.grad_factor))
            stored.grad = None


@functools.cache
def _drop_grads_on_zeroing() -> None:
    """`zero_grad` reads each `.grad` before it drops it, which would widen them all for nothing."""

    def wrap(owner: Any, params_of: Callable[[Any], Any]) -> None:
        plain = owner.zero_grad

        @functools.wraps(plain)
        def zero_grad(self: Any, set_to_none: bool = True) -> None:
            if not (halves and set_to_none) or torch.compiler.is_compiling():
                return plain(self, set_to_none)
            with torch_private.unobserved():
                for param in params_of(self):
                    if type(param) is StoredParameter:
                        halves[id(param)].grad = None
                    _TORCHS_GRAD.__set__(param, None)
            return None

        owner.zero_grad = zero_grad

    wrap(nn.Module, lambda module: module.parameters())
    wrap(Optimizer, lambda optimizer: (param for group in optimizer.param_groups for param in group["params"]))
