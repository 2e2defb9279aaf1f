"""The script's calls that make, clip and drop gradients, with loss scaling, all-reduce and the replays' short way."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..audit import loss_effect
from ..casting.context import suspended
from ..casting.layouts import row_major
from ..core import torch_private
from ..core.autograd_graph import original_edge
from ..core.state import runtime
from ..core.thread_state import thread
from ..distributed import exchange
from ..executors import replay_gradients
from ..optim import clipping, zeroing
from ..scaling.scaled_backward import ScaledLoss, as_list, scaled_backward, scaled_grad

_gpu_count = functools.cache(torch.cuda.device_count)


def backward(loss: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`loss.backward(...)`."""
    if not isinstance(loss, Tensor) or runtime.recipe is None:
        return loss.backward(*args, **kwargs)
    if thread.recording is not None:
        with suspended():
            return thread.recording.backward(loss, *args, **kwargs)
    _stop_a_trial_run()
    with suspended():
        if not runtime.ranks.size or torch_private.in_backward():
            _run_backward(loss, args, kwargs)
            return _after_backward([loss])
        with exchange.as_the_runtimes_own_use():
            run = functools.partial(_run_backward, args=args, kwargs=kwargs)
            runtime.part(exchange.Exchange).backward(loss, run, is_plain=not args and kwargs.keys() <= {"retain_graph"})
            return _after_backward([loss])


def _after_backward(losses: list[Any]) -> None:
    if not torch.compiler.is_compiling() and not torch_private.in_backward():
        thread.backward_passes += 1
        zeroing.restore_zeros()
        loss_effect.judge(losses)


def _stop_a_trial_run() -> None:
    """Before the loss scale has learned anything from it."""
    if thread.watcher is not None:
        thread.watcher.note_hazard("it runs a backward pass itself", True)


def _run_backward(loss: Tensor, args: tuple, kwargs: dict) -> None:
    if scaled := ScaledLoss.of([loss], "backward"):
        return scaled_backward(scaled, *args, **kwargs)
    if args or kwargs or not loss.is_cuda or torch.compiler.is_compiling():
        return loss.backward(*args, **kwargs)
    # With one GPU, handing the pass to another thread only costs time.
    threaded = torch.autograd.is_multithreading_enabled() and _gpu_count() > 1
    with torch.autograd.set_multithreading_enabled(threaded), replay_gradients.directly(loss) as inputs:
        return loss.backward(inputs=inputs)


def backward_all(
    tensors: Any,
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Any = None,
) -> None:
    """`torch.autograd.backward`."""
    _stop_a_trial_run()
    with suspended():
        if scaled := ScaledLoss.of(tensors := as_list(tensors), "backward"):
            scaled_backward(scaled, grad_tensors, retain_graph, create_graph, inputs)
        else:
            torch.autograd.backward(tensors, grad_tensors, retain_graph, create_graph, inputs=inputs)
        _after_backward(tensors)


def grad(outputs: Any, inputs: Any, grad_outputs: Any = None, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """`torch.autograd.grad`."""
    if runtime.recipe is None or isinstance(inputs, dict):
        return torch.autograd.grad(outputs, inputs, grad_outputs, *args, **kwargs)
    kwargs |= dict(zip(("retain_graph", "create_graph", "only_inputs", "allow_unused"), args, strict=False))
    inputs, outputs = as_list(inputs), as_list(outputs)
    edges = inputs if kwargs.get("materialize_grads") else [original_edge(tensor) for tensor in inputs]
    with suspended():
        if scaled := ScaledLoss.of(outputs, "grad"):
            found = scaled_grad(scaled, edges, grad_outputs, kwargs)
        else:
            found = torch.autograd.grad(outputs, edges, grad_outputs, **kwargs)
        return tuple(_like(wanted, result) for result, wanted in zip(found, inputs, strict=True))


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0, *args: Any, **kwargs: Any
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`."""
    if not torch.compiler.is_compiling() and thread.recording is not None:
        return thread.recording.clip(clipping.clip_grad_norm_, parameters, max_norm, norm_type, *args, **kwargs)
    return clipping.clip_grad_norm_(parameters, max_norm, norm_type, *args, **kwargs)


def zero_grad(owner: nn.Module | Optimizer) -> None:
    """`owner.zero_grad(set_to_none=False)`."""
    if not torch.compiler.is_compiling() and thread.recording is not None:
        return thread.recording.zero_lazily(zeroing.zero_grad, owner)
    return zeroing.zero_grad(owner)


def _like(wanted: Any, gradient: Tensor | None) -> Tensor | None:
    """In the dtype and the layout that the original's gradient has."""
    if gradient is None or not isinstance(wanted, Tensor):
        return gradient
    if runtime.recipe and runtime.recipe.channels_last and gradient.layout == torch.strided and wanted.is_contiguous():
        gradient = row_major(gradient)
    return gradient.to(wanted.dtype)
