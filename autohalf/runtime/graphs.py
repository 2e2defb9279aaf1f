"""Decides, call by call, whether a model's forward and backward can be replayed from a CUDA graph."""

import collections
import contextlib
import random
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from . import activity, torch_private
from .graph_capture import Arena, CapturedPass, Uncapturable
from .snapshot import Snapshot

WARM_UP_CALLS = 5  # they also outlast the calibration of the loss scale
CALLS_PER_SHAPE = 2
MOST_SHAPES = 24
MOST_RESTARTS = 3
SPARE_MEMORY = 0.3  # of the card, left for the shapes and the evaluation that run eagerly
_CONSTANTS = (int, float, str, type(None), torch.dtype, torch.device)

_models: weakref.WeakKeyDictionary[nn.Module, "_GraphedModel"] = weakref.WeakKeyDictionary()


def call(module: nn.Module, run: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    """The result of `run(*args, **kwargs)`, which calls `module`."""
    if not torch.is_grad_enabled() or torch_private.in_backward() or torch_private.in_function_transform():
        return run(*args, **kwargs)
    if torch.cuda.is_current_stream_capturing() or torch_private.is_replica(module):
        return run(*args, **kwargs)
    if module not in _models:
        _models[module] = _GraphedModel(type(module).__name__)
    return _models[module].call(module, run, args, kwargs)


class _GraphedModel:
    """Holds no reference to the module, so that a discarded model frees its graphs."""

    def __init__(self, name: str) -> None:
        self.name, self.enabled, self.restarts = name, True, 0
        self.reset()

    def reset(self) -> None:
        self.state: Snapshot | None = None
        self.addresses: list[tuple[int, bool]] = []
        self.calls, self.was_training, self.is_full = 0, False, False
        self.calls_by_shape: collections.Counter[Any] = collections.Counter()
        self.used_outputs: dict[Any, set[int]] = {}
        self.passes: dict[Any, CapturedPass] = {}
        self.arena = Arena()

    def give_up(self, reason: str) -> None:
        activity.note(f"{self.name} runs without CUDA graphs: {reason}")
        self.enabled = False
        self.reset()

    def call(self, module: nn.Module, run: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
        if self.arena.surprise:
            self.give_up(self.arena.surprise)
        if not self.enabled or self.arena.is_busy():
            return run(*args, **kwargs)
        if self.state is not None and not (self.state.unchanged() and self.addresses == _addresses(self.state)):
            if not module.training and self.was_training:
                return run(*args, **kwargs)  # an evaluation that forgot no_grad
            self.restarts += 1
            if self.restarts > MOST_RESTARTS:
                self.give_up("its Python state keeps changing, and a replay would not follow")
                return run(*args, **kwargs)
            self.reset()

        inputs, structure = torch_private.tree_flatten((args, kwargs))
        if not all(_is_plain_gpu_tensor(item) or isinstance(item, _CONSTANTS) for item in inputs):
            self.give_up("it takes something other than GPU tensors and constants")
            return run(*args, **kwargs)
        shape = structure, tuple(map(_signature, inputs))
        if shape not in self.passes and self.is_ready(shape):
            self.capture(module, run, inputs, structure, shape)
        if shape in self.passes:
            return self.passes[shape].replay(run, inputs)
        return self.observe(module, run, args, kwargs, shape) if self.enabled else run(*args, **kwargs)

    def is_ready(self, shape: Any) -> bool:
        warm = self.calls >= WARM_UP_CALLS and self.calls_by_shape[shape] >= CALLS_PER_SHAPE
        if not warm or not self.used_outputs.get(shape) or self.is_full:
            return False
        free, total = torch.cuda.mem_get_info()
        self.is_full = len(self.passes) >= MOST_SHAPES or (bool(self.passes) and free < SPARE_MEMORY * total)
        return not self.is_full

    def observe(self, module: nn.Module, run: Callable[..., Any], args: tuple, kwargs: dict, shape: Any) -> Any:
        """An ordinary call, watched for effects that a replay would not repeat."""
        if self.is_full or len(self.calls_by_shape) > 100 * MOST_SHAPES:
            return run(*args, **kwargs)
        if self.state is None and self.calls:  # the first call may initialise things
            self.state, self.was_training = Snapshot(type(module), vars(module)), module.training
            self.addresses = _addresses(self.state)
        draws = _host_random_state()
        result = run(*args, **kwargs)
        self.calls += 1
        self.calls_by_shape[shape] += 1
        outputs = torch_private.tree_flatten(result)[0]
        if draws != _host_random_state():
            self.give_up("its forward draws random numbers on the CPU")
        elif not all(_is_plain_gpu_tensor(item) or isinstance(item, _CONSTANTS) for item in outputs):
            self.give_up("it returns something other than GPU tensors and constants")
        else:
            return _noting_use(result, self.used_outputs.setdefault(shape, set()))
        return result

    def capture(self, module: nn.Module, run: Callable[..., Any], inputs: list, structure: Any, shape: Any) -> None:
        try:
            if any(torch_private.has_hooks(part) or torch_private.is_compiled(part) for part in module.modules()):
                raise Uncapturable("it has hooks or is compiled")
            self.passes[shape] = CapturedPass(module, run, inputs, structure, self.used_outputs[shape], self.arena)
            activity.events["CUDA graphs captured"] += 1
        except Uncapturable as reason:
            self.give_up(str(reason))


class _NoteUse(torch.autograd.Function):
    """Records which outputs the loss depends on. A hook could not tell: one output may be computed from another."""

    repeatable = True

    @staticmethod
    def forward(ctx: Any, used: set[int], index: int, output: Tensor) -> Tensor:
        ctx.used, ctx.index = used, index
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        ctx.used.add(ctx.index)
        return None, None, gradient


def _noting_use(result: Any, used: set[int]) -> Any:
    outputs, structure = torch_private.tree_flatten(result)
    noted = [
        _NoteUse.apply(used, index, item) if isinstance(item, Tensor) and item.grad_fn is not None else item
        for index, item in enumerate(outputs)
    ]
    return torch_private.tree_unflatten(noted, structure)


def _is_plain_gpu_tensor(item: Any) -> bool:
    return type(item) in (Tensor, nn.Parameter) and item.is_cuda and item.layout == torch.strided


def _signature(item: Any) -> Any:
    if isinstance(item, Tensor):
        return item.shape, item.stride(), item.dtype, item.device, item.requires_grad
    return type(item), item


def _addresses(state: Snapshot) -> list[tuple[int, bool]]:
    return [
        (tensor.data_ptr() if tensor.layout == torch.strided else 0, tensor.requires_grad) for tensor in state.tensors
    ]


def _host_random_state() -> list[Any]:
    states = [random.getstate(), torch.get_rng_state().tolist()]
    with contextlib.suppress(KeyError):
        _, keys, *position = sys.modules["numpy.random"].get_state()
        states += [keys.tobytes(), position]
    return states
