"""How sure a ratio of step times is."""

import math
import statistics

from .trials import Trial

EQUAL_WITHIN = 1.02  # step times that are this close count as the same

# Student's t for 95%, by degrees of freedom.
_T = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20, 2.18)


def speedup(before: Trial, after: Trial) -> float:
    assert before.step_ms and after.step_ms
    return after.candidate.batching.factor * before.step_ms / after.step_ms


def speedup_interval(before: Trial, after: Trial) -> tuple[float, float]:
    """At 95%. The means come from the alternating runs, and the spread between processes from all runs of both."""
    logs = [[math.log(ms) for ms in trial.timings_ms] for trial in (before, after)]
    freedom, ratio = sum(map(len, logs)) - 2, speedup(before, after)
    if before is after or freedom < 1:
        return ratio, ratio
    variance = sum(len(runs) * statistics.pvariance(runs) for runs in logs) / freedom
    error = math.sqrt(variance * sum(1 / len(trial.retimed_ms or trial.timings_ms) for trial in (before, after)))
    margin = math.exp(_T[min(freedom, len(_T)) - 1] * error)
    return ratio / margin, ratio * margin
