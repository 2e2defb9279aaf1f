"""The search and the choice of a winner, with a model of step times in place of real trials."""

import dataclasses
import itertools
import math

import pytest

from autohalf.convert.conversion import Converter
from autohalf.recipe import Recipe
from autohalf.tuning.candidates.batching import BatchKnobs
from autohalf.tuning.candidates.space import Space
from autohalf.tuning.candidates.verdict import divergence
from autohalf.tuning.measurement import Measurement
from helpers import write
from tuning.model import ORIGINAL, SCRIPT, like_original, modelled


def test_it_finds_the_fastest_and_repeats_nothing(study):
    done = study(modelled)
    assert len({trial["summary"] for trial in done.trials}) == 21 and done.trials[0]["recipe"] is None
    assert done.speedup == pytest.approx(100 / 12) and done.best["args"] == ["--accum", "1", "--batch-size", "24"]
    assert not done.best["recipe"]["black_list"] and done.best["recipe"]["dtype"] == "bf16"
    assert any(trial["recipe"]["white_list"] == ["softmax"] for trial in done.trials[1:])


def test_it_says_where_the_time_went_and_what_each_setting_gave(study):
    done = study(modelled)
    gains = {(row["setting"], row["instead_of"]): row["factor"] for row in done.contributions}
    assert [gains["graphs", "off"], gains["batch", "as written"], gains["level", "O1"]] == pytest.approx(
        [2, 1.25, 4 / 3]
    )
    assert not {"black_list", "white_list"} & {setting for setting, _ in gains}
    assert "Before, a step takes 100.0 ms: 1.0 waiting for data, 89.0 on the host, 10.0 on the GPU" in done.stderr
    assert done.best["time_split"] == pytest.approx({"data": 0.12, "host": 1.88, "gpu": 10})


def test_failures_cost_only_their_own_trial(study):
    def outcome(candidate, name):
        if "1" in candidate.batching.arguments:
            return "out-of-memory"
        if candidate.recipe.level == "O2":
            return like_original(step_ms=1.0, losses=[[2.0]] * 20)
        return modelled(candidate, name)

    done = study(outcome)
    assert {trial["status"] for trial in done.trials} == {"ok", "out-of-memory", "diverged"}
    assert done.best["recipe"]["level"] == "O1" and done.speedup == pytest.approx(5)
    sound = [trial["recipe"] for trial in done.trials[1:] if trial["status"] == "ok"]
    assert [(recipe["graphs"], recipe["compile"]) for recipe in sound[:2]] == [(True, "off"), (True, "blocks")]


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

    done = study(outcome, *["--run-steps", str(run_steps)] if run_steps else [])
    assert (done.best["recipe"]["compile"], done.payback_steps) == (unit, payback)


@pytest.mark.parametrize("gain", [1.0, 1.1])
def test_a_setting_is_compiled_only_after_it_has_gained_without(gain, study):
    def outcome(candidate, name):
        recipe = candidate.recipe
        factor = (0.7 if recipe.compile != "off" else 1) / (gain if recipe.white_list else 1)
        return like_original(step_ms=factor * modelled(candidate, name).step_ms)

    done = study(outcome, "--trials", "25")
    compiled = [trial["recipe"] for trial in done.trials[1:] if trial["recipe"]["compile"] != "off"]
    assert {(r["level"], r["dtype"], *r["black_list"]) for r in compiled} == {("O2", "bf16")}
    assert any(recipe["white_list"] for recipe in compiled) == bool(done.best["recipe"]["white_list"]) == (gain > 1)
    assert done.speedup == pytest.approx(gain * 100 / 12 / 0.7)


@pytest.mark.parametrize(("whole_ms", "whole_step_gain"), [(7.6, 1.0), (8.2, 1.0), (7.6, 1.05)])
def test_edits_that_gain_nothing_are_left_out_at_the_cost_of_few_compilations(whole_ms, whole_step_gain, study):
    def outcome(candidate, name):
        recipe = candidate.recipe
        ms = {"off": 9.0, "blocks": 7.9, "whole": whole_ms}[recipe.compile] * modelled(candidate, name).step_ms / 12
        return like_original(step_ms=ms / (whole_step_gain if recipe.whole_step else 1))

    write({"train.py": "import torch\nfor x in loader:\n    loss = model(x.cuda())\n    loss.backward()\n"})
    done = study(outcome)
    recipe = done.best["recipe"]
    assert (recipe["whole_step"], recipe["overlap"]) == (whole_step_gain > 1, False)
    assert recipe["compile"] == ("whole" if whole_ms < 7.9 else "blocks")
    assert sum(trial["recipe"]["compile"] != "off" for trial in done.trials[1:] if not trial["stock"]) <= 4


