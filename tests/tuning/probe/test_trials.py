"""Real trials of small scripts: planted damage is rejected, and healthy scripts are not."""

import dataclasses
import shutil
from pathlib import Path

import pytest

from autohalf.recipe import Recipe
from autohalf.tuning.candidates.trials import Candidate
from autohalf.tuning.probe.clock import covered
from helpers import ROOT, write
from tuning.scripts import write_loop

BF16 = Candidate(Recipe(dtype="bf16"))


def test_a_trial_runs_the_converted_source_on_the_originals_batches(real_study):
    write_loop("engine.py", inside="print(h.dtype)")
    write({"train.py": "import engine\n"})
    started = real_study(script_arguments=("-n", "2"))
    converted, original = started.try_out(1, BF16, {}), started.reference
    assert "bfloat16" in converted.log.read_text() and "bfloat16" not in original.log.read_text()
    assert "autohalf" not in Path("engine.py").read_text() and converted.status in ("ok", "pruned")
    measured = original.measurement
    assert (measured.samples_per_step, measured.flags, len(measured.losses)) == (32, {"--passes": 2}, 20)


@pytest.mark.parametrize(
    ("failure", "status"),
    [("raise torch.OutOfMemoryError('full')", "out-of-memory"), ("1 / 0", "crashed"), ("os.abort()", "crashed")],
)
def test_failures_are_told_apart(failure, status, runner):
    write_loop(inside=f"if h.dtype != torch.float32: {failure}")
    trial = runner().run("1", BF16)
    assert (trial.status, trial.step_ms) == (status, None) and trial.reason


@pytest.mark.parametrize(("path", "status"), [("CUDA_GRAPHS", "diverged"), ("MIXED_PRECISION", "ok")])
def test_the_findings_of_an_audit_reach_the_tuner(path, status, runner):
    finding = f"refusals.refuse(refusals.FastPath.{path}, 'Part', 'it differs', affected_calls=(1, 8))"
    write_loop(before="from autohalf.runtime.core import refusals", inside=f"if h.dtype != torch.float32: {finding}")
    trial = runner().run("1", BF16)
    assert trial.status == status and [found["cause"] for found in trial.as_dict()["audit"]] == ["it differs"]


def test_a_script_outside_the_current_folder_with_an_absolute_output_path(protection, runner, tmp_path):
    write_loop("../code/train.py", before="open(sys.argv[1][6:], 'w')", inside="print(h.dtype)")
    started = runner("../code/train.py", protection, script_arguments=(f"--out={tmp_path}/code/result.txt",))
    trial = started.run("1", BF16)
    assert trial.status == "ok" and "bfloat16" in trial.log.read_text()
    assert [path.name for path in (tmp_path / "code").iterdir()] == ["train.py"]


LOADED = """
import os, random, time, numpy, torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
planted = "AUTOHALF_RECIPE" in os.environ
{before}
table = torch.randn(640, 32)
class Rows(Dataset):
    def __len__(self): return {size}
    def __getitem__(self, index):
        {fetch}
        return table[index]
net = {net}
optimizer = torch.optim.SGD(net.parameters(), lr=1e-3)
step = 0
for epoch in range(9):
    for x in DataLoader(Rows(), batch_size=16, shuffle=True):
        step += 1
        {before_loss}
        loss = (net(x) - x).square().mean()
        loss.backward()
        {before_step}
        optimizer.step(); optimizer.zero_grad()
"""
USUAL = {"before": "", "size": "640", "fetch": "", "before_loss": "", "before_step": ""}
USUAL["net"] = "nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32))"


@pytest.mark.parametrize(
    ("planted", "reason"),
    [
        ({"fetch": "index -= planted and index % 8 == 1"}, "other samples"),
        ({"before_loss": "if planted and step == 5: continue"}, "other samples"),
        ({"size": "640 - 16 * (planted and epoch > 0)", "before": "epoch = 0"}, None),
        ({"fetch": "index %= 64 if planted and step > 21 else 640"}, "repeat"),
        ({"before_step": "if planted and step == 7: optimizer.zero_grad(); continue"}, "skips updates"),
        ({"before_step": "net[0].weight.grad *= 1 - 0.9 * planted; net[2].weight.grad *= 30"}, "gradient of 0.weight"),
    ],
)
def test_silent_damage_is_rejected(planted, reason, usual_timing, real_study):
    write({"train.py": LOADED.format(**USUAL | planted)})
    plan = {} if reason else {"timed_steps": 70}
    trial = real_study().run("", "1", Candidate(Recipe(level="O0")), **plan)
    assert trial.status == "diverged" and (reason or "an epoch has 624 samples instead of 640") in trial.reason


DEEP = "nn.Sequential(*[m for _ in range(30) for m in (nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU())])"


