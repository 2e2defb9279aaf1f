"""Whether a trial trained like the original.

No fixed threshold can say so: in an untrained ResNet-50, rounding alone turns the first gradient by 40 degrees. So the
original runs a second time, with its weights rounded to bf16 and other dropout masks, and a trial may stray a few times
as far as that run did.
"""

import math
import statistics
from collections.abc import Sequence

from ..measurement import Measurement

LOSS_FLOOR, GRADIENT_FLOOR, ONE_GRADIENT_FLOOR = 0.02, 0.15, 0.6  # relative differences that always pass
NOISE_FACTOR = 4.0
FEWEST_ENTRIES, NEGLIGIBLE = 16, 0.05  # a gradient with fewer entries, or this share of the usual size, is all noise
REPEATS_FLOOR = 0.05
LONG_RUN, STRETCHES = 50, 10
UNSEEN = 0.002  # of the first loss: a loss that has all but vanished may differ by that much
EXACT_LOSS, EXACT_GRADIENT = 1e-4, 1e-2


def first_non_finite_step(run: Measurement) -> int | None:
    return next((number for number, step in enumerate(run.losses, 1) if not all(map(math.isfinite, step))), None)


def divergence(trial: Measurement, original: Measurement, disturbed: Measurement | None) -> str | None:
    """The reason to reject the trial, if there is one."""
    second = disturbed or original
    return (
        breakdown(trial, original)
        or other_work(trial, original, second)
        or _other_losses(trial, original, second)
        or _other_gradients(trial, original, second)
    )


def breakdown(trial: Measurement, original: Measurement) -> str | None:
    if step := first_non_finite_step(trial):
        return f"its loss is not finite at step {step}"
    if original.stays_finite and not trial.stays_finite:
        return f"its loss is not finite some time after step {len(trial.losses)}"
    if len(trial.losses) < len(original.losses):
        return f"it ended after {trial.steps} steps, and the original did not"
    # Loss scaling skips a step now and then by design.
    skipped, usual = (run.runtime.get("skipped_steps", 0) for run in (trial, original))
    if skipped > usual + bool(usual) + trial.steps // 500:
        return f"fp16 overflowed, and {skipped} of its first {trial.steps} steps were skipped"
    return None


def other_work(trial: Measurement, original: Measurement, second: Measurement) -> str | None:
    """Each figure counts only if the original's two runs agree on it."""
    if trial.samples_per_step != original.samples_per_step:
        return f"a step takes {trial.samples_per_step} samples instead of {original.samples_per_step}"
    if _departure(trial.learning_rates, original.learning_rates, second.learning_rates, 1e-3):
        return "its learning rate follows another schedule"
    if trial.passes_per_step == original.passes_per_step:  # otherwise batches are padded and cut in other places
        if step := _departure(trial.passes, original.passes, second.passes, 0.0):
            return f"it skips updates: step {step} has {trial.passes[step - 1]} backward passes"
        if step := _departure(trial.batch_sums, original.batch_sums, second.batch_sums, 1e-6):
            return f"its loaders deliver other samples from step {step} on"
        sizes = {*original.epoch_sizes, *second.epoch_sizes}
        if sizes and set(original.epoch_sizes) == set(second.epoch_sizes) and set(trial.epoch_sizes) - sizes:
            return f"an epoch has {min(set(trial.epoch_sizes) - sizes)} samples instead of {max(sizes)}"
        if trial.repeated_share > 1.5 * max(original.repeated_share, second.repeated_share) + REPEATS_FLOOR:
            return f"its loaders repeat {trial.repeated_share:.0%} of their samples"
    return None


def _departure(found: Sequence[float], expected: Sequence[float], again: Sequence[float], within: float) -> int | None:
    def first_difference(values: Sequence[float]) -> int | None:
        pairs = enumerate(zip(values, expected, strict=False), 1)
        return next((step for step, (a, b) in pairs if not math.isclose(a, b, rel_tol=within)), None)

    return None if first_difference(again) else first_difference(found)


def _other_losses(trial: Measurement, original: Measurement, second: Measurement) -> str | None:
    for site in range(max(map(len, original.losses))):
        expected = _curve(original, site)
        allowed = max(LOSS_FLOOR, NOISE_FACTOR * _distance(_curve(second, site), expected))
        if (distance := _distance(_curve(trial, site), expected)) > allowed:
            return f"its losses are {distance:.1%} from the original's; noise explains {allowed:.1%}"
        if len(original.losses) >= LONG_RUN:  # the large early losses would hide a worse end
            last = [_distance(_curve(run, site)[-2:], expected[-2:]) for run in (trial, second)]
            floor = UNSEEN * abs(expected[0]) / (abs(expected[-1]) or math.inf)
            if last[0] > (allowed := max(floor, NOISE_FACTOR * last[1], allowed)):
                return f"its last losses are {last[0]:.1%} from the original's; noise explains {allowed:.1%}"
    return None


def _other_gradients(trial: Measurement, original: Measurement, second: Measurement) -> str | None:
    expected = _joined(original)
    if not any(expected) or len(_joined(trial)) != len(expected):
        return None
    noise = _distance(_joined(second), expected)
    allowed = max(GRADIENT_FLOOR, NOISE_FACTOR * noise)
    if not (distance := _distance(_joined(trial), expected)) <= allowed:
        return f"its first gradient is {distance:.0%} from the original's; noise explains {allowed:.0%}"
    # The largest gradients would hide the ruin of a small one, which Adam weighs as much.
    usual = statistics.median(math.hypot(*sketch) for sketch in original.gradients.values())
    for weight, sketch in original.gradients.items():
        if sum(map(bool, sketch)) >= FEWEST_ENTRIES and math.hypot(*sketch) > NEGLIGIBLE * usual:
            own_noise = _distance(second.gradients.get(weight, sketch), sketch)
            allowed = max(ONE_GRADIENT_FLOOR, NOISE_FACTOR * max(noise, own_noise))
            if (distance := _distance(trial.gradients.get(weight, sketch), sketch)) > allowed:
                name = weight.partition(" ")[2]
                return f"the first gradient of {name} is {distance:.0%} off; noise explains {allowed:.0%}"
    return None


def inexactness(split: Measurement, whole: Measurement) -> str | None:
    """Of a step in other passes, both in fp32 and without dropout."""
    loss = _distance(split.losses[0], whole.losses[0])
    gradient = _distance(_joined(split), _joined(whole))
    if loss <= EXACT_LOSS and gradient <= EXACT_GRADIENT and split.samples_per_step == whole.samples_per_step:
        return None
    return f"the first loss moves by {loss:.2%} and its gradient by {gradient:.1%}"


def _joined(run: Measurement) -> list[float]:
    return [value for sketch in run.gradients.values() for value in sketch]


def _curve(run: Measurement, site: int) -> list[float]:
    """Over a long run, two trainings drift apart step by step, and only their means can agree."""
    losses = [step[site] if site < len(step) else 0.0 for step in run.losses]
    width = len(losses) // STRETCHES if len(losses) >= LONG_RUN else 1
    return [statistics.fmean(losses[start : start + width]) for start in range(0, len(losses) - width + 1, width)]


def _distance(values: Sequence[float], expected: Sequence[float]) -> float:
    """The length of the difference, relative to the length of what was expected."""
    pairs = list(zip(values, expected, strict=False))
    difference, size = math.hypot(*(a - b for a, b in pairs)), math.hypot(*(b for _, b in pairs))
    return difference / size if size else math.inf if difference else 0.0