def test_an_unsteady_original_runs_again_without_the_steady_finalists(study, monkeypatch):
    def outcome(candidate, name):
        return like_original(step_ms=10.0 if candidate.recipe.compile == "blocks" else 11.0)

    def unsteady(**changes):
        return dataclasses.replace(ORIGINAL, **{"step_ms": next(times)} | changes)

    times = itertools.cycle([100.0, 130.0, 100.0])
    monkeypatch.setattr("tuning.model.like_original", unsteady)
    finals = [run for run in study(outcome, "--trials", "2").runs if "final" in run]
    assert [run[0] for run in finals] == list("01201200")


def test_a_compiled_trial_that_crashes_is_repeated_without_channels_last(study, monkeypatch):
    def outcome(candidate, name):
        is_compiled = candidate.recipe.compile != "off"
        return "crashed" if is_compiled and candidate.recipe.channels_last else like_original(step_ms=20 - is_compiled)

    monkeypatch.setattr(ORIGINAL, "has_convolutions", True)
    recipe = study(outcome, "--trials", "2").best["recipe"]
    assert (recipe["compile"], recipe["channels_last"]) == ("whole", False)


def test_only_settings_that_the_script_can_use_are_searched(project):
    def choices(script, **seen):
        write({"train.py": script})
        return Space.of(Recipe(), like_original(**seen), Converter("train.py"), {}, is_tight=False).choices

    plain = choices(SCRIPT)
    assert "O3" not in plain["level"] and plain["whole_step"] == plain["overlap"] == plain["channels_last"] == [False]
    loop = "import torch\nadam = torch.optim.Adam(model.parameters())\n"
    loop += "for x in loader:\n    loss = model(x.cuda())\n    loss.backward({})\n    adam.step()\n"
    rich = choices(loop.format(""), has_adam=True, has_convolutions=True, has_loader_workers=True)
    first = [rich[name][0] for name in ("level", "compile", "whole_step", "overlap", "channels_last")]
    assert first == ["O3", "whole", True, True, True] and rich["workers"][-1] is None
    assert choices(loop.format("retain_graph=True"))["compile"] == ["off"]


def test_finalists_alternate_with_the_original_and_luck_is_left_out(study):
    times = {"1": 24.0, "1-final-1": 25.0, "1-final-2": 25.0}
    done = study(lambda candidate, name: like_original(step_ms=times.get(name, 100.0)), "--trials", "1")
    assert done.runs[-4:] == ["0-final-1", "1-final-1", "0-final-2", "1-final-2"] and done.speedup == pytest.approx(4)
    # Three runs with one 4.1% off, and four equal ones: t(5) x 0.0149 x sqrt(1/2 + 1/2).
    assert done.speedup_range == pytest.approx([4 / 1.039, 4 * 1.039], rel=1e-3)


@pytest.mark.parametrize("times", [[98] * 5, [60, 101, 101, 101, 101], [60, 50, 130, 60, 120]])
def test_a_gain_within_noise_or_by_luck_is_no_gain(times, study):
    def outcome(candidate, name):
        return like_original(step_ms=float(times[int(name[-1]) if "final" in name else 0]))

    done = study(outcome, "--trials", "3")
    assert (done.best["recipe"], done.speedup, done.diff) == (None, 1, "")


