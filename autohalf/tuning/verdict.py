"""Whether a trial trained like the original.

No fixed threshold can say so: in an untrained ResNet-50, rounding alone turns the first gradient by 40 degrees. So the
original runs a second time, with its weights rounded to bf16 and other dropout masks, and a trial may stray a few times
as far as that run did.
"""

import math
from collections.abc import Sequence

from .measurement import Measurement

LOSS_FLOOR, GRADIENT_FLOOR = 0.02, 0.15  # relative differences that always pass
NOISE_FACTOR = 4.0


def first_non_finite_step(run: Measurement) -> int | None:
    return next((number for number, step in enumerate(run.losses, 1) if not all(map(math.isfinite, step))), None)


def divergence(trial: Measurement, original: Measurement, disturbed: Measurement | None) -> str | None:
    """The reason to reject the trial, if there is one."""
    if step := first_non_finite_step(trial):
        return f"its loss is not finite at step {step}"
    if original.stays_finite and not trial.stays_finite:
        return f"its loss is not finite some time after step {len(trial.losses)}"
    if len(trial.losses) < len(original.losses):
        return f"it ended after {trial.steps} steps, and the original did not"
    if skipped := trial.runtime.get("skipped_steps"):
        return f"fp16 overflowed, and {skipped} of its first {trial.steps} steps were skipped"
    if trial.samples_per_step != original.samples_per_step:
        return f"a step takes {trial.samples_per_step} samples instead of {original.samples_per_step}"
    rates = zip(trial.learning_rates, original.learning_rates, strict=False)
    same_schedule = disturbed is None or disturbed.learning_rates == original.learning_rates
    if same_schedule and not all(math.isclose(ours, theirs, rel_tol=1e-3) for ours, theirs in rates):
        return "its learning rate follows another schedule"

    for site in range(max(map(len, original.losses))):
        expected = _curve(original, site)
        noise = _distance(_curve(disturbed, site), expected) if disturbed else 0.0
        allowed = max(LOSS_FLOOR, NOISE_FACTOR * noise)
        if (distance := _distance(_curve(trial, site), expected)) > allowed:
            return f"its losses are {distance:.1%} from the original's; noise explains {allowed:.1%}"

    expected = original.gradient_sample
    if any(expected) and len(trial.gradient_sample) == len(expected):
        noise = _distance(disturbed.gradient_sample, expected) if disturbed else 0.0
        allowed = max(GRADIENT_FLOOR, NOISE_FACTOR * noise)
        if not (distance := _distance(trial.gradient_sample, expected)) <= allowed:
            return f"its first gradient is {distance:.0%} from the original's; noise explains {allowed:.0%}"
    return None


def _curve(run: Measurement, site: int) -> list[float]:
    return [step[site] if site < len(step) else 0.0 for step in run.losses]


def _distance(values: Sequence[float], expected: Sequence[float]) -> float:
    """The length of the difference, relative to the length of what was expected."""
    pairs = list(zip(values, expected, strict=False))
    difference, size = math.hypot(*(a - b for a, b in pairs)), math.hypot(*(b for _, b in pairs))
    return difference / size if size else math.inf if difference else 0.0
