"""O3: a weight lives as a bf16 half, which the model uses, and a low half, which only Adam reads.

The script keeps its own Parameter, with its shape, dtype and device, but emptied. Any op on it first puts the exact
fp32 values back, so saving, loading, copying and re-initialising need no special case. The next step stores it again.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from autohalf_kernels import join, split

from ..core import activity, torch_private
from . import persistent_alloc
from .grad_store import Halves, drop_on_zeroing, halves, set_grad, spread, torchs_grad, widen_grads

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
_FREEZING = (Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]

given_up: set[int] = set()  # the ids of weights that were restored too often
changes = 0  # counts whatever could make a CUDA graph of stored weights wrong


class StoredParameter(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func in _FREEZING:
            _count_change()
        elif func not in METADATA:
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
        spread()
        with torch_private.unobserved():
            set_grad(self, value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def __deepcopy__(self, memo: dict) -> Any:
        return restore(self).__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return restore(self).__reduce_ex__(protocol)


def _count_change() -> None:
    global changes
    changes += 1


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
        _count_change()
        activity.events["weights restored to fp32"] += 1
    return weight


def restore_all(module: nn.Module) -> None:
    for weight in module.parameters() if halves else ():
        restore(weight)


def is_restored(weight: Tensor) -> bool:
    return id(weight) in halves and type(weight) is not StoredParameter


def store(weight: Tensor, step: int) -> None:
    """Call right after an update, when no autograd graph can hold the weight."""
    stored = halves.get(id(weight))
    if stored:
        stored.restores = stored.restores + 1 if step - stored.stored_at_step < CLOSE_STEPS else 0
    if stored and stored.restores >= MOST_RESTORES:
        obstacle: str | None = "the script uses them outside the model every few steps, as for a moving average"
        given_up.add(id(weight))
        weakref.finalize(weight, given_up.discard, id(weight))
    else:
        obstacle = _obstacle(weight)
    if obstacle:
        step_down(obstacle)
        halves.pop(id(weight), None)
        return
    high, low = split(weight.detach())
    low = persistent_alloc.empty_like(low, low.dtype).copy_(low)
    if stored and (stored.high.shape, stored.high.device) == (high.shape, high.device):
        stored.high.copy_(high)
    else:
        high = persistent_alloc.empty_like(high, high.dtype).copy_(high)
        # NaN, so that code which gets at the memory without an op fails at once.
        stored = halves[id(weight)] = Halves(high, weight.new_full((), torch.nan).expand(weight.shape))
        weakref.finalize(weight, halves.pop, id(weight), None)
    stored.low, stored.stored_at_step, stored.may_have_wide_grad = low, step, True
    weight.data = stored.emptied
    weight.__class__ = StoredParameter
    _count_change()
    drop_on_zeroing()
    activity.events["weights stored in 16 bits"] += 1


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
