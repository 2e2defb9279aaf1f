"""Compares what a fast executor computes for a call with what the ordinary eager code does."""

import itertools
from collections.abc import Callable, Collection, Hashable
from typing import Any

import torch
from torch import Tensor

from ..core import torch_private
from ..core.autocast_state import autocast_in
from ..core.tensors import tensors_in
from ..core.thread_state import thread
from ..python_state.trial_runs import TrialRuns, without_saved_tensors
from ..regions.call import Call
from . import distance
from .probe import Probe, sample

# A smaller difference passes at once. A larger one has to be this many times what rounding and other draws make.
PLAINLY_SAME, FAULT = 0.05, 5.0
FAULT_IN_FLOAT8 = 3.0  # its rounding is imitated closely, and five times that would let a lost gradient pass
GRADIENT_SAMPLE, GRADIENT_ELEMENTS = 512, 1 << 24


def results_of(result: Any) -> dict[Hashable, Tensor]:
    samples: dict[Hashable, Any] = {("result", at): sample(tensor) for at, tensor in enumerate(tensors_in(result))}
    return {key: picked for key, picked in samples.items() if picked is not None}


def with_gradients(run: Callable[[Call], Any], call: Call, used: Collection[int]) -> dict[Hashable, Tensor]:
    """Samples of the results, and of weights' gradients for a fixed projection of the `used` ones. `.grad` stays."""
    result = run(call.for_trial())
    samples, weights = results_of(result), _watched_weights(call)
    parts = [part for module in call.modules for part in module.modules()]
    with torch_private.subclasses_unobserved():
        outputs = enumerate(tensors_in(result))
        roots = [output for place, output in outputs if place in used and output.grad_fn and output.is_floating_point()]
        # A module's backward hooks would take these gradients for the script's.
        if not roots or not weights or any(any(torch_private.backward_hooks(part)) for part in parts):
            return samples
        with torch.autograd.set_multithreading_enabled(False), autocast_in(roots[0].device.type, None):
            roots = list(map(_projected, roots, itertools.count()))
            del result, outputs  # logits can be the largest tensor, and their gradient is as large
            grads = torch.autograd.grad(roots, list(weights.values()), allow_unused=True)
    for (name, weight), grad in zip(weights.items(), grads, strict=True):
        flat = (torch.zeros_like(weight) if grad is None else grad.to_dense()).flatten()
        # An overflow in fp16 is the loss scale's business.
        samples["gradient", name] = flat[:: len(flat) // GRADIENT_SAMPLE | 1].float().nan_to_num(0.0, 0.0, 0.0)
    return samples


def _projected(output: Tensor, seed: int) -> Tensor:
    """A number whose backward pass sends noise into the output. It keeps neither of the two alive."""
    like: dict[str, Any] = {"size": output.shape, "dtype": output.dtype, "device": output.device}
    generator, total = torch.Generator(output.device).manual_seed(seed), output.sum()
    assert total.grad_fn is not None
    total.grad_fn.register_hook(lambda *_: (torch.empty(**like).normal_(generator=generator),))
    return total


def _watched_weights(call: Call) -> dict[str, Tensor]:
    """The smallest, since all gradients at once would take more memory than the training does."""
    named = {name: w for module in call.modules for name, w in module.named_parameters(type(module).__name__)}
    trained = [(name, w) for name, w in named.items() if w.requires_grad and not torch_private.has_gradient_hooks(w)]
    trained.sort(key=lambda entry: entry[1].numel())
    totals = itertools.accumulate(weight.numel() for _, weight in trained)
    return dict(entry for entry, total in zip(trained, totals, strict=True) if total <= GRADIENT_ELEMENTS)


def eager_results(trials: TrialRuns, call: Call) -> dict[Hashable, Tensor]:
    return without_saved_tensors(trials, lambda: results_of(call.for_trial().run()))


def difference(
    found: distance.Samples, expected: distance.Samples, eager: Callable[[], distance.Samples]
) -> str | None:
    """What differs, if anything. `eager` makes `expected` again, and is called only if there is a doubt."""
    if [(key, value.shape) for key, value in found.items()] != [(key, value.shape) for key, value in expected.items()]:
        return "its results have other shapes"
    found, expected = distance.on_host(found), _without_mere_noise(distance.on_host(expected))
    if all(error <= PLAINLY_SAME for error in distance.relative_errors(found, expected).values()):
        return None

    has_float8 = False

    def disturbed(seed: int) -> distance.Samples:
        nonlocal has_float8
        probe = Probe(without_dropout=False, disturbance=seed, draws_anew=True, imitates_float8=True)
        with thread.having(probe=probe):
            samples = eager()
        has_float8 = probe.has_imitated_float8
        return samples

    yardstick = distance.Yardstick(expected, disturbed)
    excess: Any = yardstick.excess(found, FAULT, PLAINLY_SAME)
    if has_float8:
        excess = yardstick.excess(found, FAULT_IN_FLOAT8, PLAINLY_SAME)
    if excess.ratio <= (FAULT_IN_FLOAT8 if has_float8 else FAULT):
        return None
    what = "a result" if excess.key[0] == "result" else f"the gradient of {excess.key[1]}"
    how = f"{excess.error:.0%} off" if excess.error < float("inf") else "not finite"
    return f"{what} is {how}{', more than float8 should cost' * has_float8}"


def _without_mere_noise(samples: distance.Samples) -> distance.Samples:
    """Some gradients, such as a key bias's, are zero but for rounding."""
    keys: list[Any] = list(samples)
    sizes = {key: float(samples[key].square().mean().sqrt()) for key in keys if key[0] == "gradient"}
    least = 0.01 * sorted(sizes.values())[len(sizes) // 2] if sizes else 0.0
    return {key: value for key, value in samples.items() if sizes.get(key, least) >= least}
