"""Settings that are proposed only where the script gives a reason, with a model in place of real trials."""

import dataclasses
import json
from pathlib import Path

import pytest

from autohalf.tuning.search import room
from autohalf.tuning.search.head_starts import HeadStarts
from helpers import write
from tuning.model import ORIGINAL, like_original, modelled

GAINS = {"unpad": ("batches unpadded", 1.5), "chunk_loss": ("losses in chunks", 1.1)}
REFUSAL = {"region": "Net", "file": "", "line": None, "cause": "it pools over padding", "remedy": "", "quiet": False}
REFUSAL |= {"message": "", "affected_steps": None}


@pytest.fixture
def tokens(study, monkeypatch):
    write({"train.py": "import torch\nfor x in loader:\n    loss = model(x.cuda())\n    loss.backward()\n"})
    for name, value in {"has_embeddings": True, "idle_share": 0.4, "logit_count": 10**8}.items():
        monkeypatch.setattr(ORIGINAL, name, value)


def skipping(*, refused=(), peak=lambda candidate: 10**9):
    def outcome(candidate, name):
        recipe, events, refusals = candidate.recipe, {"graphs compiled": 1}, []
        ms = modelled(candidate, name).step_ms * {"off": 1, "blocks": 0.9, "whole": 0.95}[recipe.compile]
        for setting in (setting for setting in GAINS if getattr(recipe, setting)):
            if setting in refused:
                refusals.append(REFUSAL | {"path": "unpadding" if setting == "unpad" else "chunked_loss"})
            else:
                events[GAINS[setting][0]], ms = 1, ms / GAINS[setting][1]
        seen = {"is_configured": True, "runtime_dtype": "bf16", "timed_replays": int("graphs" not in refused)}
        seen |= {"has_raced": recipe.adapt, "peak_memory": peak(candidate)}
        return like_original(step_ms=ms / (1 + recipe.adapt), runtime={"events": events, "refusals": refusals}, **seen)

    return outcome


def tried(done, setting):
    return [number for number, trial in enumerate(done.trials) if number and trial["recipe"][setting]]


def test_skipped_work_is_tried_early_and_other_settings_without_it(study, tokens):
    done = study(skipping())
    assert done.best["recipe"]["unpad"] and done.best["recipe"]["chunk_loss"]
    assert tried(done, "unpad")[0] == 2 and len(tried(done, "unpad")) <= 4 and not tried(done, "adapt")
    gains = {row["setting"]: row["factor"] for row in done.contributions}
    assert (gains["unpad"], gains["chunk_loss"]) == pytest.approx((1.5, 1.1))
    assert "unpadding" in done.stderr and "loss in chunks" in done.stderr


def test_it_is_not_tried_without_a_reason_unless_pinned(study, tokens, monkeypatch):
    monkeypatch.setattr(ORIGINAL, "idle_share", 0.02)
    monkeypatch.setattr(ORIGINAL, "logit_count", 64)
    done = study(skipping(), "--trials", "6")
    assert not tried(done, "unpad") + tried(done, "chunk_loss") + tried(done, "float8")
    done = study(skipping(), "--trials", "4", "--unpad")
    assert tried(done, "unpad") == [1, 2, 3, 4] and "cannot express the pinned unpad" in done.stderr


def test_a_refusal_costs_one_trial_and_is_shown(study, tokens):
    done = study(skipping(refused=["unpad"]), "--no-chunk-loss")
    assert not done.best["recipe"]["unpad"] and len([t for t in done.trials if "unpad" in t["not_applied"]]) == 1
    (row,) = (row for row in done.fast_paths if row["path"] == "unpadding")
    assert row["state"] == "refused" and "pools over padding" in row["reasons"][0]["cause"]


def test_memory_that_chunks_save_is_spent_on_fewer_passes(study, tokens):
    def peak(candidate):
        return 10**10 * (3 if "1" in candidate.batching.arguments and not candidate.recipe.chunk_loss else 1)

    done = study(skipping(peak=peak), "--max-memory", "25GB", "--trials", "8")
    assert done.best["recipe"]["chunk_loss"] and done.best["args"][:2] == ["--accum", "1"]
    assert [trial["status"] for trial in done.trials].count("out-of-memory") == 1


@pytest.mark.parametrize("applies", [True, False])
def test_the_fused_backward_pass_is_switched_off_where_it_has_run_and_costs_time(study, tokens, applies):
    def outcome(candidate, name):
        measured, recipe = skipping()(candidate, name), candidate.recipe
        if applies and recipe.compile != "off" and recipe.fuse_backward:
            measured.runtime["events"]["fused backward kernels"] = 1
            measured = dataclasses.replace(measured, step_ms=1.05 * measured.step_ms)
        return measured

    done = study(outcome, "--trials", "24")
    assert done.best["recipe"]["fuse_backward"] != applies
    assert all(trial["recipe"]["fuse_backward"] for trial in done.trials[1:]) != applies


def test_plain_converts_recipe_is_tried_where_graphs_are_refused(study):
    done = study(skipping(refused=["graphs"]), "--trials", "3")
    assert done.trials[2]["summary"].startswith("O1 bf16 kernels=autohalf adapt")


def test_a_study_from_before_these_settings_goes_on(study, tokens):
    study(skipping(), "--trials", "1")
    (path,) = Path(".autohalf/studies").glob("*/1/trial.json")
    added = {*GAINS, "adapt", "float8", "has_embeddings", "idle_share", "logit_count", "has_raced"}
    older = json.loads(path.read_text(), object_hook=lambda d: {k: v for k, v in d.items() if k not in added})
    path.write_text(json.dumps(older))
    done = study(skipping(), "--trials", "4")
    assert "1" not in done.runs and done.best["recipe"]["unpad"]


def test_other_trials_and_the_finals_run_while_slow_ones_compile(study, tokens, monkeypatch):
    def outcome(candidate, name):
        ended.append(name)
        return skipping()(candidate, name)

    def is_on_its_way(self, run):
        recipe = run.candidate.recipe
        return run.candidate.is_stock or ((recipe.unpad or recipe.chunk_loss) and len(ended) < 6)

    ended = []
    monkeypatch.setattr(room, "runs_at_once", lambda *_: 8)
    monkeypatch.setattr(HeadStarts, "expect", lambda self, runs: list(zip(runs, range(8), strict=False)))
    monkeypatch.setattr(HeadStarts, "is_on_its_way", is_on_its_way)
    done = study(outcome, "--trials", "14")
    assert done.runs.index("4") < done.runs.index("2") and done.runs[-1] == "14" and done.trials[14]["stock"]
    assert done.best["recipe"]["unpad"] and done.best["recipe"]["chunk_loss"] and len(done.best["timings_ms"]) == 3
