import contextlib
import functools
import gc
import json
import os
import types

import hypothesis
import pytest
import torch

import autohalf
import emulated_graphs
from autohalf.runtime.core.patches import Patcher
from helpers import in_turn

# The kernels run in Triton's interpreter where there is no GPU. Scripts that tests start do not inherit this.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
torch.set_num_threads(1)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    gc.freeze()  # or each full collection would walk all that has been imported
    if config.args_source != config.ArgsSource.ARGS and not config.option.markexpr and not config.option.keyword:
        slow = [item for item in items if item.get_closest_marker("slow")]
        for item in set(slow) - set(in_turn(slow, len(slow) // 4, lambda item: item.nodeid)):
            item.add_marker(pytest.mark.skip(reason="slow, and not its turn: `pytest -m slow` runs all of these"))
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty current folder."""
    folder = tmp_path / "project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def tune(monkeypatch, capfd, project):
    """`autohalf tune` in this process, so that all tests fork their trials from one import of torch.

    Timings are short and finals few: no test judges a speed.
    """
    from autohalf import cli
    from autohalf.tuning.search import finals, runner
    from autohalf.tuning.search.environment import trial_environment

    def steady_environment():
        varying = ("PYTEST_CURRENT_TEST", "TRITON_INTERPRET")
        steady = {name: value for name, value in trial_environment().items() if name not in varying}
        return steady | {"OMP_NUM_THREADS": "1", "TUNED_BY": str(os.getpid())}

    monkeypatch.setattr(runner, "trial_environment", steady_environment)
    monkeypatch.setattr(runner, "Plan", functools.partial(runner.Plan, shortest_timing_s=0.0))
    monkeypatch.setattr(finals, "MOST_ROUNDS", 1)

    def run(*arguments, script=("train.py",), status=0):
        capfd.readouterr()
        found = cli.main(["tune", *script, "--json", "--allow-unprotected", *arguments])
        out, err = capfd.readouterr()
        assert status is None or found == status, err
        return types.SimpleNamespace(status=found, stderr=err, **json.loads(out or "{}"))

    return run


@pytest.fixture(autouse=True)
def fresh_runtime(monkeypatch):
    # By name: importing it at the top would import Triton, which reads TRITON_INTERPRET once.
    monkeypatch.setattr("autohalf.runtime.executors.graph_budget.SPARE_MEMORY", 0)  # the GPU may be shared
    torch.manual_seed(0)
    yield
    autohalf.reset()


@pytest.fixture
def patcher():
    with contextlib.ExitStack() as undo:
        yield Patcher(undo)


@pytest.fixture
def graph_device(device, monkeypatch):
    if device == "cpu":
        emulated_graphs.install(monkeypatch)
    return device


@pytest.fixture
def one_attention_kernel(monkeypatch):
    """On a GPU, small batches get cuDNN's only under graphs, and each kernel draws its dropout in its own way."""
    monkeypatch.setattr("autohalf.runtime.casting.sdpa_backend.LARGE_QUERIES", 0)


@pytest.fixture
def reference_kernels(device, monkeypatch):
    """In place of Triton's interpreter, which takes a second a step, for tests that are not about the kernels."""
    if device == "cpu":
        monkeypatch.setattr("autohalf_kernels.support._launch_succeeds", lambda device: False)
