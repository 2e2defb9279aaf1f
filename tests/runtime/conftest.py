import os

import pytest
import torch

import emulated_graphs
from autohalf.runtime import activity, attention_kernel, gradients, overflow, policy, settings, whole_step


@pytest.fixture(autouse=True)
def fresh_runtime(monkeypatch):
    monkeypatch.setattr("autohalf.runtime.graphs.SPARE_MEMORY", 0)  # the card may be shared
    torch.manual_seed(0)
    yield
    settings.recipe = None
    os.environ.pop("AUTOHALF_RECIPE", None)
    for store in (
        activity.notes,
        activity.events,
        gradients._scales,
        overflow.models,
        whole_step._changes,
        attention_kernel.causal_masks.verdicts,
    ):
        store.clear()
    overflow.search(False)
    overflow.fp16_has_run = False
    policy.policy_for.cache_clear()
    policy.lists_for.cache_clear()


@pytest.fixture
def graph_device(device, monkeypatch):
    if device == "cpu":
        emulated_graphs.install(monkeypatch)
    return device
