"""Every change that the runtime makes to torch or to the process. Each is made on first need, and can be undone."""

import contextlib
import enum
import threading
from collections.abc import Callable, Iterator
from typing import Any

_ABSENT = object()


class Patch(enum.Enum):
    """The complete list, each with what it changes and why nothing less would do."""

    SETTINGS = "The matmul precision, cuDNN's autotuner, and the recipe in the environment of child processes"
    MODULE_CALL = "nn.Module.__call__, to find the models that a block calls. Global hooks would slow every module"
    AUTOGRAD = "Function.apply and activation checkpointing, which run a model's code outside its forward pass"
    GRADIENT_HOOKS = "Tensor.register_hook and retain_grad, so that the script sees whole, unscaled gradients"
    GRAD_SCALER = "GradScaler's scale, unscaling and update, so that a loss is scaled once, and unscaled cheaply"
    SKIPPED_STEPS = "In fp16: optimizer step hooks, to skip the step after an overflow, and with graphs Adam's `state`"
    LAZY_GRADIENTS = "With O3, graphs or --ddp: Parameter.grad and both zero_grad methods, to see gradients used"
    DATA_WRITES = "At O3: Tensor.data and an optimizer step hook, for the writes to a weight that leave no trace"
    TRAINING_MODE = "Under the Trainer with graphs: nn.Module.train, which it calls at each step, to skip idle calls"
    LAZY_ZEROS = "With autohalf.zero_grad: an optimizer step hook, to put back the zeros that a step needs"
    FUSED_STEP = "The step of each optimizer class that was given to autohalf.fuse. Other instances are unchanged"
    REHEARSAL = "Only while a graph is tried or prepared: torch.cuda.is_current_stream_capturing, which libraries ask"
    CAUSAL_TEST = "Only in a graph's trial run and capture: nn.Transformer's test for a causal mask, which is a wait"
    RNN_DROPOUT = "For a graph of an RNN with dropout between its layers: the ops of torch's RNNs, to run them in turn"
    UPDATES = "With a graph of a whole update: nn.Module.zero_grad, which the capture has to set aside"
    HOST_ACTIONS = "Only while an update is watched or captured: Tensor.item and backward, and optimizers' methods"
    BATCH_NORM = "With --ddp: F.batch_norm, for the statistics of the whole batch in calls that all ranks make"
    LOSS_MEANS = "With --ddp: F.cross_entropy and F.nll_loss, which note how many targets they have counted"
    SHARDED_STATE = "With --fsdp: an optimizer step hook, to shard whole state, and sys.exit, to see a rank fail"
    OWN_COLLECTIVES = "With --fsdp in a DDP script: torch.distributed's collectives, to hand over shards first"
    WRITING_COLLECTIVES = "At O3 in a DDP script: ProcessGroup's collectives, which write to weights without a trace"
    SUMMED_GRADIENTS = "With --ddp: an optimizer step hook, to sum the gradients whose exchange was put off"


class Patcher:
    """Makes changes, and remembers how to take them back."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        self.on_removal: Callable[..., Any] = undo.callback

    def replace(self, owner: Any, name: str, value: Any) -> None:
        before = _own(owner, name)
        setattr(owner, name, value)

        def undo() -> None:
            if _own(owner, name) is value:  # another library may have wrapped it since. Ours is then inert
                delattr(owner, name) if before is _ABSENT else setattr(owner, name, before)

        self.on_removal(undo)

    def hook(self, handle: Any) -> None:
        self.on_removal(handle.remove)


def _own(owner: Any, name: str) -> Any:
    return vars(owner).get(name, _ABSENT) if hasattr(owner, "__dict__") else getattr(owner, name)


class Patches:
    def __init__(self) -> None:
        self.installed: set[Any] = set()
        self._undo, self._lock = contextlib.ExitStack(), threading.RLock()

    def install(self, patch: Patch, make: Callable[[Patcher], None], target: Any = None) -> None:
        """Call `make`, unless that has been done for this patch and target."""
        key = patch if target is None else (patch, target)
        if key not in self.installed:
            with self._lock:
                if key not in self.installed:
                    make(Patcher(self._undo))
                    self.installed.add(key)

    def remove_all(self) -> None:
        with self._lock:
            self._undo.close()
            self.installed.clear()


class SharedSwitch:
    """A process-wide setting that threads change for a while. The last one to leave puts it back."""

    def __init__(self, change: Callable[[], contextlib.AbstractContextManager]) -> None:
        self._change, self._users = change, list[int]()  # by thread, once for each time that it holds the switch
        self._undo, self._lock = contextlib.ExitStack(), threading.RLock()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        depth = self.depth()
        try:
            with self._lock:
                self._users.append(threading.get_ident())
                if len(self._users) == 1:
                    self._undo.enter_context(self._change())
            yield
        finally:
            self.release(depth)

    def depth(self) -> int:
        return self._users.count(threading.get_ident())

    def release(self, depth: int = 0) -> None:
        """All of this thread's holds beyond the first `depth`. After Ctrl-C, it is safe to call again."""
        with self._lock:
            while self.depth() > depth:
                self._users.remove(threading.get_ident())
            if not self._users:
                self._undo.close()
