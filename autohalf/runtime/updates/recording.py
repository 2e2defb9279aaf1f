"""Runs an update's Python with its host actions set aside: optimizer and scheduler steps, zeroing and clipping.

A graph holds the tensor work between these actions, and a replay calls them for real. So every optimizer keeps its own
arithmetic, hooks and learning rates, and no graph ever reads or assigns `.grad`.
"""

import contextlib
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..core import torch_private
from ..core.autocast_state import autocast_in
from ..core.autograd_graph import ancestry
from ..core.origins import Origin, origin_of_class, origin_of_namespace
from ..core.patches import Patch, Patcher, SharedSwitch
from ..core.state import runtime
from ..core.thread_state import thread
from ..executors.graph_pool import Uncapturable
from ..params import grad_store
from ..python_state.code_names import writes_of
from ..python_state.places import SCALARS
from .readings import Reading

Action = Callable[[], Any]
EARLIER_GRAPH = "its backward pass reaches a tensor that was computed before it began"


class Recording:
    """In a trial run the actions are dropped. A capture overrides the three methods that receive them."""

    def __init__(self) -> None:
        self.read_tensors: list[Tensor] = []
        self.losses: list[Tensor] = []
        self.gradients: list[list[tuple[Tensor, Tensor]]] = []  # of each backward pass: the leaves with theirs
        self.actions: list[Any] = []  # what it has set aside, in a form that can be compared
        self.stepped: list[Tensor] = []  # the parameters of the optimizers
        self._earlier_nodes: set[Any] = set()  # of the tensors that were there before it began
        self._freed: set[Any] = set()  # the autograd nodes that a backward pass has used up

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with runtime.part(_Interception).held(), thread.having(recording=self):
            yield

    def note_earlier(self, tensors: list[Tensor]) -> None:
        self._earlier_nodes = {tensor.grad_fn for tensor in tensors if tensor.grad_fn}

    def forget_autograd_nodes(self) -> None:
        self._earlier_nodes, self._freed = set(), set()

    def refuse(self, cause: str) -> NoReturn:
        if thread.watcher is not None:
            thread.watcher.note_hazard(cause, True)
        raise Uncapturable(cause)

    def on_zeroing(self, action: Action) -> None:
        pass

    def on_step(self, action: Action) -> None:
        """What follows may depend on it."""

    def on_gradients(self, loss: Tensor, pairs: list[tuple[Tensor, Tensor]]) -> None:
        self.gradients.append(pairs)

    def real(self, tensor: Tensor) -> Tensor:
        """The script's own tensor, where this run has a stand-in for it."""
        return tensor

    def backward(
        self,
        loss: Tensor,
        gradient: Any = None,
        retain_graph: Any = None,
        create_graph: bool = False,
        inputs: Any = None,
    ) -> None:
        if create_graph or inputs is not None:
            self.refuse("its backward pass has `inputs` or `create_graph`")
        behind = ancestry([loss])
        if thread.watcher is not None:  # differentiating would use up the script's own autograd graph
            self.note_earlier(thread.watcher.snapshot.tensors)
        if not self._earlier_nodes.isdisjoint(behind.nodes):
            self.refuse(EARLIER_GRAPH)
        leaves = list({id(leaf): leaf for leaf in behind.leaves}.values())
        with torch.autograd.set_multithreading_enabled(False):
            grads = torch.autograd.grad(loss, leaves, gradient, retain_graph=retain_graph, allow_unused=True)
        pairs = [(leaf, grad) for leaf, grad in zip(leaves, grads, strict=True) if grad is not None]
        if any(grad.layout != torch.strided for _, grad in pairs):
            self.refuse("it has sparse gradients")
        self.actions.append("backward")
        self.losses.append(loss.detach())
        self._freed |= set() if retain_graph else {node for node in behind.nodes if node.next_functions}
        with autocast_in(loss.device.type, None), torch.no_grad():
            self.on_gradients(loss, pairs)

    def clip(self, clip: Callable[..., Tensor], parameters: Any, *args: Any, **kwargs: Any) -> Tensor:
        """The norm arrives in the tensor that this returns."""
        self._check_options("clipping", args, kwargs)
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if not listed or any(tensor.dtype != torch.float32 for tensor in listed):
            self.refuse("it clips gradients that are not fp32")
        real = list(map(self.real, listed))
        self.actions.append((list(map(id, real)), args, kwargs))
        self.on_step(lambda: norm.copy_(clip(real, *args, **kwargs)))
        norm = self.room_for_norm(listed[0])
        return norm

    def room_for_norm(self, like: Tensor) -> Tensor:
        return like.new_ones(())

    def call_later(self, owner: Any, method: str, /, *args: Any, **kwargs: Any) -> None:
        self._check_options(f"`{method}`", args, kwargs)
        self.actions.append((id(owner), method, args, kwargs))
        reference = weakref.ref(owner)  # a discarded model must stay free to go

        def action() -> None:
            getattr(reference(), method)(*args, **kwargs)

        if method == "zero_grad":
            return self.on_zeroing(action)
        if _may_move_weights(owner):
            self.refuse(f"the step of {type(owner).__name__} may give a weight other memory, by assigning to `.data`")
        self.stepped += grad_store.parameters_of(owner) if isinstance(owner, Optimizer) else []
        return self.on_step(action)

    def zero_lazily(self, zero: Callable[[Any], None], owner: Any) -> None:
        self.actions.append((id(owner), "zero lazily"))
        reference = weakref.ref(owner)
        self.on_zeroing(lambda: zero(reference()))

    def read(self, tensor: Tensor) -> Reading:
        self.read_tensors.append(tensor.detach().clone())
        return Reading.of(self.read_tensors[-1], _refuse_now)

    def handed_on(self, leaf: Any) -> Any:
        """A replay's results have no autograd history. None is missed where a backward pass has used it up."""
        with torch_private.subclasses_unobserved():
            if not isinstance(leaf, Tensor) or not leaf.requires_grad:
                return leaf
            if self._freed.isdisjoint(ancestry([leaf]).nodes):
                self.refuse("it hands on a tensor that the script could still differentiate")
            return leaf.detach()

    def _check_options(self, what: str, args: tuple, kwargs: dict) -> None:
        if not all(type(value) in (*SCALARS, bool) for value in (*args, *kwargs.values())):
            self.refuse(f"{what} is given a closure, a tensor or the value of one")