@pytest.mark.parametrize("options", [[], ["--ignore", "precision-lists"], ["--gpus", "0,1,2"]])
def test_no_recipe_with_a_known_fault_wins(options, study, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    fault = {"entries": ["module:first"], "path": "train.py", "line": 3, "message": "sin is ruined", "is_ruin": True}
    monkeypatch.setattr("tuning.model.FAULTS", {"bf16": [fault]})
    done = study(modelled, *options)
    sound = [trial["recipe"] for trial in done.trials[1:] if trial["status"] == "ok"]
    assert all(recipe["dtype"] != "bf16" or "module:first" in recipe["black_list"] for recipe in sound)
    assert sound and "sin is ruined" in done.stderr


def test_the_users_settings_hold_in_every_trial(study):
    recipes = [trial["recipe"] for trial in study(modelled, "--dtype", "fp16", "--black-list", "exp").trials[1:]]
    assert all(r["level"] == "O0" or (r["dtype"] == "fp16" and "exp" in r["black_list"]) for r in recipes)


def with_memory(candidate, name):
    arguments, found = candidate.batching.arguments, modelled(candidate, name)
    passes = (int(arguments[1]) if arguments else 6) * candidate.recipe.micro_batches
    return dataclasses.replace(found, peak_memory=int(6e9 + 24e9 / passes), step_ms=found.step_ms * (1 + passes / 10))


@pytest.mark.parametrize(("cap", "passes"), [("80GB", "1"), ("16GB", "3"), ("9GB", "12")])
def test_the_winner_fits_under_the_cap_with_room_to_spare(cap, passes, study):
    done = study(with_memory, "--max-memory", cap)
    assert done.best["args"][1] == passes and done.best["peak_memory"] <= 0.9e9 * float(cap[:-2])


def test_a_cap_that_nothing_meets_is_an_error(study):
    assert "no recipe that trains the same fits" in study(with_memory, "--max-memory", "1GB", status=1).stderr


def test_the_longer_comparison_catches_late_damage_and_the_next_recipe_wins(study):
    def outcome(candidate, name):
        found = modelled(candidate, name)
        if "long" in name and candidate.recipe.level == "O2":
            return dataclasses.replace(found, losses=[[max(1.0, 2 - step / 150)] for step in range(200)])
        return found

    done = study(outcome, "--verify-steps", "200")
    assert any(trial["reason"].startswith("over 200 steps") for trial in done.trials)
    assert done.best["recipe"] is None or done.best["recipe"]["level"] != "O2"


def test_a_larger_batch_is_opt_in_and_comes_with_a_warning(study):
    def outcome(candidate, name):
        found, factor = modelled(candidate, name), candidate.batching.factor
        passes = int((candidate.batching.arguments or (0, 6))[1])
        step_ms = found.step_ms * {1: 1, 2: 1.5, 4: 3}[factor]
        return dataclasses.replace(found, step_ms=step_ms, batch_size=24 * factor // passes, passes=[passes] * 20)

    assert {trial["batch_factor"] for trial in study(outcome).trials} == {1}
    done = study(outcome, "--allow-batch-change")
    assert done.best["args"] == ["--accum", "1", "--batch-size", "48"] and done.speedup == pytest.approx(200 / 18)
    assert "has not changed the learning rate; the linear rule would multiply it by 2" in done.stderr


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"losses": [[math.nan]] * 20}, "not finite"),
        ({"losses": [[1.05 * loss] for (loss,) in ORIGINAL.losses]}, "losses are 5.0%"),
        ({"stays_finite": False}, "after step 20"),
        ({"losses": ORIGINAL.losses[:5]}, "ended after"),
        ({"gradients": {"0 weight": [0.5, -1.0]}}, "first gradient"),
        ({"learning_rates": [0.1] * 10 + [0.2] * 10}, "schedule"),
        ({"passes": [5] * 20}, "20 samples instead of 24"),
        ({"runtime": {"skipped_steps": 2}}, "skipped"),
    ],
)
def test_damage_is_rejected(changes, reason):
    assert reason in divergence(like_original(**changes), ORIGINAL, ORIGINAL)


def test_a_sensitive_original_allows_more():
    strayed = like_original(losses=[[1.05 * loss] for (loss,) in ORIGINAL.losses], gradients={"0 weight": [2.0, -1.0]})
    assert divergence(strayed, ORIGINAL, disturbed=strayed) is None


def test_a_long_run_is_judged_by_its_end_too():
    def run(floor):
        return Measurement(losses=[[floor + 10 * 0.9**step] for step in range(200)])

    assert "last losses" in divergence(run(0.12), run(0.1), run(0.1))
    assert divergence(run(0.001), run(0.0005), run(0.0005)) is None


@pytest.mark.parametrize(
    ("script", "changes", "arguments", "expected"),
    [
        (SCRIPT, {}, [], "--accum 2 --batch-size 12"),
        (SCRIPT, {"flags": {"--train_batch_size": 24, "--grad_accumulation": 6}}, [], "--grad_accumulation 2"),
        (SCRIPT.replace("loader", "range(args.accum)"), {"loader_batch_sizes": []}, [], "--accum 2 --batch-size 12"),
        (SCRIPT, {"flags": {}}, ["data.batch=4", "--accum=6"], "--accum=2 data.batch=12"),
        (
            "cfg = {'bs': 4, 'val_bs': 4}\ndef f(a, grad_accum=6): pass\n" + SCRIPT,
            {"flags": {}},
            [],
            "grad_accum=2 bs=12",
        ),
        ("batch = 4\nbatch = 4\naccum = 6\n" + SCRIPT, {"flags": {}}, [], None),
        (SCRIPT.replace("loader", "range(args.iterations)"), {}, [], None),
        (SCRIPT, {"has_batch_statistics": True}, [], None),
        (SCRIPT, {"flags": {"--batch-size": 4}}, [], None),
    ],
)
def test_batch_splits(script, changes, arguments, expected, project):
    write({"train.py": script})
    split = BatchKnobs.of(like_original(**changes), arguments, Converter("train.py").analysis).splits(12).get(2)
    assert (split and " ".join(split.words())) == expected