@pytest.mark.parametrize(
    "habit",
    [
        {"net": DEEP},
        {"net": "nn.Sequential(nn.Linear(32, 64), nn.Dropout(0.5), nn.Linear(64, 32))"},
        {"before": "torch.manual_seed(time.time_ns()); random.seed(); rng = numpy.random.default_rng()"}
        | {"fetch": "index = (index + int(rng.integers(99)) + random.randrange(99)) % 640"},
        {"fetch": "index = int.from_bytes(os.urandom(2), 'big') % 640"},
    ],
    ids=["deep BatchNorm", "dropout", "unseeded", "cannot be seeded"],
)
def test_healthy_scripts_are_accepted(habit, usual_timing, real_study):
    write({"train.py": LOADED.format(**USUAL | habit)})
    trial = real_study().try_out(1, Candidate(Recipe(level="O2", dtype="bf16")), {})
    assert trial.status in ("ok", "pruned") and not trial.faults, trial.reason


@pytest.mark.parametrize(
    ("dtype", "inside", "message"),
    [
        ("bf16", "h = (h + h.detach().abs() * 1024) - h.detach().abs() * 1024", "sub in 2 loses precision"),
        ("fp16", "h = (h * 1000) @ torch.eye(32).mul(1000) / 1e6", "matmul in 2 overflows"),
    ],
)
def test_a_diagnosis_names_the_line_and_its_black_list_mends_it(dtype, inside, message, real_study):
    write_loop(inside=inside)
    started = real_study()
    trial = started.try_out(1, Candidate(Recipe(level="O2", dtype=dtype)), {})
    line = next(number for number, text in enumerate(Path("train.py").read_text().splitlines(), 1) if inside in text)
    assert trial.status == "diverged" and f"train.py:{line}: {message}" in trial.reason
    assert [fault["entries"] for fault in trial.faults] == [["module:2"]]
    mended = dataclasses.replace(trial.candidate.recipe, black_list=("module:2",))
    assert started.run("", "2", Candidate(mended)).status == "ok"


def test_lost_input_precision_shows_although_the_original_is_as_sensitive(tune, monkeypatch):
    monkeypatch.setattr("autohalf.tuning.search.study.PRUNE_RATIO", 1e6)  # a pruned trial ends before it diverges
    shutil.copy(ROOT / "samples" / "neural_field.py", "train.py")
    done = tune("--trials", "4", "--dtype", "bf16", "--", "--small")
    rejected, retried = [trial for trial in done.trials[1:] if trial["recipe"]["level"] != "O0" and not trial["stock"]]
    assert [trial["status"] for trial in done.trials if trial["stock"]] == ["diverged"]
    assert rejected["status"] == "diverged" and "train.py:18: sin in features loses precision" in done.stderr
    assert retried["recipe"]["black_list"] == ["module:features"] and retried["status"] in ("ok", "pruned")


ACCUMULATING = """
import torch, torch.nn.functional as F
from torch.utils.data import DataLoader
BATCH_SIZE, ACCUM_STEPS = 8, 4
net = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Dropout(0.3), torch.nn.Linear(16, 16))
optimizer = torch.optim.Adam(net.parameters())
for index, x in enumerate(DataLoader(torch.randn(3200, 16), batch_size=BATCH_SIZE, shuffle=True)):
    y = net(x)
    ({loss} / ACCUM_STEPS).backward()
    if (index + 1) % ACCUM_STEPS == 0:
        optimizer.step(); optimizer.zero_grad()
"""


@pytest.mark.parametrize(
    ("loss", "is_split"),
    [
        ("F.mse_loss(y, x)", True),
        ("F.mse_loss(y, x, reduction='sum')", False),
        ("(F.mse_loss(y, x) + 0.01 * F.cross_entropy(y @ x.T, torch.arange(len(x))))", False),
        ("(y - x)[x > 1].square().mean()", False),
    ],
    ids=["mean", "sum", "contrastive", "weighed by the batch"],
)
def test_constants_split_the_batch_only_where_the_step_stays_the_same(loss, is_split, real_study):
    write({"train.py": ACCUMULATING.format(loss=loss)})
    started = real_study()
    candidate, values = started.new_search().ask()
    assert candidate.batching.words() == (["ACCUM_STEPS=1", "BATCH_SIZE=32"] if is_split else [])
    assert is_split != ("The accumulation stays as it is" in " ".join(started.remarks))
    if is_split:
        assert started.try_out(1, candidate, values).status == "ok"
        changed = started.runner.converter.convert(candidate.recipe, dict(candidate.batching.constants))
        assert b"BATCH_SIZE, ACCUM_STEPS = 32, 1\n" in changed.changes[0].after


def test_a_script_that_runs_out_of_memory_is_tuned(with_finals, tune):
    write_loop(inside="if len(h) > 5: raise torch.OutOfMemoryError('full')")
    done = tune("--trials", "1", "--verify-steps", "30")
    assert done.trials[0]["status"] == "out-of-memory" and done.reference == 1
    assert done.best["recipe"]["micro_batches"] >= 4 and "micro_batches=" in done.diff


def test_overlapping_kernels_count_once():
    assert covered([(5, 7), (0, 2), (1, 3), (5.5, 6)]) == 5
