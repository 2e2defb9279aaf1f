import pytest

import emulated_graphs


@pytest.fixture
def graph_device(device, monkeypatch):
    if device == "cpu":
        emulated_graphs.install(monkeypatch)
    return device
