"""A loop over weights in a function that can have no graph runs each op on all of them, or else stays as it is."""

import copy
import runpy

import pytest
import torch
from torch import nn

import autohalf
from autohalf.runtime.updates import merged_loops, update_graph
from helpers import events, notes

pytestmark = pytest.mark.usefixtures("graph_device", "project")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SCRIPT = """
import autohalf, numpy, torch

class Average:
    def __init__(self, model):
        self.model, self.updates, self.reads, self.rate = model, 0, 0, numpy.float64(0.25)

    @property
    def drifting(self):
        self.reads += 1
        return 1 / self.reads

    @torch.no_grad()
    @autohalf.graphed
    def update(self, model, *, start=3):
        self.updates += 1
        decay = self.updates / (start + self.updates)
        for slow, fast in zip(self.model.parameters(), model.parameters()):
            {}
"""
MERGED = [
    "slow.mul_(decay).add_(fast.detach(), alpha=1 - decay)",
    "slow.data.copy_(self.rate * slow.data + fast.data * (1 - decay))",
    "slow.lerp_(fast, decay); fast.lerp_(slow, weight=self.rate)",
    "slow.sub_((slow - fast) * (1 - decay))",
]
KEPT = [
    "slow.lerp_(fast, self.drifting)",
    "slow.lerp_(fast, decay); decay *= 0.9",
    "slow.lerp_(fast, decay)\n        slow.mul_(0.5)",
    "slow.lerp_(fast, fast.mean())",
]


@pytest.fixture(autouse=True)
def early_and_in_chunks(monkeypatch):
    monkeypatch.setattr(update_graph, "MAX_KINDS", 1)
    monkeypatch.setattr(merged_loops, "CHUNK_BYTES", 64)


def merged_calls(body, tmp_path, prepare=lambda slow, fast: None, edited=None):
    results, script = [], tmp_path / "average.py"
    for graphs in (False, True):
        autohalf.reset()
        autohalf.configure(level="O0", graphs=graphs)
        script.write_text(SCRIPT.format(body))
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3)).to(DEVICE)
        average = runpy.run_path(str(script))["Average"](copy.deepcopy(model))
        script.write_text(SCRIPT.format(edited or body))
        prepare(average.model, model)
        autohalf.attach(model)(torch.ones(3, device=DEVICE))
        for _ in range(9):
            for weight in model.parameters():
                weight.data += torch.randn_like(weight)
            average.update(model)
        results.append((average.model.state_dict(), model.state_dict(), average.updates))
    torch.testing.assert_close(*results)
    return events().get("loops over weights merged", 0)


@pytest.mark.parametrize("body", MERGED)
def test_arithmetic_is_merged(body, tmp_path):
    assert merged_calls(body, tmp_path) >= 3 and not notes()


@pytest.mark.parametrize("body", KEPT)
def test_a_loop_that_does_more_stays(body, tmp_path):
    assert not merged_calls(body, tmp_path)


def test_weights_that_share_memory_keep_their_order(tmp_path):
    def share(slow, fast):
        slow[1].weight.data = slow[0].weight.data

    assert not merged_calls(MERGED[0], tmp_path, share)


def test_only_what_autograd_does_not_record_is_merged(tmp_path, monkeypatch):
    monkeypatch.setitem(globals(), "SCRIPT", SCRIPT.replace("@torch.no_grad()", ""))
    assert merged_calls("slow.data.lerp_(fast.detach(), decay)", tmp_path)
    assert not merged_calls("slow.data.copy_(decay * fast)", tmp_path)


def test_a_file_that_has_been_edited_since_is_not_used(tmp_path):
    assert not merged_calls(MERGED[0], tmp_path, edited=MERGED[0].replace("1 - decay", "2 - decay"))
