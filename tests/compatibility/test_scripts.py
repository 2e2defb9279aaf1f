"""Scripts that the first release converted run unchanged, and train as their originals."""

import functools
import shutil
import tempfile
from pathlib import Path

import pytest
import torch

from autohalf import cli
from compatibility.stored import RELEASED
from helpers import DTYPES, figures, run, run_ranks, with_graphs, with_quick_compiler

SCRIPTS = RELEASED / "scripts"
CONVERTED = {  # with the dtype of their products
    "language_model/default": None,
    "language_model/fp16": "fp16",
    "language_model/plain": "bf16",
    "language_model/O3": "bf16",
    "language_model/ddp": "bf16",
    "penalty/fp16": "fp16",
    "accelerate/bf16": "bf16",
    "apex/fp16": "fp16",
}


def start_with(name):
    if name.startswith("accelerate"):
        pytest.importorskip("accelerate")
    shutil.copy(SCRIPTS / f"{name}.py", "train.py")


def train(*prepare):
    """In the current folder, and not from the checkpoint of an earlier run."""
    Path("checkpoint.pt").unlink(missing_ok=True)
    return run(prepare=prepare)


@functools.cache
def original_figures(family):
    with tempfile.TemporaryDirectory() as folder:
        script = SCRIPTS / family / ("without_apex.py" if family == "apex" else "original.py")
        return figures(run(shutil.copy(script, folder)))


def assert_trains_as_its_original(name, outcome):
    assert figures(outcome) == pytest.approx(original_figures(name.partition("/")[0]), rel=0.02)
    if CONVERTED[name]:
        assert outcome.products.get(DTYPES[CONVERTED[name]], 0) >= max(1, sum(outcome.products.values()) / 2)


def as_released_and_converted_again(name):
    """Stops at each different text of train.py."""
    start_with(name)
    released = Path("train.py").read_bytes()
    yield
    assert cli.main(["convert", "train.py", "--write", *["--plain"] * name.endswith("plain")]) == 0
    if Path("train.py").read_bytes() != released:
        yield


@pytest.mark.parametrize("name", CONVERTED)
def test_it_trains_as_its_original(name, project):
    for _ in as_released_and_converted_again(name):
        assert_trains_as_its_original(name, train())


def test_the_fastest_settings_keep_their_fast_paths(project):
    for _ in as_released_and_converted_again("language_model/fastest"):
        outcome = train(with_graphs, with_quick_compiler)
        assert figures(outcome) == pytest.approx(original_figures("language_model"), rel=0.02)
        for event in ("weights stored in 16 bits", "fused attention", "graphs compiled", "CUDA graph replays"):
            assert outcome.report["events"].get(event), outcome.stderr


@pytest.mark.parametrize("name", ["language_model/fastest", "language_model/ddp", "penalty/fp16"])
def test_other_settings_replace_the_released_ones(name, project):
    start_with(name)
    assert cli.main(["convert", "train.py", "--write", "--reset", "--level", "O0"]) == 0
    outcome = run()
    assert figures(outcome) == pytest.approx(original_figures(name.partition("/")[0]), rel=1e-3)
    assert set(outcome.products) == {torch.float32}


def test_it_runs_as_two_ranks(project):
    start_with("language_model/ddp")
    first, second = run_ranks()
    assert_trains_as_its_original("language_model/ddp", first)
    assert not second.stdout


def test_a_checkpoint_from_o3_resumes(project):
    def resume(name):
        start_with(f"language_model/{name}")
        shutil.copy(RELEASED / "checkpoint_O3.pt", "checkpoint.pt")
        found = figures(run())
        state = torch.load("checkpoint.pt")["optimizer"]["state"]
        assert {int(entries["step"]) for entries in state.values()} == {48}  # 24 of them before the checkpoint
        return found

    expected = resume("original")
    assert expected["final"] < original_figures("language_model")["final"] / 2
    assert resume("O3") == pytest.approx(expected, rel=0.02)