def _may_move_weights(owner: Any) -> bool:
    """The graph after such a step would read the old memory. A wrapper counts with the optimizer that it wraps."""
    kinds = (kind for kind in type(owner).__mro__ if origin_of_class(kind) in (Origin.USER, Origin.LIBRARY))
    methods = (inspect.unwrap(member) for kind in kinds for member in vars(kind).values() if inspect.isfunction(member))
    if any("data" in writes_of(method.__code__).keys for method in methods):
        return True
    inner = (
        (value for value in vars(owner).values() if isinstance(value, Optimizer))
        if isinstance(owner, Optimizer)
        else ()
    )
    return any(map(_may_move_weights, inner))


def _refuse_now(cause: str) -> NoReturn:
    Recording.refuse(thread.recording, cause)


def counting_backward_passes() -> contextlib.AbstractContextManager:
    """In fp32, `convert` leaves `loss.backward()` as it is."""
    return runtime.part(_Interception).held()


def prepare() -> None:
    """Before any state is recorded, in which this patch would count as a change."""
    grad_store.accumulate([], [], [])  # its own patch of `zero_grad` has to lie beneath
    runtime.patches.install(Patch.UPDATES, _intercept_module_zeroing)


def _intercept_module_zeroing(patcher: Patcher) -> None:
    plain = nn.Module.zero_grad

    @functools.wraps(plain)
    def zero_grad(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or thread.recording is None:
            return plain(module, *args, **kwargs)
        if type(module).zero_grad is not zero_grad:  # the replay would run the subclass's part a second time
            thread.recording.refuse("it calls a `zero_grad` of its own")
        return thread.recording.call_later(module, "zero_grad", *args, **kwargs)

    patcher.replace(nn.Module, "zero_grad", zero_grad)


class _Interception(SharedSwitch):
    def __init__(self) -> None:
        super().__init__(_intercepting)


@contextlib.contextmanager
def _intercepting() -> Iterator[None]:
    plain_item, plain_backward = Tensor.item, Tensor.backward

    def backward(loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if thread.recording is not None:
            return thread.recording.backward(loss, *args, **kwargs)
        thread.backward_passes += 1
        return plain_backward(loss, *args, **kwargs)

    def item(tensor: Tensor) -> Any:
        is_noted = thread.recording is not None and _is_the_scripts() and tensor.is_cuda and tensor.numel() == 1
        return thread.recording.read(tensor) if is_noted and not tensor.is_complex() else plain_item(tensor)

    def attribute(owner: Any, name: str) -> Any:
        if thread.recording is not None and not name.startswith("__") and _is_the_scripts(Origin.TORCH):
            if name not in ("step", "zero_grad"):  # a step that was set aside may change it
                thread.recording.refuse(f"it uses `{name}` of an optimizer or a scheduler")
            return functools.partial(thread.recording.call_later, owner, name)
        return object.__getattribute__(owner, name)

    with contextlib.ExitStack() as undo:
        Patcher(undo).replace(Tensor, "item", item)
        Patcher(undo).replace(Tensor, "backward", backward)
        for kind in (Optimizer, LRScheduler):
            Patcher(undo).replace(kind, "__getattribute__", attribute)
        yield


def _is_the_scripts(*also: Origin) -> bool:
    """Of the code that has called the caller."""
    return origin_of_namespace(sys._getframe(2).f_globals) in (Origin.USER, Origin.LIBRARY, *also)
