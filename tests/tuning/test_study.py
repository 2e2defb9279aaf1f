"""The search and the choice of a winner, with a model of step times in place of real trials."""

import dataclasses
import json
import math

import pytest

from autohalf.conversion import Converter
from autohalf.recipe import Recipe
from autohalf.tuning.batching import batch_splits
from autohalf.tuning.measurement import Measurement
from autohalf.tuning.search import Space
from autohalf.tuning.study import Study
from autohalf.tuning.trials import Trial
from autohalf.tuning.verdict import divergence
from helpers import write

SCRIPT = "import torch\nfor x in loader:\n    model(x).softmax(0).backward()\n"
ORIGINAL = Measurement(
    losses=[[2.0 - step / 20] for step in range(20)],
    learning_rates=[0.1] * 20,
    gradient_sample=[1.0, -2.0],
    steps=60,
    step_ms=100.0,
    batch_size=4,
    passes_per_step=6,
    loader_batch_sizes=[4],
    flags={"--batch-size": 4, "--accum": 6, "--eval-batch-size": 4},
    device="GPU",
    native_bf16=True,
)


def like_original(**changes):
    return dataclasses.replace(ORIGINAL, **changes)


class ModelledRunner:
    arguments, protection = (), "overlay"

    def __init__(self, folder, outcome):
        self.converter, self.study, self.outcome = Converter("train.py"), folder, outcome

    def run(self, name, candidate, **plan):
        found = self.outcome(candidate, name) if candidate.recipe else ORIGINAL
        if isinstance(found, str):
            return Trial(candidate, candidate.extra_arguments, found)
        return Trial(
            candidate,
            candidate.extra_arguments,
            "ok",
            measurement=found,
            timings_ms=[found.step_ms],
            startup_s=found.startup_s,
        )


@pytest.fixture
def study(project):
    write({"train.py": SCRIPT})

    def run(outcome, trials=20, run_steps=None, **fixed):
        (study := Study(ModelledRunner(project, outcome), Recipe(**fixed), lambda *_: None, run_steps)).run(trials)
        return study

    return run


def modelled(candidate, name):
    recipe = candidate.recipe
    ms = {"O0": 70, "O1": 40, "O2": 30}[recipe.level] * (0.5 if recipe.graphs else 1)
    return like_original(step_ms=ms * (0.8 if "1" in candidate.extra_arguments else 1))


def test_it_finds_the_fastest_and_repeats_nothing(study, project):
    done = study(modelled)
    assert len({trial.candidate for trial in done.trials}) == 21 and done.trials[0].candidate.recipe is None
    assert done.speedup == pytest.approx(100 / 12) and done.best.arguments == ("--accum", "1", "--batch-size", "24")
    assert not done.best.candidate.recipe.black_list and done.best.candidate.recipe.dtype == "bf16"
    record = json.loads((project / "study.json").read_text())
    assert record["format"] == 1 and record["trials"][record["best"]]["recipe"]["level"] == "O2"


def test_failures_cost_only_their_own_trial(study):
    def outcome(candidate, name):
        if "1" in candidate.extra_arguments:
            return "out-of-memory"
        if candidate.recipe.level == "O2":
            return like_original(step_ms=1.0, losses=[[2.0]] * 20)
        return modelled(candidate, name)

    done = study(outcome)
    assert {trial.status for trial in done.trials} == {"ok", "out-of-memory", "diverged"}
    assert done.best.candidate.recipe.level == "O1" and done.speedup == pytest.approx(5)


@pytest.mark.parametrize(
    ("run_steps", "unit", "payback"), [(None, "blocks", 334), (10**6, "blocks", 334), (500, "off", 0)]
)
def test_compiling_wins_only_in_a_run_that_pays_for_it(run_steps, unit, payback, study):
    """Only the first trial that compiles meets a cold cache."""
    cached = set()

    def outcome(candidate, name):
        how = candidate.recipe.compile
        startup_s = 0 if how == "off" else 2 if how in cached else 30
        cached.add(how)
        return like_original(step_ms={"off": 20.0, "blocks": 10.0, "whole": 10.1}[how], startup_s=startup_s)

    done = study(outcome, run_steps=run_steps)
    assert (done.best.candidate.recipe.compile, done.payback_steps) == (unit, payback)


