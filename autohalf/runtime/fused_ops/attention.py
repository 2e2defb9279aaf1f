"""Hand-written attention as one fused op.

The product of `attention_query(q)` with the keys computes nothing yet. It notes the scaling, masks, softmax and dropout
that the script applies, and the product with the values runs them all. Any other use computes it as written.
"""

import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core import torch_private
from ..core.origins import Location
from ..core.refusals import FastPath, refuse
from ..core.state import runtime
from ..core.thread_state import thread
from . import attention_layouts as layouts
from . import causal_masks
from .attention_kernel import Attention, attend, can_fuse

LARGEST_FILL = -1e4  # it leaves a weight of exactly zero
_OPERATORS = {"__add__": "add", "__radd__": "add", "__mul__": "mul", "__rmul__": "mul", "true_divide": "div"}
_SWAPPED = {"matmul": torch.matmul, "__rmatmul__": torch.matmul, "__rdiv__": torch.div, "__rsub__": torch.sub}


def attention_query(query: Any, *, fixed_mask: bool = False, maybe_second_order: bool = False) -> Any:
    """`query`, as the first operand of a matmul, bmm or einsum with the keys.

    `fixed_mask` says that the mask depends on shapes alone, so that it is worth asking whether it is causal.
    `maybe_second_order` says that an option of the script's decides whether it takes second derivatives, which the
    kernel lacks. The attention then runs as written until a backward pass has shown that it does not.
    """
    if runtime.recipe is None:
        return query
    site = (
        None
        if torch.compiler.is_compiling()
        else Location(sys._getframe(1).f_code.co_filename, sys._getframe(1).f_lineno)
    )
    if not can_fuse([query]):
        _note_unfused(site, "its operands, a black list or a function transform rule the kernel out", quiet=True)
        return query
    if maybe_second_order and site is not None and not _is_first_order(query, site):
        return query
    return Queries(query, fixed_mask, site)


def _in_torchscript(query: Tensor, fixed_mask: bool = False, maybe_second_order: bool = False) -> Tensor:
    return query


attention_query.__prepare_scriptable__ = lambda: _in_torchscript  # type: ignore[attr-defined]
queries = attention_query


class _BackwardPasses:
    """Whether any of those that went through an attention had `create_graph`. None before the first."""

    create_graph: bool | None = None

    def note(self, gradients: tuple[Tensor, ...]) -> None:
        self.create_graph = self.create_graph or torch.is_grad_enabled()


def _is_first_order(query: Tensor, site: Location) -> bool:
    seen = runtime.part(_BackwardPasses)
    with torch_private.unobserved():
        if seen.create_graph is None and query.grad_fn is not None and not thread.in_trial_run:
            query.grad_fn.register_prehook(seen.note)
    if seen.create_graph:
        _note_unfused(site, "the script takes second derivatives")
    return seen.create_graph is False or not torch.is_grad_enabled()


class Queries:
    def __init__(self, query: Tensor, fixed_mask: bool, site: Any) -> None:
        self.query, self.fixed_mask, self.site = query, fixed_mask, site

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        func, args = _as_spelled(cls, func, (*args, *(kwargs or {}).values()))
        return args[-2].times(func, args[-1], *args[:-2])

    def times(self, product: Callable[..., Tensor], key: Any, *equation: str) -> Any:
        operands: Any = (*equation, self.query, key)
        if not can_fuse([key]):
            return product(*operands)
        with torch_private.unobserved():
            pair = layouts.queries_and_keys(*operands) if equation else layouts.from_matmul(*operands)
            if pair is not None:
                shape = (*pair[0].shape[:-1], pair[1].shape[-2])
                return Scores(Attention(*pair, shape, self.fixed_mask, self.site), product, operands, {})
        _note_unfused(self.site)
        return product(*operands)

    def matmul(self, key: Any) -> Any:
        return self.times(torch.matmul, key)

    __matmul__ = bmm = matmul


def _note_unfused(
    site: Location | None, cause: str = "its shapes or one of its steps do not fit the kernel", *, quiet: bool = False
) -> None:
    if not torch.compiler.is_compiling() and site is not None:
        refuse(
            FastPath.FUSED_ATTENTION,
            f"the attention at {site}",
            f"it runs as written, since {cause}",
            where=site,
            quiet=quiet,
        )


