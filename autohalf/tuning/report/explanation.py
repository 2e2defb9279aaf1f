"""Says what a study found, and why."""

import math
import shlex
from collections.abc import Iterator
from typing import Any

from ..candidates.abilities import Abilities
from ..candidates.effects import as_it_ran
from ..candidates.intervals import speedup, speedup_interval
from ..candidates.trials import Trial
from ..search.study import Study
from .fast_paths import FastPaths, Row

UNSTEADY = 1.25
_PLACES = {"data": "waiting for data", "host": "on the host", "gpu": "on the GPU"}


def payback_steps(before: Trial, after: Trial) -> int | None:
    """After how many steps the winner has made up for its slower start."""
    extra_s, saved_ms = after.startup_s - before.startup_s, before.cost_ms(None) - after.cost_ms(None)
    return math.ceil(max(0.0, 1000 * extra_s) / saved_ms) if saved_ms > 0 else None


def _settings(trial: Trial) -> dict[str, Any]:
    recipe = trial.candidate.recipe and as_it_ran(trial.candidate.recipe, trial.idle)
    settings = (recipe.as_dict() if recipe else {}) | {"batch": " ".join(trial.candidate.batching.words())}
    if recipe and recipe.level == "O0":  # these mean nothing there, so they do not tell it from another level
        return {
            name: value
            for name, value in settings.items()
            if name not in ("dtype", "black_list", "white_list", "takeover")
        }
    return settings


def contributions(trials: list[Trial], best: Trial) -> list[dict[str, Any]]:
    """For each setting of the winner, from the nearest two trials that differ in nothing else."""
    ours_only = [trial for trial in trials if trial.candidate.recipe and not trial.candidate.is_stock]
    timed = [(t, _settings(t)) for t in ours_only if t.status in ("ok", "pruned") and t.step_ms]
    winning = {} if best.candidate.is_stock else _settings(best)
    # What the winner leaves alone has contributed nothing, however bad the alternative.
    chosen = {name for name, value in winning.items() if value not in (None, False, "", [], "off")} - {"checkpointing"}
    chosen |= {"checkpointing"} if winning.get("checkpointing") is False else set()
    found: dict[tuple, dict[str, Any]] = {}
    for ours, with_it in sorted(timed, key=lambda pair: sum(v != winning.get(n) for n, v in pair[1].items())):
        for theirs, without in timed:
            differing = [name for name in with_it.keys() & without.keys() if with_it[name] != without[name]]
            if len(differing) == 1 and (name := differing[0]) in chosen and with_it[name] == winning[name]:
                shown = {"setting": name, "value": _shown(with_it[name]), "instead_of": _shown(without[name])}
                # First runs, because only the finalists have later ones.
                factor = ours.candidate.batching.factor / theirs.candidate.batching.factor
                gain = factor * theirs.timings_ms[0] / ours.timings_ms[0]
                found.setdefault((name, shown["instead_of"]), shown | {"factor": gain})
    return sorted(found.values(), key=lambda row: -row["factor"])


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "auto" if value is None else (",".join(value) if isinstance(value, list) else str(value)) or "as written"


def findings(study: Study, best: Trial) -> Iterator[str]:
    reference, request = study.reference, study.request
    device, is_stand_in = reference.measurement.device, reference is not study.baseline.original
    if is_stand_in:
        yield f"The original runs out of memory, so trials are compared with {reference.candidate.summary()}."
    if best.candidate.recipe is None:
        yield "The original is fastest: no recipe that trains the same beat it by more than noise."
    else:
        low, high = speedup_interval(reference, best)
        name = best.summary() if best.candidate.is_stock else best.candidate.summary()
        yield (
            f"Best: {name}, {speedup(reference, best):.2f}x as fast as "
            f"{'that' if is_stand_in else 'the original'} on {device} (95% interval {low:.2f}x to {high:.2f}x)."
        )
    for moment, trial in {"Before": reference, "After": best}.items() if best is not reference else [("Now", best)]:
        if trial.time_split:
            yield f"{moment}, a step takes {trial.step_ms:.1f} ms: {time_in_words(trial)}."
    if limit := speedup_limit(reference, best):
        yield f"If the GPU never waited, its own work would allow {limit:.2f}x."
    yield from _against_stock(study.trials, best)
    if len(ranks := best.measurement.rank_memory) > 1:
        yield f"Peak memory by rank: {', '.join(f'{peak / 1e9:.2f} GB' if peak else 'unknown' for peak in ranks)}."
    yield from dict.fromkeys(_describe(fault) for trial in study.trials for fault in trial.faults)
    if max(timings := reference.timings_ms) > UNSTEADY * min(timings):
        yield (
            f"The original's own runs took between {min(timings):.1f} and {max(timings):.1f} ms a step, so the timings "
            "are unreliable. Is something else running? `autohalf doctor` may tell."
        )
    if (steps := payback_steps(reference, best)) and (extra_s := best.startup_s - reference.startup_s) >= 1:
        advice = "" if request.run_steps else " For a shorter run, give its length with --run-steps."
        yield f"It takes {extra_s:.0f} s longer to start, which pays back after {steps:,} steps.{advice}"
    if (factor := best.candidate.batching.factor) > 1:
        rule, size = (
            ("the square-root rule for Adam", factor**0.5) if best.measurement.has_adam else ("the linear rule", factor)
        )
        yield (
            f"This CHANGES TRAINING: the effective batch is {factor} times as large, so an epoch has 1/{factor} of the "
            f"updates, and its losses were not compared. autohalf has not changed the learning rate; {rule} would "
            f"multiply it by {size:.3g}, with a longer warm-up."
        )
    findings = (finding for trial in study.trials if trial is not best for finding in trial.audit_findings)
    causes = {(finding["region"], finding["path"]): finding["cause"] for finding in findings}
    yield from (f"In a trial, an audit of {region} found that {cause}." for (region, _), cause in causes.items())
    yield from (f"While it ran: {note}" for note in other_notes(best))
    yield from (f"In a trial, {refusal}" for refusal in study.runner.refusals)
    yield from study.remarks
    if (more := best.candidate.batching.arguments) and request.launch:
        command, script = shlex.join(request.launch.command), study.runner.converter.project.entry
        yield f"Add these to the arguments that `{command}` gives {script}: {shlex.join(more)}"
    elif more:
        launcher = ["torchrun", f"--nproc-per-node={request.nproc_per_node}"] if request.nproc_per_node else ["python"]
        yield f"Run it with: {shlex.join([*launcher, *study.runner.converter.project.command, *best.arguments])}"
    yield from device_caveat(device)


