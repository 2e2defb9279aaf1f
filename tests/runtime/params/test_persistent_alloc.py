import torch

import autohalf
from autohalf.runtime.params import persistent_alloc


def step_with_new_optimizer(model):
    optimizer = autohalf.fuse(torch.optim.Adam(model.parameters()))
    for _ in range(2):
        model.weight.sum().backward()
        optimizer.step()
    return optimizer.state[model.weight]


def test_the_cache_is_emptied_once_however_many_optimizers_are_made(monkeypatch):
    emptied = []
    monkeypatch.setattr(persistent_alloc, "_largest_request", 0)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
    autohalf.configure(kernels="autohalf")
    for _ in range(3):
        step_with_new_optimizer(torch.nn.Linear(4, 4))
    assert len(emptied) == 1