def _as_spelled(lazy: type, func: Any, args: tuple) -> tuple[Any, tuple]:
    """Spreads einsum's list, and undoes the swap that torch.compile makes if an operator's right side is a tensor."""
    if len(args) == 2 and isinstance(args[1], (list, tuple)):
        return func, (args[0], *args[1])
    if len(args) == 2 and isinstance(args[1], lazy) and func.__name__ in _SWAPPED and torch.compiler.is_compiling():
        return _SWAPPED[func.__name__], (args[1], args[0])
    return func, args


def _method(name: str, op: Callable[..., Any] | None = None) -> Callable[..., Any]:
    def as_written(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(tensor, name)(*args, **kwargs)

    def method(self: "Scores", *args: Any, **kwargs: Any) -> Any:
        return _apply(name, op or as_written, (self, *args), kwargs)

    return method


def _method_in_place(name: str) -> Callable[..., Any]:
    plain = _method(name)

    def method(self: "Scores", *args: Any, **kwargs: Any) -> Any:
        result = plain(Scores(self.noted, self.op, self.args, self.kwargs, self.computed), *args, **kwargs)
        if isinstance(result, Scores):
            self.noted, self.op, self.args, self.kwargs = result.noted, result.op, result.args, result.kwargs
        else:
            self.computed = result
        return self

    return method


class Scores:
    __array_ufunc__ = None  # NumPy's numbers then leave the arithmetic to this class

    def __init__(
        self, noted: Attention, op: Callable[..., Any], args: tuple, kwargs: dict, computed: Tensor | None = None
    ) -> None:
        self.noted, self.op, self.args, self.kwargs, self.computed = noted, op, args, kwargs, computed

    def tensor(self) -> Tensor:
        if self.computed is None:
            _note_unfused(self.noted.site)
            self.computed = _as_written(self.op, self.args, self.kwargs)
        return self.computed

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        func, args = _as_spelled(cls, func, args)
        return _apply(_OPERATORS.get(func.__name__, func.__name__), func, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "computed":
            raise AttributeError(name)
        return getattr(self.like() if name.startswith("new_") else self.tensor(), name)

    def like(self) -> Tensor:
        """For an op that only takes the type and the device from it."""
        return torch.empty(0, dtype=self.dtype, device=self.device)

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.noted.shape) if self.computed is None else self.computed.shape

    @property
    def dtype(self) -> torch.dtype:
        """As the original's would be."""
        return torch.float32 if thread.mode is not None else self.noted.query.dtype

    @property
    def device(self) -> torch.device:
        return self.noted.query.device

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return len(self.shape)

    __add__, __sub__ = _method("add", operator.add), _method("sub", operator.sub)
    __mul__, __truediv__ = _method("mul", operator.mul), _method("div", operator.truediv)
    __radd__, __rmul__, __matmul__ = __add__, __mul__, _method("matmul", operator.matmul)
    add, sub, mul, div = _method("add"), _method("sub"), _method("mul"), _method("div")
    add_, mul_, div_ = _method_in_place("add"), _method_in_place("mul"), _method_in_place("div")
    masked_fill, masked_fill_ = _method("masked_fill"), _method_in_place("masked_fill")
    softmax, matmul, bmm, contiguous = _method("softmax"), _method("matmul"), _method("bmm"), _method("contiguous")
    float, to, type, type_as = _method("float"), _method("to"), _method("type"), _method("type_as")


def _as_written(op: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    def real(value: Any) -> Any:
        if isinstance(value, (list, tuple)) and True in [isinstance(item, Scores) for item in value]:
            return [real(item) for item in value]
        return value.tensor() if isinstance(value, Scores) else value

    return op(*[real(value) for value in args], **{name: real(value) for name, value in kwargs.items()})


def _apply(name: str, op: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    if name == "type_as" and isinstance(args[-1], Scores):
        args = (*args[:-1], args[-1].like())
    # Two of them, or one given by keyword, is nothing that attention does.
    lazy = [value for value in args if isinstance(value, Scores)]
    if len(lazy) == 1 and lazy[0].computed is None and (args[0] is lazy[0] or name in _NOT_FIRST):
        others = [value for value in args if value is not lazy[0]]
        noted = lazy[0].noted.copy()
        with torch_private.unobserved():
            outcome = _follow(name, noted, args, others, kwargs)
        if isinstance(outcome, Tensor):
            return outcome
        if outcome:
            return Scores(noted, op, args, kwargs)
    return _as_written(op, args, kwargs)


_NOT_FIRST = ("add", "mul", "where", "einsum")


def _follow(name: str, noted: Attention, args: tuple, others: list, kwargs: dict) -> Tensor | bool | None:
    """Note one op in `noted`. The result if it is the last one, and otherwise whether it could be noted."""
    given = [*others, *kwargs.values()]
    if name in ("float", "contiguous", "to", "type_as") or (name == "type" and args[1:]):
        return False not in [_keeps_the_type(value) for value in given]
    if noted.normalised:
        if name == "dropout":
            return _drop(noted, *others, **kwargs)
        if name in ("matmul", "bmm") and len(given) == 1 and can_fuse(given):
            return attend(noted, given[0])
        if name == "einsum" and len(args) == 3 and isinstance(args[1], Scores) and can_fuse(args[2:]):
            found = layouts.values_and_order(args[0], args[2], len(noted.shape))
            result = None if found is None else attend(noted, found[0])
            return None if found is None or result is None else result.permute(found[1])
        return False
    if name == "softmax":
        dim = others[0] if others else kwargs.get("dim")
        noted.normalised = dim in (-1, len(noted.shape) - 1) and kwargs.get("dtype") != torch.float64
        return noted.normalised
    if name in ("mul", "div") and len(others) == len(given) == 1:
        return _scale(noted, others[0], divide=name == "div")
    if name in ("add", "sub") and len(others) == len(given) == 1 and _is_mask(noted, others[0], floating=True):
        noted.masks = (*noted.masks, (others[0] if name == "add" else -others[0], None))
        return True
    if name == "masked_fill" and len(given) == 2 and (not kwargs or list(kwargs)[-1] == "value"):
        return _fill(noted, given[0], given[1])
    if name == "where" and len(args) == 3 and _is_mask(noted, args[0], floating=False):
        return _fill(
            noted,
            causal_masks.derived(torch.logical_not, args[0]) if isinstance(args[1], Scores) else args[0],
            others[1],
        )
    return False


def _keeps_the_type(target: Any) -> bool:
    dtype = target.dtype if isinstance(target, Tensor) else target
    return dtype in (torch.float32, torch.bfloat16, torch.float16)


def _is_mask(noted: Attention, mask: Any, *, floating: bool) -> bool:
    if not isinstance(mask, Tensor) or mask.device != noted.query.device or not 0 < mask.dim() <= len(noted.shape):
        return False
    sizes = zip(mask.shape, noted.shape[-mask.dim() :], strict=True)
    fits = False not in [size == 1 or size == full for size, full in sizes]  # noqa: SIM109 (sizes may be symbolic)
    return fits and (_keeps_the_type(mask) if floating else mask.dtype == torch.bool)


def _scale(noted: Attention, factor: Any, *, divide: bool) -> bool:
    if isinstance(factor, (int, float)) and 0 < factor < math.inf:
        factor = 1 / factor if divide else factor
        noted.scale *= factor
        noted.masks = tuple(
            [
                (causal_masks.derived(torch.mul, m, factor), None) if v is None else (m, v * factor)
                for m, v in noted.masks
            ]
        )
        return False not in [value is None or value < LARGEST_FILL / 64 for _, value in noted.masks]
    if not isinstance(factor, Tensor) or noted.masks or not _keeps_the_type(factor):
        return False
    if factor.dim() == 0 or (factor.shape[-1] == 1 and _is_mask(noted, factor, floating=True)):  # a temperature
        noted.query = noted.query / factor if divide else noted.query * factor
        return True
    return False


def _fill(noted: Attention, mask: Any, value: Any) -> bool:
    if not _is_mask(noted, mask, floating=False) or not isinstance(value, (int, float)) or not value <= LARGEST_FILL:
        return False
    noted.masks = (*noted.masks, (mask, float(value)))
    return True


def _drop(noted: Attention, p: float = 0.5, training: bool = True, inplace: bool = False, train: bool = True) -> bool:
    if training and train and p > 0:
        noted.dropout = 1 - (1 - noted.dropout) * (1 - p) if noted.dropout else p
    return noted.dropout < 1
