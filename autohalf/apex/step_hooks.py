"""Work on an optimizer's gradients just before its step."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer


def before_update(optimizer: Optimizer, action: Callable[[Optimizer], None]) -> None:
    optimizer.register_step_pre_hook(functools.partial(_once_there_are_gradients, action))


def _once_there_are_gradients(
    action: Callable[[Optimizer], None], optimizer: Optimizer, args: tuple, kwargs: dict[str, Any]
) -> tuple[tuple, dict[str, Any]] | None:
    """A step's closure, as Lightning passes one, computes them only after the hooks have run."""
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if closure is None:
        action(optimizer)
        return None

    def closure_then_action() -> Any:
        loss = closure()
        action(optimizer)
        return loss

    return args[:1], kwargs | {"closure": closure_then_action}


def with_gradients(group: dict[str, Any]) -> list[Tensor]:
    return [weight for weight in group["params"] if weight.grad is not None]
