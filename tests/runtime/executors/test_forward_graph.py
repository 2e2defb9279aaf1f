"""Calls without gradients that recur, as of a teacher or a target network, are replayed too."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import autohalf
from autohalf.runtime.executors.forward_graph import EAGER_CALLS
from helpers import events, notes

pytestmark = pytest.mark.usefixtures("graph_device", "reference_kernels")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS = 40
TRAINING_REPLAYS = STEPS - 5


def plainly(model, x, context=torch.no_grad):
    with context(), autohalf.autocast():
        return model(x)


def compare(teach, level="O2", own_teacher=True):
    """Returns the number of replays without gradients."""
    results = []
    for graphs in (False, True):
        autohalf.reset()
        autohalf.configure(level=level, dtype="bf16", graphs=graphs)
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.1), nn.Linear(16, 8)).to(DEVICE)
        teacher, kept = copy.deepcopy(model) if own_teacher else model, []
        optimizer = autohalf.fuse(torch.optim.Adam(model.parameters(), lr=0.01))
        for step in range(STEPS):
            x = torch.randn(16, 8).to(DEVICE)
            with autohalf.autocast():
                out = model(x)
            kept.append(teach(teacher, x.flip(0), step))
            autohalf.backward((out - kept[-1].clone()).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            for theirs, ours in zip(teacher.parameters(), model.parameters(), strict=True) if own_teacher else ():
                theirs.data.lerp_(ours.data, 0.1)
        results.append((kept, model.state_dict(), teacher.state_dict(), torch.rand(3, device=DEVICE)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    assert not notes()
    return events()["CUDA graph replays"] - TRAINING_REPLAYS


@pytest.mark.parametrize("own_teacher", [True, False])
@pytest.mark.parametrize("level", ["O0", "O1", "O3"])
def test_a_teacher_is_replayed(level, own_teacher):
    assert compare(lambda teacher, x, step: plainly(teacher, x), level, own_teacher) == STEPS - EAGER_CALLS - 1


def test_a_model_that_teaches_itself_in_eval_mode():
    def in_eval_mode(teacher, x, step):
        result = plainly(teacher.eval(), x)
        teacher.train()
        return result

    assert compare(in_eval_mode, own_teacher=False) == STEPS - EAGER_CALLS - 1


def test_a_teacher_that_changes_is_captured_again():
    def changing(teacher, x, step):
        teacher[2].p = 0.1 if step < 32 else 0.5
        return plainly(teacher, x)

    assert compare(changing) == STEPS - EAGER_CALLS - 2


def test_inference_mode_and_other_threads_stay_eager():
    assert compare(lambda teacher, x, step: plainly(teacher, x, torch.inference_mode)) == 0
    with ThreadPoolExecutor(1) as pool:
        assert compare(lambda teacher, x, step: pool.submit(plainly, teacher, x).result()) == 0
