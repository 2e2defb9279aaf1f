"""Pickles from the first release, which name its classes, load in a new process and go on as they did there."""

import json
import shutil

import pytest

from compatibility.stored import RELEASED
from helpers import figures, run, write

PICKLES = RELEASED / "pickles"
EXPECTED = json.loads((PICKLES / "expected.json").read_text())

TRAINS = """
import json, sys, torch
import autohalf
from pickled_parts import gradient_norms, train
autohalf.configure(level="O2", dtype="fp16")
print(json.dumps(train(*torch.load(sys.argv[1], weights_only=False)) + gradient_norms))
"""
LOADS = """
import json, torch
loader = torch.load("loader.pt", weights_only=False)
print(json.dumps([batch.tolist() for (batch,) in loader]))
"""


@pytest.fixture(autouse=True)
def beside_the_pickles(project):
    shutil.copytree(PICKLES, project, dirs_exist_ok=True)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_model_and_its_optimizer_train_on(name):
    write({"train.py": TRAINS})
    assert figures(run("train.py", f"{name}.pt")) == pytest.approx(EXPECTED[name], rel=0.01)


@pytest.mark.parametrize("start", ["", "import autohalf; autohalf.configure(workers=1)"], ids=["alone", "configured"])
def test_a_loader_delivers_its_batches(start):
    write({"train.py": start + LOADS})
    assert figures(run()) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
