"""What has to wait until Lightning's Trainer has a model and optimizers. None of it is saved in a checkpoint."""

import sys
from collections.abc import Callable
from typing import Any

from torch import nn

Hook = Callable[[Any, nn.Module], None]


def at_train_start(trainer_class: type, hook: Hook) -> Any:
    """A callback of the Trainer's own package. It can be pickled, which `ddp_spawn` needs."""
    base = sys.modules[trainer_class.__module__.removesuffix(".trainer.trainer")].Callback
    methods = {
        "on_train_start": lambda self, trainer, model: hook(trainer, model),
        "__reduce__": lambda self: (at_train_start, (trainer_class, hook)),
    }
    return type(hook.__name__, (base,), methods)()


def compile_children(trainer: Any, model: nn.Module) -> None:
    for part in model.children():  # in place, so that checkpoint keys stay
        if next(part.parameters(), None) is not None:
            part.compile()


def allow_clipping(trainer: Any, model: nn.Module) -> None:
    """In mixed precision, Lightning refuses to clip for a fused optimizer, unless it leaves unscaling to the scaler."""
    for optimizer in trainer.optimizers:
        if getattr(optimizer, "_step_supports_amp_scaling", False):
            optimizer._step_supports_amp_scaling = False
