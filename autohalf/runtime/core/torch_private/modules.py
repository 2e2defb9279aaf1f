"""Sees into an nn.Module: its tables of parameters, buffers and hooks."""

import contextlib
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, distributed, nn

FLAT_WEIGHTS = ("_flat_weights", "_flat_weight_refs")  # of an RNN
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# A module's tables that only saving and loading read, or that change only together with the hooks.
IDLE_TABLES = frozenset({
    "_state_dict_hooks", "_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks",
    "_non_persistent_buffers_set", "_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_always_called", "_is_full_backward_hook",
})  # fmt: skip


def has_output_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks)


def has_input_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_own_hooks(module: nn.Module) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def backward_hooks(module: nn.Module) -> list[dict[int, Callable[..., Any]]]:
    return [module._backward_hooks, module._backward_pre_hooks]


def has_hooks(module: nn.Module) -> bool:
    return any(global_hooks()) or has_own_hooks(module)


def global_hooks() -> tuple[dict, ...]:
    shared = nn.modules.module
    forward = shared._global_forward_hooks, shared._global_forward_pre_hooks
    return *forward, shared._global_backward_hooks, shared._global_backward_pre_hooks


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def is_replica(module: nn.Module) -> bool:
    """A copy that DataParallel runs in a thread of its own."""
    return "_is_replica" in module.__dict__


def parameter_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def listed(parameters: Iterable[Tensor]) -> list[Tensor]:
    """`list(parameters)`. For a fresh `module.parameters()`, without making the names, which takes most of its time."""
    given: Any = parameters
    is_torchs = type(given) is types.GeneratorType and given.gi_code is _PARAMETERS
    if not is_torchs or inspect.getgeneratorstate(given) != inspect.GEN_CREATED:
        return list(given)
    arguments = inspect.getgeneratorlocals(given)
    modules = {id(arguments["self"]): arguments["self"]}
    _add_descendants(arguments["self"]._modules, modules)
    if not arguments["recurse"] or not all(map(_lists_as_usual, set(map(type, modules.values())))):
        return list(given)
    given.close()  # as if it had been used up
    found = [weight for module in modules.values() for weight in module._parameters.values() if weight is not None]
    are_distinct = len(set(map(id, found))) == len(found)
    return found if are_distinct else list(dict(zip(map(id, found), found, strict=True)).values())


def _add_descendants(children: dict[str, Any], found: dict[int, Any]) -> None:
    for child in children.values():
        if child is not None and (key := id(child)) not in found:
            found[key] = child
            if below := child._modules:
                _add_descendants(below, found)


def _lists_as_usual(kind: type) -> bool:
    return all(getattr(kind, name) is method for name, method in _LISTING.items())


_PARAMETERS = nn.Module.parameters.__code__
_LISTING = {name: getattr(nn.Module, name, None) for name in ("named_parameters", "named_modules", "_named_members")}


def check_of_forms(weights: list[Tensor]) -> Callable[..., bool]:
    """`check(*weights)` is true only while each has its present shape, strides, dtype and `requires_grad`.

    It is the compiler's loop in C++, and holds no tensor. It can also be false for other reasons, such as autocast.
    """
    are_plain = set(map(type, weights)) <= {Tensor, nn.Parameter}
    return _compilers_check(*weights) if weights and are_plain and _compilers_check_works() else lambda *_: False


def _compilers_check(*tensors: Tensor) -> Callable[..., bool]:
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


@functools.cache
def _compilers_check_works() -> bool:
    try:
        with torch.inference_mode(False), torch.no_grad():
            base = torch.empty(2, 2, dtype=torch.float32, device="cpu")
            check, others = _compilers_check(base), (base[:1], base.t(), base.int(), base.detach().requires_grad_())
            return check(base) is True and not any(map(check, others))
    except (AttributeError, TypeError, RuntimeError):
        return False


def sync_batch_norm(*operands: Any) -> Tensor:
    """The op of nn.SyncBatchNorm, on input, weight, bias, running mean and variance, eps and momentum."""
    from torch.nn.modules._functions import SyncBatchNorm

    return SyncBatchNorm.apply(*operands, distributed.group.WORLD, distributed.get_world_size())


@contextlib.contextmanager
def wrapping_new_hooks(module: nn.Module, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """The forward hooks that the block registers."""
    tables = module._forward_pre_hooks, module._forward_hooks
    before = {key for table in tables for key in table}
    yield
    for table in tables:
        table.update({key: wrap(hook) for key, hook in table.items() if key not in before})


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


@contextlib.contextmanager
def following_its_weights(layer: nn.RNNBase) -> Iterator[None]:
    """While they are swapped. The layer would otherwise notice, and move them to a new buffer."""
    before = {name: vars(layer)[name] for name in FLAT_WEIGHTS}
    weights = [getattr(layer, name) for name in layer._flat_weights_names]
    vars(layer).update(_flat_weights=weights, _flat_weight_refs=list(map(weakref.ref, weights)))
    try:
        yield
    finally:
        vars(layer).update(before)


def attribute_stores(module: nn.Module) -> Iterator[tuple[dict, str]]:
    """Where a forward can leave tensors behind: plain attributes and buffers."""
    yield from ((module.__dict__, name) for name in module.__dict__.keys() - _MODULE_INTERNALS)
    yield from ((module._buffers, name) for name in module._buffers)


_MODULE_INTERNALS = frozenset(vars(nn.Module()))
