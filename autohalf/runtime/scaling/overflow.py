"""What happens after fp16 overflows: steps are skipped, and if that never ends, the module at fault is named."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from ..core import activity, torch_private
from ..core.tensors import operands

models: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # those that have run in fp16
fp16_has_run = False
process_group: Any = None  # of a DistributedDataParallel model, once one has run
searching = False  # overflow has gone on for a while, so forward passes look for its source

_source: list[nn.Module] = []
_spoiled = WeakIdKeyDictionary()  # gradient -> its version when it was emptied
_hidden: list[tuple[Tensor, Tensor]] = []
_running_steps: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def inside_closure() -> bool:
    return bool(_running_steps)


def on_any_rank(found: bool, device: torch.device) -> bool:
    if process_group is None or not torch.distributed.is_initialized():
        return found
    flag = torch.tensor(float(found), device=device)
    torch.distributed.all_reduce(flag, group=process_group)
    return bool(flag)


@torch.no_grad()
def discard(leaves: Iterable[Tensor]) -> None:
    """Empty the gradients, so that clipping and hand-written updates meet no inf, and mark them for a skip."""
    for leaf in leaves:
        if leaf.grad is not None:
            leaf.grad.zero_()
            _spoiled[leaf.grad] = torch_private.version_of(leaf.grad)


def before_backward() -> None:
    """A gradient that the script has zeroed since starts afresh: another loss's overflow must not cost its step."""
    for gradient, version in list(_spoiled.items()):
        if torch_private.version_of(gradient) != version:
            del _spoiled[gradient]


def after_backward() -> None:
    for gradient in list(_spoiled):
        _spoiled[gradient] = torch_private.version_of(gradient)


def _before_step(optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
    if any(callable(value) for value in (*args[1:], *kwargs.values())):
        _running_steps.add(optimizer)
    if not _spoiled:
        return
    params = [param for group in optimizer.param_groups for param in group["params"] if param.grad is not None]
    if [_spoiled.pop(param.grad) for param in params if param.grad in _spoiled]:
        activity.events["skipped steps"] += 1
        for param in params:
            # torch's optimizers pass over a parameter without a gradient. Others may not, and get zeros.
            if type(optimizer).step.__module__.startswith("torch.optim"):
                _hidden.append((param, param.grad))
                param.grad = None
            else:
                param.grad.detach().zero_()


def _after_step(optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
    _running_steps.discard(optimizer)
    while _hidden:
        param, gradient = _hidden.pop()
        param.grad = gradient


def watch_steps() -> None:
    if not _handles:
        _handles.extend(
            [register_optimizer_step_pre_hook(_before_step), register_optimizer_step_post_hook(_after_step)]
        )


_handles: list[Any] = []


def search(on: bool) -> None:
    global searching
    searching = on
    _source.clear()


def inspect(module: nn.Module, result: Any) -> None:
    if not _source:
        floats = (tensor for tensor in operands((result,), {}) if tensor.is_floating_point() and not tensor.is_sparse)
        if any(not tensor.isfinite().all() for tensor in floats):
            _source.append(module)


def describe_source(leaves: list[Tensor]) -> str:
    """The first module whose output was not finite, or else the one nearest the loss whose gradient is not."""
    parts = [(path, part) for model in models for path, part in model.named_modules()]
    spoiled = {id(leaf) for leaf in leaves if leaf.grad is not None and not leaf.grad.to_dense().isfinite().all()}
    for path, part in reversed(parts):
        if part in _source if _source else any(id(weight) in spoiled for weight in part.parameters(recurse=False)):
            what = "output" if _source else "gradient"
            return f"the {what} of {path or 'the model'} ({type(part).__name__}) is not finite"
    return "the loss is not finite, although the models' outputs are"