def device_caveat(device: str) -> list[str]:
    return ["This was measured on a CPU, and does not carry over to a GPU."] if device == "cpu" else []


def time_in_words(trial: Trial) -> str:
    places = _PLACES if trial.measurement.on_cuda else {"data": _PLACES["data"], "host": "computing"}
    return ", ".join(f"{(trial.time_split or {})[name]:.1f} {place}" for name, place in places.items())


def other_notes(trial: Trial) -> list[str]:
    """Refusals are shown with their fast paths."""
    runtime = trial.measurement.runtime
    refusals = {refusal["message"] for refusal in runtime.get("refusals", []) if not refusal["affected_steps"]}
    return [note for note in runtime.get("notes", []) if note not in refusals]


def speedup_limit(before: Trial, after: Trial) -> float | None:
    """If a step of `after` took only as long as the GPU is busy."""
    gpu_ms = (after.time_split or {}).get("gpu")
    return after.candidate.batching.factor * before.step_ms / gpu_ms if gpu_ms and before.step_ms else None


def speedup_over_stock(trials: list[Trial], best: Trial) -> float | None:
    stock = next((t for t in trials if t.candidate.is_stock and t.status in ("ok", "pruned") and t.step_ms), None)
    return speedup(stock, best) if stock else None


def _against_stock(trials: list[Trial], best: Trial) -> Iterator[str]:
    for stock in (trial for trial in trials if trial.candidate.is_stock):
        if stock is best:
            yield "No recipe of autohalf's beat the stock one, so the diff is plain PyTorch."
        elif (ratio := speedup_over_stock(trials, best)) is None:
            yield f"The stock recipe was rejected: {stock.reason or stock.status}."
        else:
            subject, parts = "That" if best.candidate.recipe else "The original", stock.summary().partition(": ")[2]
            yield f"{subject} is {ratio:.2f}x as fast as the stock recipe ({parts})."


def fast_paths(study: Study, best: Trial) -> list[Row]:
    """The winner's. If that is not a recipe of ours, those of our fastest trial, which tell why it gained so little."""
    ours = [t for t in study.trials if t.candidate.recipe and not t.candidate.is_stock and t.step_ms]
    if not ours:
        return []
    shown = best if best in ours else min(ours, key=lambda trial: trial.cost_ms(study.request.run_steps))
    converter, recipe = study.runner.converter, shown.asked or shown.candidate.recipe
    assert recipe
    notes = [*converter.convert(recipe).notes, *Abilities(converter, study.request.base).declined]
    rows = {row["path"]: row for row in FastPaths(converter, recipe, shown.measurement, notes, moved=True).rows()}
    # A path that the search has dropped was refused in the trial that asked for it.
    for other in (trial for trial in ours if trial.idle and trial is not shown):
        asked = other.asked or other.candidate.recipe
        for row in FastPaths(converter, asked, other.measurement, notes, moved=True).rows():
            if row["state"] == "refused" and rows.get(row["path"], {"state": "off"})["state"] == "off":
                rows[row["path"]] = row
    for row in (row for row in rows.values() if row["state"] == "off"):
        row["detail"] = "not in this recipe"
    return list(rows.values())


def _describe(fault: dict[str, Any]) -> str:
    remedy = (
        f"; black-listing {','.join(fault['entries'])} mends it" if fault["entries"] else "; no black list mends it"
    )
    return f"{fault['path']}:{fault['line']}: {fault['message']}{remedy}."
