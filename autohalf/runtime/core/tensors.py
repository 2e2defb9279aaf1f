"""Finding and converting the tensors inside arguments and results."""

import collections
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

_OPAQUE = (nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType, str)
_MAX_DEPTH = 6
_LONG_LIST = 256

# The functions that read none of a tensor's values.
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


def is_shard(tensor: Tensor) -> bool:
    """Asked so, torch's module for them need not be imported."""
    return type(tensor).__name__ == "DTensor"


def operands(args: tuple, kwargs: dict) -> Iterator[Tensor]:
    """An op's tensors: they stand alone or in one level of list."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            for item in value:
                if isinstance(item, Tensor):
                    yield item


def map_operands(convert: Callable[[Tensor], Tensor], args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    def one(value: Any) -> Any:
        if isinstance(value, Tensor):
            return convert(value)
        if type(value) is list or type(value) is tuple:
            return type(value)([one(item) for item in value])
        return value

    return tuple([one(value) for value in args]), {name: one(value) for name, value in kwargs.items()}


def recast(value: Any, source: torch.dtype, target: torch.dtype) -> Any:
    return map_nested(lambda tensor: tensor.to(target) if tensor.dtype == source else tensor, value)


def map_nested(convert: Callable[[Tensor], Tensor], value: Any, depth: int = 0) -> Any:
    """Convert the tensors in any result. Lists, dicts and objects are updated in place, to keep their type."""
    if isinstance(value, Tensor):
        return convert(value)
    if value is None or depth > _MAX_DEPTH or isinstance(value, (int, float, *_OPAQUE)):
        return value
    if isinstance(value, tuple):
        items = [map_nested(convert, item, depth + 1) for item in value]
        if True not in [_is_new(new, old) for new, old in zip(items, value, strict=True)]:
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, (list, collections.deque)):
        for index in reversed(range(len(value))):
            if not _update(convert, value, index, depth) and len(value) - index > _LONG_LIST:
                break  # a history that grows at every step: its older entries have been seen
    elif isinstance(value, dict):
        if len(value) <= _LONG_LIST or depth == 0:
            for key in list(value):
                _update(convert, value, key, depth)
    elif torch.compiler.is_compiling() and type(value).__module__ == "transformers.cache_utils":
        pass  # torch 2.11 cannot trace a walk over attributes, and a cache of keys only goes back into its model
    elif hasattr(value, "__dict__"):
        map_nested(convert, value.__dict__, depth + 1)
    elif hasattr(type(value), "__slots__"):
        for name in [name for base in type(value).__mro__ for name in getattr(base, "__slots__", ())]:
            old = getattr(value, name, None)
            if _is_new(new := map_nested(convert, old, depth + 1), old):
                object.__setattr__(value, name, new)  # it may be frozen
    return value


def tensors_in(result: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_nested(lambda tensor: found.append(tensor) or tensor, result)  # type: ignore[func-returns-value]
    return found


def _update(convert: Callable[[Tensor], Tensor], container: Any, key: Any, depth: int) -> bool:
    old = container[key]
    new = map_nested(convert, old, depth + 1)
    if changed := _is_new(new, old):
        container[key] = new
    return changed


def _is_new(new: Any, old: Any) -> bool:
    """Only tensors and tuples are ever replaced. torch.compile cannot tell whether two tuples are one."""
    return isinstance(old, (Tensor, tuple)) and (torch.compiler.is_compiling() or new is not old)


def without(result: Any, positions: Collection[int]) -> Any:
    """A plain tuple with None at these positions. Anything else stays as it is."""
    if not positions or type(result) is not tuple:
        return result
    return tuple([None if place in positions else item for place, item in enumerate(result)])