def test_only_settings_that_the_script_can_use_are_searched(project):
    def choices(script, **seen):
        write({"train.py": script})
        return Space.of(Recipe(), like_original(**seen), Converter("train.py")).choices

    plain = choices(SCRIPT)
    assert "O3" not in plain["level"] and plain["whole_step"] == plain["overlap"] == plain["channels_last"] == [False]
    loop = "import torch\nfor x in loader:\n    loss = model(x.cuda())\n    loss.backward({})\n"
    rich = choices(loop.format(""), has_adam=True, has_convolutions=True, has_loader_workers=True)
    first = [rich[name][0] for name in ("level", "compile", "whole_step", "overlap", "channels_last")]
    assert first == ["O3", "whole", True, True, True] and rich["workers"][-1] is None
    assert choices(loop.format("retain_graph=True"))["compile"] == ["off"]


def test_the_speed_up_comes_with_its_range(study):
    done = study(lambda candidate, name: like_original(step_ms=25.0 if "again" in name else 20.0), trials=1)
    assert done.speedup_range == (4, 5) and done.speedup == pytest.approx(100 / 22.5)


def test_the_users_settings_hold_in_every_trial(study):
    recipes = [trial.candidate.recipe for trial in study(modelled, dtype="fp16", black_list=("exp",)).trials[1:]]
    assert all(recipe.level == "O0" or (recipe.dtype == "fp16" and "exp" in recipe.black_list) for recipe in recipes)


@pytest.mark.parametrize(("first", "again"), [(98.0, 98.0), (60.0, 101.0)])
def test_a_gain_within_noise_or_by_luck_is_no_gain(first, again, study):
    done = study(lambda candidate, name: like_original(step_ms=again if "again" in name else first), trials=3)
    assert done.best is done.original and done.speedup == 1


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"losses": [[math.nan]] * 20}, "not finite"),
        ({"losses": [[1.05 * loss] for (loss,) in ORIGINAL.losses]}, "losses are 5.0%"),
        ({"stays_finite": False}, "after step 20"),
        ({"losses": ORIGINAL.losses[:5]}, "ended after"),
        ({"gradient_sample": [0.5, -1.0]}, "first gradient"),
        ({"learning_rates": [0.1] * 10 + [0.2] * 10}, "schedule"),
        ({"passes_per_step": 5}, "20 samples instead of 24"),
        ({"runtime": {"skipped_steps": 2}}, "skipped"),
    ],
)
def test_damage_is_rejected(changes, reason):
    assert reason in divergence(like_original(**changes), ORIGINAL, ORIGINAL)


def test_a_sensitive_original_allows_more():
    strayed = like_original(losses=[[1.05 * loss] for (loss,) in ORIGINAL.losses], gradient_sample=[2.0, -1.0])
    assert divergence(strayed, ORIGINAL, disturbed=strayed) is None


@pytest.mark.parametrize(
    ("script", "changes", "expected"),
    [
        (SCRIPT, {}, ("--accum", "2", "--batch-size", "12")),
        (SCRIPT, {"flags": {"--train_batch_size": 24, "--grad_accumulation": 6}}, ("--grad_accumulation", "2")),
        (
            SCRIPT.replace("loader", "range(args.accum)"),
            {"loader_batch_sizes": []},
            ("--accum", "2", "--batch-size", "12"),
        ),
        (SCRIPT.replace("loader", "range(args.iterations)"), {}, None),
        (SCRIPT, {"has_batch_statistics": True}, None),
        (SCRIPT, {"flags": {"--batch-size": 4}}, None),
    ],
)
def test_batch_splits(script, changes, expected, project):
    write({"train.py": script})
    assert batch_splits(like_original(**changes), Converter("train.py").analysis).get(2) == expected
