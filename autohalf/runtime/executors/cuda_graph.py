"""Decides, call by call, whether a model's forward and backward can be replayed from a CUDA graph."""

import collections
import contextlib
import io
import operator
import random
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..core import activity, torch_private
from ..data.worker_safety import is_random_generator
from ..params import bf16_weights
from ..params.usage_profile import SURVEYED_PASSES
from ..python_state.snapshot import Snapshot
from .graph_capture import Arena, CapturedPass, Uncapturable

WARM_UP_CALLS = 5  # they also outlast the calibration of the loss scale, and compiling
MOST_SHAPES = 64
MOST_RESTARTS, FORGIVING_REPLAYS = 3, 100
MOST_CALLS_WHILE_RESTORED = 64
SPARE_MEMORY = 0.3  # of the card, left for the shapes and the evaluation that run eagerly
CONSTANTS = (int, float, str, type(None), torch.dtype, torch.device)

_models: weakref.WeakKeyDictionary[nn.Module, "Graphed"] = weakref.WeakKeyDictionary()


def call(module: nn.Module, run: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    """The result of `run(*args, **kwargs)`, which calls `module`."""
    if torch_private.is_replica(module):
        return run(*args, **kwargs)
    if module not in _models:
        _models[module] = Graphed(type(module).__name__)
    return _models[module].call([module], [], run, args, kwargs)


class Graphed:
    """Holds no reference to the modules, so that a discarded model frees its graphs."""

    def __init__(self, name: str) -> None:
        self.name, self.enabled, self.has_captured = name, True, False
        self.restarts = self.replays = self.calls_while_restored = 0
        self.reset()

    def reset(self) -> None:
        self.state: Snapshot | None = None
        self.addresses = _Addresses([])
        self.calls, self.was_training, self.is_full = 0, False, False
        self.calls_by_shape: collections.Counter[Any] = collections.Counter()
        self.used_outputs: dict[Any, set[int]] = {}
        self.passes: dict[Any, CapturedPass] = {}
        self.arena = Arena()

    def give_up(self, reason: str) -> None:
        activity.note(f"{self.name} runs without CUDA graphs: {reason}")
        self.enabled = False
        self.reset()

    def call(self, modules: list[nn.Module], others: list, run: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
        """`run` may depend on the state of `modules` and of `others`."""
        if not torch.is_grad_enabled() or torch_private.in_backward() or torch_private.in_function_transform():
            return run(*args, **kwargs)
        if self.arena.surprise:
            self.give_up(self.arena.surprise)
        if not self.enabled or self.arena.is_busy() or torch.cuda.is_current_stream_capturing():
            return run(*args, **kwargs)
        if not self.still_holds(modules[0]):
            return run(*args, **kwargs)

        inputs, structure = torch_private.tree_flatten((args, kwargs))
        if not all(_is_plain_gpu_tensor(item) or isinstance(item, CONSTANTS) for item in inputs):
            self.give_up("it takes something other than GPU tensors and constants")
            return run(*args, **kwargs)
        shape = structure, tuple(map(_signature, inputs))
        if shape not in self.passes and self.is_ready(shape):
            self.capture(modules, run, inputs, structure, shape)
        if (captured := self.passes.get(shape)) is not None:
            self.replays, self.calls_while_restored = self.replays + 1, 0
            return captured.replay(run, inputs)
        if not self.enabled or self.is_full or len(self.calls_by_shape) > 100 * MOST_SHAPES:
            return run(*args, **kwargs)
        if self.state is None and self.calls:  # the first call may initialise things
            self.state = Snapshot(*others, *map(type, modules), *map(vars, modules))
            self.addresses, self.was_training = _Addresses(self.state.tensors), modules[0].training
            if any(map(_changes_unseen, self.state.objects)):
                self.give_up("it can reach a random generator or an iterator, whose state a replay would not advance")
                return run(*args, **kwargs)
        return self.observe(run, args, kwargs, shape)

    def still_holds(self, model: nn.Module) -> bool:
        """False if this call has to run eagerly. A lasting change starts the warm-up again."""
        if self.state is None:
            return True
        same_state = self.state.unchanged()
        if same_state and self.addresses.unchanged():
            return True
        if not model.training and self.was_training:
            return False  # an evaluation that forgot no_grad
        self.calls_while_restored += 1
        is_brief = same_state and self.calls_while_restored <= MOST_CALLS_WHILE_RESTORED
        if is_brief and any(map(bf16_weights.is_restored, self.state.tensors)):
            return False  # after a checkpoint, say: the next update stores the weights where they were
        self.restarts, self.replays = 1 if self.replays >= FORGIVING_REPLAYS else self.restarts + 1, 0
        if self.restarts > MOST_RESTARTS:
            self.give_up("its Python state keeps changing, and a replay would not follow")
        self.reset()
        return self.enabled

    def is_ready(self, shape: Any) -> bool:
        warm = self.calls >= WARM_UP_CALLS and self.calls_by_shape[shape]
        if not warm or not self.used_outputs.get(shape) or self.is_full:
            return False
        free, total = torch.cuda.mem_get_info()
        self.is_full = len(self.passes) >= MOST_SHAPES or (bool(self.passes) and free < SPARE_MEMORY * total)
        return not self.is_full

    def observe(self, run: Callable[..., Any], args: tuple, kwargs: dict, shape: Any) -> Any:
        """An ordinary call, watched for effects that a replay would not repeat."""
        draws, given = _host_random_state(), torch_private.tree_flatten((args, kwargs))
        result = run(*args, **kwargs)
        self.calls += 1
        self.calls_by_shape[shape] += self.calls > SURVEYED_PASSES  # the surveyed ones run other code
        outputs = torch_private.tree_flatten(result)[0]
        if draws != _host_random_state():
            self.give_up("its forward draws random numbers on the CPU")
        elif not _still_hold((args, kwargs), *given):
            self.give_up("it changes a list or a dict that it is given")
        elif not all(_is_plain_gpu_tensor(item) or isinstance(item, CONSTANTS) for item in outputs):
            self.give_up("it returns something other than GPU tensors and constants")
        else:
            return _noting_use(result, self.used_outputs.setdefault(shape, set()))
        return result

    def capture(
        self, modules: list[nn.Module], run: Callable[..., Any], inputs: list, structure: Any, shape: Any
    ) -> None:
        try:
            parts = [part for module in modules for part in module.modules()]
            if any(torch_private.has_hooks(part) or torch_private.is_compiled(part) for part in parts):
                raise Uncapturable("it has hooks or is compiled")
            if any(isinstance(part, nn.RNNBase) and part.dropout and part.num_layers > 1 for part in parts):
                # Seeding again makes cuDNN free that state, which a replay would go on writing to.
                raise Uncapturable("its RNN has dropout between layers, whose state cuDNN keeps for itself")
            self.passes[shape] = CapturedPass(modules, run, inputs, structure, self.used_outputs[shape], self.arena)
            self.has_captured = True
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
        Arena.backward_is_threaded = torch.autograd.is_multithreading_enabled()
        return None, None, gradient


def _noting_use(result: Any, used: set[int]) -> Any:
    outputs, structure = torch_private.tree_flatten(result)
    noted = [
        _NoteUse.apply(used, index, item) if isinstance(item, Tensor) and item.grad_fn is not None else item
        for index, item in enumerate(outputs)
    ]
    return torch_private.tree_unflatten(noted, structure)


def _still_hold(containers: Any, leaves: list, structure: Any) -> bool:
    now = torch_private.tree_flatten(containers)
    return now[1] == structure and all(map(operator.is_, now[0], leaves))


def _changes_unseen(item: Any) -> bool:
    return is_random_generator(item) or (isinstance(item, Iterator) and not isinstance(item, io.IOBase))


def _is_plain_gpu_tensor(item: Any) -> bool:
    return type(item) in (Tensor, nn.Parameter) and item.is_cuda and item.layout == torch.strided


def _signature(item: Any) -> Any:
    if isinstance(item, Tensor):
        return item.shape, item.stride(), item.dtype, item.device, item.requires_grad
    return type(item), item


class _Addresses:
    """Where tensors are, and whether they need gradients. Stored weights report changes, and need no watching."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._all, self._changes = tensors, bf16_weights.changes
        self._plain = [tensor for tensor in tensors if type(tensor) is not bf16_weights.StoredParameter]
        self._of_all, self._of_plain = self._look(self._all), self._look(self._plain)

    def unchanged(self) -> bool:
        if self._changes != bf16_weights.changes and self._look(self._all) == self._of_all:
            self._changes = bf16_weights.changes
        return self._changes == bf16_weights.changes and self._look(self._plain) == self._of_plain

    @staticmethod
    def _look(tensors: list[Tensor]) -> list[tuple[int, bool]]:
        # A stored weight is known by the address of what stands in its place, which is its own for good.
        with torch_private.unobserved():
            return [(t.data_ptr() if t.layout is torch.strided else 0, t.requires_grad) for t in tensors]


def _host_random_state() -> list[Any]:
    states = [random.getstate(), torch.get_rng_state().tolist()]
    with contextlib.suppress(KeyError):
        _, keys, *position = sys.modules["numpy.random"].get_state()
        states += [keys.tobytes(), position]
    return states
