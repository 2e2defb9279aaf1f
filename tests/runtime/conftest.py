import os

import pytest
import torch

from autohalf.runtime import activity, gradients, overflow, policy, settings


@pytest.fixture(autouse=True)
def fresh_runtime():
    torch.manual_seed(0)
    yield
    settings.recipe = None
    os.environ.pop("AUTOHALF_RECIPE", None)
    for store in (activity.notes, activity.events, gradients._scales, overflow.models):
        store.clear()
    overflow.search(False)
    overflow.compiled_in_fp16 = False
    policy.policy_for.cache_clear()
    policy.lists_for.cache_clear()
