"""Keeps a loss that is not finite out of the Trainer's log, as the Trainer does, but without waiting for the GPU.

Its loop asks `torch.isnan` and `torch.isinf` of each step's loss, and then adds that loss to its total, or else the
mean since it last logged. Here the answer is always no, and the GPU makes the same choice within the addition.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core import torch_private

_LAST_LOGGED = "_globalstep_last_logged"
_NAMES_IN_THE_LOOP = frozenset({"logging_nan_inf_filter", "isnan", "isinf", "global_step", _LAST_LOGGED})


class _Unchecked(Tensor):
    steps_since_log: int

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func in (torch.isnan, torch.isinf):
            return False
        leaves, structure = torch_private.tree_flatten((args, kwargs or {}))
        unwrapped = [vars(leaf)["loss"] if type(leaf) is cls else leaf for leaf in leaves]
        plain, options = torch_private.tree_unflatten(unwrapped, structure)
        if func in (Tensor.add, Tensor.add_) and len(args) == 2 and not options and type(args[1]) is cls:
            total, loss = plain
            summed = torch.where(loss.isfinite(), total + loss, total + total / (1 + args[1].steps_since_log))
            return total.copy_(summed) if func is Tensor.add_ else summed
        return func(*plain, **options)


def without_a_wait(trainer: Any, training_step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For `override`. Any other caller than that loop gets the loss itself."""
    loss, caller = training_step(*args, **kwargs), sys._getframe(1)
    is_the_loop = caller.f_globals.get("__name__") == "transformers.trainer"
    if not is_the_loop or not _NAMES_IN_THE_LOOP.issubset(caller.f_code.co_names):
        return loss
    if not trainer.args.logging_nan_inf_filter or type(loss) is not Tensor or loss.dim() or loss.requires_grad:
        return loss
    if not loss.is_cuda or not loss.is_floating_point():
        return loss
    unchecked = loss.as_subclass(_Unchecked)
    vars(unchecked).update(loss=loss, steps_since_log=trainer.state.global_step - getattr(trainer, _LAST_LOGGED))
    return unchecked
